"""Sorts all rows of a step into the cheapest passes: rectangles with little padding, or trees of shared prefixes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

RECOMPUTATION = 1.4  # A second forward pass adds a third to a full fine-tune, and half to an adapter's.


@dataclass(frozen=True, eq=False)
class Row:
    """One row of a step, without its padding. ``slot`` is the place of its micro-batch in the window."""

    ids: np.ndarray
    labels: np.ndarray
    slot: int = 0


@dataclass(frozen=True)
class Group:
    """The rows of one pass. In a tree, each row shares with the one before it all that they both begin with."""

    rows: Sequence[Row]
    size: int
    is_tree: bool = False

    @property
    def span(self) -> int:
        """How many positions each one attends over."""
        return self.size if self.is_tree else self.size // len(self.rows)


@dataclass(frozen=True)
class Costs:
    """The cost model of a pass, all in positions. Attention over ``attention`` costs as much as all the rest."""

    a_pass: float
    attention: float
    kept: float = math.inf  # A larger pass recomputes its activations.
    largest: float = math.inf  # A single row is always allowed.
    largest_tree: float = math.inf  # Some models apply a window by a token's place, whatever the mask says.
    multiple: int = 1  # Of every width. Some kernels are built anew for each shape, so collators keep shapes few.

    def padded(self, width: int) -> int:
        return width + -width % self.multiple

    def of(self, size: int, span: int) -> float:
        return (self.a_pass + size * (1 + span / self.attention)) * (RECOMPUTATION if size > self.kept else 1)

    def total(self, groups: Sequence[Group]) -> float:
        return sum(self.of(group.size, group.span) for group in groups)


def shared_length(one: Row, other: Row) -> int:
    width = min(len(one.ids), len(other.ids))
    differs = one.ids[:width] != other.ids[:width]
    return int(differs.argmax()) if differs.any() else width


def regroup(rows: Sequence[Row], costs: Costs, may_share: bool) -> list[Group]:
    plans = [rectangles(rows, costs), *([trees(rows, costs)] if may_share else [])]
    return min(plans, key=costs.total)


def rectangles(rows: Sequence[Row], costs: Costs) -> list[Group]:
    rows = sorted(rows, key=lambda row: -len(row.ids))

    def growing(start: int) -> Iterator[tuple[int, int]]:
        width = costs.padded(len(rows[start].ids))
        return ((count * width, width) for count in range(1, len(rows) - start + 1))

    return _cheapest(rows, costs, growing, is_tree=False)


def trees(rows: Sequence[Row], costs: Costs) -> list[Group]:
    """The cost of attention bounds a tree, so the work stays linear in the window."""
    rows = sorted(rows, key=lambda row: row.ids.tobytes())
    new = [len(row.ids) - shared_length(before, row) for before, row in zip(rows, rows[1:], strict=False)]

    def growing(start: int) -> Iterator[tuple[int, int]]:
        sizes = map(costs.padded, itertools.accumulate(new[start:], initial=len(rows[start].ids)))
        return ((size, size) for size in sizes)

    return _cheapest(rows, replace(costs, largest=min(costs.largest, costs.largest_tree)), growing, is_tree=True)


def _cheapest(
    rows: Sequence[Row], costs: Costs, growing: Callable[[int], Iterator[tuple[int, int]]], is_tree: bool
) -> list[Group]:
    """``growing`` gives the size and the span of the group that begins at a row, for each further row."""
    # For each number of rows: their lowest cost, and the start and the size of their last group.
    best = [(0.0, 0, 0), *[(math.inf, 0, 0)] * len(rows)]
    for start in range(len(rows)):
        for stop, (size, span) in enumerate(growing(start), start + 1):
            if size > costs.largest and stop > start + 1:
                break
            best[stop] = min(best[stop], (best[start][0] + costs.of(size, span), start, size))
    groups = []
    stop = len(rows)
    while stop:
        _, start, size = best[stop]
        groups.append(Group(rows[start:stop], size, is_tree and stop > start + 1))
        stop = start
    return sorted(groups, key=lambda group: -group.size)  # A shortage then costs least, and the allocator reuses most.
