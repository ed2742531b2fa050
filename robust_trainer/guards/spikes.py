"""Tells a loss or gradient norm far above the recent ones from ordinary noise."""

from collections import deque
from typing import Any

WINDOW = 100
WARM_UP = 10
# Against the window's 90th percentile, so that a noisy run has a high bar and one spike doesn't hide the next.
_LOSS_FACTOR, _LOSS_MARGIN = 2.0, 1.0
_NORM_FACTOR = 10.0


def _high(values: deque[float]) -> float | None:
    return sorted(values)[int(0.9 * (len(values) - 1))] if len(values) >= WARM_UP else None


class Spikes:
    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=WINDOW)
        self._norms: deque[float] = deque(maxlen=WINDOW)

    def describe(self, loss: float, norm: float | None) -> str | None:
        """What is unusual about this step, if anything."""
        usual = _high(self._losses)
        if usual is not None and loss - usual > max((_LOSS_FACTOR - 1) * abs(usual), _LOSS_MARGIN):
            return f"the loss is {loss:.4g}, where recent steps stay under {usual:.4g}"
        usual = _high(self._norms)
        if usual and norm is not None and norm > _NORM_FACTOR * usual:
            return f"the gradient norm is {norm:.4g}, where recent steps stay under {usual:.4g}"
        return None

    def learn(self, loss: float, norm: float | None) -> None:
        self._losses.append(loss)
        if norm is not None:
            self._norms.append(norm)

    def state_dict(self) -> dict[str, Any]:
        return {"losses": list(self._losses), "norms": list(self._norms)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._losses, self._norms = deque(saved["losses"], WINDOW), deque(saved["norms"], WINDOW)
