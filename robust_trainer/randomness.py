"""The random generators of a run, captured as data that restricted unpickling accepts."""

import contextlib
import functools
import json
import random
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.mps

from .formats import RandomState
from .global_generators import NUMPY, PYTHON

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@functools.cache
def _device_modules() -> dict[str, ModuleType]:
    """Those that torch has. A maker's plug-in has added its own by the time that there is a config."""
    found = {name: vars(torch).get(name) for name in ("cuda", "xpu", "npu", "mlu", "musa", "hpu")}
    usable = {name: module for name, module in found.items() if module and hasattr(module, "is_initialized")}
    return usable | ({"mps": torch.mps} if torch.backends.mps.is_available() else {})


def _is_in_use(name: str, module: ModuleType) -> bool:
    """Asking one that isn't for its state would start it."""
    return name == "mps" or module.is_initialized()


@functools.cache
def _is_generator(kind: type) -> bool:
    return issubclass(kind, _GENERATORS) and not issubclass(kind, random.SystemRandom)


def _generators(holder: object, depth: int = 2) -> list[Any]:
    """The generators that an object keeps in its attributes, or a function in its closure."""
    held = list(getattr(holder, "__dict__", {}).values())
    if cells := getattr(holder, "__closure__", None):
        with contextlib.suppress(ValueError):  # An empty cell.
            held += [cell.cell_contents for cell in cells]
    found = []
    for value in held:
        if _is_generator(value.__class__):
            found.append(value)
        elif callable(value) and depth > 1 and not isinstance(value, type) and not hasattr(type(value), "decode"):
            found += _generators(value, depth - 1)
    return found


def _state_of(generator: Any) -> object:
    if isinstance(generator, np.random.Generator | np.random.RandomState):
        state = generator.bit_generator.state if hasattr(generator, "bit_generator") else generator.get_state(False)
        return json.dumps(state, default=np.ndarray.tolist)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(json.loads(state) if isinstance(state, str) else state)


def capture(collator: object = None) -> RandomState:
    """The state of every generator. It takes microseconds, and synchronises with no device.

    A collator's own generators are included because evaluation advances them too, which no replay would repeat.
    """
    state: RandomState = {
        "python": PYTHON.state(),
        "numpy": NUMPY.state(),
        "cpu": torch.get_rng_state(),
        "collator": [],
    }
    for generator in _generators(collator):
        state["collator"].append((type(generator).__name__, _state_of(generator)))
    for name, module in _device_modules().items():
        if _is_in_use(name, module):
            state[name] = _device_state(module)
    return state


def _device_state(module: ModuleType) -> object:
    """The state of a device module's generators.

    A rank has one device, while a lone process may spread its model over all of them.
    """
    is_rank = torch.distributed.is_available() and torch.distributed.is_initialized()
    return module.get_rng_state() if is_rank or not hasattr(module, "get_rng_state_all") else module.get_rng_state_all()


def restore(state: RandomState, collator: object = None) -> None:
    for generator, (kind, saved) in zip(_generators(collator), state["collator"], strict=False):
        if type(generator).__name__ == kind:
            _set_state(generator, saved)
    PYTHON.restore(state["python"])
    NUMPY.restore(state["numpy"])
    torch.set_rng_state(state["cpu"])
    for name, module in _device_modules().items():
        if name not in state or not _is_in_use(name, module):
            continue
        if isinstance(state[name], list):
            module.set_rng_state_all(state[name][: module.device_count()])
        else:
            module.set_rng_state(state[name])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn inside is drawn again afterwards."""
    state = capture()
    try:
        yield
    finally:
        restore(state)
