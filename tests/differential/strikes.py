"""The faults that break a draw's run, and the moments at which they strike."""

import dataclasses
import errno
import itertools
import os
import signal
import sys
from pathlib import Path

import torch

from tests import faults, processes

from . import trainers

MID_STEP = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
# How an attempt may end after each kind of fault. Those that may finish share their attempt with the next fault.
ENDINGS = {
    "kill": {"SIGKILL"},
    "kill in save": {"SIGKILL"},
    "sigterm": {"SystemExit(143)"},
    "exception": {"Boom"},
    "memory recovered": {"finished"},
    "memory exhausted": {"MemoryExhaustedError"},
    "memory, own loss": {"MemoryExhaustedError"},
    "memory in update": {"OutOfMemoryError"},
    "disk full": {"CheckpointError"},
    "disk full once": {"finished", "CheckpointError"},
}


@dataclasses.dataclass
class Fault:
    """Strikes while ``global_step`` is ``step``: in a callback event, or at the ``nth`` pass or file operation."""

    kind: str
    where: str
    step: int
    nth: int
    marker: Path

    def __str__(self):
        return f"{self.kind} ({self.where}{f' {self.nth}' if self.nth else ''} at step {self.step})"

    @property
    def fired(self):
        return self.marker.exists()

    def arm(self, trainer, earlier):
        def strike(**_):
            if self.fired:
                return
            # An earlier fault of this attempt may be waiting for the thread that commits.
            processes.wait_for(lambda: all(fault.fired for fault in earlier), timeout=10)
            self.marker.touch()
            if self.kind == "exception":
                raise faults.Boom
            if self.kind.startswith(("kill", "sigterm")):
                os.kill(os.getpid(), signal.SIGTERM if self.kind == "sigterm" else signal.SIGKILL)

        if self.kind.startswith("memory"):
            trainer.add_callback(faults.At("on_train_begin", range(99), lambda **_: self._starve(trainer, strike)))
        elif self.where == "file operation":
            sys.addaudithook(self._watch(trainer.args.output_dir, strike))
        else:
            trainer.add_callback(faults.At(self.where, self.step, strike))

    def _starve(self, trainer, strike):
        passes = itertools.count(1)

        def is_due():
            if not faults.in_steps(trainer, [self.step + 1]) or next(passes) < self.nth:
                return False
            if self.fired:
                return self.kind == "memory exhausted"
            strike()
            return True

        def update(*_):
            if is_due():
                raise torch.cuda.OutOfMemoryError("CUDA out of memory (injected)")

        if self.where == "update":  # After the weights have moved, which is the harder case.
            getattr(trainer.optimizer, "optimizer", trainer.optimizer).register_step_post_hook(update)
        else:
            faults.limit_memory(trainer, 0, self.where, is_due)

    def _watch(self, folder, strike):
        """If the save has fewer operations than ``nth``, a disk fills at its last, and a kill comes just after."""
        count, is_committed, has_struck, pid = 0, False, False, os.getpid()

        def watch(event, args):
            nonlocal count, is_committed, has_struck
            if event not in FILE_EVENTS or not str(args[0]).startswith(folder + os.sep) or os.getpid() != pid:
                return
            paths = [Path(str(path)) for path in args[: 2 if event == "os.rename" else 1]]
            in_save = any(f"checkpoint-{self.step}" in path.parts for path in paths)
            commits = in_save and event == "os.rename" and paths[1].name == "robust_manifest.json"
            commits |= in_save and event == "os.remove" and paths[0].name == "robust_unfinished"  # On a bucket.
            if self.kind == "kill in save":
                count += in_save
                if count >= self.nth or is_committed:
                    strike()
                is_committed |= commits
                return
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and paths[0].name != trainers.NOTE
            count += bool(writes and in_save)
            is_due = not has_struck and (count >= self.nth or commits)
            if is_due or (has_struck and writes and self.kind == "disk full"):
                has_struck = True
                strike()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return watch


def place(one, kind, dice, unbroken, done, to_follow, marker):
    """A moment that a run must pass after step ``done``, and early enough to leave room for the faults to follow."""
    if kind == "kill in save" or kind.startswith("disk"):
        saves = sorted({row["step"] for row in faults.events(unbroken.folder, "saved")})
        most = 36 if kind == "kill in save" else 12
        moments = [("file operation", step, dice.randint(1, most)) for step in saves if step > done]
    elif kind.startswith("memory"):
        moments = []
        without_update = {row["step"] - 1 for row in faults.events(unbroken.folder, "step_skipped")}
        for step in range(done, unbroken.last):
            passes = 1 if one.fast else 1 + unbroken.events.count(("on_substep_end", step))
            nth = dice.randint(1, passes)
            where = dice.choice(["forward", "backward"])
            if kind != "memory in update":
                moments.append((where, step, nth))
            elif step not in without_update:
                moments.append(("update", step, 1))
    else:
        events = dict.fromkeys(unbroken.events)
        moments = [(event, step, 0) for event, step in events if step > done or (step == done and event in MID_STEP)]
    early = [moment for moment in moments if moment[1] <= unbroken.last - 2 * to_follow] or moments[:1]
    return Fault(kind, *dice.choice(early), marker) if early else None
