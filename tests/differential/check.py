"""The oracle: unbroken, a draw gives what stock gives, and through its faults it ends where the unbroken run does."""

import contextlib
import dataclasses
import errno
import fnmatch
import functools
import gc
import itertools
import json
import logging
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import jinja2
import torch
import trl
from transformers import TrainerCallback

from robust_trainer import RobustSFTTrainer
from tests import faults, processes, tiny

from . import draws

# Every difference that is allowed, with its reason.
# Clocks differ, and our counts of interventions reach the trackers (guards.rst).
UNCOMPARED_METRICS = ("*runtime", "*per_second", "*preparation_time", "interventions/*", "eval_token_loss")
# What we add to output_dir (formats.rst).
OUR_FILES = ("_robust/*", "trainer_log.jsonl", "*/robust_manifest.json", "*/robust_resume_0.pt")
# It pickles the config, with the time in logging_dir, and our class if an option is ours. Only its name is compared.
UNCOMPARED_BYTES = ("*/training_args.bin",)
# It holds the logged metrics, so it is compared as JSON, without those above.
STATE_FILE = "trainer_state.json"
# A batch in pieces gives the same update only to rounding (guards.rst). This is a share of the distance trained.
ROUNDING = 1e-4


def without_extra_save(ours, stock):
    """The last step is saved on every stack (checkpoints.rst), and the callbacks are told."""
    extra = ("on_save", stock.last)
    if extra in stock.events or extra not in ours.events:
        return ours.events
    at = ours.events.index(extra)
    return ours.events[:at] + ours.events[at + 1 :]


def expected_checkpoints(one, ours, stock):
    """The last step is saved, and rotation spares it (checkpoints.rst). It may push out the oldest but the best."""
    if one.saves == "no" or stock.last in stock.kept:
        return stock.kept
    spare = [step for step in stock.kept if step != ours.best][:1] if len(stock.kept) >= (one.limit or 99) else []
    return [*(step for step in stock.kept if step not in spare), stock.last]


EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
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


class Mismatch(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise Mismatch(reason)


def matches(name, patterns):
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def require_same(what, got, expected):
    for place, (one, other) in enumerate(itertools.zip_longest(got, expected)):
        require(one == other, f"{what}: item {place} is {one}, not {other}")


def comparable(history):
    """As text, in which NaN equals NaN."""
    rows = [{name: value for name, value in row.items() if not matches(name, UNCOMPARED_METRICS)} for row in history]
    return [json.dumps(row, sort_keys=True) for row in rows]


class Unbroken:
    """A run without faults, and all that it left. Both run under one path, which some of the files hold."""

    def __init__(self, one, base, scratch):
        self.events, folder = [], scratch / "run"
        trainer = draws.build(one, base, folder)

        def note(event):
            return lambda args, state, *_, **__: self.events.append((event, state.global_step))

        heard = [event for event in EVENTS if not (one.background and event == "on_save")]
        trainer.add_callback(draws.callback(**{event: note(event) for event in heard}))
        self.untrained = tiny.weights(trainer)
        trainer.train()
        self.weights, self.last = tiny.weights(trainer), trainer.state.global_step
        self.history, self.kept = comparable(trainer.state.log_history), faults.checkpoints(folder)
        self.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        self.best = int((trainer.state.best_model_checkpoint or "-0").rpartition("-")[2])
        folder.mkdir(exist_ok=True)
        self.folder = folder.rename(scratch / base.__name__)

    def files(self, steps):
        names = sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file())
        others = [f"checkpoint-{step}/*" for step in self.kept if step not in steps]
        return [name for name in names if not matches(name, [*OUR_FILES, *others])]

    def content(self, name):
        content = (self.folder / name).read_bytes()
        if not name.endswith(STATE_FILE):
            return content
        state = json.loads(content)
        return json.dumps({**state, "log_history": comparable(state["log_history"])})


def compare_unbroken(one, ours, stock):
    distance = (ours.weights - stock.weights).abs().max()
    require(torch.equal(ours.weights, stock.weights), f"unbroken: the weights are up to {distance:.2g} from stock's")
    require(not torch.equal(ours.weights, ours.untrained) or one.best, "unbroken: nothing was trained")
    require_same("unbroken: logged metrics", ours.history, stock.history)
    require_same("unbroken: callback events", without_extra_save(ours, stock), stock.events)
    require(ours.kept == expected_checkpoints(one, ours, stock), f"unbroken: kept {ours.kept}, and stock {stock.kept}")
    shared = set(ours.kept) & set(stock.kept)
    require_same("unbroken: files", ours.files(shared), stock.files(shared))
    names = [name for name in stock.files(shared) if not matches(name, UNCOMPARED_BYTES)]
    differing = [name for name in names if ours.content(name) != stock.content(name)]
    require(not differing, f"unbroken: the content of {differing} is not stock's")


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
            if self.kind == "kill in save":
                count += in_save
                if count >= self.nth or is_committed:
                    strike()
                is_committed |= commits
                return
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and paths[0].name != draws.NOTE
            count += bool(writes and in_save)
            is_due = not has_struck and (count >= self.nth or commits)
            if is_due or (has_struck and writes and self.kind == "disk full"):
                has_struck = True
                strike()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return watch


