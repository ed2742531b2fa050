"""Stand-in CUDA devices, so that the code for a GPU runs on a machine that has none.

Call ``install()`` in a process of its own (``tests/processes.py``), before any model or arguments are made: it can't be
undone. Then train with ``use_cpu=False``. The CPU still does the sums, but Python sees ``cuda:N``, and as with CUDA:

- It is an error for two devices to meet in one call, to call ``.numpy()``, and to use a device after a fork.
- Each device has a random generator of its own.
- ``waits`` counts where the host would wait for a device, as ``{("read" or "upload", "package/file.py:line"): times}``.
- ``memory.free`` is what a device reports to be free, and a new tensor larger than that runs out of memory.
  ``memory.largest`` is the size of the largest so far.

Streams, CUDA's rounding and choice of kernels, NCCL, FlashAttention and bitsandbytes are beyond it, and so are the
waits inside torch's C++. Autocast follows the CPU's lists.
"""

import os

import trl.trainer.utils

from tests.stand_in import calls, cards, kernels, patches
from tests.stand_in.calls import waits
from tests.stand_in.cards import memory

__all__ = ["install", "memory", "waits"]


def install(count=1):
    """Gives this process ``count`` devices."""
    os.environ["USE_HUB_KERNELS"] = "0"  # Those are compiled for a real GPU.
    cards.plug_in(count)
    patches.apply()
    patches.keep_on(calls.Calls, kernels.Kernels)
    if hasattr(trl.trainer.utils, "_use_triton"):
        # On a GPU, trl's head scores only the labelled positions. Its kernels, in another module, stay the CPU's.
        trl.trainer.utils._use_triton = lambda device: device.type == "cuda"
