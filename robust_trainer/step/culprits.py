"""Which of a step's rows caused a fault, as indices into the user's dataset and as text."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from .. import randomness
from ..compat.adapter import Batch
from ..engines.tensors import in_eval_mode, unwrapped
from .plan import IGNORED, is_joined

if TYPE_CHECKING:
    from ..session import Session

_MOST_ROWS = 1000
_MOST_TEXTS = 8
_MOST_TRIED = 64
_TEXT_LENGTH = 400


@dataclass
class Culprits:
    """``indices`` is None where the data has none. ``is_narrowed`` says that other rows were cleared."""

    indices: list[int] | None = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    is_narrowed: bool = False

    def details(self) -> dict[str, Sequence[object]]:
        """The keys of an event."""
        rows = self.texts[:_MOST_TRIED] if self.indices is None else self.indices[:_MOST_ROWS]
        return {"rows": rows, "texts": self.texts[:_MOST_TEXTS]}

    def __str__(self) -> str:
        if not self.indices:
            return f"the batch begins {self.texts[0][:120]!r}" if self.texts else "its rows are unknown"
        more = f" and {len(self.indices) - 8} more" if len(self.indices) > 8 else ""
        return f"dataset rows {', '.join(map(str, self.indices[:8]))}{more}, among them {self.texts[0][:120]!r}"

    @classmethod
    def joined(cls, ranks: list["Culprits"]) -> "Culprits":
        ranks = [one for one in ranks if one.is_narrowed] or ranks
        has_indices = all(one.indices is not None for one in ranks)
        indices = sorted({index for one in ranks for index in one.indices or ()}) if has_indices else None
        return cls(indices, [text for one in ranks for text in one.texts], ranks[0].is_narrowed)


@dataclass
class _Row:
    """One sequence of a batch."""

    inputs: dict[str, torch.Tensor]  # Without its padding.
    padded: list[int]

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"].tolist()


def _rows(batch: Batch) -> list[_Row]:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2:
        return []
    columns = {
        name: batch[name] for name in ("input_ids", "labels") if getattr(batch.get(name), "shape", 0) == ids.shape
    }
    mask = batch.get("attention_mask")
    rows = []
    for row in range(len(ids)):
        parts = [mask[row] != 0 if getattr(mask, "shape", 0) == ids.shape else slice(None)]
        if is_joined(batch) and batch["position_ids"].shape == ids.shape:
            starts = sorted({0, *(batch["position_ids"][row] == 0).nonzero().flatten().tolist()})
            parts = [slice(start, end) for start, end in zip(starts, [*starts[1:], None], strict=True)]
        rows += [_Row({name: one[row][part] for name, one in columns.items()}, ids[row].tolist()) for part in parts]
    return rows


def _text(session: "Session", ids: list[int]) -> str:
    text = session.adapter.decoded(ids)
    return text if len(text) <= _TEXT_LENGTH else f"{text[: _TEXT_LENGTH // 2]} ... {text[-_TEXT_LENGTH // 2 :]}"


def _described(session: "Session", rows: list[_Row], is_narrowed: bool) -> Culprits:
    indices = None
    with contextlib.suppress(Exception), randomness.preserved():  # The fault that is being reported matters more.
        indices = session.rules.indices_of(session.trainer, [[row.ids, row.padded] for row in rows]) if rows else []
    return Culprits(indices, [_text(session, row.ids) for row in rows[:_MOST_TRIED]], is_narrowed)


def as_text(session: "Session", batch: Batch) -> Culprits:
    return Culprits(None, [_text(session, row.ids) for row in _rows(batch)[:_MOST_TRIED]])


def among(session: "Session", rows: list[list[int]]) -> Culprits:
    return _described(session, [_Row({"input_ids": torch.tensor(ids)}, ids) for ids in rows], is_narrowed=False)


def in_batch(session: "Session", batch: Batch) -> Culprits:
    return _described(session, _rows(batch), is_narrowed=False)


def in_step(session: "Session", is_guilty: Callable[[float], bool] | None = None) -> Culprits:
    """A collective. ``is_guilty`` judges the loss of one row."""
    runner = session.runner
    batches = [call.values["inputs"] for _, call in runner.window]
    spoiled = [batch for batch, loss in zip(batches, runner.losses(), strict=False) if not math.isfinite(loss)]
    rows = [row for batch in spoiled or batches for row in _rows(batch)]
    is_text = not any(session.rules.why_not_by_rows(session.trainer, batch) for batch in batches)
    may_try = is_guilty and is_text and not session.engine.is_sharded and len(rows) <= _MOST_TRIED
    guilty = _tried(session, rows, is_guilty) if is_guilty and may_try else []
    return Culprits.joined(session.ranks.gather(_described(session, guilty or rows, bool(guilty or spoiled))))


def _tried(session: "Session", rows: list[_Row], is_guilty: Callable[[float], bool]) -> list[_Row]:
    """Each row goes through the bare model alone, without a gradient, so no override, metric or other rank sees it."""
    model = unwrapped(session.trainer.model)
    device = session.trainer.args.device
    guilty = []
    with contextlib.suppress(Exception), randomness.preserved(), torch.no_grad(), in_eval_mode(model):
        for row in [row for row in rows if (row.inputs["labels"][1:] != IGNORED).any()]:
            loss = model(**{name: one[None].to(device) for name, one in row.inputs.items()}, use_cache=False).loss
            guilty += [row] * is_guilty(float(loss))
    return guilty
