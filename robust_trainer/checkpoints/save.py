"""A save, from start to commit: stock's own code fills a staging folder, and every rank agrees on the outcome."""

import contextlib
import logging
import math
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from torch.distributed.checkpoint.api import CheckpointException
from transformers import TrainerControl, TrainerState

from ..compat.attacher import assigned
from ..compat.hooks import Hook, Original, ignore
from ..compat.overrides import Call, overrides
from ..engines.tensors import innermost
from ..errors import CheckpointError
from ..formats import Manifest, Part, ResumePoint, Settings
from ..phase import Phase
from ..ranks import agreed
from ..storage.base import step_of
from ..storage.files import sizes
from . import checks, describe, weights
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
    is_cut_short: bool = False  # An override or an on_save callback raised.
    staged_files: set[str] | None = None  # None if the save didn't go through stage().
    first_point: ResumePoint | None = None
    jobs: list[Callable[[], object]] = field(default_factory=list)
    proof: ResumePoint = field(default_factory=ResumePoint)


class Saver:
    """``last_step`` is the newest step that is saved here, or on its way. ``kept_step`` is the newest that stands."""

    point_while_saving: Callable[[bool], ResumePoint]  # Takes whether stock would have made this save.
    doubt: str | None = None

    def __init__(self, session: "Session", lineage: Lineage, settings: Settings, kept_step: int | None) -> None:
        self._session, self._trainer, self._adapter = session, session.trainer, session.adapter
        self._ranks, self._events, self._status = session.ranks, session.events, session.status
        self._storage, self._engine, self._settings = session.storage, session.engine, settings
        self._snapshot = Snapshot(self._engine) if session.options.background_save else None
        self._scheduled = True
        self._writing: _Save | None = None
        self._commit: CommitThread | None = None
        self._commits = self._failures = 0
        self._failure = self._refusal = ""
        self.kept_step = self.last_step = kept_step
        self._attempted_step = -1
        self._last_attempt = time.monotonic()
        self._best_at_commit: Part = {}
        self.lineage, self.best = lineage, Best(self._adapter, self._storage)
        self.uncommitted: _Save | None = None

    @property
    def keeps_checkpoints(self) -> bool:
        return self._trainer.args.save_strategy != "no" or (self.last_step or self.kept_step) is not None

    @property
    def is_committing(self) -> bool:
        return self._commit is not None and self._commit.is_alive()

    def take_refusal(self) -> str:
        """Why the last save was not even begun, if it wasn't."""
        refusal, self._refusal = self._refusal, ""
        return refusal

    def start_over(self, step: int) -> None:
        """Later checkpoints now belong to an earlier run."""
        self.join()
        later = [name for name in self._storage.names() if (step_of(name) or 0) > step]
        self.lineage.branch(self._ranks.gather(later)[0])
        self.lineage.id = self._ranks.gather(self.lineage.id)[0]
        self.uncommitted, self.last_step, self.kept_step = None, None, step or None
        self._status.write(run=self.lineage.as_json())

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
        was_attempted = self._attempted_step == state.global_step
        if not was_attempted and control.should_save and self._session.phase is Phase.BOUNDARY:
            raise self._adapter.lost(Hook.SAVE_CHECKPOINT, "was not called for a save that the callbacks were told of")
        if self.last_step == state.global_step or not was_attempted:  # The user's code may call it too.
            try:
                return on_save(args, state, control, **kw)
            except BaseException:
                if self.uncommitted:
                    self.uncommitted.is_cut_short = True
                raise
        control.should_save = False  # There is no folder to tell the callbacks about.
        return control

    def save(self, save_checkpoint: Original, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """Outside any override, so that one which never calls ``super()`` is committed and checked all the same."""
        state, call, started = self._trainer.state, Call("_save_checkpoint", args, kwargs), time.monotonic()
        self.join()
        self._session.deliver()  # While the last checkpoint can't have been rotated away yet.
        self._attempted_step = state.global_step
        if name := self._ranks.first(weights.first_non_finite(weights.trainable(self._trainer.model))):
            self._refusal = self._failure = f"{name} is not finite, and was not saved."
            if not self._session.options.enabled("steps"):  # That guard would stop the run.
                self._events.report("save_failed", f"At step {state.global_step}, {self._refusal}", seconds=0.0)
            return
        if (metrics := call.values.get("metrics")) and not self.best.can_rank(metrics):
            call = call.changed("metrics", None)
        save = self.uncommitted or _Save(f"checkpoint-{state.global_step}", state.global_step, self._scheduled)
        self.uncommitted, save.staged_files, save.is_cut_short = None, None, True
        try:
            with assigned(self, "_writing", save):
                self._together(lambda: self._begin(save))
                self._write(save, lambda: call.to(save_checkpoint))
            save.is_published, save.is_cut_short = True, False
        except _SaveFailed as failure:
            save.is_published = False
            self._fail(save.name, str(failure), time.monotonic() - started)
        finally:  # An override's own error after super() is no reason to lose the checkpoint.
            self._last_attempt = time.monotonic()
            if save.is_published:
                save.seconds, self.uncommitted, self.last_step = time.monotonic() - started, save, save.step
                self.best.last_scheduled = save.step if save.scheduled else self.best.last_scheduled
            else:
                self._forget_best(save.step)
                if self._ranks.is_owner:
                    self._storage.abandon(save.name)

    def _forget_best(self, unsaved_step: int) -> None:
        if unsaved_step != self.kept_step:  # Or the earlier save of that step still stands.
            self.best.forget(unsaved_step)

    def _together(self, work: Callable[[], object], is_users_error: Callable[[], bool] = bool) -> None:
        reason = None
        try:
            work()
        except WRITE_ERRORS as error:
            if is_users_error():
                raise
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
        folder = self._storage.path / save.name
        with self._engine.saving():
            self._together(save_checkpoint, is_users_error=lambda: save.staged_files is not None)
        self._together(lambda: self._check(folder) if self._ranks.is_owner and not save.jobs else None)
        if save.staged_files is None or (overrides(self._trainer, "_save_checkpoint") and not save.jobs):
            self._describe(save, folder)

    def _describe(self, save: _Save, folder: Path) -> None:
        """Afterwards the folder can be resumed, once any writes that were put off are done."""
        trainer = self._trainer
        save.proof = {  # Not before the write, in which FSDP shards its parameters again.
            "weights": weights.probe(trainer.model) if self._engine.shows_weights else {},
            "optimizer_states": len(innermost(trainer.optimizer).state),
            "scaler": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
        }
        save.first_point = self.point_while_saving(save.scheduled)
        files = {} if self._ranks.first(bool(save.jobs)) else self._resume_files(save, save.first_point)

        def write() -> None:
            if not self._engine.is_sharded:
                self._session.weights.save_extras(trainer.model, folder)
            if files:
                describe.write_resume_files(folder, files)
                describe.write_first_manifest(folder, self._manifest(save))

        self._together(lambda: write() if self._ranks.is_owner and folder.is_dir() else None)

    def _resume_files(self, save: _Save, point: ResumePoint) -> dict[str, bytes]:
        point = {**point, **save.proof, "last_scheduled": self.best.last_scheduled}
        return describe.gather_resume_files(self._session, point)

    def _manifest(self, save: _Save) -> Manifest:
        return {
            "id": uuid.uuid5(uuid.UUID(self._ranks.token), str(self._commits + 1)).hex,
            "step": save.step,
            "time": time.time(),
            "weights_finite": True,
            "run": self.lineage.as_json(),
            "settings": self._settings,
            **({"doubt": self.doubt} if self.doubt else {}),
        }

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
        self._describe(save, staging / save.name)
        files = set(sizes(staging / save.name)) if self._ranks.is_owner else set()
        self._together(lambda: self._storage.publish(save.name) if self._ranks.is_owner and not save.jobs else None)
        save.is_published, save.staged_files = True, files

    def _may_defer(self, snapshot: Snapshot) -> bool:
        if obstacle := snapshot.obstacle(self.estimate()):
            self._events.once("background_save", f"Checkpoints are written in the foreground, because {obstacle}.")
        return obstacle is None

    def holds_own_state(self) -> bool:
        """Whether the user's code may have saved something of its own, which we can't set back to the last step."""
        save, callbacks = self.uncommitted, self._trainer.callback_handler.callbacks
        if save is None:
            return False
        is_here = self._ranks.is_owner and not save.jobs
        added = save.staged_files is None or (
            is_here and set(sizes(self._storage.path / save.name)) - save.staged_files
        )
        writers = overrides(self._trainer, "save_model", "_save", "_save_optimizer_and_scheduler", "_save_rng_state")
        return any(self._ranks.gather(bool(added or writers or any(overrides(one, "state") for one in callbacks))))

    def commit(self, point: ResumePoint, rotate: bool) -> None:
        """Commit in the background. Called after ``on_save``, so that what callbacks add or draw is included."""
        save, self.uncommitted = self.uncommitted, None
        if save is None:
            return
        trainer, ranks, started = self._trainer, self._ranks, time.monotonic()
        path, content = self._storage.path / save.name, self._manifest(save)
        if save.is_cut_short:  # The resume then does the save again, and its callbacks.
            point, content["unsettled"] = save.first_point or point, True
        files, is_trusted = self._resume_files(save, point), not self.doubt
        if any(ranks.gather(ranks.is_owner and not save.jobs and not path.is_dir())):
            self._events.once("no_checkpoint", "A callback or override took a checkpoint away; it can't be verified.")
            if ranks.is_owner:
                self._storage.abandon(save.name)
            return
        best, spared, self._best_at_commit = self.best.name, self.best.spared(), self.best.current()
        limit, seconds = trainer.args.save_total_limit, save.seconds + time.monotonic() - started

        def prepare() -> None:
            if not save.jobs:
                return describe.write_resume_files(path, files)
            while save.jobs:
                save.jobs.pop(0)()
            self._check(staged := self._storage.staging / save.name)
            describe.write_resume_files(staged, files)
            describe.write_first_manifest(staged, content)
            self._storage.publish(save.name)

        def conclude(committed: bool) -> None:
            if not committed:
                return self._storage.abandon(save.name)
            self._storage.conclude(save.name)
            if is_trusted:
                self._status.write(last_checkpoint=save.name, best_checkpoint=best)
            message = f"{save.name} is committed."
            self._events.report("saved", message, logging.INFO, checkpoint=save.name, seconds=seconds, step=save.step)
            if rotate and is_trusted and not save.is_cut_short:
                self.lineage.rotate(self._storage, limit, spared)

        self._commits += 1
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
            self._failures, self.kept_step, self.best.committed = 0, self.last_step, self._best_at_commit
            self._events.notices.append(("on_checkpoint_committed", "checkpoint", str(commit.path)))
            if commit.error is not None:
                self._events.once(
                    "rotation", f"Old checkpoints can't be removed ({commit.error}). Remove them by hand."
                )
            return
        self._forget_best(step_of(commit.path.name) or 0)
        self.last_step, self.best.last_scheduled = self.kept_step, None
        self._fail(commit.path.name, failure, 0.0)

    def abandon(self, seconds: float | None) -> None:
        """Give a commit that long, and leave it: the ranks that it waits for may be gone."""
        if self._commit is not None:
            self._commit.join(seconds)
            self._commit.cancelled.set()

    def _fail(self, name: str, reason: str, seconds: float) -> None:
        with contextlib.suppress(OSError):  # torch's own word for a full disk is "unexpected pos".
            if (free := shutil.disk_usage(self._storage.path).free) < self.estimate():
                reason += f"; the disk is full, with {free / 1e9:.2g} GB free"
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
        kept = f"checkpoint-{self.kept_step} is intact" if self.kept_step else "there is no checkpoint"
        return agreed(CheckpointError(f"{what} ({self._failure}), and {kept}. Fix that, then run again to resume."))
