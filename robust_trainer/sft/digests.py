"""A 64-bit digest of each row's tokens, by which rows are recognised without being kept."""

import functools
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np

from ..compat.adapter import row_order
from .sample import is_stored_table, lengths

_ROWS_AT_ONCE = 2000


@functools.cache
def _weights(bits: int) -> np.ndarray:
    """One odd number for each position. A longer table begins with the shorter ones."""
    return np.random.PCG64(0).random_raw(1 << bits) | np.uint64(1)


def _digests(values: np.ndarray, widths: np.ndarray, limit: int | None) -> np.ndarray:
    ends = np.cumsum(widths)
    places = np.arange(len(values)) - np.repeat(ends - widths, widths)
    terms = (values.astype(np.int64) + 1).view(np.uint64) * _weights(int(widths.max(initial=1)).bit_length())[places]
    if limit:
        terms[places >= limit] = 0
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    return sums[ends] - sums[ends - widths]


def digest(ids: Sequence[int] | np.ndarray, limit: int | None) -> int:
    """Only the first ``limit`` tokens count, as a collator may cut there."""
    return int(_digests(np.asarray(ids), np.array([len(ids)]), limit)[0])


def stores_tokens(dataset: Any) -> bool:
    return is_stored_table(dataset) and "input_ids" in dataset.column_names


def stored_digests(dataset: datasets.Dataset, limit: int | None) -> np.ndarray:
    found = [np.zeros(0, np.uint64)]
    for chunk in dataset.data.column("input_ids").chunks:
        for offset in range(0, len(chunk), _ROWS_AT_ONCE):
            part = chunk.slice(offset, _ROWS_AT_ONCE)
            found.append(_digests(part.flatten().to_numpy(zero_copy_only=False), lengths(part), limit))
    return np.concatenate(found)[row_order(dataset)]
