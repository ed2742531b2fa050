"""The process's global random generators, captured as data that restricted unpickling accepts."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def _accelerators() -> dict[str, Any]:
    """The device modules in use. Asking one that isn't would start it."""
    found = {}
    for name in ("cuda", "xpu", "npu", "mlu", "musa", "hpu"):
        module = vars(torch).get(name)
        if module is not None and getattr(module, "is_initialized", bool)():
            found[name] = module
    if torch.backends.mps.is_available():
        found["mps"] = torch.mps
    return found


def capture() -> RandomState:
    """Takes microseconds, and synchronises with no device."""
    legacy: Any = np.random.get_state()
    kind, keys, *rest = legacy
    state = {"python": random.getstate(), "numpy": (kind, keys.tobytes().hex(), *rest), "cpu": torch.get_rng_state()}
    return state | {name: module.get_rng_state() for name, module in _accelerators().items()}


def restore(state: RandomState) -> None:
    random.setstate(state["python"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, np.frombuffer(bytes.fromhex(keys), dtype=np.uint32), *rest))
    torch.set_rng_state(state["cpu"])
    for name, module in _accelerators().items():
        if name in state:
            module.set_rng_state(state[name])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn inside is drawn again afterwards."""
    state = capture()
    try:
        yield
    finally:
        restore(state)
