"""Attaches the rows of the hook table to a trainer's objects, and makes a lost hook an error.

A few changes to upstream's objects don't go through ``Attacher``. ``hooks.py`` lists them.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from transformers import Trainer, TrainerState

from ..errors import ConfigError, agreed
from ..options import Options
from .hooks import Due, Handler, Hook, Original, Owner
from .versions import installed

_OF_EACH_STEP = [hook for hook in Hook if hook.due is Due.EACH_STEP]


class Wrapper:
    """Stands in for a hooked method, and passes each call through its handlers.

    It is kept in an instance's ``__dict__``, and so outside every override. The last handler is the outermost.
    """

    def __init__(self, hook: Hook, original: Original, fired: set[Hook], was_assigned: bool) -> None:
        self.__wrapped__ = original
        self.hook = hook
        self.original = original
        self.fired = fired
        self.was_assigned = was_assigned
        self.handlers: list[Handler] = []
        self._outermost = original

    def __getattr__(self, name: str) -> Any:
        """It passes for the method. A scheduler of torch's, for one, reads ``__func__`` off an optimizer's ``step``."""
        return getattr(self.original, name)

    def add(self, handler: Handler) -> None:
        self.handlers.append(handler)
        self._outermost = functools.partial(handler, self._outermost)

    def remove(self, handler: Handler) -> None:
        staying = self.handlers
        if handler in staying:
            staying.remove(handler)
        self.handlers = []
        self._outermost = self.original
        for other in staying:
            self.add(other)

    def __reduce__(self) -> tuple[object, ...]:
        """It is copied or pickled as the plain method, because a copy of its owner is no part of the run."""
        return operator.getitem, ([self.original], 0)

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.fired.add(self.hook)
        return self._outermost(*args, **kwargs)


class Attachment:
    """One handler on one object's method. Closing it, or leaving it as a context, takes the handler off."""

    def __init__(self, owner: object, wrapper: Wrapper | None, handler: Handler) -> None:
        self._owner = owner
        self._wrapper = wrapper  # None if there is nothing to take off.
        self._handler = handler
        self._of_class = wrapper and getattr(type(owner), wrapper.hook.attribute, None)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_in_front(self) -> bool:
        """Whether a call still comes to this handler first, and goes on to the method that the class has."""
        wrapper = self._wrapper
        if wrapper is None or wrapper.handlers[-1:] != [self._handler]:
            return False
        name = wrapper.hook.attribute
        return vars(self._owner).get(name) is wrapper and getattr(type(self._owner), name, None) is self._of_class

    def close(self) -> None:
        """The wrapper goes with its last handler.

        If the user has since put something in the wrapper's place, theirs stays, and the wrapper passes calls on.
        """
        wrapper = self._wrapper
        if wrapper is None:
            return
        self._wrapper = None
        wrapper.remove(self._handler)
        attributes = vars(self._owner)
        name = wrapper.hook.attribute
        is_in_place = attributes.get(name) is wrapper
        if is_in_place and not wrapper.handlers:
            del attributes[name]
            if wrapper.was_assigned:
                attributes[name] = wrapper.original


