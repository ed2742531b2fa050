"""Brings the output of a model that ``device_map`` spreads over several devices back to where its input is.

accelerate does that in the model's ``forward``. trl's fused head replaces that method and leaves its output on the
head's device, where the loss then fails to meet the count of labels.
"""

import torch
from accelerate.utils import find_device

from .adapter import TrainerAdapter
from .hooks import Hook


def bring_outputs_back(adapter: TrainerAdapter) -> None:
    """From now on, and for as long as trl's change to the model lasts, which is for good."""
    model = adapter.trainer.model
    if len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1:
        adapter.require(Hook.AFTER_FORWARD, model)
        model.register_forward_hook(_beside_the_input, with_kwargs=True)


def _beside_the_input(_model: torch.nn.Module, args: object, kwargs: object, output: object) -> None:
    device = find_device([args, kwargs])
    if device is None or not isinstance(output, dict):
        return
    for name, value in list(output.items()):
        if isinstance(value, torch.Tensor):
            output[name] = value.to(device)
