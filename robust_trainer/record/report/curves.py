"""Logged numbers as arrays, and how to thin them without losing what matters."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json as pa_json

_KEYS = ("loss", "grad_norm", "learning_rate", "lr", "skipped_steps")
_BLOCK_BYTES = 1 << 20


@dataclass
class Curve:
    """Values by rising step. A value that was not finite stays in, as NaN or infinity."""

    steps: np.ndarray = field(default_factory=lambda: np.empty(0))
    values: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: np.ndarray | list[int]) -> "Curve":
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
        keep = {0, len(self) - 1}
        start = 0
        for part in np.array_split(self.values, stretches):
            keep |= {start + int(part.argmin()), start + int(part.argmax())}
            start += len(part)
        return self[sorted(keep)]

    def medians(self, stretches: int) -> "Curve":
        steps = [np.median(part) for part in np.array_split(self.steps, stretches)]
        values = [np.median(part) for part in np.array_split(self.values, stretches)]
        return Curve(np.array(steps), np.array(values))


def read_log(path: Path, null_is_nan: bool) -> tuple[dict[str, Curve], dict[str, object]]:
    """The curves and the last row. We write NaN as null; LLaMA-Factory has written null for what a row lacks."""
    parts = []
    last: dict[str, object] = {}
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES) + file.readline():
            parts.append(_by_arrow(block, null_is_nan) or _by_row(_rows(block), "current_steps", null_is_nan))
            last = (_rows(b"\n".join(block.rsplit(b"\n", 3)[-3:])) or [last])[-1]
    return _joined(parts), last


def read_history(history: list[object], null_is_nan: bool) -> dict[str, Curve]:
    return _joined([_by_row([row for row in history if isinstance(row, dict)], "step", null_is_nan)])


def _by_arrow(block: bytes, null_is_nan: bool) -> dict[str, Curve] | None:
    """A block's curves as Arrow reads them: twice as fast as ``json``, but None if the block has one odd line."""
    if not block.startswith(b"{"):
        return None
    # Arrow can't tell null from absent, so null travels as a number that no float32 can be.
    text = block.replace(b'": null', b'": 1e308') if null_is_nan else block
    try:
        keys = {*_KEYS, *map(json.loads, set(re.findall(rb'"(?:eval_[^"]*loss|(?:eval_)?loss/[^"]+)"', text)))}
        schema = pa.schema([(key, pa.float64()) for key in (*keys, "current_steps")])
        options = pa_json.ParseOptions(schema, unexpected_field_behavior="ignore")
        table = pa_json.read_json(pa.BufferReader(text), pa_json.ReadOptions(False, len(text) + 1), options)
    except ValueError:
        return None
    curves = {}
    for key in keys:
        present = table[key].is_valid().to_numpy()
        values = table[key].to_numpy()
        curves[key] = Curve(table["current_steps"].to_numpy(), np.where(values == 1e308, np.nan, values))[present]
    return curves


def _rows(block: bytes) -> list[dict[str, object]]:
    rows = []
    for line in block.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def _by_row(rows: list[dict[str, object]], step_key: str, null_is_nan: bool) -> dict[str, Curve]:
    curves = {}
    for key in set().union(*rows):
        if (
            key in _KEYS
            or key.startswith(("loss/", "eval_loss/"))
            or (key.startswith("eval_") and key.endswith("loss"))
        ):
            having_key = [row for row in rows if key in row and (null_is_nan or row[key] is not None)]
            steps = _floats([row.get(step_key) for row in having_key])
            curves[key] = Curve(steps, _floats([row[key] for row in having_key]))
    return curves


def _joined(parts: list[dict[str, Curve]]) -> dict[str, Curve]:
    curves = {}
    for key in sorted(set().union(*parts)):
        pieces = [(part[key].steps, part[key].values) for part in parts if key in part]
        curves[key] = _standing(Curve(*np.concatenate(pieces, axis=1)))
    if "lr" in curves:
        curves["learning_rate"] = curves.pop("lr").filled_from(curves.get("learning_rate", Curve()))
    return {key: curve for key, curve in curves.items() if curve}


def _floats(column: list[object]) -> np.ndarray:
    try:
        return np.fromiter(column, float, len(column))
    except (TypeError, ValueError, OverflowError):
        return np.array([number(value, np.nan) for value in column])


def number(value: object, default: float = 0.0) -> float:
    """A finite number out of a file that anyone may have written."""
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, int | float | str) and abs(float(value)) < 1e300:
            return float(value)
    return default


def _standing(curve: Curve) -> Curve:
    """The curve without the rows that a restart from an earlier step superseded."""
    curve = curve[np.abs(curve.steps) < 1e15]
    least_later = np.append(np.minimum.accumulate(curve.steps[::-1])[::-1], np.inf)[1:]
    return curve[curve.steps < least_later]
