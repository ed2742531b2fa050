"""Gradients and optimizer state match their parameter's dtype and device at every step."""

from typing import Any

import torch

from ..compat.engines import innermost
from ..record.events import Events

_SCALAR_STATE = {"step", "mu_product", "eta", "mu"}


def _mirrors_parameters(optimizer: Any) -> bool:
    """Only these are known to want a match. Others may keep 8-bit moments or master weights on purpose."""
    home = next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls))
    # torch gives every subclass its own profiled copy of step, which names the module that it came from.
    module = vars(home)["step"].__module__
    return module.startswith("torch.optim.") or (module, home.__name__) == ("transformers.optimization", "AdamW")


def match_parameters(optimizer: Any, events: Events) -> None:
    inner = innermost(optimizer)
    if not _mirrors_parameters(inner):
        return
    repaired = []
    for group in inner.param_groups:
        for parameter in group["params"]:
            grad = parameter.grad
            if grad is None:
                continue
            dtype, device = parameter.dtype, parameter.device
            if grad.dtype is not dtype or grad.device != device:
                repaired.append(f"a gradient was {grad.dtype} on {grad.device}, its parameter {dtype} on {device}")
                grad.data = grad.data.to(device, dtype)
            state = inner.state.get(parameter) or {}
            for name, value in state.items():
                if name in _SCALAR_STATE or not isinstance(value, torch.Tensor):
                    continue
                if (value.dtype is not dtype or value.device != device) and value.is_floating_point():
                    repaired.append(f"{name} was {value.dtype} on {value.device}, its parameter {dtype} on {device}")
                    state[name] = value.to(device, dtype)
    if repaired:
        events.once(
            "state_repaired",
            f"{len(repaired)} optimizer tensors were converted to match their parameters; for one, {repaired[0]}. "
            "If you didn't mean to cast or move the model after the optimizer was built, look for what did.",
            key=repaired[0],
            this_rank=True,
        )
