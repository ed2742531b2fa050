"""The sequences of a batch, and the digest by which each is known again."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import xxhash

_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids")


class Tokens(NamedTuple):
    """A copy of a batch's token columns, as one tensor. A collator may fill the batch's own tensors again."""

    names: tuple[str, ...]
    stacked: torch.Tensor

    @classmethod
    def of(cls, columns: Mapping[str, torch.Tensor]) -> "Tokens":
        device = columns["input_ids"].device
        return cls(tuple(columns), torch.stack([column.to(device, torch.int64) for column in columns.values()]))

    def arrays(self) -> dict[str, np.ndarray]:
        """For a copy that is on the host."""
        stacked = self.stacked.numpy()
        return {name: stacked[place] for place, name in enumerate(self.names)}


def token_columns(batch: object) -> dict[str, torch.Tensor]:
    """Those of a batch's columns that say what its sequences are. Nothing, unless it is rows of tokens with labels."""
    if not isinstance(batch, Mapping) or len(shape := getattr(batch.get("input_ids"), "shape", ())) != 2:
        return {}
    found = {}
    for name in _COLUMNS:
        if isinstance(column := batch.get(name), torch.Tensor) and column.shape == shape:
            found[name] = column
    return found if "input_ids" in found and "labels" in found else {}


def digest_of(ids: object) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, np.int64).data) >> 1  # It has to fit an int64.


def spans_in(columns: Mapping[str, np.ndarray]) -> list[slice]:
    """Where each sequence is, without its padding, if the rows are laid end to end.

    Only a packed or padding-free row has several.
    """
    rows, width = columns["input_ids"].shape
    # As bytes, which are searched many times faster than a small array.
    is_real = columns["attention_mask"].astype(bool).tobytes() if "attention_mask" in columns else b""
    is_first = (columns["position_ids"] == 0).tobytes() if "position_ids" in columns else b""
    spans = []
    for row in range(rows):
        start = row * width
        end = start + width
        if (first_real := is_real.find(True, start, end)) >= 0:
            start = first_real
            end = is_real.rfind(True, start, end) + 1
        while (next_start := is_first.find(True, start + 1, end)) >= 0:
            spans.append(slice(start, next_start))
            start = next_start
        spans.append(slice(start, end))
    return spans
