"""Loads an adapter that transformers' own ``add_adapter`` put into a model. Stock saves it, and can't load it."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights, set_peft_model_state_dict

from ..engines.tensors import unwrapped
from . import verify

_SAVED_PREFIX = "base_model.model."


def is_in(model: torch.nn.Module) -> bool:
    inner = unwrapped(model)
    return not isinstance(inner, PeftModel) and bool(getattr(inner, "_hf_peft_config_loaded", False))


def load(model: torch.nn.Module, folder: Path) -> bool:
    """Returns False, and does nothing, for any other model or folder."""
    if not is_in(model) or not verify.has_any(folder, verify.ADAPTER_FILES) or verify.has_shards(folder):
        return False
    inner: Any = unwrapped(model)
    saved = load_peft_weights(str(folder), device="cpu")
    weights = {name.removeprefix(_SAVED_PREFIX): weight for name, weight in saved.items()}
    set_peft_model_state_dict(inner, weights, inner.active_adapters()[0])
    return True
