"""Tells a loss or gradient norm far above the recent ones from ordinary noise."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Sequence

from ..formats import Part
from ..session import Session
from ..step.runner import Skip, StepStats
from ..task import OWN_LOSS
from .base import Guard
from .steps import RECENT_STEPS, Steps

WARM_UP = 10
# Against the window's 90th percentile, so that a noisy run has a high bar and one spike doesn't hide the next.
_LOSS_FACTOR = 2.0
_LOSS_MARGIN = 1.0
_NORM_FACTOR = 10.0
_AMONG_THE_HIGH = RECENT_STEPS // 10 + 1  # The lowest of any so many values is at most the 90th percentile.


def _high(values: Sequence[float]) -> float | None:
    return sorted(values)[int(0.9 * (len(values) - 1))] if len(values) >= WARM_UP else None


def _at_most_high(values: Sequence[float]) -> float:
    """A lower bound of ``_high``, which clears nearly every step without a sort."""
    return min(itertools.islice(reversed(values), _AMONG_THE_HIGH)) if values else math.inf


class Spikes(Guard):
    """Reports a spike, and with ``skip_spikes`` skips it."""

    name = "spikes"
    part = "steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._losses: deque[float] = deque(maxlen=RECENT_STEPS)
        self._norms: deque[float] = deque(maxlen=RECENT_STEPS)
        self._is_spike = False  # Of the latest step that was checked.
        self._highest_norm = 0.0  # Of the whole run.

    def inactive_reason(self) -> str | None:
        return None if self.session.task.knows_loss else f"only the gradient norm is judged, because {OWN_LOSS}"

    def _is_high(self, loss: float) -> bool:
        if not self.session.task.knows_loss or loss - _at_most_high(self._losses) <= _LOSS_MARGIN:
            return False
        usual = _high(self._losses)
        return usual is not None and loss - usual > max((_LOSS_FACTOR - 1) * abs(usual), _LOSS_MARGIN)

    def _describe(self, loss: float, norm: float | None) -> str | None:
        if self._is_high(loss):
            return f"the loss is {loss:.4g}, where recent steps stay under {_high(self._losses):.4g}"
        if norm is None or norm <= _NORM_FACTOR * _at_most_high(self._norms):
            return None
        usual = self._usual_norm()
        if usual and norm > _NORM_FACTOR * usual:
            return f"the gradient norm is {norm:.4g}, where recent steps stay under {usual:.4g}"
        return None

    def _usual_norm(self) -> float | None:
        """Once a classifier fits most rows its gradient all but vanishes, and each hard row would be a spike."""
        if self.session.task.knows_loss:
            return _high(self._norms)
        return self._highest_norm if len(self._norms) >= WARM_UP else None

    def check_step(self, stats: StepStats) -> Skip | None:
        self._is_spike = False
        if not math.isfinite(stats.loss + stats.norm):
            return None
        norm = None if stats.norm_is_scaled else stats.norm
        if finding := self._describe(stats.loss, norm):
            self._is_spike = True
            skips = self.session.options.skip_spikes
            opening = self.session.runner.opening_words()
            outcome = "" if skips else " The update is applied; skip_spikes=True would skip it."
            rows = self.session.runner.culprits(self._is_high if self._is_high(stats.loss) else None)
            message = f"Step {stats.step} is a spike: {finding} ({rows}).{outcome}"
            details = {"loss": stats.loss, "grad_norm": norm, "first_tokens": opening, "step": stats.step}
            self.events.record(
                "spike", message, logging.INFO if skips else logging.WARNING, {**details, **rows.details()}
            )
            if skips:
                return Skip("spike", finding, rows)
        return None

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        if skip or not math.isfinite(stats.loss + stats.norm):
            return
        if self._is_spike and (steps := self.session.guard(Steps)):
            steps.note_applied_spike(stats.step)
        self._losses.append(stats.loss)
        if not stats.norm_is_scaled and (stats.norm or self.session.task.knows_loss):
            self._norms.append(stats.norm)
            self._highest_norm = max(self._highest_norm, stats.norm)

    def state_dict(self) -> Part:
        return {
            "spikes": {"losses": list(self._losses), "norms": list(self._norms), "highest_norm": self._highest_norm}
        }

    def load_state_dict(self, saved: Part) -> None:
        if "spikes" in saved:
            self._losses = deque(saved["spikes"]["losses"], RECENT_STEPS)
            self._norms = deque(saved["spikes"]["norms"], RECENT_STEPS)
            self._highest_norm = saved["spikes"].get("highest_norm", 0.0)
