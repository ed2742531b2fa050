"""Writes one save: stock's own code fills a staging folder, and every rank agrees on the outcome."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..compat.attacher import assigned
from ..compat.hooks import Hook, ignore
from ..compat.overrides import overrides
from ..engines.tensors import innermost, unwrapped
from ..formats import Manifest, ResumePoint, Settings
from ..storage.files import sizes
from . import checks, own_base, reloadable, resume_files, resume_point, verify, weights, whole_adapter
from .background import Snapshot
from .base_model import altered_weights
from .best import Best
from .lineage import Lineage
from .write_errors import WRITE_ERRORS, is_write_failure

if TYPE_CHECKING:
    from ..session import Session


class SaveFailed(Exception):
    """Raised on every rank, with the first rank's reason."""


@dataclass
class Save:
    """One save, until its commit begins. ``jobs`` are the writes that ``background_save`` has put off."""

    name: str
    step: int
    scheduled: bool
    number: int  # Counts the commits of one train().
    is_only_to_resume: bool  # An unbroken run would lack it, so it must not change where a rollback goes.
    seconds: float = 0.0
    is_published: bool = False
    is_cut_short: bool = False  # An override or an on_save callback raised.
    staged_files: set[str] | None = None  # None if the save didn't go through stage().
    first_point: ResumePoint | None = None
    jobs: list[Callable[[], object]] = field(default_factory=list)
    probes: ResumePoint = field(default_factory=ResumePoint)  # By which a resume checks its load.


