"""Runs the saves of one ``train()``: each is written, then committed in the background, and failures are counted."""

import contextlib
import logging
import math
import shutil
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from transformers import TrainerControl, TrainerState

from ..compat.attacher import assigned
from ..compat.hooks import Hook, Original
from ..compat.overrides import Call
from ..errors import CheckpointError, agreed
from ..formats import Part, ResumePoint, Settings
from ..phase import Phase
from ..storage.base import step_of
from ..storage.files import sizes
from . import manifest, resume_files, weights
from .best import Best
from .commit import CommitThread
from .lineage import Lineage
from .upload import Uploader
from .write import Save, SaveFailed, Writer
from .write_errors import has_a_write_errors_class

if TYPE_CHECKING:
    from ..session import Session

MAX_FAILED_SAVES = 3


class Saver:
    """Takes each save from its writing to its commit, and stops the run when too many fail.

    ``last_step`` is the newest step that is saved here, or on its way. ``kept_step`` is the newest that stands.
    """

    def __init__(
        self, session: "Session", lineage: Lineage, settings: Settings, kept_step: int | None, uploader: Uploader | None
    ) -> None:
        self._session = session
        self._trainer = session.trainer
        self._adapter = session.adapter
        self._ranks = session.ranks
        self._events = session.events
        self._status = session.status
        self._storage = session.storage
        self._uploader = uploader
        self._rotate: Callable[[], None] | None = None  # As of the last commit that allowed it.
        self._scheduled = True
        self._commit: CommitThread | None = None
        self._commits = 0
        self._failures = 0
        self._failure = ""
        self._refusal = ""
        self.kept_step = kept_step
        self.last_step = kept_step
        self._attempted_step = -1
        self._last_attempt = time.monotonic()
        self._best_at_commit: Part = {}
        self.lineage = lineage
        self.best = Best(self._adapter, self._storage)
        self.writer = Writer(session, lineage, settings, self.best)
        self.uncommitted: Save | None = None

    @property
    def keeps_checkpoints(self) -> bool:
        return self._trainer.args.save_strategy != "no" or (self.last_step or self.kept_step) is not None

    @property
    def is_committing(self) -> bool:
        return self._commit is not None and self._commit.is_alive()

    def take_refusal(self) -> str:
        """Why the last save was not even begun, if it wasn't."""
        refusal = self._refusal
        self._refusal = ""
        return refusal

    def start_over(self, step: int) -> None:
        """Collective. Go on from this step as a new run, so that later checkpoints belong to an earlier one."""
        self.join()
        later = [name for name in self._storage.names() if (step_of(name) or 0) > step]
        self.lineage.branch(self._storage, self._ranks.gather(later)[0])
        origin = (manifest.read_if_sound(self._storage.path / f"checkpoint-{step}") or {}).get("id") if step else None
        self.lineage.id, self.lineage.origin = self._ranks.gather((self.lineage.id, origin or self.lineage.origin))[0]
        self.uncommitted = None
        self.last_step = None
        self.kept_step = step or None
        self._status.write(run=self.lineage.as_json())

    def warn_if_no_room(self) -> None:
        needed = self.writer.estimate()
        free = shutil.disk_usage(self._storage.path).free if self._ranks.is_owner else math.inf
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
        """Measure the current save, which grows while it is making progress."""
        save = self.writer.current
        with contextlib.suppress(OSError):
            if name := save.name if save else self._commit and self._commit.path.name:
                places = {
                    self._storage.staging / name,
                    self._storage.staging / f"tmp-{name}",
                    self._storage.path / name,
                }
                return sum(sum(sizes(place).values()) for place in places)
        return 0

    def save_now(self) -> None:
        """Collective. Make a save that stock wouldn't, which therefore has no say in the choice of the best model."""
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
        """Collective. Write a checkpoint, from outside any override, so that one without ``super()`` is covered too."""
        state = self._trainer.state
        call = Call("_save_checkpoint", args, kwargs)
        started = time.monotonic()
        self.join()
        self._session.deliver()  # While the last checkpoint can't have been rotated away yet.
        self._attempted_step = state.global_step
        if name := self._ranks.first(weights.first_non_finite(weights.trainable(self._trainer.model))):
            self._refusal = f"{name} is not finite, and was not saved."
            self._failure = self._refusal
            if not self._session.options.enabled("steps"):  # That guard would stop the run.
                self._events.report("save_failed", f"At step {state.global_step}, {self._refusal}", seconds=0.0)
            return
        if (metrics := call.get("metrics")) and not self.best.can_rank(metrics):
            call = call.changed("metrics", None)
        step = state.global_step
        is_at_a_stop = self._session.phase is Phase.ENDING
        is_only_to_resume = is_at_a_stop and self._session.options.max_rollbacks > 0
        new = Save(f"checkpoint-{step}", step, self._scheduled, self._commits + 1, is_only_to_resume)
        save = self.uncommitted or new
        self.uncommitted = None
        save.staged_files = None
        save.is_cut_short = True
        try:
            self.writer.write(save, lambda: call.to(save_checkpoint))
            save.is_published = True
            save.is_cut_short = False
        except SaveFailed as failure:
            save.is_published = False
            self._fail(save.name, str(failure), time.monotonic() - started)
        finally:  # An override's own error after super() is no reason to lose the checkpoint.
            self._last_attempt = time.monotonic()
            if save.is_published:
                save.seconds = time.monotonic() - started
                self.uncommitted = save
                self.last_step = save.step
                self.best.last_scheduled = save.step if save.scheduled else self.best.last_scheduled
            else:
                self._forget_best(save.step)
                if self._ranks.is_owner:
                    self._storage.abandon(save.name)

    def _forget_best(self, unsaved_step: int) -> None:
        if unsaved_step != self.kept_step:  # Or the earlier save of that step still stands.
            self.best.forget(unsaved_step)

    def commit(self, point: ResumePoint, rotate: bool) -> None:
        """Collective. Start the commit's thread. It follows ``on_save``, to include what callbacks add or draw."""
        save = self.uncommitted
        self.uncommitted = None
        if save is None:
            return
        trainer = self._trainer
        ranks = self._ranks
        started = time.monotonic()
        path = self._storage.path / save.name
        content = self.writer.manifest(save)
        if save.is_cut_short:  # The resume then does the save again, and its callbacks.
            point = save.first_point or point
            content["unsettled"] = True
        files = self.writer.resume_files(save, point)
        is_trusted = not self.writer.reason_to_distrust
        if any(ranks.gather(ranks.is_owner and not save.jobs and not path.is_dir())):
            self._events.once("no_checkpoint", "A callback or override took a checkpoint away; it can't be verified.")
            if ranks.is_owner:
                self._storage.abandon(save.name)
            return
        best = self.best.name
        protected = self.best.protected()
        self._best_at_commit = self.best.current()
        limit = trainer.args.save_total_limit
        seconds = save.seconds + time.monotonic() - started

        def prepare() -> None:
            if not save.jobs:
                resume_files.write(path, files)
                return
            while save.jobs:
                save.jobs.pop(0)()
            self.writer.check(staged := self._storage.staging / save.name)
            resume_files.write(staged, files)
            resume_files.write_first_manifest(staged, content)
            self._storage.publish(save.name)

        def conclude(committed: bool) -> None:
            if not committed:
                self._storage.abandon(save.name)
                return
            self._storage.conclude(save.name)
            if is_trusted:
                self._status.write(last_checkpoint=save.name, best_checkpoint=best)
            message = f"{save.name} is committed."
            self._events.report("saved", message, logging.INFO, checkpoint=save.name, seconds=seconds, step=save.step)
            is_complete = is_trusted and not save.is_cut_short
            if is_complete and self._uploader:
                self._uploader.offer(save.number, save.name, protected, limit if rotate else None)
            self._rotate = rotate_now if is_complete and rotate else None
            self.rotate()

        def rotate_now() -> None:
            pinned = self._uploader.pinned() if self._uploader else set()
            for name in self.lineage.rotate(self._storage, limit, {*protected, self.writer.base_name}, pinned):
                message = f"{name} was of a run before the last one, and is deleted under save_total_limit."
                self._events.report("superseded", message, logging.INFO)

        self._commits += 1
        self._commit = CommitThread(
            self._storage, ranks, self._session.tick, save.name, content, save.number, prepare, conclude
        )
        self._commit.start()
        if trainer.args.push_to_hub:
            self.join()
            if self.last_step == save.step and is_trusted:
                self._adapter.push(path)

    def rotate(self) -> None:
        if self._rotate is not None:
            self._rotate()

    def join(self) -> None:
        """Collective. Wait for the last commit, and take in its outcome."""
        if (commit := self._commit) is None:
            return
        commit.join()
        self._commit = None
        if commit.error is not None and not has_a_write_errors_class(commit.error):
            raise commit.error
        # This also keeps the store's host from leaving while another rank's thread still reads the outcome.
        if (failure := self._ranks.first(commit.failure)) is None:
            self._failures = 0
            self.kept_step = self.last_step
            self.best.committed = self._best_at_commit
            self._events.notices.append(("on_checkpoint_committed", "checkpoint", str(commit.path)))
            if commit.error is not None:
                self._events.once(
                    "rotation", f"Old checkpoints can't be removed ({commit.error}). Remove them by hand."
                )
            return
        self._forget_best(step_of(commit.path.name) or 0)
        self.last_step = self.kept_step
        self.best.last_scheduled = None
        self._fail(commit.path.name, failure, 0.0)

    def abandon(self, seconds: float | None) -> None:
        """Give a commit that long, and leave it: the ranks that it waits for may be gone."""
        if self._commit is not None:
            self._commit.join(seconds)
            self._commit.cancelled.set()

    def _fail(self, name: str, reason: str, seconds: float) -> None:
        with contextlib.suppress(OSError):  # torch's own word for a full disk is "unexpected pos".
            if (free := shutil.disk_usage(self._storage.path).free) < self.writer.estimate():
                reason += f"; the disk is full, with {free / 1e9:.2g} GB free"
        self._failures += 1
        self._failure = reason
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
