"""Lists the modules of a model that compute each position by itself: linear layers, MLPs, experts and RMS norms."""

import re
from collections.abc import Iterator

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.pytorch_utils import Conv1D

from .census import MODULE_HOOKS

# A name only proposes. The trial decides. A LayerNorm is one kernel, which costs less than gathering its input.
_BLOCK = re.compile(r"(mlp|moe|moeblock|experts|rmsnorm)$", re.IGNORECASE)


def outermost_within(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The largest position-wise parts of a module, which isn't counted itself."""
    if isinstance(module, BaseTunerLayer):  # An adapter may call its parts on other things than tokens, as DoRA does.
        return
    for name, child in module.named_children():
        if name == "experts" and isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict):
            continue  # Each is given the tokens that chose it, in an order of its own.
        if _is_position_wise(child):
            yield child
        else:
            yield from outermost_within(child)


def _is_position_wise(module: torch.nn.Module) -> bool:
    inner = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
    return isinstance(inner, torch.nn.Linear | Conv1D) or bool(_BLOCK.search(type(inner).__name__))


def has_hooks_within(module: torch.nn.Module) -> bool:
    """Whether a hook would see what the module's parts are given, as transformers' own sees a router's logits."""
    _, *parts = module.modules()
    return any(vars(part)[slot] for part in parts for slot in MODULE_HOOKS)
