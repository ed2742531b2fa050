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
        self._by_point: dict[str, list[Any]] = {}
        self.leaving: list[tuple[_Guard, str]] = []  # Guards, and the points at which they have no more to do.

    def __iter__(self) -> Iterator[_Guard]:
        return iter(self.by_kind.values())

    def __len__(self) -> int:
        return len(self.by_kind)

    def at(self, point: Callable[Concatenate[Any, _Arguments], _Result]) -> list[Callable[_Arguments, _Result]]:
        """This method of ``Guard``, bound to each guard that defines it. For the points of a step, keep the list."""
        name = point.__name__
        if name not in self._by_point:
            self._by_point[name] = self._bound(name)
        return self._by_point[name]

    def _bound(self, name: str) -> list[Any]:
        return [getattr(guard, name) for guard in self if guard.defines(name)]

    def let_leave(self) -> None:
        """Takes those that are leaving off the lists. Call it while none of these is being gone through."""
        for guard, name in self.leaving:
            methods = self._by_point.get(name, [])
            methods[:] = [method for method in methods if method.__self__ is not guard]
        self.leaving.clear()

    def call_back(self) -> None:
        """Puts all that have left on the lists again."""
        self.leaving.clear()
        for name, methods in self._by_point.items():
            methods[:] = self._bound(name)
