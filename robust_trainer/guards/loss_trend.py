"""The guard that records where the loss began and where it ends, for the verdict."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ..formats import Course, Part
from ..session import Session
from ..step.runner import Skip, StepStats
from ..storage.base import step_of
from .base import Guard

_STEPS = 100


class LossTrend(Guard):
    """Keeps the losses of the first and the last steps. The very first is the model's before any update."""

    name = "steps"
    part = "progress"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._first: list[float] | None = []  # None if the run began without this guard.
        self._last: list[float] = []
        self._count = 0

    def state_dict(self) -> Part:
        return {"first": copy.copy(self._first), "last": list(self._last), "count": self._count}

    def load_state_dict(self, saved: Part) -> None:
        self._first = None if saved.get("first") is None else list(saved["first"])
        self._last = list(saved.get("last", ()))
        self._count = saved.get("count", 0)

    def on_rollback(self, parts: Mapping[str, Part]) -> None:
        self.load_state_dict(parts.get(self.part, {}))

    def on_start(self) -> None:
        if not self.session.start:
            self.session.status.write(loss=None)

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        if skip or self._first is None or not math.isfinite(stats.loss):
            return
        if len(self._first) < _STEPS:
            self._first.append(stats.loss)
        self._last.append(stats.loss)
        del self._last[:-_STEPS]
        self._count += 1
        if self._count == 1:
            self.session.status.write(loss=self._course())

    def on_log(self, logs: dict[str, float], is_final: bool) -> None:
        self.session.status.fields["loss"] = self._course()  # The heartbeat writes it.

    def before_exit(self, interrupted: bool) -> None:
        self.session.status.write(loss=self._course(), evaluations=self._evaluations())

    def _evaluations(self) -> dict[str, list[list[float]]]:
        """The first, the lowest and the last of each loss, up to the weights that the run ends with.

        The log can't tell these from a script's later ``evaluate()`` on other rows.
        """
        state = self.trainer.state
        curves = defaultdict(list)
        kept = self.trainer.args.load_best_model_at_end and step_of(Path(state.best_model_checkpoint or "").name)
        for row in [row for row in state.log_history if row.get("step", 0) <= (kept or state.global_step)]:
            for name, value in row.items():
                if name.startswith("eval_") and name.endswith("loss") and isinstance(value, float):
                    curves[name].append([row.get("step", 0), value])
        return {name: [curve[0], min(curve, key=lambda pair: pair[1]), curve[-1]] for name, curve in curves.items()}

    def _course(self) -> Course | None:
        if not self._first:
            return None
        count = max(min(self._count // 4, _STEPS), 1)
        initial = self._first[0]
        opening = self._first[:count]
        closing = self._last[-count:]
        # One batch is a noisy measure, so the first steps stand for it, unless they are far above it already.
        jumps = [abs(loss - following) for loss, following in zip(self._last, self._last[1:], strict=False)]
        noise = min(3 * statistics.median(jumps or [0.0]), abs(initial))
        began = sum(opening) / len(opening)
        ended = sum(closing) / len(closing) if self._count > 1 else None
        return Course(initial=initial, began=began if began <= initial + noise else initial, ended=ended)
