"""Verifies and commits saves, keeps the last completed step ready to be saved, and makes a resume exact."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..checkpoints import lock, own_base, rates, settings, sharing, verify, weights
from ..checkpoints.choose import Choice, Chooser
from ..checkpoints.examiner import Examiner
from ..checkpoints.fetch import Fetcher, url_for_trial
from ..checkpoints.manifest import has_checksums
from ..checkpoints.resume import Resume
from ..checkpoints.resume_tracker import ResumeTracker
from ..checkpoints.save import Saver
from ..checkpoints.upload import Uploader
from ..checkpoints.weight_loader import WeightLoader
from ..compat.hooks import Handler, Hook, Original
from ..engines.tensors import steps_on_its_gradient
from ..errors import CheckpointError
from ..formats import MANIFEST_FILE, OWN_FOLDER, Dealt, ResumePoint, Settings
from ..phase import Phase
from ..session import Session
from ..step.pieces import updates_in_backward
from ..step.runner import Skip, StepStats
from ..storage import renames_folders, storage_at
from .base import Boundary, Guard
from .replay import Replay
from .steps import Steps


class Checkpoints(Guard):
    """Says when to save and commit. The ``checkpoints`` package knows how."""

    name = "checkpoints"
    # Set as the run gets that far: in choose_start, in before_train, and at the first boundary.
    examiner: Examiner
    chooser: Chooser
    choice: Choice
    settings: Settings
    weight_loader: WeightLoader
    saver: Saver
    _tracker: ResumeTracker
    _boundary: Boundary

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._held = contextlib.ExitStack()
        self._no_clean_up = contextlib.ExitStack()  # While it is open, upstream's last rotation deletes nothing.
        self._fetcher: Fetcher | None = None
        self._uploader: Uploader | None = None
        self._stats: StepStats | None = None
        self._learned: Sequence[torch.Tensor] = ()
        self._weights_version = 0
        self._builds_optimizer = False
        self.dealt: Dealt | None = None  # Set before the settings are described, if the ranks have changed.

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        session = self.session
        refusal = None
        renames = True
        with self._held, self._no_clean_up:
            try:
                if session.ranks.is_owner:
                    refusal = self._held.enter_context(lock.exclusive(session.storage.path))
                    renames = bool(refusal) or renames_folders(session.storage.path)
            except OSError as error:
                refusal = f"{session.storage.path} can't be written to ({error}). Choose another output_dir."
            if refusal := session.ranks.first(refusal):
                raise CheckpointError(refusal)
            session.storage = storage_at(session.storage.path, session.ranks.gather(renames)[session.ranks.owner])
            self._held.enter_context(session.engine.unpickling())
            if url := session.options.checkpoint_mirror:  # Before the status is read, which may come from there.
                self._fetcher = self._connect_to_mirror(url)
            yield

    def _connect_to_mirror(self, url: str) -> Fetcher:
        session = self.session
        if session.trial is not None:
            url = url_for_trial(url, session.storage.path.name)
        is_quiet = self.trainer.args.disable_tqdm
        fetcher = Fetcher(url, session.storage, session.ranks, self.events, is_quiet=is_quiet)
        self._held.callback(fetcher.close)
        fetcher.connect(Path(self.trainer.args.output_dir), bool(session.start), session.options.hang_timeout)
        return fetcher

    def choose_start(self, request: bool | str) -> bool | str:
        session = self.session
        self.examiner = Examiner(self.trainer, session.ranks, self.events, session.tick)
        previous = session.status.previous
        self.chooser = Chooser(session.storage, session.ranks, self.events, self.examiner, self._fetcher, previous)
        self.choice = self.chooser.choose(request)
        if self.choice.path:
            self.findings.resume((self.choice.manifest or {}).get("cures"))
        return str(self.choice.path or "")

    def before_train(self) -> None:
        session = self.session
        path = self.choice.path
        replay = session.guard(Replay)
        session.index_weights()
        self._builds_optimizer = rates.given_optimizer(self.trainer) is None
        now = settings.describe(self.trainer, session.engine.name, session.task.token_columns)
        if path:
            settings.keep_edition((self.choice.manifest or {}).get("settings", {}), now)
        now |= {"dealt": self.dealt} if self.dealt else {}
        self.settings = now
        if path:  # The best checkpoint, or a rollback's, may be of other ranks than the one that is resumed.
            scratch = session.storage.path / OWN_FOLDER / "universal"
            resharding = session.engine.resharding(self._ranks_that_wrote, scratch, session.ranks, session.tick)
            self._held.enter_context(resharding)
        self.weight_loader = WeightLoader(session.engine, self.events, lambda: session.weights)
        resume = self._resume_from(path, now) if path else None
        if self._fetcher:
            self._uploader = Uploader(self._fetcher, session.storage.path, session.ranks, self.events, session.status)
            self._held.callback(self._uploader.close)
        is_here = path is not None and path.resolve().parent == session.storage.path.resolve()
        kept_step = resume.step if resume and is_here else None
        self.saver = Saver(session, self.choice.lineage, now, kept_step, self._uploader)
        self._tracker = ResumeTracker(session, self.saver, resume, lambda: replay is not None and replay.is_needed())
        self._held.callback(self._tracker.close)
        if session.engine.is_sharded and self.saver.keeps_checkpoints:
            sharing.require_shared_disk(session.ranks, session.storage.path, session.tick)
        self.saver.writer.point_while_saving = self._point_while_saving
        if self.choice.manifest and not has_checksums(self.choice.manifest):
            self.saver.last_step = None  # So that it is saved again if the run ends there.

    def _ranks_that_wrote(self, checkpoint: Path) -> int:
        """A node's part of stock's checkpoint doesn't show how many other nodes there were."""
        is_unknown = self.trainer.args.save_on_each_node and not (checkpoint / MANIFEST_FILE).exists()
        return self.session.ranks.size if is_unknown else verify.ranks_that_wrote(checkpoint)

    def forget_dealt(self) -> None:
        """Leave the rows to stock's loader after all."""
        self.dealt = None
        del self.settings["dealt"]

    def _resume_from(self, path: Path, now: Settings) -> Resume:
        session = self.session
        resume = Resume(
            path,
            self.choice.manifest,
            now,
            engine=session.engine,
            weight_loader=self.weight_loader,
            ranks=session.ranks,
            events=self.events,
            findings=self.findings,
            is_rolling_back=lambda: session.phase is Phase.ROLLBACK,
        )
        resume.compare_settings(session.storage.path)
        return resume

    def _point_while_saving(self, scheduled: bool) -> ResumePoint:
        """The point for a save's first resume files, which stand if the save is cut short.

        An epoch's end is then done again as a whole. At a step's end, the save and ``on_save`` are pending.
        """
        if self.session.phase is Phase.BOUNDARY and not self._boundary.ends_epoch:
            return self._tracker.with_digests(self._tracker.point_now(["should_save"] if scheduled else []))
        return self._tracker.point_to_save()

    def hooks(self) -> dict[Hook, Handler]:
        return self._tracker.hooks() | {
            Hook.SAVE_CHECKPOINT: self._save,
            Hook.ON_SAVE: self.saver.on_save,
            Hook.LOAD_BEST: lambda load: self.weight_loader.load_best(self.examiner, load),
        }

    def on_start(self) -> None:
        if not self.choice.path:
            self.session.status.write(run=self.saver.lineage.as_json())
        if self._uploader:
            self._uploader.start()

    def on_train_begin(self) -> None:
        if self._builds_optimizer:
            rates.note_built(self.trainer.optimizer)
        if base_name := self.saver.writer.base_name:
            own_base.require_no_clash(base_name, self.trainer)
        self.saver.warn_if_no_room()
        self._tracker.train_begins()
        if self.choice.path:  # Only now, or later launches would follow a checkpoint that was refused.
            self.session.status.write(run=self.saver.lineage.as_json())
            if self._uploader and self.saver.last_step:  # The last attempt may have died before its upload.
                is_own = self.saver.lineage.wrote(self.choice.path)  # Or the limit would apply to another run's.
                limit = self.trainer.args.save_total_limit if is_own and self._may_rotate() else None
                self._uploader.offer(0, self.choice.path.name, self.saver.best.protected(), limit)
        self._learned = list(weights.trainable(self.trainer.model).values())
        self._weights_version = self._count_changes()

    def on_epoch_begin(self) -> None:
        self._no_clean_up.close()
        self._tracker.epoch_begins()

    @property
    def batches_trained(self) -> int:
        """In the present epoch."""
        return self._tracker.loader.position()["trained"]

    def on_micro_batch(self) -> None:
        self._tracker.loader.count_trained()

    def flags(self) -> dict[str, bool]:
        return {"clock": self.saver.is_due_by_clock(), "committing": self.saver.is_committing}

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        self._stats = stats

    def on_step_end(self) -> None:
        self._tracker.take_point()
        self._weights_version = self._count_changes()

    def _save(self, save_checkpoint: Original, /, *args: object, **kwargs: object) -> None:
        self.saver.save(save_checkpoint, args, kwargs)
        if self.session.phase not in (Phase.BOUNDARY, Phase.ENDING):  # A callback asked for it.
            self.commit()

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        self._boundary = boundary
        if boundary.ends_epoch:
            self.fill_point()
        if boundary.logs:
            self._tracker.note_pending_log(boundary.call)

    def after_log_save_evaluate(self, boundary: Boundary) -> None:
        """Save by the clock, and at the end, which old stacks don't, so that running again trains nothing twice."""
        stats = self._stats
        self._stats = None
        saver = self.saver
        ends = self._ends_run(boundary) and saver.keeps_checkpoints
        if ends or (stats and not stats.flags["committing"] and saver.uncommitted is None):
            saver.join()
        if saver.last_step != self.trainer.state.global_step > 0 and (ends or (stats and stats.flags["clock"])):
            saver.save_now()

    def on_boundary_end(self, boundary: Boundary) -> None:
        if boundary.is_busy or boundary.ends_epoch or self.saver.uncommitted:
            self.take_point(boundary)
        self.commit()
        if self._ends_run(boundary):
            self.saver.join()
            if self.saver.keeps_checkpoints and self.saver.last_step != self.trainer.state.global_step > 0:
                raise self.saver.error("The last save failed")
            # Upstream's own clean-up would delete every checkpoint but the best, other runs' included.
            self._no_clean_up.enter_context(self.adapter.assign(Hook.SAVE_LIMIT, None))

    def _ends_run(self, boundary: Boundary) -> bool:
        is_last_epoch = self._tracker.loader.epoch + 1 >= self.trainer.state.num_train_epochs
        return boundary.ends_epoch and (self.trainer.control.should_training_stop or is_last_epoch)

    def on_train_end(self) -> None:
        self._no_clean_up.close()
        if not self.choice.path and not self.saver.keeps_checkpoints:  # A trial run leaves the folder to its last run.
            self.session.status.write(run=self.session.status.previous.get("run"))

    def before_exit(self, interrupted: bool) -> None:
        if self._uploader:
            self._uploader.finish(is_hurried=interrupted)
            with contextlib.suppress(OSError):  # The commit has said so.
                self.saver.rotate()  # An upload may have kept one beyond the limit.

    def take_point(self, boundary: Boundary) -> None:
        if boundary.ends_epoch:
            self._tracker.take_epoch_point()
        else:
            self._tracker.take_point(is_complete=True)
        self._weights_version = self._count_changes()

    def give_up_after(self, step: int) -> None:
        """Record a rollback to that step, so that no launch takes a later checkpoint from the mirror or a disk."""
        self.saver.lineage.rollbacks.append(step)
        self.session.status.write(run=self.saver.lineage.as_json())
        if self._uploader:
            self._uploader.send_status(self.session.tick)

    def fill_point(self) -> None:
        """Call it before a guard that isn't restless changes its state out of turn."""
        self._tracker.fill_point()

    def mark_boundary_pending(self) -> None:
        self._tracker.mark_boundary_pending()

    def commit(self) -> None:
        if self.saver.uncommitted is not None:
            self.saver.commit(self._tracker.point_to_save(), rotate=self._may_rotate())

    def _may_rotate(self) -> bool:
        """While steps are being skipped, the older checkpoints may be the only sound ones."""
        steps = self.session.guard(Steps)
        return not (steps and steps.streak)

    def _count_changes(self) -> int:
        return sum(map(operator.attrgetter("_version"), self._learned))

    def why_weights_are_mixed(self) -> str | None:
        """Why the weights are no longer the last step's. Some optimizers update each as soon as it has a gradient."""
        if not self.session.runner.window or self.session.engine.is_sharded:
            return None
        in_backward = updates_in_backward(self.trainer) or any(map(steps_on_its_gradient, self._learned))
        changed = self._count_changes() != self._weights_version
        return "the weights had begun to change in the next" if in_backward or changed else None

    def save_last_step(self, failed_in: Phase) -> None:
        """Collective. Save the last completed step as the run ends. A resume does again what came after it."""
        saver = self.saver
        if saver.uncommitted is None:
            saver.join()
            if not self._tracker.go_back_to_point():
                return
        elif failed_in is Phase.BOUNDARY:
            self.take_point(self._boundary)
        in_mid_step = saver.uncommitted is None and any(self.session.ranks.gather(bool(self.session.runner.window)))
        if missed := self.session.ranks.first(self._tracker.missed_callback):
            saver.writer.reason_to_distrust = (
                f"{missed}.on_step_end was never called for that step, since an earlier callback raised"
            )
        try:
            if saver.uncommitted is None:
                saver.save_now()
        finally:  # A callback that fails in on_save must not cost the checkpoint.
            if in_mid_step and saver.writer.holds_own_state(saver.uncommitted):
                saver.writer.reason_to_distrust = (
                    "it was saved in the middle of the next step, with state of your own that may be ahead"
                )
            save = saver.uncommitted
            self.commit()
            saver.join()
            reason = saver.writer.reason_to_distrust
            if save and reason and saver.kept_step == save.step and self.session.ranks.is_owner:
                moved_to = self.session.storage.set_aside(save.name)  # Or get_last_checkpoint() would name it.
                message = (
                    f"{save.name} is kept in {moved_to}, and a resume passes it over, because {reason}. "
                    "State that is given to register_state is saved as of the last step."
                )
                self.events.report("doubtful_save", message)
