"""The rows that had the highest loss when they were last trained on, in bounded memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ...formats import Part

SHOWN = 20
# Rows drop out as they are trained on again, so more are kept than shown.
_KEPT = 10 * SHOWN
_TABLES = ("earlier", "recent", "own_earlier")


class Ranked(NamedTuple):
    """A row's mean loss at one step. ``key`` is its number, or else its digest with a minus sign."""

    loss: float
    step: int
    key: int
    place: int | None


#: Rows by their keys. They are plain tuples, as a checkpoint holds them.
_Table = dict[int, tuple[Any, ...]]


class Ranking:
    """Holds this epoch's rows apart from the earlier ones, whose higher losses would crowd them out."""

    def __init__(
        self, earlier: Iterable[Ranked] = (), recent: Iterable[Ranked] = (), own_earlier: Iterable[Ranked] = ()
    ) -> None:
        self.earlier = _table(earlier)  # The same on all ranks, less those that this one met again.
        self.recent = _table(recent)
        self.own_earlier = _table(own_earlier)

    @classmethod
    def from_state(cls, saved: Part) -> "Ranking":
        return cls(*([Ranked(*row) for row in saved.get(name, ())] for name in _TABLES))

    def state(self) -> Part:
        return {name: list(getattr(self, name).values()) for name in _TABLES}

    def worst(self) -> list[Ranked]:
        """Those to show, of a merged ranking."""
        return _rows(self.earlier)[:SHOWN]

    def has(self, key: int) -> bool:
        return key in self.earlier or key in self.recent or key in self.own_earlier

    def add(self, row: Ranked) -> None:
        self.earlier.pop(row.key, None)
        self.own_earlier.pop(row.key, None)
        self.recent[row.key] = tuple(row)
        if len(self.recent) > 2 * _KEPT:
            self.recent = _table(_highest(_rows(self.recent)))

    def close_epoch_alone(self) -> None:
        """For a rank that can't ask the others. Its rows stay apart from what all ranks have agreed on."""
        self.own_earlier = _table(_highest(_rows(self.own_earlier, self.recent)))
        self.recent = {}

    @classmethod
    def merged(cls, of_ranks: list["Ranking"]) -> "Ranking":
        """One in which all rows are earlier ones."""
        unmet = [row for row in _rows(of_ranks[0].earlier) if all(row.key in other.earlier for other in of_ranks)]
        own = [row for ranking in of_ranks for row in _rows(ranking.own_earlier, ranking.recent)]
        recent = sorted(own, key=lambda row: row.step)
        return cls(_highest({row.key: row for row in [*unmet, *recent]}.values()))


def _table(rows: Iterable[Ranked]) -> _Table:
    return {row.key: tuple(row) for row in rows}


def _rows(*tables: _Table) -> list[Ranked]:
    return [Ranked(*row) for table in tables for row in table.values()]


def _highest(rows: Iterable[Ranked]) -> list[Ranked]:
    return sorted(rows, key=lambda row: (-row.loss, row.key))[:_KEPT]
