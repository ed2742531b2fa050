"""Logged numbers as arrays, and how to thin them without losing what matters."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

_KEYS = re.compile("loss|eval_(.+_)?loss|grad_norm|learning_rate|lr|skipped_steps")


@dataclass
class Curve:
    """Values by rising step. A value that was not finite stays in, as NaN or infinity."""

    steps: np.ndarray = field(default_factory=lambda: np.empty(0))
    values: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> "Curve":
        return Curve(self.steps[index], self.values[index])

    def finite(self) -> "Curve":
        return self[np.isfinite(self.values)]

    def filled_from(self, other: "Curve") -> "Curve":
        steps, first = np.unique(np.concatenate([self.steps, other.steps]), return_index=True)
        return Curve(steps, np.concatenate([self.values, other.values])[first])

    def extremes(self, stretches: int) -> "Curve":
        """The ends, and the lowest and highest point of each stretch, so that no spike is averaged away."""
        if len(self) <= 2 * stretches:
            return self
        keep, start = {0, len(self) - 1}, 0
        for part in np.array_split(self.values, stretches):
            keep |= {start + int(part.argmin()), start + int(part.argmax())}
            start += len(part)
        return self[sorted(keep)]

    def medians(self, stretches: int) -> "Curve":
        steps, values = ([np.median(part) for part in np.array_split(a, stretches)] for a in (self.steps, self.values))
        return Curve(np.array(steps), np.array(values))


def read_curves(blocks: Iterable[list[Any]], step_key: str, null_is_nan: bool) -> dict[str, Curve]:
    """From blocks of rows. We write NaN as null, whereas LLaMA-Factory has written null for what a row lacks."""
    parts = defaultdict(list)
    for block in blocks:
        rows = [row for row in block if isinstance(row, dict)]
        steps = _floats([row.get(step_key) for row in rows])
        for key in filter(_KEYS.fullmatch, set().union(*rows)):
            has = [key in row for row in rows] if null_is_nan else [row.get(key) is not None for row in rows]
            parts[key].append((steps[np.array(has)], _floats([row[key] for row in compress(rows, has)])))
    curves = {key: _standing(Curve(*np.concatenate(parts[key], axis=1))) for key in sorted(parts)}
    if "lr" in curves:
        curves["learning_rate"] = curves.pop("lr").filled_from(curves.get("learning_rate", Curve()))
    return {key: curve for key, curve in curves.items() if curve}


def _floats(column: list[Any]) -> np.ndarray:
    try:
        return np.fromiter(column, float, len(column))
    except (TypeError, ValueError, OverflowError):
        return np.array([number(value, np.nan) for value in column])


def number(value: Any, default: float = 0.0) -> float:
    """A finite number out of a file that anyone may have written."""
    try:
        return float(value) if abs(float(value)) < 1e300 else default
    except (TypeError, ValueError, OverflowError):
        return default


def _standing(curve: Curve) -> Curve:
    """Without the rows that a restart from an earlier step superseded."""
    curve = curve[np.abs(curve.steps) < 1e15]
    least_later = np.append(np.minimum.accumulate(curve.steps[::-1])[::-1], np.inf)[1:]
    return curve[curve.steps < least_later]