def place(kind, dice, unbroken, done, to_follow, marker):
    """A moment that a run must pass after step ``done``, and early enough to leave room for the faults to follow."""
    if kind == "kill in save" or kind.startswith("disk"):
        saves = sorted({row["step"] for row in faults.events(unbroken.folder, "saved")})
        most = 36 if kind == "kill in save" else 12
        moments = [("file operation", step, dice.randint(1, most)) for step in saves if step > done]
    elif kind.startswith("memory"):
        moments = []
        for step in range(done, unbroken.last):
            nth = dice.randint(1, 1 + unbroken.events.count(("on_substep_end", step)))
            where = dice.choice(["forward", "backward"])
            moments.append(("update", step, 1) if kind == "memory in update" else (where, step, nth))
    else:
        events = dict.fromkeys(unbroken.events)
        moments = [(event, step, 0) for event, step in events if step > done or (step == done and event in MID_STEP)]
    early = [moment for moment in moments if moment[1] <= unbroken.last - 2 * to_follow] or moments[:1]
    return Fault(kind, *dice.choice(early), marker) if early else None


def attempt(one, scratch, armed, is_quiet):
    """Leaves how it ended in a file, as it may run in a process of its own."""
    with surroundings(is_quiet):
        try:
            trainer = draws.build(one, RobustSFTTrainer, scratch / "run")
            for number, fault in enumerate(armed):
                fault.arm(trainer, armed[:number])
            trainer.train(resume_from_checkpoint=True)
            outcome = "finished", tiny.weights(trainer)
        except SystemExit as exit:
            outcome = f"SystemExit({exit.code})", ""
        except Exception as error:
            traceback.print_exc()
            outcome = type(error).__name__, describe(error)
    torch.save(outcome, scratch / "outcome.pt")


def launch(one, scratch, armed, is_quiet):
    (scratch / "outcome.pt").unlink(missing_ok=True)
    if all(fault.kind.startswith(("exception", "memory")) for fault in armed):
        attempt(one, scratch, armed, is_quiet)
    elif code := processes.run(attempt, one, scratch, armed, is_quiet):  # Audit hooks can't be removed, either.
        return signal.Signals(-code).name if code < 0 else f"exit code {code}", ""
    return torch.load(scratch / "outcome.pt")


def logged_steps(folder):
    marks = ("loss", "eval_loss", "train_loss")
    return [(row["current_steps"], *(name for name in marks if name in row)) for row in faults.log_rows(folder)]


def compare_broken(one, unbroken, scratch, placed, is_quiet):
    """A chain is cut short only if no moment is left for a fault. Every fault that has a moment must fire."""
    dice, kinds, folder, ending = random.Random(f"moments {one.seed}"), list(one.faults), scratch / "run", None
    while ending != "finished":
        armed, done = [], max(faults.checkpoints(folder), default=0)
        while kinds and (not armed or "finished" in ENDINGS[armed[-1].kind]):
            if fault := place(kinds.pop(0), dice, unbroken, done, len(kinds), scratch / f"fired-{len(placed)}"):
                armed.append(fault)
                placed.append(fault)
                done = fault.step + 1
        ending, result = launch(one, scratch, armed, is_quiet)
        expected = ENDINGS[armed[-1].kind] if armed else {"finished"}
        told = f"the attempt with {', '.join(map(str, armed)) or 'no fault'} ended as {ending}"
        told += "" if ending == "finished" else f" {result}"
        require(all(fault.fired for fault in armed), f"a fault never fired: {told}")
        require(ending in expected, told)
    require(placed, "no fault had a moment")
    error = (result - unbroken.weights).norm() / (unbroken.weights - unbroken.untrained).norm()
    is_same = torch.equal(result, unbroken.weights) or (one.rounds and error <= ROUNDING)
    require(is_same, f"resumed: the weights are off by {error:.2g} of the distance trained")
    require_same("resumed: trainer_log.jsonl", logged_steps(folder), logged_steps(unbroken.folder))


_compile_once = functools.lru_cache(jinja2.Environment.compile)


@contextlib.contextmanager
def surroundings(is_quiet):
    with contextlib.ExitStack() as stack:
        # Every save compiles the model card's template again, which takes longer than the rest of it.
        stack.enter_context(mock.patch.object(jinja2.Environment, "compile", _compile_once))
        # When a loader is collected as part of a cycle, torch waits this long for each persistent worker: 5 seconds.
        stack.enter_context(mock.patch("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1))
        stack.callback(gc.collect)
        if is_quiet:
            nowhere = stack.enter_context(open(os.devnull, "w"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
        yield


def describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {str(error)[:300]}"


@dataclasses.dataclass
class Result:
    draw: draws.Draw
    verdict: str = "passed"
    reason: str = ""
    faults: list[Fault] = dataclasses.field(default_factory=list)
    fired: list[str] = dataclasses.field(default_factory=list)

    def __str__(self):
        chain = ", ".join(map(str, self.faults)) or f"not reached: {', '.join(self.draw.faults)}"
        lines = [f"seed {self.draw.seed} {self.verdict}", f"options: {self.draw}", f"faults:  {chain}"]
        return "\n  ".join(lines + ([f"reason:  {self.reason}"] if self.reason else []))


def check(seed, is_quiet=False):
    result = Result(one := draws.draw(seed))
    with tempfile.TemporaryDirectory() as name, surroundings(is_quiet):
        scratch = Path(name).resolve()
        try:
            stock = Unbroken(one, trl.SFTTrainer, scratch)
        except Exception as error:
            return Result(one, "skipped", f"stock fails: {describe(error)}")
        # The best model can hide NaN weights, and stock's log a NaN loss. An untrained model's loss is 3.5.
        if not stock.weights.isfinite().all() or not all(loss < 1000 for loss in stock.losses):
            return Result(one, "skipped", "stock diverges")
        try:
            ours = Unbroken(one, RobustSFTTrainer, scratch)
            compare_unbroken(one, ours, stock)
            compare_broken(one, ours, scratch, result.faults, is_quiet)
        except Mismatch as mismatch:
            result.verdict, result.reason = "failed", str(mismatch)
        except Exception as error:
            traceback.print_exc()
            result.verdict, result.reason = "failed", describe(error)
        result.fired = [fault.kind for fault in result.faults if fault.fired]
    return result
