"""Which steps are skipped, and when skipping has become divergence."""

import logging
import math
from typing import Any

from ..context import Context
from ..errors import DivergedError
from ..ranks import agreed
from .gate import Gate, Measure
from .spikes import WINDOW, Spikes


class Steps:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._options = context.options
        self._spikes = Spikes()
        self.streak = 0
        self.updates = 0
        self._last_update = 0
        self._first_spike = 0
        self._finding = ""

    def state_dict(self) -> dict[str, Any]:
        counts = [self.streak, self.updates, self._last_update, self._first_spike]
        return {"counts": counts, "finding": self._finding, "spikes": self._spikes.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.streak, self.updates, self._last_update, self._first_spike = saved["counts"]
        self._finding = saved["finding"]
        self._spikes.load_state_dict(saved["spikes"])

    def allows(self, measure: Measure, gate: Gate) -> bool:
        step = self._context.trainer.state.global_step + 1
        if measure.loss_scale is not None and measure.loss_scale > 1 and math.isfinite(measure.loss):
            self._finding = f"the fp16 gradient overflowed at loss scale {measure.loss_scale:g}"
            message = "The fp16 scaler skipped a step to lower its loss scale. That is normal now and then."
            self._context.events.once("scaler", message, logging.INFO)
            return True  # The scaler holds it back by itself.
        reason, finding = self._fault(measure, gate, step) if self._options.enabled("steps") else (None, "")
        reason, finding = (reason, finding) if reason else self._spike(measure, gate, step)
        if reason is None:
            self.streak, self.updates, self._last_update = 0, self.updates + 1, step
        else:
            self.streak, self._finding = self.streak + 1, finding
            self._context.events.report(
                "step_skipped",
                f"Step {step} is skipped, leaving the weights and the optimizer as they were: {finding}. That makes "
                f"{self.streak} in a row; at {self._options.max_bad_steps} the run has diverged. Check those rows.",
                reason=reason,
                seconds=measure.seconds,
                step=step,
            )
        gate.keeps_evidence = self.streak > 0 or self._options.max_bad_steps == 1
        return reason is None

    def _fault(self, measure: Measure, gate: Gate, step: int) -> tuple[str | None, str]:
        if not measure.labels and not measure.norm > 0:  # A custom loss may well learn without labels.
            return "no_labels", f"its rows have no label to learn from (the batch begins {self._opening(gate)!r})"
        if math.isfinite(measure.loss) and math.isfinite(measure.norm):
            return None, ""
        finding = f"the loss is {measure.loss:.4g} and the gradient norm is {measure.norm:.4g}"
        if not math.isfinite(measure.norm) and not measure.origin_is_lost and (names := gate.bad_parameters()):
            finding += f"; the first of {len(names)} parameters with a non-finite gradient is {names[0]}"
        return "non_finite", f"{finding} (the batch begins {self._opening(gate)!r})"

    def _spike(self, measure: Measure, gate: Gate, step: int) -> tuple[str | None, str]:
        if not self._options.enabled("spikes") or not math.isfinite(measure.loss + measure.norm):
            return None, ""
        norm = None if measure.norm_is_scaled else measure.norm
        if finding := self._spikes.describe(measure.loss, norm):
            skip, opening = self._options.skip_spikes, self._opening(gate)
            outcome = "" if skip else " The update is applied; skip_spikes=True would skip it."
            self._context.events.report(
                "spike",
                f"Step {step} is a spike: {finding} (the batch begins {opening!r}).{outcome}",
                logging.INFO if skip else logging.WARNING,
                loss=measure.loss,
                grad_norm=norm,
                first_tokens=opening,
                step=step,
            )
            if skip:
                return "spike", finding
            if not self._first_spike or step - self._first_spike > WINDOW:
                self._first_spike = step
        self._spikes.learn(measure.loss, norm)
        return None, ""

    def _opening(self, gate: Gate) -> str:
        ids = gate.first_inputs.get("input_ids") if hasattr(gate.first_inputs, "keys") else None
        return "" if ids is None else self._context.opening_words(ids)

    def divergence(self) -> str | None:
        if self.streak < self._options.max_bad_steps:
            return None
        return f"{self.streak} steps in a row were skipped. In the last, {self._finding}."

    @property
    def suspect_step(self) -> int:
        """Skipped steps change nothing, so any damage came from the last update, or from a spike shortly before."""
        recent = self._first_spike and self._last_update - self._first_spike <= WINDOW
        return self._first_spike if recent else self._last_update

    def start_over(self) -> None:
        self.streak, self._first_spike = 0, 0
        self._last_update = self._context.trainer.state.global_step + 1

    def check_learned(self) -> None:
        steps = self._context.trainer.state.global_step
        if steps and not self.updates and self._finding:
            raise self.error(f"None of its {steps} steps updated the weights. In the last, {self._finding}.")

    def error(self, why: str) -> DivergedError:
        trainer = self._context.trainer
        precision = "fp16" if trainer.args.fp16 else "bf16" if trainer.args.bf16 else "no mixed precision"
        attention = getattr(getattr(trainer.model, "config", None), "_attn_implementation", "unknown")
        return agreed(
            DivergedError(
                f"The run has diverged at step {trainer.state.global_step}. {why} Likely causes: bad rows; too high a "
                f"learning rate ({trainer.args.learning_rate:g}); overflow ({precision}, weights in "
                f"{next(trainer.model.parameters()).dtype}); the attention kernel ({attention}). Every checkpoint "
                "has finite weights."
            )
        )
