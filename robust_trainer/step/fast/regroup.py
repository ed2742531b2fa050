"""Sorts all rows of a step into the cheapest passes: rectangles with little padding, or trees of shared prefixes."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

RECOMPUTATION = 1.4  # A second forward pass adds a third to a full fine-tune, and half to an adapter's.
_Widths = TypeVar("_Widths", int, np.ndarray)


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

    def padded(self, width: _Widths) -> _Widths:
        return width + -width % self.multiple

    def of(self, size: int | np.ndarray, span: int | np.ndarray) -> Any:
        """The cost of a pass, or of each of several."""
        return (self.a_pass + size * (1 + span / self.attention)) * RECOMPUTATION ** (size > self.kept)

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

    def growing(start: int) -> tuple[np.ndarray, np.ndarray | int]:
        width = costs.padded(len(rows[start].ids))
        most = max(int(min(costs.largest / width, len(rows) - start)), 1)
        return width * np.arange(1, most + 1), width

    return _cheapest([[row] for row in rows], costs, growing, is_tree=False)


def trees(rows: Sequence[Row], costs: Costs) -> list[Group]:
    """The cost of attention bounds a tree, so the work stays linear in the window."""
    largest = min(costs.largest, costs.largest_tree)
    runs = _runs_of_repeats(rows, lambda row: costs.padded(len(row.ids)) <= largest)
    firsts = [run[0] for run in runs]
    new = [len(row.ids) - shared_length(before, row) for before, row in itertools.pairwise(firsts)]
    added = list(itertools.accumulate(new, initial=0))  # By all runs up to each, but the first.
    all_added = np.array(added)

    def growing(start: int) -> tuple[np.ndarray, np.ndarray | int]:
        offset = len(firsts[start].ids) - added[start]
        stop = bisect.bisect_right(added, largest - offset, lo=start + 1)
        sizes = costs.padded(all_added[start:stop] + offset)
        sizes = sizes[: max(np.count_nonzero(sizes <= largest), 1)]
        return sizes, sizes

    return _cheapest(runs, costs, growing, is_tree=True)


def _runs_of_repeats(rows: Sequence[Row], fits: Callable[[Row], bool]) -> list[list[Row]]:
    """The rows in a tree's order. A repeat adds nothing to a tree, so it goes wherever its first does."""
    runs: list[list[Row]] = []
    for _, equal in itertools.groupby(sorted(rows, key=_tokens), key=_tokens):
        run = list(equal)
        runs += [run] if fits(run[0]) else [[row] for row in run]
    return runs


def _tokens(row: Row) -> bytes:
    return row.ids.tobytes()


def _cheapest(
    runs: list[list[Row]],
    costs: Costs,
    growing: Callable[[int], tuple[np.ndarray, np.ndarray | int]],
    is_tree: bool,
) -> list[Group]:
    """``growing`` gives the sizes and the spans of the groups that begin at a run of rows, as far as they fit."""
    # For each number of runs: their lowest cost, and the start and the size of their last group.
    lowest = np.array([0.0, *[math.inf] * len(runs)])
    last_start, last_size = np.zeros((2, len(lowest)), int)
    for start in range(len(runs)):
        sizes, spans = growing(start)
        totals = lowest[start] + costs.of(sizes, spans)
        better = np.flatnonzero(totals < lowest[start + 1 : start + 1 + len(sizes)])
        stops = start + 1 + better
        lowest[stops] = totals[better]
        last_start[stops] = start
        last_size[stops] = sizes[better]
    groups = []
    stop = len(runs)
    while stop:
        start = int(last_start[stop])
        rows = list(itertools.chain.from_iterable(runs[start:stop]))
        groups.append(Group(rows, int(last_size[stop]), is_tree and len(rows) > 1))
        stop = start
    return sorted(groups, key=lambda group: -group.size)  # A shortage then costs least, and the allocator reuses most.
