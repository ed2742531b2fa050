"""What the guards do at each point of upstream's training loop, and in which order."""

import contextlib
from collections.abc import Callable
from typing import Any

from .checkpoints import weights
from .checkpoints.choose import Choice
from .checkpoints.rollback import Rollbacks
from .checkpoints.timeline import Timeline
from .compat import engines, seams
from .compat.overrides import Call
from .context import Context
from .guards.gate import Gate, Measure
from .guards.losses import Losses
from .guards.memory import Memory
from .guards.signals import Signals, StopRequested
from .guards.stalls import Watchdog
from .guards.steps import Steps
from .guards.values import plain_json
from .ranks import agreed


class Training:
    """``choice`` is None when the checkpoints guard is off, and stock saves and resumes."""

    def __init__(
        self, context: Context, choice: Choice | None, signals: Signals, watchdog: Watchdog, loop_values: dict[str, Any]
    ) -> None:
        self._context = context
        self._trainer = context.trainer
        self._signals = signals
        self._watchdog = watchdog
        self._trial = loop_values["trial"]
        self._steps, self._rollbacks, memory = Steps(context), Rollbacks(context), Memory(context)
        self.losses = Losses()
        self.gate = Gate(context, memory, self._ballot, self._allows)
        parts = {"steps": self._steps, "losses": self.losses, "memory": memory, "rollbacks": self._rollbacks}
        self.timeline = choice and Timeline(context, choice, parts, loop_values)
        self._this_loop = contextlib.ExitStack()
        self._no_clean_up = contextlib.ExitStack()
        self._measure: Measure | None = None
        self._at_epoch_end = self._in_boundary = False

    def attach(self, stack: contextlib.ExitStack) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if self.timeline:
            self.timeline.attach(stack)
            stack.enter_context(seams.around(trainer, "_save_checkpoint", self._save_checkpoint))
            self._watchdog.other_progress = self.timeline.saver.bytes_written
        for event in ("train_begin", "epoch_begin", "step_end", "prediction_step", "epoch_end", "train_end"):
            stack.enter_context(seams.around(handler, f"on_{event}", getattr(self, f"_on_{event}")))
        stack.enter_context(seams.around(trainer, "_maybe_log_save_evaluate", self._boundary))
        stack.enter_context(seams.around(trainer, "log", self._log))
        stack.enter_context(self._this_loop)
        stack.enter_context(self._no_clean_up)

    def _on_train_begin(self, callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        context, trainer = self._context, self._trainer
        self._this_loop.close()  # auto_find_batch_size begins more than once.
        self.gate.attach(self._this_loop)
        self._this_loop.enter_context(seams.around(trainer, "training_step", self._micro_batch))
        if context.options.enabled("optimizer_state"):
            self._this_loop.enter_context(engines.steps_synchronised(trainer))
        context.events.step = int(trainer.state.global_step)
        if self.timeline:
            self.timeline.train_begins()
        elif trainer.state.global_step:
            trainer._log_file.go_back(None, trainer.state.log_history, trainer.state.max_steps)
        context.status.write(step=trainer.state.global_step, max_steps=trainer.state.max_steps)
        if context.options.enabled("stalls"):
            self._watchdog.arm(context.options.hang_timeout)
        return callbacks(*args, **kwargs)

    def _on_epoch_begin(self, callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._no_clean_up.close()
        self._at_epoch_end = False
        self._trainer.control = callbacks(*args, **kwargs)
        if self.timeline:
            self.timeline.epoch_begins()
        return self._trainer.control

    def _micro_batch(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._context.tick()
        if self.timeline:
            self.timeline.count_trained()
        return training_step(*args, **kwargs)

    def _ballot(self) -> dict[str, bool]:
        return {**self._signals.ballot(), "clock": bool(self.timeline and self.timeline.saver.is_due_by_clock())}

    def _allows(self, measure: Measure) -> bool:
        self._measure = measure
        self._signals.count(measure.votes)
        allowed = self._steps.allows(measure, self.gate)
        self.losses.add(measure.loss, not allowed, measure.redone)
        return allowed

    def _on_step_end(self, callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        context = self._context
        self.gate.step_ended()
        context.tick()
        context.events.step = context.status.fields["step"] = self._trainer.state.global_step
        if self.timeline:
            self.timeline.correct_epoch()
        try:
            self._trainer.control = callbacks(*args, **kwargs)
        finally:
            if self.timeline:
                self.timeline.mark_step()
        return self._trainer.control

    def _on_prediction_step(self, callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An evaluation can outlast a scheduler's notice, so it is broken off, and done again after the resume."""
        self._context.tick()
        if self._in_boundary and self.timeline and self._context.options.enabled("signals"):
            self._signals.count(self._context.ranks.total(self._signals.ballot()))
            self._stop_if_asked()
        return callbacks(*args, **kwargs)

    def _on_epoch_end(self, callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._at_epoch_end = True
        if self.timeline and not self.timeline.epoch_ends():
            return self._trainer.control
        return callbacks(*args, **kwargs)

    def _boundary(self, log_save_evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """After each step and each epoch: upstream's own work, then divergence, our own saves, and signals."""
        trainer, timeline, control = self._trainer, self.timeline, self._trainer.control
        measure, self._measure = self._measure, None
        call = Call("_maybe_log_save_evaluate", args, kwargs)
        logs, is_busy = control.should_log, control.should_log or control.should_evaluate or control.should_save
        if logs:
            call = self._prepare_log(call)
        if timeline and control.should_evaluate:
            self._stop_if_asked()
        trainer._overrides.stand_ins.pop("metrics", None)
        try:
            with seams.assigned(self, "_in_boundary", True):
                try:
                    result = call.to(log_save_evaluate)
                finally:
                    trainer._overrides.stand_ins.pop("metrics", None)
                    if logs:
                        self.losses.logged(call.values["tr_loss"])
                is_busy |= self._handle_divergence()
                if timeline and self._wants_own_save(timeline, measure):
                    timeline.saver.save_now(self._trial)
                    self._handle_divergence()
        except BaseException:
            if timeline and timeline.saver.unsealed:
                self._mark(timeline)
            raise
        if timeline:
            if is_busy or self._at_epoch_end or timeline.saver.unsealed:
                self._mark(timeline)
            timeline.seal()
            timeline.saver.poll()
        if timeline and self._at_epoch_end and self._is_ending(timeline):
            self._finish_saving(timeline)
        self._context.tick()
        if not self._at_epoch_end:
            self._stop_if_asked()
        return result

    def _prepare_log(self, call: Call) -> Call:
        trainer, values = self._trainer, call.values
        self.losses.correct(values["tr_loss"], trainer.state.global_step - trainer._globalstep_last_logged)
        if self._context.options.enabled("values"):
            call = call.changed("grad_norm", plain_json(values["grad_norm"], seams.ignore))
        if self.timeline and self.timeline.mark and (due := self.timeline.mark["due"]):
            due |= {name: plain_json(call.values.get(name), seams.ignore) for name in ("grad_norm", "learning_rate")}
        return call

    def _mark(self, timeline: Timeline) -> None:
        if self._at_epoch_end:
            timeline.mark_epoch_end()
        else:
            timeline.mark_step(settled=True)

    def _save_checkpoint(self, save_checkpoint: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        save_checkpoint(*args, **kwargs)
        if self.timeline and not self._in_boundary and not self._watchdog.leaving:  # A callback asked for it.
            self.timeline.seal()

    def _handle_divergence(self) -> bool:
        """Returns whether the run was rolled back."""
        timeline, why = self.timeline, self._steps.divergence()
        if timeline and timeline.saver.non_finite:
            why, timeline.saver.non_finite = f"{timeline.saver.non_finite} is not finite, and was not saved.", None
        if why is None:
            return False
        budget = self._context.options.max_rollbacks
        if timeline:
            self._mark(timeline)
        if timeline and self._rollbacks.used < budget:
            timeline.seal()
            timeline.saver.join()
            if self._rollbacks.restore(timeline.lineage, self._steps.suspect_step, why):
                self._steps.start_over()
                timeline.saver.save_now(self._trial)
                return True
            why += " There is no checkpoint to roll back to."
        elif budget:
            why += f" All {budget} rollbacks are spent."
        raise self._steps.error(why)

    def _is_ending(self, timeline: Timeline) -> bool:
        trainer = self._trainer
        return trainer.control.should_training_stop or timeline.feed.epoch + 1 >= trainer.state.num_train_epochs

    def _keeps_checkpoints(self, timeline: Timeline) -> bool:
        return self._trainer.args.save_strategy != "no" or timeline.saver.last_step is not None

    def _wants_own_save(self, timeline: Timeline, measure: Measure | None) -> bool:
        """By the clock; and at the end, which old stacks don't save, so that running again trains nothing twice."""
        step = self._trainer.state.global_step
        ends = self._at_epoch_end and self._is_ending(timeline) and self._keeps_checkpoints(timeline)
        if ends:
            timeline.saver.join()
        return timeline.saver.last_step != step > 0 and (ends or bool(measure and measure.votes["clock"]))

    def _finish_saving(self, timeline: Timeline) -> None:
        trainer = self._trainer
        timeline.saver.join()
        if self._keeps_checkpoints(timeline) and timeline.saver.last_step != trainer.state.global_step > 0:
            raise timeline.saver.error("The last save failed")
        # Upstream's own clean-up would delete every checkpoint but the best, other runs' included.
        self._no_clean_up.enter_context(seams.assigned(trainer.args, "save_total_limit", None))

    def _stop_if_asked(self) -> None:
        if self._signals.agreed:
            raise agreed(StopRequested())

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "train_loss" in logs and "train_runtime" in logs:
            logs["train_loss"] = self.losses.mean(logs["train_loss"])
        elif "loss" not in logs or not self._in_boundary:
            return log(logs, *args, **kwargs)
        elif self.losses.skipped:
            logs["skipped_steps"] = self.losses.skipped
        logs.update({f"interventions/{kind}": count for kind, count in self._context.events.interventions().items()})
        return log(logs, *args, **kwargs)

    def _on_train_end(self, callbacks: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._no_clean_up.close()
        if self._context.options.enabled("steps"):
            self._steps.check_learned()
            if name := self._context.ranks.first(weights.first_non_finite(weights.trainable(self._trainer.model))):
                raise self._steps.error(f"{name} is not finite after the last update.")
        self._watchdog.disarm()  # Uploads follow, whose progress we can't see.
        return callbacks(*args, **kwargs)
