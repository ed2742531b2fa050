"""The guard that makes the checkpoint that is loaded as the best the one that scored best."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import randomness
from ..checkpoints.resume_point import early_stoppers
from ..compat.attacher import assigned
from ..compat.hooks import Handler, Hook, Original
from ..formats import Part, RandomState
from ..session import Session
from ..storage.base import step_of
from .base import Boundary, Guard

_REMEDY = "Set eval_steps and save_steps to one number that divides max_steps, or evaluate and save by epoch."


class BestModel(Guard):
    """Under ``load_best_model_at_end``, saves each step that scores best, and evaluates the last.

    Where that isn't done, it warns if the best checkpoint is not the best-scoring step.
    """

    name = "checkpoints"
    part = "best"
    is_restless = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._evaluated_step: int | None = None
        self._awaits_evaluation = False  # The loop's own, and not one that a callback makes.
        self._evaluation_is_ours = False
        self._random_before_our_save: RandomState | None = None

    @property
    def _metric(self) -> str:
        return f"eval_{(self.trainer.args.metric_for_best_model or '').removeprefix('eval_')}"

    @property
    def _sign(self) -> int:
        return 1 if self.trainer.args.greater_is_better else -1

    @property
    def _loads_best(self) -> bool:
        return bool(self.trainer.args.load_best_model_at_end) and self.trainer.args.save_strategy != "no"

    def state_dict(self) -> Part:
        return {} if self._evaluated_step is None else {"evaluated_step": self._evaluated_step}

    def load_state_dict(self, saved: Part) -> None:
        self._evaluated_step = saved.get("evaluated_step")

    def on_rollback(self, parts: Mapping[str, Part]) -> None:
        self._evaluated_step = None

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.EVALUATION: self._evaluate} if self._loads_best else {}

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        if not self.trainer.args.load_best_model_at_end:
            self.leave(Guard.before_log_save_evaluate, Guard.after_log_save_evaluate)
        control = self.trainer.control
        self._evaluation_is_ours = not control.should_evaluate and self._cures_last_step(boundary)
        if self._evaluation_is_ours:
            control.should_evaluate = True
            boundary.is_busy = True
        self._awaits_evaluation = control.should_evaluate

    def _cures_last_step(self, boundary: Boundary) -> bool:
        """Whether the run ends here, and would load an earlier step without having scored this one.

        A stop by a callback may be a pause, after which the run must go on as if unbroken. So that is no end.
        """
        state = self.trainer.state
        if not self._loads_best or state.best_metric is None or self._evaluated_step == state.global_step:
            return False
        if boundary.ends_epoch:
            is_last = state.global_step >= state.max_steps or (state.epoch or 0) >= state.num_train_epochs
        else:
            is_last = state.global_step >= state.max_steps and not self.adapter.evaluates_by_epoch
        if not is_last or not self.findings.may_cure("last_not_evaluated"):
            return False
        message = f"The last step, {state.global_step}, would not be evaluated, and so could not be the best."
        return self.findings.cure("last_not_evaluated", message)

    def _evaluate(self, evaluate: Original, /, *args: object, **kwargs: object) -> object:
        if not self._awaits_evaluation:
            return evaluate(*args, **kwargs)
        self._awaits_evaluation = False
        with self._without_a_trace() if self._evaluation_is_ours else contextlib.nullcontext():
            metrics = evaluate(*args, **kwargs)
        self._evaluated_step = int(self.trainer.state.global_step)
        self._save_if_best(metrics or {})
        return metrics

    @contextlib.contextmanager
    def _without_a_trace(self) -> Iterator[None]:
        """Held around an evaluation that stock wouldn't make, so that a longer run goes on as stock's would."""
        trainer = self.trainer
        handler = trainer.callback_handler
        stoppers = early_stoppers(trainer)
        listeners = [callback for callback in handler.callbacks if callback not in stoppers]
        random_state = randomness.capture(trainer.data_collator)
        was_training = trainer.model.training
        try:
            with assigned(handler, "callbacks", listeners) if stoppers else contextlib.nullcontext():
                yield
        finally:
            randomness.restore(random_state, trainer.data_collator)
            trainer.model.train(was_training)

    def _save_if_best(self, metrics: Mapping[str, Any]) -> None:
        """Collective. Ask stock's own code for the save, which then ranks it as any other."""
        trainer = self.trainer
        if trainer.control.should_save or trainer.args.save_strategy == "best":
            return
        best = trainer.state.best_metric
        to_beat = -math.inf if best is None else self._sign * best
        is_best = bool(self._sign * metrics.get(self._metric, math.nan) > to_beat)
        if not self.findings.may_cure("best_unsaved") or not any(self.session.ranks.gather(is_best)):
            return
        message = f"Step {trainer.state.global_step} has the best {self._metric} so far, and would not be saved."
        trainer.control.should_save = self.findings.cure("best_unsaved", message)
        self._random_before_our_save = randomness.capture(trainer.data_collator)

    def after_log_save_evaluate(self, boundary: Boundary) -> None:
        self._awaits_evaluation = False
        if self._random_before_our_save is not None:  # An on_save callback may have drawn from the generators.
            randomness.restore(self._random_before_our_save, self.trainer.data_collator)
            self._random_before_our_save = None

    def on_train_end(self) -> None:
        state = self.trainer.state
        metric = self._metric
        sign = self._sign
        rows = [row for row in state.log_history if isinstance(row.get(metric), int | float) and row.get("step")]
        scores = {row["step"]: row[metric] for row in rows if row[metric] == row[metric]}
        if not scores or not (self.trainer.args.load_best_model_at_end or state.best_model_checkpoint):
            return
        top = max(scores, key=lambda step: sign * scores[step])
        last = state.global_step
        chosen = step_of(Path(state.best_model_checkpoint or "").name)
        if chosen is None and top != last:
            message = (
                f"No checkpoint is the best, so the model keeps the last step's weights. {metric} was best at step "
                f"{top}, which was not saved. {_REMEDY}"
            )
            self.findings.add("best_unsaved", message, certain=False)
        elif chosen in scores and scores[chosen] != scores[top]:
            if top == last or state.best_metric != scores[chosen]:
                message = (
                    f"The best checkpoint is checkpoint-{chosen}, with {metric}={scores[chosen]:.4g}, but step {top} "
                    f"scored {scores[top]:.4g} and was not saved as a candidate. {_REMEDY}"
                )
                self.findings.add("best_unsaved", message, certain=False)
        elif chosen and last > max(scores):
            message = (
                f"The best checkpoint is checkpoint-{chosen}, but the last step, {last}, was never evaluated and may "
                f"be better. {_REMEDY}"
            )
            if chosen == max(scores):  # It was still improving.
                self.findings.add("last_not_evaluated", message, certain=False)
            else:
                self.events.report("last_not_evaluated", message, logging.INFO)
