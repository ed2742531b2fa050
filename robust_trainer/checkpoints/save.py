"""A save, from start to commit: stock's own code fills a staging folder, and every rank agrees on the outcome."""

import contextlib
import io
import logging
import math
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from torch.distributed.checkpoint.api import CheckpointException
from transformers import TrainerControl, TrainerState

from ..compat.attacher import assigned
from ..compat.hooks import Hook, Original, ignore
from ..compat.overrides import Call
from ..engines.tensors import innermost
from ..errors import CheckpointError
from ..formats import FORMAT_VERSION, Manifest, Part, ResumePoint, Settings
from ..ranks import agreed
from ..storage.base import step_of
from ..storage.files import sizes
from . import checks, manifest, weights
from .background import Snapshot
from .best import Best
from .commit import CommitThread
from .lineage import Lineage

if TYPE_CHECKING:
    from ..session import Session

MAX_FAILED_SAVES = 3
# A full disk comes as any of these, depending on the library that met it.
WRITE_ERRORS = (OSError, RuntimeError, SafetensorError, CheckpointException)


class _SaveFailed(Exception):
    """Raised on every rank, with the first rank's reason."""


@dataclass
class _Save:
    """One save, until its commit begins. ``jobs`` are the writes that ``background_save`` has put off."""

    name: str
    step: int
    scheduled: bool
    seconds: float = 0.0
    is_published: bool = False
    jobs: list[Callable[[], object]] = field(default_factory=list)
    proof: ResumePoint = field(default_factory=ResumePoint)


