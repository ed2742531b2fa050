"""Measures how much of what an adapter learned a merge in 16 bits would round away."""

import contextlib
import copy
import math
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

BEARABLE_SHARE = 0.1
_SAMPLED_LAYERS = 24


def lost_share(model: Any) -> float:
    """The merge's rounding error over the change that it is to make, on some of the adapted layers."""
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    narrow = [layer for layer in layers if _dtype_of(layer) in (torch.bfloat16, torch.float16)]
    # Drawn by a generator of its own: a stride might meet one kind of layer only.
    order = torch.randperm(len(narrow), generator=torch.Generator().manual_seed(0)).tolist()
    sums = [_squares(narrow[place]) for place in order[:_SAMPLED_LAYERS]]
    learned = sum(change for change, _ in sums)
    return math.sqrt(sum(error for _, error in sums) / learned) if learned else 0.0


def _dtype_of(layer: Any) -> torch.dtype | None:
    return next((weight.dtype for weight in layer.get_base_layer().parameters()), None)


@torch.no_grad()
def _squares(layer: Any) -> tuple[float, float]:
    """The sums of squares of an exact merge's change to one layer, and of the error of rounding its result."""
    wide = copy.deepcopy(layer).float()
    with contextlib.suppress(AttributeError, NotImplementedError, RuntimeError, ValueError):  # The real merge says why.
        wide.merge()
    change = 0.0
    error = 0.0
    for before, after in zip(layer.get_base_layer().parameters(), wide.get_base_layer().parameters(), strict=False):
        change += (after - before).square_().sum().item()
        error += (after - after.to(before.dtype)).square_().sum().item()
    return change, error
