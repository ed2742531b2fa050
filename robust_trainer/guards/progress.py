"""Records where the loss began and where it ends, for the verdict."""

import math
import statistics
from collections.abc import Sequence

from ..formats import Course, Part
from ..step.runner import Skip, StepStats
from .base import Guard

_STEPS = 100


class Progress(Guard):
    """The first step's loss is the model's before any update, and is there anyway: nothing more is computed."""

    name, serves = "progress", ("steps",)
    _first: Sequence[float] | None = ()  # None if the run began without this guard.
    _last: Sequence[float] = ()
    _count = 0

    def state_dict(self) -> Part:
        return {"first": self._first, "last": self._last, "count": self._count}

    def load_state_dict(self, saved: Part) -> None:
        self._first, self._last, self._count = saved.get("first"), saved.get("last", ()), saved.get("count", 0)

    def on_rollback(self, parts: dict[str, Part]) -> None:
        self.load_state_dict(parts.get(self.name, {}))

    def on_start(self) -> None:
        if not self.session.start:
            self.session.status.write(loss=None)

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        if skip or self._first is None or not math.isfinite(stats.loss):
            return
        self._first = (*self._first, stats.loss) if len(self._first) < _STEPS else self._first
        self._last, self._count = (*self._last[1 - _STEPS :], stats.loss), self._count + 1
        if self._count == 1:
            self.session.status.write(loss=self._course())

    def on_log(self, logs: dict[str, float], is_final: bool) -> None:
        self.session.status.fields["loss"] = self._course()  # The heartbeat writes it.

    def before_exit(self, interrupted: bool) -> None:
        self.session.status.write(loss=self._course())

    def _course(self) -> Course | None:
        if not self._first:
            return None
        count = max(min(self._count // 4, _STEPS), 1)
        initial, opening, closing = self._first[0], self._first[:count], self._last[-count:]
        # One batch is a noisy measure, so the first steps stand for it, unless they are far above it already.
        jumps = [abs(one - other) for one, other in zip(self._last, self._last[1:], strict=False)]
        noise = min(3 * statistics.median(jumps or [0.0]), abs(initial))
        began = sum(opening) / len(opening)
        ended = sum(closing) / len(closing) if self._count > 1 else None
        return Course(initial=initial, began=began if began <= initial + noise else initial, ended=ended)
