"""Finds the positions of a batch that have to be computed: each distinct prefix once, and no padding."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Distinct:
    """For each position of a batch, the one that is computed in its place. Positions are counted over all rows.

    All padding has one stand-in, so that it keeps plausible values, and all of its gradient arrives in one place.
    """

    stand_ins: np.ndarray  # In the shape of the batch.
    padding: int | None  # The stand-in of the padding.

    @property
    def computed(self) -> np.ndarray:
        """The positions that stand in for themselves."""
        return np.flatnonzero(self.stand_ins.ravel() == np.arange(self.stand_ins.size))

    @property
    def merged(self) -> np.ndarray:
        """The tokens that another one with the same prefix stands in for."""
        stand_ins = self.stand_ins.ravel()
        return np.flatnonzero((stand_ins != np.arange(stand_ins.size)) & (stand_ins != self.padding))


def find_distinct(
    ids: np.ndarray, mask: np.ndarray, position_ids: np.ndarray, skips_padding: bool, shares_prefixes: bool
) -> Distinct:
    """All three have the batch's shape. Only padding on the right is skipped: that on the left predicts a token."""
    rows, width = ids.shape
    stand_ins = np.arange(ids.size)
    ends = ((mask != 0) * np.arange(1, width + 1)).max(1) if skips_padding else np.full(rows, width)
    if shares_prefixes:
        tokens = np.stack([ids, mask, position_ids], -1).reshape(ids.size, 3)
        in_order = sorted(_sequences(position_ids, ends), key=lambda places: tokens[places].tobytes())
        for before, places in itertools.pairwise(in_order):
            shared = common_start(tokens[before], tokens[places])
            stand_ins[places[:shared]] = stand_ins[before[:shared]]
    padded = np.flatnonzero(np.arange(width) >= ends[:, None])
    stand_ins[padded] = padded[:1]
    return Distinct(stand_ins.reshape(ids.shape), int(padded[0]) if len(padded) else None)


def _sequences(position_ids: np.ndarray, ends: np.ndarray) -> Iterator[np.ndarray]:
    """The places of each sequence. A packed row has several, each of which is numbered from 0."""
    width = position_ids.shape[1]
    for row, end in enumerate(ends):
        numbers = position_ids[row, :end]
        starts = 1 + np.flatnonzero((numbers[1:] == 0) & (numbers[:-1] > 0))
        yield from np.split(row * width + np.arange(end), starts)


def common_start(one: np.ndarray, other: np.ndarray) -> int:
    """How many tokens two sequences begin with alike. A token is one number, or a row of them."""
    width = min(len(one), len(other))
    differing, *_ = np.nonzero(one[:width] != other[:width])
    return int(differing[0]) if len(differing) else width
