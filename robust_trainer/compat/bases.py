"""What a mixin needs in order to stand in front of any of upstream's classes."""

from typing import Any

from ..errors import ConfigError


def require_in_front(mixin: type, upstream: type, subclass: type) -> None:
    """Raises if ``upstream`` comes before the mixin in the subclass's bases, as the mixin would never be called."""
    order = subclass.__mro__
    if upstream in order and order.index(upstream) < order.index(mixin):
        ours = [base for base in subclass.__bases__ if issubclass(base, mixin)]
        bases = ", ".join(base.__name__ for base in dict.fromkeys([*ours, *subclass.__bases__]))
        raise ConfigError(
            f"The bases of {subclass.__name__} are in the wrong order: {mixin.__name__} has no effect unless it comes "
            f"first. Write class {subclass.__name__}({bases})."
        )


class Inherited:
    """A mixin's class attribute that gives way to the classes after the mixin. It is None if none of them has it."""

    def __set_name__(self, mixin: type, name: str) -> None:
        self._mixin: Any = mixin
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(super(self._mixin, owner if instance is None else instance), self._name, None)
