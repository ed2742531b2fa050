"""Finds what a script's loss can reach and change, so that a call of it which stock never makes leaves no trace."""

import contextlib
import copy
import functools
import inspect
import logging
import random
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainingArguments

from ..compat.attacher import Wrapper
from ..compat.libraries import is_from_libraries
from ..compat.overrides import overrides
from ..engines.tensors import with_base_model
from .isolation import LARGEST_COPIED, tensors_snapshot

_LARGEST_SEARCHED = 1 << 12  # A longer container is data. It is set back, but its items aren't.
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_ONLY_REPORT = (logging.Logger, logging.LoggerAdapter)  # They lead to open files, which are iterators.
_OF_A_LIVE_CLIENT = (threading.Thread, type(threading.Lock()), type(threading.RLock()), socket.socket)
_MOVES_FOR_GOOD = (Iterator, torch.optim.Optimizer, *_GENERATORS, *_OF_A_LIVE_CLIENT)
_WAYS_TO_WEIGHTS = {"parameters", "named_parameters", "state_dict", "load_state_dict", "update_parameters"}
_SEQUENCES = (list, deque, set)
_ABSENT = object()


def code_of_loss(trainer: Trainer) -> list[object]:
    function = getattr(trainer, "compute_loss_func", None)
    return [*overrides(trainer, "compute_loss", "_prepare_inputs"), *([] if function is None else [function])]


def batch_snapshot(batch: Mapping[str, object]) -> Callable[[], None]:
    """Returns what undoes writes into the batch, such as ``labels[ignored] = 0``. Large media are left out."""
    tensors = [value for value in batch.values() if isinstance(value, torch.Tensor)]
    return tensors_snapshot(one for one in tensors if not one.is_floating_point() or one.numel() <= LARGEST_COPIED)


class OwnState:
    """The variables and the trainer's attributes that some functions name, and what a script's objects hold in those.

    What they do to the world outside, such as printing, is out of reach.
    """

    def __init__(self, trainer: Trainer, functions: Iterable[object]) -> None:
        self._trainer = trainer
        self._containers: list[Any] = []
        self.arrays: list[Any] = []
        self._variables: list[tuple[dict[str, object], str]] = []
        self._attributes: list[tuple[object, str]] = []
        self._other_model: str | None = None
        self.functions: list[Any] = []  # All of the script's that were reached.
        self.names: set[str] = set()  # Of all the variables and attributes in those functions.
        self.why_not_restored: str | None = None
        models = with_base_model(trainer.model)
        self._models_tables = [table for model in models for table in (vars(model), vars(model)["_buffers"])]
        seen = {id(one): one for one in (trainer, trainer.model, trainer.model_wrapped)}
        self._waiting = deque(("the loss", function) for function in functions)
        while self._waiting:
            name, value = self._waiting.popleft()
            if id(value) not in seen and not isinstance(value, _ONLY_REPORT):
                seen[id(value)] = value
                self._visit(name, value)
        if self.names & _WAYS_TO_WEIGHTS:  # As when it keeps a running mean of the weights in a teacher.
            self.why_not_restored = self.why_not_restored or self._other_model

    def _visit(self, name: str, value: Any) -> None:
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        if isinstance(value, _MOVES_FOR_GOOD) or (is_array and np.prod(value.shape) > LARGEST_COPIED):
            self.why_not_restored = self.why_not_restored or name
        elif is_array:
            self.arrays.append(value)
        elif isinstance(value, torch.nn.Module):
            self._visit_module(name, value)
        elif isinstance(value, (dict, tuple, *_SEQUENCES)):
            self._containers += [] if isinstance(value, tuple) else [value]
            if len(value) <= _LARGEST_SEARCHED:
                items = value.values() if isinstance(value, dict) else value
                self._waiting += ((name, item) for item in items)
        elif isinstance(value, staticmethod | classmethod):
            self._waiting.append((name, value.__func__))
        elif inspect.ismethod(value):
            self._waiting += [(name, value.__func__), (name, value.__self__)]
        elif isinstance(value, functools.partial):
            self._waiting += ((name, part) for part in (value.func, *value.args, *value.keywords.values()))
        elif inspect.isfunction(value):
            self._visit_function(value)
        elif isinstance(value, TrainingArguments):
            self._containers.append(vars(value))
        elif isinstance(getattr(value, "__dict__", None), dict) and not is_from_libraries(value):
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        self._containers.append(vars(value))
        self._waiting += vars(value).items()
        self._waiting += ((name, method) for method in vars(type(value)).values() if inspect.isfunction(method))

    def _visit_module(self, name: str, module: torch.nn.Module) -> None:
        """Its tables of weights and buffers are left alone, as a loss may move it to the device on the first call."""
        self._other_model = self._other_model or name
        self.arrays += [buffer for buffer in module.buffers() if buffer.numel() <= LARGEST_COPIED]
        if not is_from_libraries(module):
            own = vars(module).keys() - vars(torch.nn.Module()).keys()
            self._variables += ((vars(module), key) for key in own)
            self._waiting += [(name, type(module).forward), *((key, vars(module)[key]) for key in own)]

    def _visit_function(self, function: Any) -> None:
        if is_from_libraries(function):
            return
        self.functions.append(function)
        for name in _names_in(function.__code__):
            self.names.add(name)
            self._visit_on_model(name)
            if name in function.__globals__:
                self._variables.append((function.__globals__, name))
                self._waiting.append((name, function.__globals__[name]))
            self._variables.append((vars(self._trainer), name))
            self._waiting.append((name, inspect.getattr_static(self._trainer, name, None)))
            counters = [kind for kind in type(self._trainer).__mro__ if isinstance(vars(kind).get(name), int | float)]
            self._attributes += ((kind, name) for kind in counters)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                self._waiting.append((name, cell.cell_contents))
                self._attributes.append((cell, "cell_contents"))

    def _visit_on_model(self, name: str) -> None:
        """A counter or a running mean may be kept on the model too."""
        for table in self._models_tables:
            if isinstance(value := table.get(name), int | float | torch.Tensor):
                self._variables.append((table, name))
                self._waiting.append((name, value))

    def snapshot(self) -> contextlib.ExitStack:
        """Closing it sets all back to how it is now."""
        undo = contextlib.ExitStack()
        for container in self._containers:
            undo.callback(_refill, container, copy.copy(container))
        for array in self.arrays:
            undo.callback(_rewrite, array, array.detach().clone() if torch.is_tensor(array) else array.copy())
        for variables, name in self._variables:
            if not isinstance(value := variables.get(name, _ABSENT), Wrapper):  # Our hooks come and go by themselves.
                undo.callback(_reassign, variables, name, value)
        for owner, name in self._attributes:
            undo.callback(setattr, owner, name, getattr(owner, name))
        return undo


def _names_in(code: Any) -> list[str]:
    """The global variables and the attributes that a function names, also in its comprehensions and inner functions."""
    inner = [name for constant in code.co_consts if inspect.iscode(constant) for name in _names_in(constant)]
    return [*code.co_names, *inner]


def _reassign(variables: dict[str, object], name: str, value: object) -> None:
    if value is not _ABSENT:
        variables[name] = value
    elif not isinstance(variables.get(name), Wrapper):
        variables.pop(name, None)


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # It is never emptied, as other threads read the config.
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
    elif not (array.is_inference() or array.is_meta or torch.equal(array, before.to(array))):
        array.detach().copy_(before)
