"""The guard that skips a bad step, and tells when skipping has become divergence."""

import logging
import math
from collections.abc import Mapping

from ..checkpoints import weights
from ..compat.adapter import TrainerAdapter
from ..errors import DivergedError, agreed
from ..formats import Part
from ..session import Session
from ..step.pieces import updates_in_backward
from ..step.runner import Skip, StepStats
from .base import Guard

RECENT_STEPS = 100
_FEWEST_TO_STOP = 10  # Of skipped steps among the recent ones.


class Steps(Guard):
    """Skips a step that is not finite or has no labels, and counts every guard's skips."""

    name = "steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.streak = 0  # Of skipped steps.
        self._updates = 0
        self._last_update = 0
        self._first_spike = 0
        self._last_fault = ""  # Of the last skipped step. It quotes no row, as checkpoints go to hubs and mirrors.
        self._non_finite_steps: list[int] = []  # The recent ones.
        self._has_new_skips = False  # Whether any has come since their share was judged.

    def inactive_reason(self) -> str | None:
        return "this optimizer updates during the backward pass" if updates_in_backward(self.trainer) else None

    def state_dict(self) -> Part:
        return {
            "counts": [self.streak, self._updates, self._last_update, self._first_spike],
            "finding": self._last_fault,
            "non_finite": list(self._non_finite_steps),
            "has_new_skips": self._has_new_skips,
        }

    def load_state_dict(self, saved: Part) -> None:
        unknown = [0, self.trainer.state.global_step, 0, 0]
        self.streak, self._updates, self._last_update, self._first_spike = saved.get("counts", unknown)
        self._last_fault = saved.get("finding", "")
        if self._last_fault and "non_finite" not in saved:  # Release 0.1 quoted a row there.
            self._last_fault = "a fault was found, which events.jsonl describes"
        self._non_finite_steps = list(saved.get("non_finite", []))
        self._has_new_skips = saved.get("has_new_skips", False)

    def check_step(self, stats: StepStats) -> Skip | None:
        runner = self.session.runner
        if stats.is_scalers_own_skip:
            return None
        if not stats.has_labels and not stats.norm > 0:  # A custom loss may well learn without labels.
            reason = "no_labels"
            fault = "its rows have no label to learn from"
        elif math.isfinite(stats.loss) and math.isfinite(stats.norm):
            return None
        else:
            reason = "non_finite"
            fault = f"the loss is {stats.loss:.4g} and the gradient norm is {stats.norm:.4g}"
            if not math.isfinite(stats.norm) and not stats.origin_is_lost and (names := runner.bad_parameters()):
                fault += f"; the first of {len(names)} parameters with a non-finite gradient is {names[0]}"
        rows = runner.culprits(None if math.isfinite(stats.loss) else lambda loss: not math.isfinite(loss))
        return Skip(reason, fault, rows)

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        limit = self.session.options.max_bad_steps
        if skip is not None:
            self.streak += 1
            rows = skip.culprits
            self._last_fault = f"{skip.description} ({rows.numbers})" if rows.indices else skip.description
            where = f" ({rows})" if rows.texts else ""
            if skip.reason == "non_finite":  # A spike is skipped on request, and preflight judges rows without labels.
                self._non_finite_steps = [*self._non_finite_steps, stats.step][-RECENT_STEPS:]
                self._has_new_skips = True
            message = (
                f"Step {stats.step} is skipped, leaving the weights and the optimizer as they were: "
                f"{skip.description}{where}. That makes {self.streak} in a row; at {limit} the run has diverged. "
                "Check those rows."
            )
            details = {"reason": skip.reason, "seconds": stats.seconds, "step": stats.step, **skip.culprits.details()}
            self.events.record("step_skipped", message, logging.WARNING, details)
        elif stats.is_scalers_own_skip:
            self._last_fault = f"the fp16 gradient overflowed at loss scale {stats.loss_scale:g}"
            message = "The fp16 scaler skipped a step to lower its loss scale. That is normal now and then."
            self.events.once("scaler", message, logging.INFO)
            return
        else:
            self.streak = 0
            self._updates += 1
            self._last_update = stats.step
            self._judge_share_of_skips(stats.step)
        self.session.runner.keeps_evidence = self.streak > 0 or limit == 1

    def _judge_share_of_skips(self, step: int) -> None:
        """Called once a streak has ended, because until then it is for ``max_bad_steps`` and a rollback to judge."""
        if not self._has_new_skips:
            return
        self._has_new_skips = False
        recent = min(step, RECENT_STEPS)
        skipped = sum(bad_step > step - recent for bad_step in self._non_finite_steps)
        if skipped >= _FEWEST_TO_STOP and skipped > recent / 4:
            message = (
                f"{skipped} of the last {recent} steps were skipped as not finite, so their rows were not learned. In "
                f"the last, {self._last_fault}. Mend those rows, lower the learning rate, or leave fp16."
            )
            self.findings.add("often_skipped", message)

    def note_applied_spike(self, step: int) -> None:
        if not self._first_spike or step - self._first_spike > RECENT_STEPS:
            self._first_spike = step

    def divergence(self) -> str | None:
        if self.streak < self.session.options.max_bad_steps:
            return None
        return f"{self.streak} steps in a row were skipped. In the last, {self._last_fault}."

    @property
    def suspect_step(self) -> int:
        """Skipped steps change nothing, so any damage came from the last update, or from a spike shortly before."""
        recent = self._first_spike and self._last_update - self._first_spike <= RECENT_STEPS
        return self._first_spike if recent else self._last_update

    def on_rollback(self, parts: Mapping[str, Part]) -> None:
        self.streak = 0
        self._first_spike = 0
        self._last_update = self.trainer.state.global_step + 1
        self._non_finite_steps = list(parts.get(self.name, {}).get("non_finite", []))  # The later ones are given up.
        self._has_new_skips = False

    def on_train_end(self) -> None:
        steps = self.trainer.state.global_step
        if steps and not self._updates and self._last_fault:
            what = f"None of its {steps} steps updated the weights. In the last, {self._last_fault}."
            if self.streak:
                raise diverged(self.adapter, what)
            self.findings.add("no_update", f"The run ended too soon. {what} The scaler needs more steps to settle.")
        if name := self.session.ranks.first(weights.first_non_finite(weights.trainable(self.trainer.model))):
            raise diverged(self.adapter, f"{name} is not finite after the last update.")
        self._judge_share_of_skips(steps)


def diverged(adapter: TrainerAdapter, why: str) -> DivergedError:
    trainer = adapter.trainer
    precision = next((name for name in ("fp16", "bf16") if getattr(trainer.args, name)), "no mixed precision")
    return agreed(
        DivergedError(
            f"The run has diverged at step {trainer.state.global_step}. {why} Likely causes: bad rows; too high a "
            f"learning rate ({trainer.args.learning_rate:g}); overflow ({precision}, weights in "
            f"{next(trainer.model.parameters()).dtype}); the attention kernel ({adapter.attention}). Every checkpoint "
            "has finite weights."
        )
    )
