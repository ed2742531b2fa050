"""The guards' state at one moment. It is taken at every step and seldom read, so it is put together only then."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..formats import Part

#: A guard's state, or a function that works out later what it was when the function was made.
State = Part | Callable[[], Part]


class Parts(Mapping[str, Part]):
    """The guards' states by the names of their parts. Those that share a name are joined."""

    def __init__(self, names: Sequence[str], states: Sequence[State]) -> None:
        self._names = names
        self._states = states

    @functools.cached_property
    def joined(self) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for name, state in zip(self._names, self._states, strict=True):
            if part := state() if callable(state) else state:
                parts.setdefault(name, {}).update(part)
        return parts

    def __getitem__(self, name: str) -> Part:
        return self.joined[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.joined)

    def __len__(self) -> int:
        return len(self.joined)


def plain(parts: Mapping[str, Part]) -> Mapping[str, Part]:
    """As a resume file holds them."""
    return parts.joined if isinstance(parts, Parts) else parts
