"""Follows upstream's loop, so that the last completed step can be saved at any moment and re-entered later."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from transformers import TrainerState

from .. import randomness
from ..compat import loop, versions
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import Call, overrides
from ..formats import ResumePoint
from . import resume_point, state_journal
from .loader import ResumableLoader, length_of, packed
from .resume import Resume
from .resume_point import early_stoppers
from .save import Saver
from .state_journal import StateJournal
from .verify import STATE_FILE

if TYPE_CHECKING:
    from ..guards.base import Guard
    from ..session import Session

_FLAGS = ("should_log", "should_evaluate", "should_save")


class ResumeTracker:
    """Keeps the resume point of the last optimizer step. Its hooks lead a resumed loop back to that moment."""

    loader: ResumableLoader  # Set when upstream asks for its loader.

    def __init__(self, session: "Session", saver: Saver, resume: Resume | None, replays: Callable[[], bool]) -> None:
        self._session = session
        self._trainer = session.trainer
        self._adapter = session.adapter
        self._saver = saver
        self._resume = resume
        self._replays = replays
        self._begun = False
        self._reentered = False
        self._stopped_early = False
        self._first_epoch = contextlib.ExitStack()
        self._loaders = contextlib.ExitStack()
        self._point: ResumePoint | None = None
        self._restless = [guard for guard in session.guards if guard.is_restless]
        self._steady = [guard for guard in session.guards if not guard.is_restless]
        self._is_filled = True  # Whether the point has their state.
        recent_fetches = session.trainer.args.gradient_accumulation_steps + 2
        self._journal = StateJournal(session.registered, session.events, recent_fetches)
        self.missed_callback: str | None = None  # One whose on_step_end an earlier callback's error kept from running.

    def hooks(self) -> dict[Hook, Handler]:
        hooks: dict[Hook, Handler] = {
            Hook.LOADER: self._loader,
            Hook.WINDOW: lambda *args, **kwargs: self.loader.fetch_window(*args, **kwargs),
            Hook.STEP_END: self._step_end,
            Hook.EPOCH_END: self._epoch_end,
        }
        if self._trainer.args.auto_find_batch_size:
            hooks[Hook.TRAINING_LOOP] = self._loop
        if self._resume:
            hooks |= {**self._resume.hooks(), Hook.STATE_REPLACED: self._place_state, Hook.EVALUATE: self._evaluate}
        return hooks | ({Hook.RUN_EPOCH: self._run_epoch} if self._resume and versions.EPOCH_LENGTH_READ_ONCE else {})

    def close(self) -> None:
        self._first_epoch.close()
        self._loaders.close()

    def _loop(self, training_loop: Original, /, *args: object, **kwargs: object) -> object:
        """``auto_find_batch_size`` starts over, with the first attempt's counters but the latest weights."""
        session = self._session
        has_moved = self._begun and self._follow_rotation()
        if self._resume and "resume_from_checkpoint" in kwargs:
            kwargs["resume_from_checkpoint"] = str(self._resume.path)
        start = self._resume.step if self._resume else 0
        step = session.events.step if self._begun else 0
        self._begun = False
        self._reentered = False
        self._point = None
        self._first_epoch.close()
        if step > start:
            if not has_moved:  # Or there is no later checkpoint to leave behind.
                self._saver.start_over(start)
            if self._resume and not session.engine.is_sharded:  # Those engines load inside the loop.
                self._adapter.load_weights(self._resume.path)
            elif not self._resume:
                session.log_file.start_afresh()
            weights = f"the weights of {self._resume.path.name}" if self._resume else f"the weights of step {step}"
            message = (
                f"After step {step}, auto_find_batch_size starts again at step {start} with smaller batches and "
                f"{weights}. Without that option, such a step is redone in pieces, with the same update."
            )
            session.events.report("out_of_memory", message, seconds=0.0)
        return training_loop(*args, **kwargs)

    def _follow_rotation(self) -> bool:
        """Collective. If the checkpoint that the run resumed from has been rotated away, move on to the newest."""
        if self._resume is None:
            return False
        self._saver.join()
        is_gone = not (self._resume.path / STATE_FILE).is_file()
        if not any(self._session.ranks.gather(is_gone)) or not self._saver.kept_step:
            return False
        self._resume.move_to(self._session.storage.path / f"checkpoint-{self._saver.kept_step}")
        return True

    def _loader(self, get_train_dataloader: Original) -> object:
        if not self._trainer.args.auto_find_batch_size:
            self._adapter.keep_batch_size()
        loader = get_train_dataloader()
        if self._begun:
            return loader  # A callback's own call.
        self._session.index_weights()
        if self._resume:
            self._resume.renumber(length_of(loader))
        position = self._resume.position(length_of(loader)) if self._resume and self._resume.keeps_place else None
        point = self._resume.point if self._resume and position else None
        self._journal.load(point.get("journal") if point else None)
        events = self._session.events
        self.loader = ResumableLoader(
            loader, self._adapter, events, position, self._journal, self._replays, self._note_replayed_batch
        )
        self._loaders.callback(self._adapter.end_workers, loader)
        return self.loader

    def _note_replayed_batch(self) -> None:
        self._session.tick()
        for guard in self._session.guards:
            guard.on_replayed_batch()

    def _place_state(self, _: Original, state: TrainerState) -> None:
        if state.global_step and self.loader.resuming:
            state.global_step = loop.StepInEpoch(state.global_step)
            state.global_step.epoch = self.loader.epoch

    def _evaluate(self, evaluate: Original, /, *args: object, **kwargs: object) -> object:
        """Skip ``eval_on_start``, which the first attempt has done."""
        return None if kwargs.get("skip_scheduler") else evaluate(*args, **kwargs)

    def _run_epoch(self, run_epoch: Original, /, *args: object, **kwargs: object) -> object:
        if self.loader.resuming and self.loader.batches and "steps_in_epoch" in kwargs:
            kwargs["steps_in_epoch"] = self.loader.length_of_rest
        return run_epoch(*args, **kwargs)

    def train_begins(self) -> None:
        trainer = self._trainer
        state = trainer.state
        resume = self._resume
        if trainer.callback_handler.train_dataloader is self.loader:
            trainer.callback_handler.train_dataloader = self.loader.loader
        self._begun = True
        self.loader.begin_loop()
        if resume is None:
            return
        self._adapter.start_counting_steps()
        latest = resume.restore_counters(self._session.load_state_dict)
        if latest:  # A save that was cut short at an epoch's end has that end's rows, which are logged again.
            del state.log_history[latest["history"] :]
            with randomness.preserved():  # Starting them draws a seed, which the unbroken run drew long ago.
                self._adapter.start_evaluation_workers(latest.get("evaluation_workers", []))
        if resume.point is not None:
            self._point = {**resume.point, "position": self.loader.position()}
            self._is_filled = True
            self.loader.continue_with(resume.point["random"])
            self.loader.epoch_was_stopped = resume.point["ends_epoch"]
            self._saver.best.last_scheduled = resume.point["last_scheduled"]
        resume.repair_state(state, self._saver.lineage.ignores)
        self._saver.best.committed = self._saver.best.current()
        reached = self._session.log_file.go_back(latest["log"] if latest else None, state.log_history, state.max_steps)
        stoppers = early_stoppers(trainer)
        if latest:
            patience = [stopper.early_stopping_patience for stopper in stoppers]
            early = latest["stopped_early"] and patience <= latest["patience_limits"]
        else:
            early = any(
                stopper.early_stopping_patience_counter >= stopper.early_stopping_patience for stopper in stoppers
            )
        self._stopped_early = early and state.max_steps <= resume.saved_state["max_steps"]
        self.loader.nothing_left = self._stopped_early or state.global_step >= state.max_steps
        if self.loader.nothing_left:
            resume.refuse_untrained_changes()
        else:
            resume.require_optimizer()
            if self.loader.batches and not loop.step_boundaries_survive_resume(trainer, self.loader.batches):
                message = "An epoch is shorter than a step, so on this transformers the resume isn't exact. Upgrade it."
                self._session.events.report("inexact_resume", message)
        self._report_resume(resume, reached)

    def _report_resume(self, resume: Resume, reached: int) -> None:
        session = self._session
        last = resume.path.name if self._saver.kept_step else None
        session.status.write(last_checkpoint=last, best_checkpoint=self._saver.best.name)
        if self.loader.nothing_left:
            limit = "the patience or max_steps" if self._stopped_early else "max_steps or num_train_epochs"
            message = f"The run in {resume.path} has already ended, so nothing is trained. To go on, raise {limit}."
            session.events.report("already_finished", message, logging.INFO)
            return
        # After a kill both the heartbeat and the log lag behind, so the later of the two is taken.
        lost = max(session.status.previous.get("step", 0), reached, resume.step) - resume.step
        message = f"Resuming from {resume.path}, at step {resume.step} of {self._trainer.state.max_steps}."
        seconds = lost * session.log_file.elapsed / max(resume.step, 1)
        session.events.report(
            "resumed", message, logging.INFO, checkpoint=resume.path.name, steps_lost=lost, seconds=seconds
        )

    def epoch_begins(self) -> None:
        """In the epoch that a resume re-enters, first do what was still pending at the saved step."""
        session = self._session
        trainer = self._trainer
        point = self._point
        self.loader.begin_epoch()
        if self._resume is None or self._reentered:
            return
        self._reentered = True
        self._first_epoch.enter_context(loop.empty_epoch_expected(self._adapter))
        for guard in session.guards:
            guard.on_resume(point["parts"] if point else {})
        if point and (due := point["due"]):
            randomness.restore(point["random"], trainer.data_collator)
            for flag in _FLAGS:
                setattr(trainer.control, flag, due[flag])
            values = {"grad_norm": None, **due, "tr_loss": torch.zeros((), device=trainer.args.device)}
            values |= {"trial": session.trial, "ignore_keys_for_eval": session.ignore_keys_for_eval}
            self._adapter.call(Hook.BOUNDARY, **values, epoch=self.loader.epoch, start_time=time.time())
            self.loader.continue_with(randomness.capture(trainer.data_collator))
            self.loader.nothing_left |= trainer.control.should_training_stop

    def _step_end(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        self.loader.step_is_pending = False
        if self.loader.resuming:
            self._trainer.state.epoch = self.loader.epochs_done
        try:
            return callbacks(*args, **kwargs)
        except BaseException as error:
            not_reached = self._adapter.callbacks_not_reached(error)
            missed = [callback for callback in not_reached if overrides(callback, "on_step_end")]
            self.missed_callback = type(missed[0]).__name__ if missed else None
            raise

    def _epoch_end(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        """If an earlier attempt has already ended this epoch, that is restored instead of repeated."""
        trainer = self._trainer
        resume = self._resume
        point = self._point
        loader = self.loader
        was_resumed = loader.resuming
        trained = loader.position()["trained"]
        loader.end_epoch()
        self._first_epoch.close()
        if self._reentered and not loader.has_trained and (was_resumed or loader.nothing_left):
            trainer.control.should_training_stop = loader.nothing_left  # Upstream takes an empty epoch for the end.
        if resume is None or not was_resumed or trainer.state.global_step != resume.step:
            return callbacks(*args, **kwargs)
        closed = point["closed"] if point else None
        if closed and (loader.nothing_left or closed["trained"] == trained):
            self._restore(closed)
            randomness.restore(closed["random"], trainer.data_collator)
        elif point or trainer.args.save_strategy != "epoch":
            return callbacks(*args, **kwargs)
        for flag in _FLAGS:
            setattr(trainer.control, flag, False)
        return trainer.control

    def _take(self, guards: Iterable["Guard"]) -> ResumePoint:
        return resume_point.take(self._adapter, self._session.log_file, self._session.state_of(guards))

    def _restore(self, point: ResumePoint) -> None:
        resume_point.restore(self._adapter, point, self._session.load_state_dict)

    def point_now(self, pending: list[str]) -> ResumePoint:
        return self._placed(self._take(self._session.guards), pending)

    def _placed(self, point: ResumePoint, pending: list[str]) -> ResumePoint:
        point["position"] = self.loader.position()
        point["journal"] = self._journal.saved()
        point["ends_epoch"] = self._trainer.control.should_epoch_stop
        point["due"] = {flag: flag in pending for flag in _FLAGS} if pending else None
        point["closed"] = None
        return point

    def take_point(self, is_complete: bool = False) -> ResumePoint:
        """Take the step's point, which ``fill_point`` finishes. What the control asks for may still be pending."""
        asked_for = [] if is_complete else [flag for flag in _FLAGS if getattr(self._trainer.control, flag)]
        self._point = self._placed(self._take(self._restless), asked_for)
        self._is_filled = False
        return self._point

    def fill_point(self) -> None:
        """Add the state of the guards that aren't restless. That is put off, as most points are never read."""
        if self._point is not None and not self._is_filled:
            self._point["parts"] |= self._session.state_of(self._steady)
        self._is_filled = True

    def mark_boundary_pending(self) -> None:
        """Have a resume from this point go through the step's boundary again."""
        if self._point is not None and not self._point["closed"]:
            self._point["due"] = dict.fromkeys(_FLAGS, False)

    def take_epoch_point(self) -> None:
        if self._point is not None and self._point["position"]["epoch"] == self.loader.epoch:
            closed = self._take(self._session.guards)
            self._point = {**self._point, "closed": {**closed, "trained": self.loader.position()["trained"]}}

    def note_pending_log(self, call: Call) -> None:
        """Keep the values with which a resume would have to repeat this log."""
        if self._point and (due := self._point["due"]):
            for name in ("grad_norm", "learning_rate"):
                due[name] = None if call.get(name) is None else float(call.get(name))

    def point_to_save(self) -> ResumePoint:
        is_current = self._point is not None and self._point["step"] == self._trainer.state.global_step
        point = self._point if self._point and is_current else self.take_point()
        self.fill_point()
        return self.with_digests(point)

    def with_digests(self, point: ResumePoint) -> ResumePoint:
        """Return the point as it is saved: with digests of the log, and a packed position."""
        closed = point["closed"]
        log = self._session.log_file
        closed = closed and {**closed, "log": log.with_digest(closed["log"])}
        journal = point.get("journal")
        return {
            **point,
            "log": log.with_digest(point["log"]),
            "closed": closed,
            "position": packed(point["position"]),
            "journal": journal and state_journal.loadable(journal),
        }

    def go_back_to_point(self) -> bool:
        """Undo what was counted and logged since the last step. False if that step can't or needn't be saved."""
        point = self._point
        state = self._trainer.state
        saved = (self._saver.last_step, self._resume and self._resume.step)
        if point is None or point["step"] != state.global_step or point["step"] in saved:
            return False
        self.fill_point()
        latest = point["closed"] or point
        self._restore(latest)
        del state.log_history[latest["history"] :]
        return True
