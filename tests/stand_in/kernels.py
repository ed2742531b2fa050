"""What happens below autograd, in backward passes too: a result is where its operands are."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.stand_in import cards
from tests.stand_in.places import place_of, put, tensors_in


@contextlib.contextmanager
def drawing_on(place):
    """Lends the device's random state to the host's generator, which is the one that CPU kernels draw from."""
    generator = cards.generators[place.index]
    hosts_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_state)


def _first_device(values):
    for tensor in tensors_in(values):
        place = place_of(tensor)
        if place.type == "cuda":
            return place
    return None


class Kernels(TorchDispatchMode):
    """Runs each of torch's kernels on the CPU, and marks what it returns."""

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        place = _first_device([*args, *kwargs.values()])
        if place is None:
            return kernel(*args, **kwargs)
        cards.check_process()
        if torch.Tag.nondeterministic_seeded in kernel.tags:
            with drawing_on(place):
                return put(kernel(*args, **kwargs), place)
        result = kernel(*args, **kwargs)
        # A copy leaves its target where it is. But autograd copies into buffers that it made in C++, unmarked.
        is_in_backward = torch._C._current_graph_task_id() >= 0
        if kernel is torch.ops.aten.copy_.default and not is_in_backward:
            return result
        return put(result, place)
