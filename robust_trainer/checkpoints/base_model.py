"""Finds the base weights of an adapter that differ from those on the disk, from where peft will load them."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from transformers.utils import cached_file

from ..engines.tensors import plain_name

_PREFIX = "base_model.model."
_ADAPTED = "base_layer"  # What peft calls the layer inside one of its own.
_INITIALISATIONS_THAT_LEAVE_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal")
_SAMPLED_ROWS = 16
_MOST_VALUES_READ_WHOLE = 1 << 16


def altered_weights(model: Any) -> list[str]:
    """Name the frozen weights that were resized, edited, loaded from an earlier adapter, or trained before.

    A layer that an earlier adapter was merged into is one of them.
    """
    if not isinstance(model, PeftModel) or not (name := getattr(model.config, "name_or_path", None)):
        return []
    held = {plain_name(its_name): weight for its_name, weight in model.named_parameters() if not weight.requires_grad}
    held = {its_name: weight for its_name, weight in held.items() if _is_whole(weight)}
    if _changes_its_layers(model):
        held = {its_name: weight for its_name, weight in held.items() if _ADAPTED not in its_name.split(".")}
    # transformers moves a model's parts into and out of these when it loads them.
    wrappers = {"base_model", "model", "language_model", _ADAPTED, getattr(model, "base_model_prefix", "")}

    def core(its_name: str) -> tuple[str, ...]:
        return tuple(part for part in its_name.split(".") if part not in wrappers)

    by_core = {core(its_name): its_name for its_name in held}
    altered = []
    with contextlib.suppress(Exception):  # It is gone, or is no ordinary model's folder.
        ends = {
            weight
            for end in (model.get_input_embeddings(), model.get_output_embeddings())
            for weight in end.parameters()
        }
        if _tokens(type(model.config).from_pretrained(name, local_files_only=True)) != _tokens(model.config):
            altered += [
                its_name for its_name, weight in held.items() if weight in ends and "original_module" not in its_name
            ]
        revision = getattr(model.config, "_commit_hash", None)
        folder = Path(cached_file(name, "config.json", revision=revision, local_files_only=True)).parent
        for path in sorted(folder.glob("model*.safetensors")):
            with safe_open(path, "pt") as file:
                for stored in [key for key in list(file.keys()) if core(key) in by_core]:
                    its_name = _PREFIX + stored if _PREFIX + stored in held else by_core[core(stored)]
                    weight = held[its_name]
                    part = file.get_slice(stored)
                    if part.get_shape() != list(weight.shape):
                        continue
                    if any(_differs(weight[rows].cpu(), part[rows]) for rows in _rows_to_read(weight, weight in ends)):
                        altered.append(its_name)
    return list(dict.fromkeys(altered))


def _changes_its_layers(model: Any) -> bool:
    """Whether the adapter itself has changed the layers that it adapts, which loading it would do once more.

    PiSSA, OLoRA, LoftQ and their like do so when they are initialised, and any adapter while it is merged.
    """
    is_merged = any(getattr(module, "merged_adapters", None) for module in model.modules())
    return is_merged or any(map(decomposes_the_base, model.peft_config.values()))


def decomposes_the_base(config: Any) -> bool:
    initialisation = getattr(config, "init_lora_weights", getattr(config, "init_weights", True))
    return isinstance(initialisation, str) and initialisation.lower() not in _INITIALISATIONS_THAT_LEAVE_THE_BASE


def _rows_to_read(weight: torch.Tensor, is_embedding: bool) -> list[slice]:
    """Training changes a matrix nearly everywhere, but an embedding only in some rows."""
    if is_embedding or weight.ndim == 1 or weight.numel() <= _MOST_VALUES_READ_WHOLE:
        return [slice(0, len(weight))]
    rows = {place * (len(weight) - 1) // (_SAMPLED_ROWS - 1) for place in range(_SAMPLED_ROWS)}
    return [slice(row, row + 1) for row in sorted(rows)]


def _tokens(config: Any) -> int | None:
    return getattr(getattr(config, "text_config", None) or config, "vocab_size", None)


def _is_whole(weight: torch.Tensor) -> bool:
    is_plain = type(weight) is torch.nn.Parameter and weight.is_floating_point() and not weight.is_meta
    return is_plain and weight.ndim > 0 and weight.numel() > 0


def _differs(weight: torch.Tensor, stored: torch.Tensor) -> bool:
    """Whether they differ by more than rounding: a load may have narrowed it, and a cast widened it again."""
    dtypes = (weight.dtype, torch.bfloat16, torch.float16)
    if any(torch.equal(weight, stored.to(dtype).to(weight.dtype)) for dtype in dtypes):
        return False
    return not is_same_after_a_merge(weight.float(), stored.float())


def is_same_after_a_merge(weight: torch.Tensor, other: torch.Tensor) -> bool:
    """Merging an adapter and taking it out again, as for generation, leaves an error in float32's last digits."""
    return torch.allclose(weight, other, rtol=1e-6, atol=1e-7)
