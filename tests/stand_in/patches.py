"""The parts of torch that learn a tensor's device in C++, or that would lose sight of the stand-in."""

import contextlib
import functools
import threading

import torch

from tests.stand_in import places
from tests.stand_in.calls import note_wait
from tests.stand_in.places import HOST, place_of


def _index_of(tensor):
    index = place_of(tensor).index
    return -1 if index is None else index


def _group_by_place_and_dtype(lists, with_indices=False):
    """How optimizers and clipping share tensors out among their kernels. The first list decides."""
    groups = {}
    for index, leader in enumerate(lists[0]):
        key = (place_of(leader), leader.dtype)
        members, indices = groups.setdefault(key, ([[] for _ in lists], []))
        for chosen, whole in zip(members, lists, strict=True):
            if whole:
                chosen.append(whole[index])
        if with_indices:
            indices.append(index)
    return groups


def _autocast_on_the_cpu():
    make = torch.autocast.__init__
    is_enabled = torch.is_autocast_enabled
    get_dtype = torch.get_autocast_dtype

    def make_for_the_cpu(self, device_type, dtype=None, *args, **kwargs):
        if dtype is None and device_type == "cuda" and not is_enabled("cpu"):
            dtype = torch.float16  # CUDA's default.
        make(self, "cpu", dtype, *args, **kwargs)

    torch.autocast.__init__ = make_for_the_cpu
    torch.is_autocast_enabled = lambda device_type=None: is_enabled("cpu")
    torch.get_autocast_dtype = lambda device_type: get_dtype("cpu")


def apply():
    torch.Tensor.device = property(place_of)
    torch.Tensor.is_cuda = property(lambda tensor: place_of(tensor).type == "cuda")
    torch.Tensor.is_cpu = property(lambda tensor: place_of(tensor) == HOST)
    torch.Tensor.get_device = _index_of
    torch.cuda.synchronize = lambda device=None: note_wait("read")
    torch._C._group_tensors_by_device_and_dtype = _group_by_place_and_dtype
    torch.serialization.register_package(0, places.saved_place, places.load_to_place)
    _autocast_on_the_cpu()


def _under(function, *modes):
    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            return function(*args, **kwargs)

    return wrapped


def keep_on(calls, kernels):
    """Turns the two modes on for good. A new thread has neither, and ``calls`` is off while it handles ``backward``."""
    threading.Thread._bootstrap_inner = _under(threading.Thread._bootstrap_inner, calls, kernels)
    torch.autograd._engine_run_backward = _under(torch.autograd._engine_run_backward, calls)
    calls().__enter__()
    kernels().__enter__()
