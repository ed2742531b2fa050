"""Finds what a script's loss can reach and change, so that a trial of that loss leaves no trace."""

import contextlib
import copy
import functools
import inspect
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from ..compat.libraries import is_from_libraries
from ..compat.overrides import overrides
from .isolation import modules_restored

_LARGEST_SEARCHED = 1 << 12  # A longer container is data. It is set back, but its items aren't.
_LARGEST_COPIED = 1 << 20
_MOVES_FOR_GOOD = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SEQUENCES = (list, deque, set)


class OwnState:
    """The trainer's attributes, the variables that its loss names, and all that a script's own objects hold in those.

    What the loss does to the world outside, such as printing, is out of reach.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._containers: list[Any] = [vars(trainer)]
        self._arrays: list[Any] = []
        self._modules: list[torch.nn.Module] = []
        self._variables: list[tuple[dict[str, object], str]] = []
        self._attributes: list[tuple[object, str]] = []
        self.why_not_restored: str | None = None
        functions = [*overrides(trainer, "compute_loss", "_prepare_inputs"), getattr(trainer, "compute_loss_func", 0)]
        self._trainer = trainer
        self._seen = {id(one): one for one in (trainer, trainer.model, trainer.model_wrapped)}
        self._waiting = deque(("the loss", function) for function in functions)
        while self._waiting:
            name, value = self._waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _MOVES_FOR_GOOD):
            self.why_not_restored = self.why_not_restored or name
        elif isinstance(value, torch.Tensor | np.ndarray):
            if np.prod(value.shape) <= _LARGEST_COPIED and not isinstance(value, torch.nn.Parameter):
                self._arrays.append(value)
        elif isinstance(value, torch.nn.Module):
            self._modules.append(value)
        elif isinstance(value, (dict, tuple, *_SEQUENCES)):
            self._containers += [] if isinstance(value, tuple) else [value]
            if len(value) <= _LARGEST_SEARCHED:
                items = value.values() if isinstance(value, dict) else value
                self._waiting += ((name, item) for item in items)
        elif inspect.ismethod(value):
            self._waiting += [(name, value.__func__), (name, value.__self__)]
        elif isinstance(value, functools.partial):
            self._waiting += ((name, part) for part in (value.func, *value.args, *value.keywords.values()))
        elif inspect.isfunction(value):
            self._visit_function(value)
        elif isinstance(getattr(value, "__dict__", None), dict) and not inspect.ismodule(value):
            self._visit_object(value)

    def _visit_object(self, value: object) -> None:
        if not is_from_libraries(value):
            self._containers.append(vars(value))
            self._waiting += vars(value).items()

    def _visit_function(self, function: Any) -> None:
        if is_from_libraries(function):
            return
        for name in _names_in(function.__code__):
            if name in function.__globals__:
                self._variables.append((function.__globals__, name))
                self._waiting.append((name, function.__globals__[name]))
            if (attribute := inspect.getattr_static(self._trainer, name, None)) is not None:
                self._waiting.append((name, attribute))
            counters = [kind for kind in type(self._trainer).__mro__ if isinstance(vars(kind).get(name), int | float)]
            self._attributes += ((kind, name) for kind in counters)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                self._waiting.append((name, cell.cell_contents))
                self._attributes.append((cell, "cell_contents"))

    @contextlib.contextmanager
    def restored(self, is_sharded: bool) -> Iterator[None]:
        """A sharded engine keeps its own state in the modules, so there those are left alone."""
        with contextlib.ExitStack() as stack:
            if not is_sharded:
                for module in self._modules:
                    stack.enter_context(modules_restored(module))
            for container in self._containers:
                stack.callback(_refill, container, copy.copy(container))
            for array in self._arrays:
                stack.callback(_rewrite, array, array.detach().clone() if torch.is_tensor(array) else array.copy())
            for variables, name in self._variables:
                stack.callback(variables.__setitem__, name, variables[name])
            for owner, name in self._attributes:
                stack.callback(setattr, owner, name, getattr(owner, name))
            yield


def _names_in(code: Any) -> list[str]:
    """The global variables and the attributes that a function names, also in its comprehensions and inner functions."""
    inner = [name for constant in code.co_consts if inspect.iscode(constant) for name in _names_in(constant)]
    return [*code.co_names, *inner]


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # It is never emptied, as other threads read the trainer's attributes.
        for key in container.keys() - before.keys():
            del container[key]
        dict.update(container, before)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _rewrite(array: Any, before: Any) -> None:
    if not torch.is_tensor(array):
        if array.flags.writeable:
            array[...] = before
    elif not array.is_inference() and not torch.equal(array, before):
        array.detach().copy_(before)