class Writer:
    """Has stock write a checkpoint out of sight, adds our own files, checks it and publishes it."""

    point_while_saving: Callable[[bool], ResumePoint]  # Set by the guard. Takes whether stock would have saved now.

    def __init__(self, session: "Session", lineage: Lineage, settings: Settings, best: Best) -> None:
        self._session = session
        self._trainer = session.trainer
        self._adapter = session.adapter
        self._ranks = session.ranks
        self._events = session.events
        self._status = session.status
        self._storage = session.storage
        self._engine = session.engine
        self._lineage = lineage
        self._settings = settings
        self._best = best
        self._altered = [] if self._engine.is_sharded else altered_weights(unwrapped(self._trainer.model))
        self._snapshot = Snapshot(self._engine) if session.options.background_save else None
        self.base_name = own_base.name_in(self._storage.path, self._trainer)
        self.current: Save | None = None  # The save that is being written.
        self.reason_to_distrust: str | None = None  # Why a resume should pass over what is saved from now on.

    def write(self, save: Save, save_checkpoint: Callable[[], object]) -> None:
        """Collective. Write the save. Raises ``SaveFailed`` on every rank, or an override's own error."""
        with assigned(self, "current", save):
            self._together(lambda: self._begin(save))
            self._write(save, save_checkpoint)

    def estimate(self) -> int:
        return self._session.weights.checkpoint_bytes(self._trainer.args.save_only_model)

    def _together(
        self, work: Callable[[], object], is_users_error: Callable[[BaseException], bool] | None = None
    ) -> None:
        """Collective. Do the work, and raise ``SaveFailed`` on every rank if a write failed on any.

        Work that runs the user's code passes ``is_users_error``. Such an error is raised as it is, on its own rank.
        """
        reason = None
        try:
            work()
        except WRITE_ERRORS as error:
            if (is_users_error and is_users_error(error)) or self._engine.leaves_a_collective(error):
                raise
            where = f"rank {self._ranks.rank}: " if self._ranks.size > 1 else ""
            reason = f"{where}{type(error).__name__}: {error}"
        if reason := self._ranks.first(reason):
            raise SaveFailed(reason)

    def _begin(self, save: Save) -> None:
        if not self._ranks.is_owner or save.is_published:
            return
        if save.name == self.base_name:  # At an epoch's end, by the clock or at a stop.
            raise FileExistsError(own_base.why_it_must_stay(save.name))
        # A folder with no trainer state holds what the script has put there in advance, and joins the checkpoint.
        path = self._storage.path / save.name
        is_anothers = (path / verify.STATE_FILE).exists() and not self._lineage.wrote(path)
        self._lineage.ignores = [name for name in self._lineage.ignores if name != save.name]
        if is_anothers:
            moved_to = self._storage.set_aside(save.name, "earlier")
            message = f"{save.name} of an earlier run was in the way, and is now in {moved_to}. Delete it if unneeded."
            self._events.report("moved_aside", message, checkpoint=save.name, moved_to=str(moved_to))
            self._status.write(run=self._lineage.as_json())
        self._storage.begin(save.name)

    def _write(self, save: Save, save_checkpoint: Callable[[], object]) -> None:
        folder = self._storage.path / save.name

        def is_users_error(error: BaseException) -> bool:
            # Once super() has returned the checkpoint stands, so no later error makes this a failed save.
            return save.staged_files is not None or not is_write_failure(error)

        with self._engine.saving():
            self._together(save_checkpoint, is_users_error)
        self._together(lambda: self.check(folder) if self._ranks.is_owner and not save.jobs else None)
        if save.staged_files is None or (overrides(self._trainer, "_save_checkpoint") and not save.jobs):
            self._describe(save, folder)

    def _describe(self, save: Save, folder: Path) -> None:
        """Collective. Add our own files, with which the folder resumes once any writes that were put off are done."""
        trainer = self._trainer
        save.probes = {  # Not before the write, in which FSDP shards its parameters again.
            "weights": weights.probe(trainer.model) if self._engine.shows_weights else {},
            "optimizer_states": len(innermost(trainer.optimizer).state),
            "scaler": trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict(),
        }
        save.first_point = self.point_while_saving(save.scheduled)
        files = {} if self._ranks.first(bool(save.jobs)) else self.resume_files(save, save.first_point)

        def write() -> None:
            if not self._engine.is_sharded:
                stepped = innermost(trainer.optimizer).state
                self._session.weights.save_extras(trainer.model, stepped, self._altered, folder)
                self._complete_adapter(save, folder)
            else:
                reloadable.complete_shards(trainer, folder)
            if files:
                resume_files.write(folder, files)
                resume_files.write_first_manifest(folder, self.manifest(save))

        self._together(lambda: write() if self._ranks.is_owner and folder.is_dir() else None)

    def _complete_adapter(self, save: Save, folder: Path) -> None:
        def complete() -> None:
            whole_adapter.complete_from_extras(unwrapped(self._trainer.model), folder, self._session.findings)

        if save.jobs:  # One of them writes the adapter's file.
            save.jobs.append(complete)
        else:
            complete()

    def resume_files(self, save: Save, point: ResumePoint) -> dict[str, bytes]:
        """Collective. Complete the point, and return the resume files for this rank's disk."""
        point = {**point, **save.probes, "last_scheduled": self._best.last_scheduled}
        resume_point.make_metrics_loadable(point)
        for guard in self._session.guards:
            guard.before_commit(point)
        return resume_files.gather(self._ranks, point)

    def manifest(self, save: Save) -> Manifest:
        cures = self._session.findings.cures
        return {
            "id": uuid.uuid5(uuid.UUID(self._ranks.token), str(save.number)).hex,
            "step": save.step,
            "time": time.time(),
            "weights_finite": True,
            "run": self._lineage.as_json(),
            "settings": self._settings,
            **({} if cures is None else {"cures": cures}),
            **({"nodes": len(self._ranks.owners)} if len(self._ranks.owners) > 1 else {}),
            **({"only_to_resume": True} if save.is_only_to_resume else {}),
            **({"doubt": self.reason_to_distrust} if self.reason_to_distrust else {}),
        }

    def check(self, folder: Path) -> None:
        index = self._session.weights
        if problem := checks.problem_with(self._trainer, index, folder):
            raise RuntimeError(problem)
        if left_out := index.beyond_adapter and index.unsaved_by_peft(unwrapped(self._trainer.model), folder):
            message = (
                f"{whole_adapter.describe(left_out)} save_model() and `robust-trainer export` include them. "
                "Or name their modules in the PEFT config's modules_to_save."
            )
            # What is left has no adapter file to go into, or was never gathered from the shards.
            self._session.findings.add("unsaved_weights", message, certain=False)
        if problem := checks.unloadable(folder):
            self._session.findings.add("unresumable", problem, certain=False)

    def stage(self, write_checkpoint: Callable[[], None]) -> None:
        """Collective. Write into staging and publish, so that an override finds ``checkpoint-N`` after ``super()``."""
        save = self.current
        staging = self._storage.staging
        if save is None:
            write_checkpoint()
            return

        def write() -> None:
            with contextlib.ExitStack() as stack:
                if self._snapshot is not None and self._engine.is_sharded and self._may_defer(self._snapshot):
                    stack.enter_context(self._engine.saving_in_background(save.jobs))
                stack.enter_context(self._engine.write_errors_postponed(WRITE_ERRORS))
                stack.enter_context(self._adapter.attach(Hook.OUTPUT_DIR, lambda *_, **__: str(staging)))
                stack.enter_context(self._adapter.attach(Hook.PUSH, ignore))
                if staging == self._storage.path:  # There upstream's rotation would see the checkpoints.
                    stack.enter_context(self._adapter.assign(Hook.SAVE_LIMIT, None))
                stack.enter_context(self._best.corrected(save.name, save.scheduled))
                writes_all = self._ranks.is_owner and not self._engine.is_sharded
                if self._snapshot is not None and writes_all and self._may_defer(self._snapshot):
                    stack.enter_context(
                        self._snapshot.deferring(staging / save.name, save.jobs, self._announce_foreground)
                    )
                write_checkpoint()

        self._adapter.fired.discard(Hook.OUTPUT_DIR)
        self._together(write, is_users_error=lambda error: not is_write_failure(error))
        if Hook.OUTPUT_DIR not in self._adapter.fired:
            raise self._adapter.lost(Hook.OUTPUT_DIR, "was not asked where to write a checkpoint")
        self._describe(save, staging / save.name)
        files = set(sizes(staging / save.name)) if self._ranks.is_owner else set()
        self._together(lambda: self._storage.publish(save.name) if self._ranks.is_owner and not save.jobs else None)
        save.is_published = True
        save.staged_files = files

    def _may_defer(self, snapshot: Snapshot) -> bool:
        if self._engine.is_sharded:  # Every rank takes part, and a node's ranks share its memory.
            nodes = max(self._ranks.size // int(os.environ.get("LOCAL_WORLD_SIZE", self._ranks.size)), 1)
            obstacle = self._ranks.first(snapshot.obstacle(self.estimate() // nodes))
        else:
            obstacle = snapshot.obstacle(self.estimate())
        if obstacle:
            self._announce_foreground(obstacle)
        return obstacle is None

    def _announce_foreground(self, obstacle: str) -> None:
        self._events.once("background_save", f"Checkpoints are written in the foreground, because {obstacle}.")

    def holds_own_state(self, save: Save | None) -> bool:
        """Collective. Whether the user's code may have saved state of its own, which we can't set back a step."""
        callbacks = self._trainer.callback_handler.callbacks
        if save is None:
            return False
        is_here = self._ranks.is_owner and not save.jobs
        added = save.staged_files is None or (
            is_here and set(sizes(self._storage.path / save.name)) - save.staged_files
        )
        writers = overrides(self._trainer, "save_model", "_save", "_save_optimizer_and_scheduler", "_save_rng_state")
        has_stateful_callback = any(overrides(callback, "state") for callback in callbacks)
        return any(self._ranks.gather(bool(added or writers or has_stateful_callback)))
