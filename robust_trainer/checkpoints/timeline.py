"""Follows upstream's loop, so that the last completed step can be saved at any moment and re-entered later."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import randomness
from ..compat import engines, loop, seams
from ..compat.overrides import installed_call
from ..context import Context
from . import settings
from .choose import Choice
from .feed import Feed
from .marks import Mark, Marks, early_stoppers
from .resume import Resume, load_best
from .save import Saver

_FLAGS = ("should_log", "should_evaluate", "should_save")


class Timeline:
    """``mark`` is the moment after the last optimizer step.

    Its ``due`` is the logging, evaluation and saving that the step still owes. Its ``closed`` is a second mark, from
    after the end of that step's epoch, if the run got that far.
    """

    def __init__(self, context: Context, choice: Choice, parts: dict[str, Any], loop_values: dict[str, Any]) -> None:
        self._context = context
        self._trainer = context.trainer
        self._marks = Marks(context.trainer, parts)
        self._parts = parts
        self._loop_values = loop_values
        self._begun = self._nothing_left = False
        self._batches_at_resume: int | None = None
        self._first_epoch, self._feeds = contextlib.ExitStack(), contextlib.ExitStack()
        now = settings.describe(context.trainer)
        self.lineage = choice.lineage
        self.resume = Resume(context, choice, now) if choice.path else None
        is_here = self.resume is not None and self.resume.path.resolve().parent == context.run_dir.resolve()
        self.saver = Saver(context, choice.lineage, now, self.resume.step if self.resume and is_here else None)
        self.feed: Feed
        self.mark: Mark | None = None
        self.batches_trained = 0
        self.stopped_early = False

    def attach(self, stack: contextlib.ExitStack) -> None:
        trainer = self._trainer
        self.saver.attach(stack)
        stack.enter_context(engines.deepspeed_state_allowed(trainer))
        stack.enter_context(self._first_epoch)
        stack.enter_context(self._feeds)
        stack.enter_context(seams.around(trainer, "get_train_dataloader", self._loader))
        stack.enter_context(seams.around(trainer, "get_batch_samples", lambda *a, **k: self.feed.fetch_window(*a, **k)))
        stack.enter_context(seams.around(trainer, "_load_best_model", lambda load: load_best(self._context, load)))
        stack.enter_context(seams.around(trainer.callback_handler, "on_evaluate", self._on_evaluate))
        if self.resume:
            self.resume.attach(stack)
            stack.enter_context(seams.around(trainer, "_state_replaced", self._place_state))
            # The first attempt has done eval_on_start.
            stack.enter_context(seams.around(trainer, "_evaluate", self._evaluate_in_epochs))

    def _loader(self, get_train_dataloader: Callable[[], Any]) -> Any:
        if not self._trainer.args.auto_find_batch_size:  # Old stacks silently take the checkpoint's batch size.
            self._trainer._train_batch_size = self._trainer.args.train_batch_size
        loader = get_train_dataloader()
        if self._begun and not self._trainer.args.auto_find_batch_size:  # That option restarts the loop.
            return loader  # A callback's own call.
        self._trainer._take_inventory()
        position = None
        if self.resume and self.resume.keeps_place:
            position = self.resume.position(Feed(loader, self._context, None).batches)
        self.feed = Feed(loader, self._context, position)
        self._feeds.callback(self.feed.close)
        return self.feed

    def _place_state(self, _: Any, state: Any) -> None:
        if state.global_step and self.feed.resuming:
            state.global_step = loop.StepInEpoch(state.global_step)
            state.global_step.epoch = self.feed.epoch

    def _evaluate_in_epochs(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return None if kwargs.get("skip_scheduler") else evaluate(*args, **kwargs)

    def _on_evaluate(
        self, on_evaluate: Callable[..., Any], args: Any, state: Any, control: Any, *rest: Any, **kw: Any
    ) -> Any:
        """A stop that follows from an evaluation is final. Any other, such as a time limit, is a pause."""
        was_stopping = control.should_training_stop
        control = on_evaluate(args, state, control, *rest, **kw)
        self.stopped_early |= control.should_training_stop and not was_stopping
        return control

    def train_begins(self) -> None:
        trainer, state, resume = self._trainer, self._trainer.state, self.resume
        if trainer.callback_handler.train_dataloader is self.feed:
            trainer.callback_handler.train_dataloader = self.feed.loader
        self._begun = True
        self.saver.warn_if_no_room()
        if resume is None:
            return
        state.global_step, state.train_batch_size = int(state.global_step), trainer._train_batch_size
        if hasattr(trainer, "_initial_global_step"):
            trainer._initial_global_step = state.global_step
        latest = self._restore_counters(resume)
        resume.repair_state(state, self.lineage.ignores)
        self.saver.best.committed = self.saver.best.current()
        reached = trainer._log_file.go_back(latest and latest["log"], state.log_history, state.max_steps)
        stoppers = early_stoppers(trainer)
        patience = [one.early_stopping_patience for one in stoppers]
        if latest:
            early = latest["stopped_early"] and patience <= latest["patience_limits"]
        else:
            early = any(one.early_stopping_patience_counter >= one.early_stopping_patience for one in stoppers)
        self.stopped_early = early and state.max_steps <= resume.saved_state["max_steps"]
        self._nothing_left = self.feed.nothing_left = self.stopped_early or state.global_step >= state.max_steps
        if not self._nothing_left:
            resume.require_optimizer()
            if self.feed.batches and not loop.step_boundaries_survive_resume(trainer, self.feed.batches):
                message = "An epoch is shorter than a step, so on this transformers the resume isn't exact. Upgrade it."
                self._context.events.report("inexact_resume", message)
        self._report_resume(resume, reached)

    def _restore_counters(self, resume: Resume) -> Mark | None:
        if resume.mark is not None:
            self._marks.restore(latest := resume.mark["closed"] or resume.mark)
            self.mark = {**resume.mark, "position": self.feed.position()}
            self.feed.continue_with(resume.mark["random"])
            self.feed.epoch_was_stopped = resume.mark["ends_epoch"]
            self.saver.best.last_scheduled = resume.mark["last_scheduled"]
            return latest
        history = self._trainer.state.log_history
        self._parts["losses"].recall(history)
        self._parts["steps"].updates = resume.step
        tokens = [entry["num_tokens"] for entry in history if "num_tokens" in entry]
        self._trainer._total_train_tokens = int(tokens[-1]) if tokens else 0
        saved = resume.saved_state.get("stateful_callbacks") or {}
        for stopper in early_stoppers(self._trainer):
            if isinstance(entry := saved.get(type(stopper).__name__), dict):
                stopper.early_stopping_patience_counter = entry["attributes"]["early_stopping_patience_counter"]
        return None

    def _report_resume(self, resume: Resume, reached: int) -> None:
        context, state = self._context, self._trainer.state
        context.status.write(
            last_checkpoint=resume.path.name if self.saver.last_step else None, best_checkpoint=self.saver.best.name
        )
        if self._nothing_left:
            limit = "the patience or max_steps" if self.stopped_early else "max_steps or num_train_epochs"
            message = f"The run in {resume.path} has already ended, so nothing is trained. To go on, raise {limit}."
            return context.events.report("already_finished", message, logging.INFO)
        # After a kill both the heartbeat and the log lag behind, so the later of the two is taken.
        lost = max(context.status.previous.get("step", 0), reached, resume.step) - resume.step
        context.events.report(
            "resumed",
            f"Resuming from {resume.path}, at step {resume.step} of {state.max_steps}.",
            logging.INFO,
            checkpoint=resume.path.name,
            steps_lost=lost,
            seconds=lost * self._trainer._log_file.elapsed / max(resume.step, 1),
        )

    def epoch_begins(self) -> None:
        """In the epoch that a resume re-enters, first do what the saved step still owed."""
        trainer, mark = self._trainer, self.mark
        self.feed.begin_epoch()
        if self.resume is None or self._batches_at_resume is not None:
            return
        self._batches_at_resume = self.batches_trained
        self._first_epoch.enter_context(loop.empty_epoch_expected())
        if mark and mark["due"]:
            randomness.restore(mark["random"], trainer.data_collator)
            for flag in _FLAGS:
                setattr(trainer.control, flag, mark["due"][flag])
            values = {"grad_norm": None, **mark["due"], **self._loop_values, "start_time": time.time()}
            values |= {"tr_loss": torch.zeros((), device=trainer.args.device), "model": trainer.model_wrapped}
            installed_call("_maybe_log_save_evaluate", {**values, "epoch": self.feed.epoch}).to(
                trainer._maybe_log_save_evaluate
            )
            self.feed.continue_with(randomness.capture(trainer.data_collator))
            self._nothing_left = self.feed.nothing_left = self._nothing_left or trainer.control.should_training_stop

    def count_trained(self) -> None:
        self.batches_trained += 1
        self.feed.count_trained()

    def correct_epoch(self) -> None:
        if self.feed.resuming:
            self._trainer.state.epoch = self.feed.epochs_done

    def epoch_ends(self) -> bool:
        """False if an earlier attempt has already ended this epoch, which is then restored instead of repeated."""
        trainer, resume, mark = self._trainer, self.resume, self.mark
        was_resumed, trained = self.feed.resuming, self.feed.position()["trained"]
        self.feed.end_epoch()
        self._first_epoch.close()
        if self._batches_at_resume == self.batches_trained and (was_resumed or self._nothing_left):
            trainer.control.should_training_stop = self._nothing_left  # Upstream takes an empty epoch for the end.
        if resume is None or not was_resumed or trainer.state.global_step != resume.step:
            return True
        if mark is None:
            if trainer.args.save_strategy != "epoch":
                return True
        elif mark["closed"] and (self._nothing_left or mark["closed"]["trained"] == trained):
            self._marks.restore(mark["closed"])
            randomness.restore(mark["closed"]["random"], trainer.data_collator)
        else:
            return True
        for flag in _FLAGS:
            setattr(trainer.control, flag, False)
        return False

    def _take(self, **details: Any) -> Mark:
        limits = [one.early_stopping_patience for one in early_stoppers(self._trainer)]
        return self._marks.take(stopped_early=self.stopped_early, patience_limits=limits, **details)

    def mark_step(self, settled: bool = False) -> None:
        flags = {flag: getattr(self._trainer.control, flag) for flag in _FLAGS}
        due = flags if any(flags.values()) and not settled else None
        ends_epoch = self._trainer.control.should_epoch_stop
        self.mark = self._take(position=self.feed.position(), due=due, closed=None, ends_epoch=ends_epoch)

    def mark_epoch_end(self) -> None:
        if self.mark is not None and self.mark["position"]["epoch"] == self.feed.epoch:
            self.mark = {**self.mark, "closed": self._take(trained=self.feed.position()["trained"])}

    def seal(self) -> None:
        if self.saver.unsealed is None:
            return
        if self.mark is None or self.mark["step"] != self._trainer.state.global_step:
            self.mark_step()
        assert self.mark is not None
        log_file, closed = self._trainer._log_file, self.mark["closed"]
        closed = closed and {**closed, "log": log_file.signed(closed["log"])}
        # While steps are being skipped, the older checkpoints may be the only sound ones.
        rotate = not self._parts["steps"].streak
        self.saver.seal({**self.mark, "log": log_file.signed(self.mark["log"]), "closed": closed}, rotate)

    def save_last_step(self) -> None:
        """The run is ending. Whatever happened after the mark is left for the resume to do again."""
        if self.saver.unsealed is None:
            self.saver.join()
            if self.mark is None or self.mark["step"] in (self.saver.last_step, self.resume and self.resume.step):
                return
            latest, state = self.mark["closed"] or self.mark, self._trainer.state
            self._marks.restore(latest)
            del state.log_history[latest["history"] :]
        try:
            if self.saver.unsealed is None:
                self.saver.save_now(self._loop_values["trial"])
        finally:  # A callback that fails in on_save must not cost the checkpoint.
            self.seal()
            self.saver.join()
