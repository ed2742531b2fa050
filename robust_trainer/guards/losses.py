"""The logged loss and ``train_loss`` are means over the steps that happened, in every attempt.

Upstream replaces a non-finite loss with a made-up one, and forgets its sums at a resume. Its own figures stand
wherever they are right.
"""

import math
from typing import Any

import torch


class Losses:
    def __init__(self) -> None:
        self._window: list[float] = [0.0, 0]
        self._total: list[float] = [0.0, 0]
        self.skipped = 0
        self._window_differs = self._total_differs = False

    def state_dict(self) -> dict[str, Any]:
        return {"window": list(self._window), "total": list(self._total), "skipped": self.skipped}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._window, self._total, self.skipped = list(saved["window"]), list(saved["total"]), saved["skipped"]
        self._window_differs, self._total_differs = bool(self._window[1] or self.skipped), True

    def recall(self, history: list[dict[str, Any]]) -> None:
        """Rebuild the total from the log of a checkpoint that stock wrote."""
        self._total_differs, previous = True, 0
        for entry in history:
            if isinstance(entry.get("loss"), int | float):
                steps, previous = entry["step"] - previous, entry["step"]
                self._total = [self._total[0] + entry["loss"] * steps, self._total[1] + steps]

    def add(self, loss: float, skipped: bool, redone: bool) -> None:
        if skipped:
            self.skipped += 1
        else:
            for sums in (self._window, self._total):
                sums[0], sums[1] = sums[0] + loss, sums[1] + 1
        if skipped or redone:
            self._window_differs = self._total_differs = True

    def correct(self, tr_loss: torch.Tensor, steps: int) -> None:
        """Set upstream's running sum so that dividing it by ``steps`` gives the true mean."""
        if self._window_differs:
            tr_loss.fill_(_mean(self._window) * steps)

    def logged(self, tr_loss: torch.Tensor) -> None:
        if self._window_differs:
            tr_loss.zero_()  # Upstream clears it by subtraction, which a NaN survives.
        self._window, self.skipped, self._window_differs = [0.0, 0], 0, False

    def mean(self, upstream: float) -> float:
        return _mean(self._total) if self._total_differs else upstream


def _mean(sums: list[float]) -> float:
    return sums[0] / sums[1] if sums[1] else math.nan
