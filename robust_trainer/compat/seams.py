"""Ways to adapt an object that we own, and to undo it. No module or class is ever patched."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on ``owner.name(...)`` calls ``wrapper(original, ...)``, outside every subclass's override."""
    original = getattr(owner, name)
    vars(owner)[name] = functools.update_wrapper(functools.partial(wrapper, original), original)


@contextlib.contextmanager
def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """``wrap`` for the length of a block. A method that this stack lacks is left alone."""
    if not hasattr(owner, name):
        yield
        return
    before = vars(owner).get(name, _ABSENT)
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        if before is _ABSENT:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = before


@contextlib.contextmanager
def assigned(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def ignore(*_args: Any, **_kwargs: Any) -> None:
    """A wrapper that drops the call."""


class Watched:
    """An attribute whose assignments pass through ``owner.hook(value)``. Reads cost nothing extra."""

    def __init__(self, hook: str) -> None:
        self._hook = hook

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self._name] = value
        getattr(owner, self._hook)(value)