@contextlib.contextmanager
def assigned(owner: object, name: str, value: object) -> Iterator[None]:
    """Inside, the attribute has this value. Unlike ``Attacher.assign``, this needs no row in the hook table."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class Attacher:
    """Attaches hooks to one trainer, and checks that upstream has them and calls them.

    ``base`` is the upstream class that the trainer derives from.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.base = next(cls for cls in type(trainer).__mro__ if cls.__module__.startswith(("trl.", "transformers.")))
        self.needs: dict[Hook, list[str]] = {}  # The guards that asked for each hook.
        self.fired: set[Hook] = set()
        self._attached: set[Hook] = set()
        self._on_callbacks: list[tuple[Hook, Handler]] = []

    def _owner(self, hook: Hook, on: object = None) -> Any:
        if on is not None or hook.owner is Owner.GIVEN:
            return on
        if hook.owner in (Owner.TRAINER, Owner.ADAPTER):
            return self.trainer if hook.owner is Owner.TRAINER else self
        return getattr(self.trainer, hook.owners_name)

    def require(self, hook: Hook, on: object = None) -> bool:
        """Whether the hook's target is there. Raises if it isn't and no quirk excuses that."""
        owner = self._owner(hook, on)
        if owner is self.trainer and callable(getattr(type(owner), hook.attribute, None)):
            # Our own override, or a subclass's, says nothing about upstream. Nor does a namesake in an old trl.
            owner = Trainer if hook.absent_when else self.base
        if (is_there := hasattr(owner, hook.attribute)) or hook.absent_when:
            return is_there
        raise self.lost(hook, "is missing")

    def attach(self, hook: Hook, handler: Handler, on: object = None) -> Attachment:
        """From now on the method calls ``handler(original, ...)``."""
        owner = self._owner(hook, on)
        if not self.require(hook, owner):
            return Attachment(owner, None, handler)
        attributes = vars(owner)
        wrapper = attributes.get(hook.attribute)
        if not (isinstance(wrapper, Wrapper) and wrapper.fired is self.fired):
            wrapper = Wrapper(hook, getattr(owner, hook.attribute), self.fired, hook.attribute in attributes)
            attributes[hook.attribute] = wrapper
        wrapper.add(handler)
        self._attached.add(hook)
        return Attachment(owner, wrapper, handler)

    def watch(self, hooks: Iterable[Hook]) -> Callable[[], bool]:
        """Tells whether something has since taken the place of one of these hooks. It is asked thrice a step."""
        owners = [(self._owner(hook), hook) for hook in hooks if hook in self._attached]
        places = [(vars(owner), hook.attribute, vars(owner).get(hook.attribute)) for owner, hook in owners]
        held = [(hook.owners_name, owner) for owner, hook in owners if owner is not self.trainer and owner is not self]
        places += [(vars(self.trainer), name, owner) for name, owner in dict(held).items()]
        tables = [table for table, _, _ in places]
        names = [name for _, name, _ in places]
        values = [value for _, _, value in places]
        return lambda: any(map(operator.is_not, map(dict.get, tables, names), values))

    def attach_lasting(self, hook: Hook, handler: Handler) -> None:
        """Attaches a hook that outlasts ``train()``.

        It also follows the callback handler, which upstream builds late and users may replace.
        """
        if hook.owner is Owner.CALLBACKS:
            self._on_callbacks.append((hook, handler))
        if hook.owner is not Owner.CALLBACKS or hook.owners_name in vars(self.trainer):
            self.attach(hook, handler)

    def detach(self, hook: Hook, handler: Handler) -> None:
        """Takes a handler off for good, also from within its own call."""
        self._on_callbacks = [row for row in self._on_callbacks if row != (hook, handler)]
        if isinstance(wrapper := vars(owner := self._owner(hook)).get(hook.attribute), Wrapper):
            Attachment(owner, wrapper, handler).close()

    def callback_handler_replaced(self) -> None:
        for hook, handler in self._on_callbacks:
            self.attach(hook, handler)

    def state_replaced(self, state: TrainerState) -> None:
        """Does nothing but take hooks. Upstream replaces its state just before it works out where to resume."""

    def assign(self, hook: Hook, value: object, on: object = None) -> contextlib.AbstractContextManager[None]:
        """Inside, the attribute has this value."""
        self.require(hook, on)
        return assigned(self._owner(hook, on), hook.attribute, value)

    def register(self, hook: Hook, function: Callable[..., object], on: object) -> Any:
        """Hands a function to a row that has its own way to take one, and returns the handle."""
        self.require(hook, on)
        return getattr(on, hook.attribute)(function)

    def need(self, hook: Hook, guards: Iterable[str]) -> None:
        self.needs[hook] = list(dict.fromkeys([*self.needs.get(hook, ()), *guards]))

    def check_fired(self, moment: Due, steps: bool = True) -> None:
        """Raises for a hook that upstream should have called by now. Without ``steps``, no step has ended."""
        if silent := (_due_by(moment, steps) & self._attached) - self.fired:
            for hook in Hook:
                if hook in silent and hook in self.needs:
                    raise self.lost(hook, "was not called when it should have been")

    def step_checked(self) -> None:
        self.fired.difference_update(_OF_EACH_STEP)

    def lost(self, hook: Hook, what: str) -> ConfigError:
        needs = self.needs.get(hook) or hook.needed_by
        options = [name for name in needs if hasattr(Options, name)]
        ways = [f"set disabled_guards={[name for name in needs if name not in options]}"]
        way_out = f", or {' and '.join([*ways, *(f'leave {name} off' for name in options)])}" if needs else ""
        guards = ", ".join(name if name in options else f"the {name} guard" for name in needs) or "this package"
        message = (
            f"The hook on {hook.attribute} {what}, so {guards} can't work. Either transformers "
            f"{installed('transformers')} with trl {installed('trl')} has changed it, or your code bypasses it. "
            f"Use a supported version and call that method on the instance{way_out}."
        )
        return agreed(ConfigError(message))


@functools.cache
def _due_by(moment: Due, steps: bool) -> frozenset[Hook]:
    return frozenset(hook for hook in Hook if hook.due <= moment and (steps or hook.due is not Due.EACH_STEP))


def unhooked(owner: object) -> dict[str, Any]:
    """An object's attributes, as they would be without our hooks."""
    found = {}
    for name, value in vars(owner).items():
        while isinstance(value, Wrapper) and value.was_assigned:
            value = value.original
        if not isinstance(value, Wrapper):
            found[name] = value
    return found


class Watched:
    """An attribute of the trainer whose assignments are passed to ``notify``. Reads cost nothing extra."""

    def __init__(self, notify: Callable[[Trainer, object], object]) -> None:
        self._notify = notify

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, trainer: Trainer, value: object) -> None:
        is_new = vars(trainer).get(self._name) is not value
        vars(trainer)[self._name] = value
        if is_new:
            self._notify(trainer, value)
