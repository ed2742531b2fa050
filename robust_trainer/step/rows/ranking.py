"""The rows that had the highest loss when they were last trained on, in bounded memory."""

from collections.abc import Iterable
from typing import NamedTuple

from ...formats import Part

SHOWN = 20
# Rows drop out as they are trained on again, so more are kept than shown.
_KEPT = 10 * SHOWN


class Ranked(NamedTuple):
    """A row's mean loss at one step. ``key`` is its number, or else its digest with a minus sign."""

    loss: float
    step: int
    key: int
    place: int | None


class Ranking:
    """Holds this epoch's rows apart from the earlier ones, whose higher losses would crowd them out."""

    def __init__(self, earlier: Iterable[Ranked] = (), recent: Iterable[Ranked] = ()) -> None:
        self.earlier = {row.key: row for row in earlier}  # The same on all ranks, less those that this one met again.
        self.recent = {row.key: row for row in recent}

    @classmethod
    def from_state(cls, saved: Part) -> "Ranking":
        return cls(*([Ranked(*row) for row in saved.get(name, ())] for name in ("earlier", "recent")))

    def state(self) -> Part:
        return {"earlier": list(map(tuple, self.earlier.values())), "recent": list(map(tuple, self.recent.values()))}

    def has(self, key: int) -> bool:
        return key in self.earlier or key in self.recent

    def add(self, row: Ranked) -> None:
        self.earlier.pop(row.key, None)
        self.recent[row.key] = row
        if len(self.recent) > 2 * _KEPT:
            self.recent = {kept.key: kept for kept in _highest(self.recent.values())}

    @classmethod
    def merged(cls, of_ranks: list["Ranking"]) -> "Ranking":
        """One in which all rows are earlier ones."""
        unmet = [row for key, row in of_ranks[0].earlier.items() if all(key in other.earlier for other in of_ranks)]
        recent = sorted((row for ranking in of_ranks for row in ranking.recent.values()), key=lambda row: row.step)
        return cls(_highest({row.key: row for row in [*unmet, *recent]}.values()))


def _highest(rows: Iterable[Ranked]) -> list[Ranked]:
    return sorted(rows, key=lambda row: (-row.loss, row.key))[:_KEPT]
