"""The guards of a trainer, in their order, and the ways to find some of them quickly."""

from collections.abc import Iterable, Iterator
from typing import Generic, Protocol, TypeVar, cast


class HasPoints(Protocol):
    """What a roster needs to know of a guard."""

    def defines(self, point: str) -> bool: ...


_Guard = TypeVar("_Guard", bound=HasPoints)
_Kind = TypeVar("_Kind", bound=HasPoints)


class Roster(Generic[_Guard]):
    """A fixed list of guards. There are about forty, and most points of a step concern only a few."""

    def __init__(self, guards: Iterable[_Guard] = ()) -> None:
        self._by_kind: dict[type, _Guard] = {type(guard): guard for guard in guards}
        self._by_point: dict[str, list[_Guard]] = {}

    def __iter__(self) -> Iterator[_Guard]:
        return iter(self._by_kind.values())

    def __len__(self) -> int:
        return len(self._by_kind)

    def of_kind(self, kind: type[_Kind]) -> _Kind | None:
        return cast("_Kind | None", self._by_kind.get(kind))

    def at(self, point: str) -> list[_Guard]:
        """Those that define this method of ``Guard``."""
        if point not in self._by_point:
            self._by_point[point] = [guard for guard in self if guard.defines(point)]
        return self._by_point[point]
