"""Checks on a PEFT adapter's config, against the model that it was put on."""

import torch
from peft import PeftModel
from transformers import PreTrainedModel, Trainer

from ..engines.tensors import active_adapters
from .result import PreflightResult

_TARGETS = ("target_modules", "target_parameters", "modules_to_save")


def check_targets(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    """Finds the targets that match no layer. peft complains only when none at all does."""
    if not isinstance(model, PeftModel):
        return
    names = [f".{name}" for name, _ in model.named_modules(remove_duplicate=False)]
    # peft moves the targets of a model's fused experts to their parameters, under other names.
    names += [f".{name.replace('.base_layer', '')}" for name, _ in model.named_parameters()]
    for config in [model.peft_config[name] for name in active_adapters(model) if name in model.peft_config]:
        for field in _TARGETS:
            targets = getattr(config, field, None)
            dot = "" if field == "modules_to_save" else "."
            listed = () if isinstance(targets, str) else targets or ()
            if lost := sorted(target for target in listed if not any(name.endswith(dot + target) for name in names)):
                layers = sorted(
                    {name.split(".")[-2] for name in names if name.endswith(".weight") and "lora" not in name}
                )
                message = (
                    f"{field} names {', '.join(lost)}, which this model doesn't have, so that part of the adapter was "
                    f"never built. Its layers are called {', '.join(layers[:20])}."
                )
                result.add("target_unmatched", message)


def check_tied_head(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    if not isinstance(model, PeftModel) or not getattr(model.config, "tie_word_embeddings", False):
        return
    config = model.active_peft_config
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    if None in layers or getattr(config, "ensure_weight_tying", False):
        return
    learned = [_learned_storages(layer) for layer in layers]
    if learned[0] != learned[1]:
        message = (
            "The base model ties its head to its embeddings, and the adapter trains them apart. A merged model would "
            "be tied again when it is loaded, and compute something else. Merge with `robust-trainer export`; or load "
            "the base with tie_word_embeddings=False and a copy of the embeddings as its head; or set "
            "ensure_weight_tying=True in the PEFT config."
        )
        result.add("tied_head_parted", message)


def _learned_storages(layer: torch.nn.Module) -> set[int]:
    trainable = {name: weight for name, weight in layer.named_parameters() if weight.requires_grad}
    return {weight.data_ptr() or id(weight) for name, weight in trainable.items() if "weight" in name or "lora" in name}
