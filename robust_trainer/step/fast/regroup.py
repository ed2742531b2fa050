"""Sorts all rows of a step into the cheapest passes.

A pass is a rectangle with little padding, a tree of shared prefixes, or for a model that takes no tree, a rectangle
that is compacted.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .distinct import common_start

RECOMPUTATION = 1.4  # A second forward pass adds a third to a full fine-tune, and half to an adapter's.
AROUND_COMPACTED = 0.15  # What a position costs that only the residual sums and the like still compute.
_Widths = TypeVar("_Widths", int, np.ndarray)
_Counts = int | np.ndarray  # Of one pass, or of each of several.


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
    distinct: int | None = None  # How many of its positions are computed, if it is compacted.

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
    masked: float = 1.0  # How much dearer attention is under a tree's mask.
    multiple: int = 1  # Of every width. Some kernels are built anew for each shape, so collators keep shapes few.

    def padded(self, width: _Widths) -> _Widths:
        return width + -width % self.multiple

    def of(self, size: _Counts, span: _Counts | float, distinct: _Counts | None = None) -> Any:
        """The cost of a pass, or of each of several."""
        position_wise = size if distinct is None else distinct + AROUND_COMPACTED * size
        return (self.a_pass + position_wise + size * span / self.attention) * RECOMPUTATION ** (size > self.kept)

    def total(self, groups: Sequence[Group]) -> float:
        spans = [group.span * (self.masked if group.is_tree else 1) for group in groups]
        return sum(self.of(group.size, span, group.distinct) for group, span in zip(groups, spans, strict=True))


class _Growing(NamedTuple):
    """The groups that begin at one run of rows, from the smallest on and as far as they fit."""

    sizes: np.ndarray
    spans: _Counts
    distinct: np.ndarray | None = None


def shared_length(one: Row, other: Row) -> int:
    return common_start(one.ids, other.ids)


def regroup(rows: Sequence[Row], costs: Costs, may_share: bool, may_compact: bool = False) -> list[Group]:
    plans = [rectangles(rows, costs)]
    if may_share:
        plans.append(trees(rows, costs))
    if may_compact:
        plans.append(compacted(rows, costs))
    return min(plans, key=costs.total)


def rectangles(rows: Sequence[Row], costs: Costs) -> list[Group]:
    rows = sorted(rows, key=lambda row: -len(row.ids))

    def growing(start: int) -> _Growing:
        width = costs.padded(len(rows[start].ids))
        most = max(int(min(costs.largest / width, len(rows) - start)), 1)
        return _Growing(width * np.arange(1, most + 1), width)

    return _cheapest([[row] for row in rows], costs, growing, is_tree=False)


def trees(rows: Sequence[Row], costs: Costs) -> list[Group]:
    """The cost of attention bounds a tree, so the work stays linear in the window."""
    largest = min(costs.largest, costs.largest_tree)
    runs = _runs_of_repeats(rows, lambda row: costs.padded(len(row.ids)) <= largest)
    firsts = [run[0] for run in runs]
    new = [len(row.ids) - shared_length(before, row) for before, row in itertools.pairwise(firsts)]
    added = list(itertools.accumulate(new, initial=0))  # By all runs up to each, but the first.
    all_added = np.array(added)

    def growing(start: int) -> _Growing:
        offset = len(firsts[start].ids) - added[start]
        stop = bisect.bisect_right(added, largest - offset, lo=start + 1)
        sizes = costs.padded(all_added[start:stop] + offset)
        sizes = sizes[: max(np.count_nonzero(sizes <= largest), 1)]
        return _Growing(sizes, sizes * costs.masked)

    return _cheapest(runs, costs, growing, is_tree=True)


def compacted(rows: Sequence[Row], costs: Costs) -> list[Group]:
    rows = sorted(rows, key=_tokens)
    lengths = np.array([len(row.ids) for row in rows])
    added = np.cumsum(lengths - [0, *map(shared_length, rows, rows[1:])])  # By all rows up to each.

    def growing(start: int) -> _Growing:
        most = max(int(min(costs.largest / lengths[start], len(rows) - start)), 1)
        widths = costs.padded(np.maximum.accumulate(lengths[start : start + most]))
        sizes = widths * np.arange(1, most + 1)
        fitting = max(int(np.count_nonzero(sizes <= costs.largest)), 1)
        distinct = added[start : start + fitting] - added[start] + lengths[start]
        return _Growing(sizes[:fitting], widths[:fitting], distinct)

    return _cheapest([[row] for row in rows], costs, growing, is_tree=False)


def _runs_of_repeats(rows: Sequence[Row], fits: Callable[[Row], bool]) -> list[list[Row]]:
    """The rows in a tree's order. A repeat adds nothing to a tree, so it goes wherever its first does."""
    runs: list[list[Row]] = []
    for _, equal in itertools.groupby(sorted(rows, key=_tokens), key=_tokens):
        run = list(equal)
        runs += [run] if fits(run[0]) else [[row] for row in run]
    return runs


def _tokens(row: Row) -> bytes:
    return row.ids.tobytes()


def _cheapest(runs: list[list[Row]], costs: Costs, growing: Callable[[int], _Growing], is_tree: bool) -> list[Group]:
    # For each number of runs: their lowest cost, and the start of their last group.
    lowest = np.array([0.0, *[math.inf] * len(runs)])
    last_start = np.zeros(len(lowest), int)
    for start in range(len(runs)):
        totals = lowest[start] + costs.of(*growing(start))
        better = np.flatnonzero(totals < lowest[start + 1 : start + 1 + len(totals)])
        lowest[start + 1 + better] = totals[better]
        last_start[start + 1 + better] = start
    groups = []
    stop = len(runs)
    while stop:
        start = int(last_start[stop])
        rows = list(itertools.chain.from_iterable(runs[start:stop]))
        sizes, _, distinct = growing(start)
        last = stop - start - 1
        computed = None if distinct is None or len(rows) == 1 else int(distinct[last])
        groups.append(Group(rows, int(sizes[last]), is_tree and len(rows) > 1, computed))
        stop = start
    return sorted(groups, key=lambda group: -group.size)  # A shortage then costs least, and the allocator reuses most.
