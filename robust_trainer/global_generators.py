"""The global generators of Python and NumPy, whose states are read again only after they have changed.

Either state is 624 numbers, which are handed out one by one. That is slow beside all else that a step does for its
guards, and most runs never draw from these two. Both keep the numbers inside their objects, so equal bytes there show
that nothing was drawn. Where a trial finds that to be untrue, the state is read every time.
"""

import ctypes
import json
import random
from collections.abc import Callable
from typing import Any

import numpy as np


class _Memory:
    """A view of an object's own fields, without its reference count."""

    def __init__(self, holder: object) -> None:
        self.holder = holder  # The view alone would not keep it alive.
        start = object.__basicsize__
        self.view = (ctypes.c_char * (type(holder).__basicsize__ - start)).from_address(id(holder) + start)

    def is_changed_by(self, draw: Callable[[], object]) -> bool:
        before = self.view.raw
        draw()
        return self.view.raw != before


class _Remembered:
    """The last state that was read of a generator, and the fingerprint that it had then."""

    _last: tuple[object, object] = (None, None)

    def state(self) -> object:
        now = self._fingerprint()
        then, state = self._last
        if now is None or now != then:
            state = self._read()
            # A thread of the user's may have drawn meanwhile, and then the state is not that of this fingerprint.
            self._last = (now, state) if self._fingerprint() == now else (None, None)
        return state

    def _fingerprint(self) -> object:
        """Equal only for equal states. None if there is no such thing."""
        raise NotImplementedError

    def _read(self) -> object:
        raise NotImplementedError


class _Python(_Remembered):
    """The generator behind the functions of ``random``."""

    def __init__(self) -> None:
        self._generator = vars(random)["_inst"]
        self._memory = _Memory(self._generator)
        trial = random.Random(0)
        self._shows_draws = _Memory(trial).is_changed_by(trial.random)

    def _fingerprint(self) -> object:
        return (self._memory.view.raw, self._generator.gauss_next) if self._shows_draws else None

    def _read(self) -> object:
        return random.getstate()

    def restore(self, state: Any) -> None:
        random.setstate(state)


class _NumPy(_Remembered):
    """The generator behind the functions of ``numpy.random``."""

    def __init__(self) -> None:
        self._generator = vars(np.random.mtrand)["_rand"]
        self._spare = _Memory(self._generator)  # Normal numbers are drawn in pairs, and the second waits there.
        self._bits = _Memory(self._generator._bit_generator)
        bits = np.random.MT19937(0)
        trial = np.random.RandomState(bits)
        self._shows_draws = all(_Memory(holder).is_changed_by(trial.standard_normal) for holder in (bits, trial))

    def _fingerprint(self) -> object:
        bits = self._generator._bit_generator  # A script may put in another.
        if not self._shows_draws or bits is not self._bits.holder or type(bits) is not np.random.MT19937:
            return None
        return self._bits.view.raw, self._spare.view.raw

    def _read(self) -> object:
        state: Any = np.random.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":
            return json.dumps(state, default=np.ndarray.tolist)
        numbers = state["state"]
        return "MT19937", numbers["key"].tobytes().hex(), numbers["pos"], state["has_gauss"], state["gauss"]

    def restore(self, state: Any) -> None:
        if isinstance(state, str):
            np.random.set_state(json.loads(state))
            return
        kind, numbers, *rest = state
        legacy: Any = (kind, np.frombuffer(bytes.fromhex(numbers), dtype=np.uint32), *rest)
        np.random.set_state(legacy)


PYTHON = _Python()
NUMPY = _NumPy()
