"""Finds out, call by call, whether a script's hooks only look at a pass or change it.

A trial can't: a hook may wake up at a later step, or act on a rare row. One that only looks costs no speed-up.
"""

import contextlib
import functools
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_flatten

from ...compat.attacher import assigned
from ...engines.tensors import is_out_of_memory
from .census import AFTER_FORWARD, BEFORE_FORWARD, ON_GRADIENT, Code

_SAME_IN_EVERY_PASS = ("input_ids", "hidden_states")


class _LookedFurther(BaseException):
    """A hook has asked for more than the tokens. Its own ``except Exception`` must not catch this."""


class _OnlyTokens(MutableMapping[str, object]):
    """A call's keyword arguments, without those that regrouping changes or leaves out, such as labels and masks."""

    def __init__(self, arguments: dict[str, object]) -> None:
        self._arguments = arguments

    def __getitem__(self, name: str) -> object:
        if name not in _SAME_IN_EVERY_PASS:
            raise _LookedFurther
        return self._arguments[name]

    def _refuse(self, *_: object) -> NoReturn:
        raise _LookedFurther

    __setitem__ = _refuse
    __delitem__ = _refuse
    __iter__ = _refuse
    __len__ = _refuse


class HookWatch:
    """Stands in for the script's hooks during passes that aren't stock's, and notes those that act."""

    def __init__(self) -> None:
        self.hooks: list[Code] = []
        self.acted: set[str] = set()  # By name, which a resumed run knows them by.
        self.is_step_spoiled = False  # Whether one has acted in a pass of this step, which must then be taken back.

    def acting(self) -> str | None:
        """The first of the present hooks that is known to act."""
        return next((str(hook) for hook in self.hooks if str(hook) in self.acted), None)

    @contextlib.contextmanager
    def watching(self, shown_in_eval: Sequence[torch.nn.Module] = ()) -> Iterator[None]:
        """Held over both directions of a pass.

        A trial gives ``shown_in_eval``. Then a hook finds those modules and its own in eval mode, so that one which
        measures training doesn't count the trial.
        """
        with contextlib.ExitStack() as stack:
            for hook in self.hooks:
                table = getattr(hook.hooked, hook.slot)
                for key in [key for key, function in table.items() if function is hook.function]:
                    table[key] = functools.partial(self._call, str(hook), hook.slot, hook.function, shown_in_eval)
                    stack.callback(_put_back, table, key, hook.function)
            yield

    def _call(self, name: str, slot: str, hook: Any, shown_in_eval: Sequence[torch.nn.Module], *given: Any) -> None:
        """Hands on no result: that is either what the hook was given, or part of a pass that is thrown away."""
        is_on_module = isinstance(given[0], torch.nn.Module)
        shown = list(given)
        if len(given) == {BEFORE_FORWARD: 3, AFTER_FORWARD: 4}.get(slot):  # It was registered with_kwargs.
            shown[2] = _OnlyTokens(given[2])
        before = _Marks(given)
        try:
            with contextlib.ExitStack() as stack:
                if shown_in_eval and is_on_module:
                    for module in [*shown_in_eval, given[0]]:
                        stack.enter_context(assigned(module, "training", False))
                result = hook(*shown)
        except (Exception, _LookedFurther) as error:
            # torch ends a recomputation by raising. Any other error comes again in stock's pass, if it is real.
            if is_out_of_memory(error) or type(error).__module__ == "torch.utils.checkpoint":
                raise
            self._note(name, is_trial=bool(shown_in_eval))
            return
        after = _Marks(given)
        is_handed_back = result is None or _are_same(_leaves(result), _leaves(_replaceable(slot, shown)))
        if not (is_handed_back and _are_same(after.values, before.values) and after.versions == before.versions):
            self._note(name, is_trial=bool(shown_in_eval))
        for key in after.gradient_hooks.keys() - before.gradient_hooks.keys():
            table = after.gradient_hooks[key]
            table[key] = functools.partial(self._call, name, ON_GRADIENT, table[key], shown_in_eval)

    def _note(self, name: str, is_trial: bool) -> None:
        self.acted.add(name)
        self.is_step_spoiled |= not is_trial


class _Marks:
    """What a hook could change in place: its arguments, and its module's attributes and weights."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.values = _leaves(given)
        activations = [value for value in self.values if isinstance(value, torch.Tensor) and not value.is_leaf]
        tables = [getattr(activation, ON_GRADIENT) or {} for activation in activations]
        self.gradient_hooks = {key: table for table in tables for key in table}  # The table of each, by its key.
        if isinstance(module := given[0], torch.nn.Module):
            self.values += [*vars(module).values(), *module.parameters(recurse=False), *module.buffers(recurse=False)]
        self.versions = [value._version for value in self.values if _has_version(value)]


def _has_version(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_inference()


def _replaceable(slot: str, given: list[object]) -> object:
    """What the value that a hook returns would take the place of."""
    if slot == BEFORE_FORWARD:
        return given[1:]
    return given[-1] if slot == AFTER_FORWARD or len(given) == 1 else given[1]


def _leaves(value: object) -> list[Any]:
    return tree_flatten(value)[0]


def _are_same(these: list[object], those: list[object]) -> bool:
    return list(map(id, these)) == list(map(id, those))


def _put_back(table: dict[int, object], key: int, function: object) -> None:
    if key in table:  # A hook may remove itself.
        table[key] = function