class Saver:
    """``last_step`` is the newest step that is saved here, or on its way."""

    def __init__(self, session: "Session", lineage: Lineage, settings: Settings, last_step: int | None) -> None:
        self._session, self._trainer, self._adapter = session, session.trainer, session.adapter
        self._ranks, self._events, self._status = session.ranks, session.events, session.status
        self._storage, self._engine, self._settings = session.storage, session.engine, settings
        self._snapshot = Snapshot(self._engine) if session.options.background_save else None
        self._scheduled = True
        self._writing: _Save | None = None
        self._commit: CommitThread | None = None
        self._commits = self._failures = 0
        self._failure = self._refusal = ""
        self._committed_step = self._attempted_step = self.last_step = last_step
        self._last_attempt = time.monotonic()
        self._best_at_commit: Part = {}
        self.lineage, self.best = lineage, Best(self._adapter, self._storage)
        self.uncommitted: _Save | None = None

    @property
    def keeps_checkpoints(self) -> bool:
        return self._trainer.args.save_strategy != "no" or self.last_step is not None

    @property
    def is_committing(self) -> bool:
        return self._commit is not None and self._commit.is_alive()

    def take_refusal(self) -> str:
        """Why the last save was not even begun, if it wasn't."""
        refusal, self._refusal = self._refusal, ""
        return refusal

    def estimate(self) -> int:
        index = self._session.weights
        return index.saved_bytes + (0 if self._trainer.args.save_only_model else 8 * index.trainable_count)

    def warn_if_no_room(self) -> None:
        needed, free = self.estimate(), shutil.disk_usage(self._storage.path).free if self._ranks.is_owner else math.inf
        if needed > free:
            self._events.once(
                "disk_space",
                f"A checkpoint takes about {needed / 1e9:.2g} GB, but {self._storage.path} has {free / 1e9:.2g} GB "
                "free. Free some space before the first save, or choose another output_dir.",
            )

    def is_due_by_clock(self) -> bool:
        minutes = self._session.options.save_every_minutes
        return minutes is not None and time.monotonic() - self._last_attempt >= 60 * minutes

    def bytes_written(self) -> int:
        """Grows while a long save is making progress."""
        save = self._writing
        with contextlib.suppress(OSError):
            if save is not None or self._commit is not None:
                places = [self._storage.staging, *([self._storage.path / save.name] if save else [])]
                return sum(sum(sizes(place).values()) for place in places)
        return 0

    def save_now(self) -> None:
        """A save that stock wouldn't make, which therefore has no say in the choice of the best model."""
        trainer = self._trainer
        with assigned(self, "_scheduled", False):
            self._adapter.call(Hook.SAVE_CHECKPOINT, trial=self._session.trial, metrics=None)
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def on_save(
        self, on_save: Original, args: object, state: TrainerState, control: TrainerControl, **kw: object
    ) -> object:
        if self._attempted_step != state.global_step:
            raise self._adapter.lost(Hook.SAVE_CHECKPOINT, "was not called for a save that the callbacks were told of")
        if self.last_step == state.global_step:
            return on_save(args, state, control, **kw)
        control.should_save = False  # There is no folder to tell the callbacks about.
        return control

    def save(self, save_checkpoint: Original, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """Outside any override, so that one which never calls ``super()`` is committed and checked all the same."""
        state, call, started = self._trainer.state, Call("_save_checkpoint", args, kwargs), time.monotonic()
        self.join()
        self._session.deliver()  # While the last checkpoint can't have been rotated away yet.
        self._attempted_step = state.global_step
        if name := self._ranks.first(weights.first_non_finite(weights.trainable(self._trainer.model))):
            self._refusal = f"{name} is not finite, and was not saved."
            return
        if (metrics := call.values.get("metrics")) and not self.best.can_rank(metrics):
            call = call.changed("metrics", None)
        save = self.uncommitted or _Save(f"checkpoint-{state.global_step}", state.global_step, self._scheduled)
        self.uncommitted = None
        try:
            with assigned(self, "_writing", save):
                self._together(lambda: self._begin(save))
                self._together(lambda: self._write(save, lambda: call.to(save_checkpoint)))
            save.is_published = True
        except _SaveFailed as failure:
            save.is_published = False
            self._fail(save.name, str(failure), time.monotonic() - started)
        finally:  # An override's own bug after super() is no reason to lose the checkpoint.
            self._last_attempt = time.monotonic()
            if save.is_published:
                save.seconds, self.uncommitted, self.last_step = time.monotonic() - started, save, save.step
                self.best.last_scheduled = save.step if save.scheduled else self.best.last_scheduled
            else:
                self._forget_best(save.step)
                if self._ranks.is_owner:
                    self._storage.abandon(save.name)

    def _forget_best(self, unsaved_step: int) -> None:
        if unsaved_step != self._committed_step:  # Or the earlier save of that step still stands.
            self.best.forget(unsaved_step)

    def _together(self, work: Callable[[], object]) -> None:
        reason = None
        try:
            work()
        except WRITE_ERRORS as error:
            where = f"rank {self._ranks.rank}: " if self._ranks.size > 1 else ""
            reason = f"{where}{type(error).__name__}: {error}"
        if reason := self._ranks.first(reason):
            raise _SaveFailed(reason)

    def _begin(self, save: _Save) -> None:
        if not self._ranks.is_owner or save.is_published:
            return
        is_anothers = (path := self._storage.path / save.name).exists() and not self.lineage.wrote(path)
        self.lineage.ignores = [name for name in self.lineage.ignores if name != save.name]
        if is_anothers:
            moved_to = self._storage.set_aside(save.name, "earlier")
            message = f"{save.name} of an earlier run was in the way, and is now in {moved_to}. Delete it if unneeded."
            self._events.report("moved_aside", message, checkpoint=save.name, moved_to=str(moved_to))
            self._status.write(run=self.lineage.as_json())
        self._storage.begin(save.name)

    def _write(self, save: _Save, save_checkpoint: Callable[[], object]) -> None:
        trainer = self._trainer
        try:
            with self._engine.saving():
                save_checkpoint()
        finally:  # Afterwards, when FSDP has sharded its parameters again.
            save.proof = {
                "weights": weights.probe(trainer.model) if self._engine.shows_weights else {},
                "optimizer_states": len(innermost(trainer.optimizer).state),
                "scaler": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
            }
        folder = (self._storage.staging if save.jobs else self._storage.path) / save.name
        if self._ranks.is_owner and not save.jobs:
            self._check(folder)
        if self._ranks.is_owner and not self._engine.is_sharded and folder.is_dir():
            self._session.weights.save_extras(trainer.model, folder)

    def _check(self, folder: Path) -> None:
        index = self._session.weights
        if problem := checks.problem_with(self._session, folder):
            raise RuntimeError(problem)
        if left_out := index.beyond_adapter and index.unsaved_by_peft(folder):
            self._events.once(
                "unsaved_weights",
                f"{len(left_out)} trainable tensors, among them {left_out[0]}, are no part of the adapter, so a saved "
                "adapter lacks what they learn. Name their modules in the PEFT config's modules_to_save.",
            )

    def stage(self, write_checkpoint: Callable[[], None]) -> None:
        """Inside any override, which so finds ``checkpoint-N`` in place when ``super()`` returns."""
        save, staging = self._writing, self._storage.staging
        if save is None:
            return write_checkpoint()

        def write() -> None:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._engine.write_errors_postponed(WRITE_ERRORS))
                stack.enter_context(self._adapter.attach(Hook.OUTPUT_DIR, lambda *_, **__: str(staging)))
                stack.enter_context(self._adapter.attach(Hook.PUSH, ignore))
                stack.enter_context(self.best.corrected(save.name, save.scheduled))
                if self._snapshot is not None and self._ranks.is_owner and self._may_defer(self._snapshot):
                    stack.enter_context(self._snapshot.deferring(staging / save.name, save.jobs))
                write_checkpoint()

        self._adapter.fired.discard(Hook.OUTPUT_DIR)
        self._together(write)
        if Hook.OUTPUT_DIR not in self._adapter.fired:
            raise self._adapter.lost(Hook.OUTPUT_DIR, "was not asked where to write a checkpoint")
        self._together(lambda: self._storage.publish(save.name) if self._ranks.is_owner and not save.jobs else None)
        save.is_published = True

    def _may_defer(self, snapshot: Snapshot) -> bool:
        if obstacle := snapshot.obstacle(self.estimate()):
            self._events.once("background_save", f"Checkpoints are written in the foreground, because {obstacle}.")
        return obstacle is None

    def commit(self, point: ResumePoint, rotate: bool) -> None:
        """Commit in the background. Called after ``on_save``, so that what callbacks add or draw is included."""
        save, self.uncommitted = self.uncommitted, None
        if save is None:
            return
        trainer, ranks, started = self._trainer, self._ranks, time.monotonic()
        path, buffer = self._storage.path / save.name, io.BytesIO()
        for guard in self._session.guards:
            guard.before_commit(point)
        added = {"format_version": FORMAT_VERSION, "last_scheduled": self.best.last_scheduled, **save.proof}
        torch.save({**point, **added}, buffer)
        notes = ranks.gather((buffer.getvalue(), ranks.is_owner and not save.jobs and not path.is_dir()))
        if any(is_gone for _, is_gone in notes):
            self._events.once("no_checkpoint", "A callback or override took a checkpoint away; it can't be verified.")
            if ranks.is_owner:
                self._storage.abandon(save.name)
            return
        best, spared, self._best_at_commit = self.best.name, self.best.spared(), self.best.current()
        limit, seconds = trainer.args.save_total_limit, save.seconds + time.monotonic() - started

        def prepare() -> None:
            if save.jobs:
                while save.jobs:
                    save.jobs.pop(0)()
                self._check(self._storage.staging / save.name)
                self._storage.publish(save.name)
            for rank in ranks.disk_peers:
                (path / manifest.resume_file(rank)).write_bytes(notes[rank][0])

        def conclude(committed: bool) -> None:
            if not committed:
                return self._storage.abandon(save.name)
            self._storage.conclude(save.name)
            self._status.write(last_checkpoint=save.name, best_checkpoint=best)
            message = f"{save.name} is committed."
            self._events.report("saved", message, logging.INFO, checkpoint=save.name, seconds=seconds, step=save.step)
            if rotate:
                self.lineage.rotate(self._storage, limit, spared)

        self._commits += 1
        content: Manifest = {
            "id": uuid.uuid5(uuid.UUID(ranks.token), str(self._commits)).hex,
            "step": save.step,
            "time": time.time(),
            "weights_finite": True,
            "run": self.lineage.as_json(),
            "settings": self._settings,
        }
        self._commit = CommitThread(self._session, save.name, content, self._commits, prepare, conclude)
        self._commit.start()
        if trainer.args.push_to_hub:
            self.join()
            if self.last_step == save.step:
                self._adapter.push(path)

    def join(self) -> None:
        if (commit := self._commit) is None:
            return
        commit.join()
        self._commit = None
        if commit.error is not None and not isinstance(commit.error, WRITE_ERRORS):
            raise commit.error
        # This also keeps the store's host from leaving while another rank's thread still reads the outcome.
        if (failure := self._ranks.first(commit.failure)) is None:
            self._failures, self._committed_step, self.best.committed = 0, self.last_step, self._best_at_commit
            self._events.notices.append(("on_checkpoint_committed", "checkpoint", str(commit.path)))
            if commit.error is not None:
                self._events.once(
                    "rotation", f"Old checkpoints can't be removed ({commit.error}). Remove them by hand."
                )
            return
        self._forget_best(step_of(commit.path.name) or 0)
        self.last_step, self.best.last_scheduled = self._committed_step, None
        self._fail(commit.path.name, failure, 0.0)

    def abandon(self, seconds: float | None) -> None:
        """Give a commit that long, and leave it: the ranks that it waits for may be gone."""
        if self._commit is not None:
            self._commit.join(seconds)
            self._commit.cancelled.set()

    def _fail(self, name: str, reason: str, seconds: float) -> None:
        self._failures, self._failure = self._failures + 1, reason
        self._events.report(
            "save_failed",
            f"{name} was not saved: {reason}. Nothing of it is left, and the earlier checkpoints stand. Check the "
            f"space and rights in {self._storage.path}: {MAX_FAILED_SAVES} failures in a row stop the run.",
            seconds=seconds,
        )
        if self._failures == MAX_FAILED_SAVES:
            raise self.error(f"{MAX_FAILED_SAVES} saves in a row failed")

    def error(self, what: str) -> CheckpointError:
        kept = f"checkpoint-{self._committed_step} is intact" if self._committed_step else "there is no checkpoint"
        return agreed(CheckpointError(f"{what} ({self._failure}), and {kept}. Fix that, then run again to resume."))
