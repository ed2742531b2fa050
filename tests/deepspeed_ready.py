"""Does once, for the server that ranks are forked from, what takes DeepSpeed seconds in each new process."""

import contextlib

import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile C++. The look-up probes the CPU.
with contextlib.suppress(ImportError):  # Its engine imports this late, and this imports torch's compiler.
    import deepspeed.runtime.zero.muon.muon_optimizer
