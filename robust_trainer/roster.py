"""The guards of a trainer, in their order, and the ways to find some of them quickly."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar


class HasPoints(Protocol):
    """What a roster needs to know of a guard."""

    def defines(self, point: str) -> bool: ...


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Guard = TypeVar("_Guard", bound=HasPoints)


class Roster(Generic[_Guard]):
    """A fixed list of guards. There are about forty, and most points of a step concern only a few."""

    def __init__(self, guards: Iterable[_Guard] = ()) -> None:
        self.by_kind: dict[type, Any] = {type(guard): guard for guard in guards}

    def __iter__(self) -> Iterator[_Guard]:
        return iter(self.by_kind.values())

    def __len__(self) -> int:
        return len(self.by_kind)

    def at(self, point: Callable[Concatenate[Any, _Arguments], _Result]) -> list[Callable[_Arguments, _Result]]:
        """This method of ``Guard``, bound to each guard that defines it. For the points of a step, keep the list."""
        return [getattr(guard, point.__name__) for guard in self if guard.defines(point.__name__)]
