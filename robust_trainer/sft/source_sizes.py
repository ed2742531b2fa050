"""Preflight's figures for each source of a mixture: the rows and tokens that are used, and those that are left out."""

import contextlib

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..compat.adapter import row_order
from ..compat.mends import EARLIER_MASK
from ..formats import SOURCE_COLUMN
from ..preflight.result import PreflightResult, SourceSize
from .digests import stores_tokens
from .examined import Examined
from .sample import as_python, collate, draw, lengths, pick
from .source import origins

_MOST_SOURCES = 32  # With more, the column is no mixture's, and holds something such as URLs.
_SAMPLED_ROWS = 512  # Of all sources together, that are tokenized again.
_COLLATED_ROWS = 16  # Of each source, where only the collator can count tokens.


def measure(result: PreflightResult, data: Examined) -> None:
    given = data.source.dataset
    if not (data.is_trained_on and data.may_run_user_code and isinstance(given, datasets.Dataset)):
        return
    if given.features.get(SOURCE_COLUMN) != datasets.Value("string"):
        return
    column = given.data.column(SOURCE_COLUMN).fill_null("")
    if len(names := pc.unique(column)) > _MOST_SOURCES:
        return
    numbers = pc.index_in(column, names).to_numpy()[row_order(given)]
    meter = _Meter(data, _SAMPLED_ROWS // len(names))
    rows_of = {name: np.flatnonzero(numbers == number) for number, name in enumerate(names.to_pylist())}
    result.summary["sources"] = [meter.size_of(name, rows) for name, rows in rows_of.items() if len(rows)]


class _Meter:
    """Counts stored tokens where it can, and otherwise tokenizes a sample again."""

    def __init__(self, data: Examined, sampled_rows: int) -> None:
        self._data = data
        self._sampled_rows = sampled_rows
        self._is_exact = True
        prepared = data.preparation.dataset
        self._places = origins(data.source.dataset, data.preparation)
        self._widths = None  # For each given row, its stored tokens, or 0 if trl has dropped it.
        self._may_be_cut = None
        if self._places is not None and stores_tokens(prepared):
            limit = data.preparation.limit or np.inf
            own = lengths(prepared.data.column("input_ids"))[row_order(prepared)]
            earlier = _earlier_tokens(prepared)
            self._widths = np.zeros(len(data.source.dataset), int)
            self._widths[self._places] = np.minimum(own, limit) + earlier
            self._may_be_cut = np.ones(len(data.source.dataset), bool)
            self._may_be_cut[self._places] = own >= limit

    def size_of(self, name: str, rows: np.ndarray) -> SourceSize:
        self._is_exact = True
        kept = rows if self._places is None else rows[np.isin(rows, self._places)]
        used = None
        lost = None
        with contextlib.suppress(Exception):  # Another check reports a row that can't be read or rendered.
            used, lost = self._tokens(rows)
        return SourceSize(
            name=name,
            rows=len(kept),
            rows_left_out=len(rows) - len(kept),
            tokens=used,
            tokens_left_out=lost,
            is_estimate=not self._is_exact,
        )

    def _tokens(self, rows: np.ndarray) -> tuple[int, int | None]:
        preparation = self._data.preparation
        if preparation.in_collator:
            sample = collate(self._data.trainer, preparation, None, pick(rows, _COLLATED_ROWS))
            self._is_exact = sample.rows == len(rows)
            return round(sum(len(ids) for ids, _ in sample.sequences) * len(rows) / sample.rows), None
        if self._widths is not None and self._may_be_cut is not None:
            chosen, needed, scale = self._reread(rows[self._may_be_cut[rows]])
            return int(self._widths[rows].sum()), round((needed - self._widths[chosen]).clip(0).sum() * scale)
        _, needed, scale = self._reread(rows)
        kept = needed.clip(0, preparation.limit if preparation.cuts else None)
        return round(kept.sum() * scale), round((needed - kept).sum() * scale)

    def _reread(self, rows: np.ndarray) -> tuple[list[int], np.ndarray, float]:
        """A sample of these rows, their lengths before any cut, and how many rows each of them stands for."""
        source = self._data.source
        chosen = pick(rows, self._sampled_rows)
        drawn = draw(as_python(source.dataset), chosen)
        needed = [len(self._data.preparation.uncut(row, source.formatting_func)[0]) for row in drawn]
        self._is_exact = len(chosen) == len(rows)
        return chosen, np.array(needed, int), len(rows) / max(len(chosen), 1)


def _earlier_tokens(prepared: datasets.Dataset) -> np.ndarray:
    """For each row, the tokens of its sequences before the last. Their mask has a byte for each."""
    if EARLIER_MASK not in prepared.column_names or pa.types.is_null(prepared.data.column(EARLIER_MASK).type):
        return np.zeros(len(prepared), int)
    return pc.binary_length(prepared.data.column(EARLIER_MASK)).fill_null(0).to_numpy()[row_order(prepared)]
