"""Returns freed memory to the system.

glibc keeps the memory of tensors that were freed, and the next copy of the model would be loaded beside it.
"""

import contextlib
import ctypes
import gc

_M_MMAP_THRESHOLD = -3


def _call(function: str, *args: int) -> None:
    with contextlib.suppress(OSError, AttributeError, TypeError):  # Other C libraries lack these.
        getattr(ctypes.CDLL(None), function)(*args)


def return_tensors_at_once() -> None:
    """Gives each large tensor a mapping of its own. Quantizing otherwise leaves a heap full of holes."""
    _call("mallopt", _M_MMAP_THRESHOLD, 256 << 10)


def give_back() -> None:
    gc.collect()
    _call("malloc_trim", 0)
