"""Keeps the logged loss and ``train_loss`` the means over the steps that happened, in every attempt."""

import math
from collections.abc import Sequence

import torch

from ..formats import Part
from ..session import Session
from ..step.runner import Skip, StepStats
from .base import Boundary, Guard


class Losses(Guard):
    """Sums the steps' losses, and corrects upstream's logged means from those sums.

    Upstream makes up a loss for a NaN, and forgets its sums at a resume. Its figures stand where they are right.
    """

    name = "losses"
    serves = ("steps", "memory", "checkpoints")
    is_restless = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._window: Sequence[float] = (0.0, 0)  # A sum and a count, since the last log.
        self._total: Sequence[float] = (0.0, 0)  # The same, since step 1.
        self._skipped = 0
        self._window_differs = False  # From upstream's sum.
        self._total_differs = False
        self._being_logged: torch.Tensor | None = None

    def state_dict(self) -> Part:
        if self._being_logged is not None and not self.adapter.steps_since_log:  # A save that follows the log.
            return {"window": [0.0, 0], "total": list(self._total), "skipped": 0}
        return {"window": list(self._window), "total": list(self._total), "skipped": self._skipped}

    def load_state_dict(self, saved: Part) -> None:
        if saved:
            self._window = saved["window"]
            self._total = saved["total"]
            self._skipped = saved["skipped"]
        else:  # Stock wrote the checkpoint, so the total is rebuilt from its log.
            self._total = (0.0, 0)
            for entry in self.trainer.state.log_history:
                if isinstance(entry.get("loss"), int | float):
                    self._total = (self._total[0] + entry["loss"] * (entry["step"] - self._total[1]), entry["step"])
        self._window_differs = bool(self._window[1] or self._skipped)
        self._total_differs = True

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        if skip:
            self._skipped += 1
        else:
            self._window = _added(self._window, stats.loss)
            self._total = _added(self._total, stats.loss)
        if skip or stats.differs_from_upstream:
            self._window_differs = True
            self._total_differs = True

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        self._being_logged = boundary.call.get("tr_loss") if boundary.logs else None
        if self._being_logged is not None and self._window_differs:  # Upstream divides its sum by the steps.
            self._being_logged.fill_(_mean(self._window) * self.adapter.steps_since_log)

    def on_log(self, logs: dict[str, float], is_final: bool) -> None:
        if is_final:
            logs["train_loss"] = self.mean(logs["train_loss"])
        elif self._skipped:
            logs["skipped_steps"] = self._skipped

    def after_log_save_evaluate(self, boundary: Boundary) -> None:
        if self._being_logged is not None:
            if self._window_differs:
                self._being_logged.zero_()  # Upstream clears it by subtraction, which a NaN survives.
            self._window = (0.0, 0)
            self._skipped = 0
            self._window_differs = False
            self._being_logged = None

    def mean(self, upstream: float) -> float:
        return _mean(self._total) if self._total_differs else upstream


def _added(sums: Sequence[float], loss: float) -> Sequence[float]:
    return sums[0] + loss, sums[1] + 1


def _mean(sums: Sequence[float]) -> float:
    return sums[0] / sums[1] if sums[1] else math.nan
