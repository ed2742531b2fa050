"""The devices themselves: their memory, their generators, and what ``torch.cuda`` says of them."""

import os
import types

import torch

memory = types.SimpleNamespace(free=70 * 2**30, total=80 * 2**30, largest=0)
generators = []
_owner = types.SimpleNamespace(pid=None)


def named(device):
    """The device that a name or a number stands for, with its index."""
    if isinstance(device, int):
        return torch.device("cuda", device)
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", 0)
    return device


def check_process():
    if os.getpid() != _owner.pid:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def allocate(size):
    check_process()
    if size > memory.free:
        raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    memory.largest = max(memory.largest, size)


def _seed_all(seed):
    for index, generator in enumerate(generators):
        generator.manual_seed(seed + index + 1)  # A device's numbers are not the host's.


def _get_random_state(device="cuda"):
    return generators[named(device).index].get_state()


def _set_random_state(state, device="cuda"):
    generators[named(device).index].set_state(state)


def _always(answer):
    return lambda *args, **kwargs: answer


def plug_in(count):
    _owner.pid = os.getpid()
    generators[:] = [torch.Generator() for _ in range(count)]
    card = types.SimpleNamespace(name="stand-in", major=9, minor=0, total_memory=memory.total)
    vars(card).update(memory_clock_rate=2_600_000, memory_bus_width=5120, multi_processor_count=132)
    functions = {
        "device_count": _always(count),
        "get_device_capability": _always((card.major, card.minor)),
        "get_device_name": _always(card.name),
        "get_device_properties": _always(card),
        "get_per_process_memory_fraction": _always(1.0),
        "get_rng_state": _get_random_state,
        "is_current_stream_capturing": _always(False),
        "manual_seed_all": _seed_all,
        "mem_get_info": lambda device=None: (memory.free, memory.total),
        "set_rng_state": _set_random_state,
    }
    for name in ("is_available", "is_initialized", "is_bf16_supported"):
        functions[name] = _always(True)
    for name in ("current_device", "_exchange_device", "_maybe_exchange_device"):
        functions[name] = _always(0)
    for name in ("memory_allocated", "memory_reserved"):
        functions[name] = _always(0)
        functions[f"max_{name}"] = lambda device=None: memory.largest
    for name in ("_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats"):
        functions[name] = _always(None)
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(functions)
    torch.accelerator.current_accelerator = _always(torch.device("cuda"))
    torch.accelerator.current_stream = _always(types.SimpleNamespace(is_capturing=_always(False)))
