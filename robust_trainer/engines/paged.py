"""Keeps a paged optimizer of bitsandbytes paged through a load.

Its own load puts the moments in ordinary device memory, which a run that fits only by paging doesn't have.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..formats import Part

_MOMENTS = ("state1", "state2")
Buffers = dict[tuple[torch.Tensor, str], torch.Tensor]  # By parameter and name.


def is_paged(optimizer: torch.optim.Optimizer) -> bool:
    return bool(getattr(optimizer, "is_paged", False)) and hasattr(optimizer, "get_state_buffer")


def buffers_of(optimizer: torch.optim.Optimizer) -> Buffers:
    """Its present moments. Paged memory is never freed, so a load has to use them again."""
    states = optimizer.state.items()
    return {(weight, name): state[name] for weight, state in states for name in _MOMENTS if name in state}


def load(optimizer: Any, load_state: Callable[[Part], object], saved: Part, buffers: Buffers) -> None:
    """Has ``load_state`` load all but the moments, and copies those into ``buffers``, or into new ones."""
    moments: dict[int, dict[str, torch.Tensor]] = {number: {} for number in saved["state"]}
    rest = {number: _without_moments(state, moments[number]) for number, state in saved["state"].items()}
    load_state({**saved, "state": rest})
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for number, weight in zip(numbers, weights, strict=True):
        for name, value in moments.get(number, {}).items():
            buffer = buffers.get((weight, name))
            if buffer is None or (buffer.shape, buffer.dtype) != (value.shape, value.dtype):
                like = torch.empty((), device=weight.device).expand(value.shape)  # A moment may be twice its weight.
                buffer = optimizer.get_state_buffer(like, dtype=value.dtype)
            optimizer.state[weight][name] = buffer.copy_(value)


def _without_moments(state: Part, taken: dict[str, torch.Tensor]) -> Part:
    """A parameter's saved state, less the moments, which go into ``taken``. Newer releases nest them."""
    rest = {}
    for name, value in state.items():
        if name in _MOMENTS:
            taken[name] = value
        else:
            rest[name] = _without_moments(value, taken) if isinstance(value, dict) else value
    return rest
