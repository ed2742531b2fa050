"""Checks on a PEFT adapter's config, against the model that it was put on."""

import functools
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from transformers import PreTrainedModel, Trainer

from ..engines.tensors import active_adapters, has_new_head, uncompiled
from .layer_names import meant_layer
from .result import PreflightResult

_TARGETS = ("target_modules", "target_parameters", "modules_to_save")
# For a classifier, peft adds every name that a head may have to modules_to_save.
_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs")


def check_targets(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    """Finds the targets that match no layer. peft complains only when none at all does."""
    if not isinstance(model, PeftModel):
        return
    paths = [f".{name}" for name, _ in model.named_modules(remove_duplicate=False)]
    # peft moves the targets of a model's fused experts to their parameters, under other names.
    names = paths + [f".{name.replace('.base_layer', '')}" for name, _ in model.named_parameters()]
    for config in [model.peft_config[name] for name in active_adapters(model) if name in model.peft_config]:
        for field in _TARGETS:
            targets = getattr(config, field, None)
            dot = "" if field == "modules_to_save" else "."
            listed = () if isinstance(targets, str) else targets or ()
            if field == "modules_to_save" and has_new_head(model):
                listed = [target for target in listed if target not in _HEADS]
            if lost := sorted(target for target in listed if not any(name.endswith(dot + target) for name in names)):
                layers = sorted(
                    {name.split(".")[-2] for name in names if name.endswith(".weight") and "lora" not in name}
                )
                message = (
                    f"{field} names {', '.join(lost)}, which this model doesn't have, so that part of the adapter was "
                    f"never built. Its layers are called {', '.join(layers[:20])}."
                )
                untargeted = [path for path in paths if not path.endswith(tuple(f".{target}" for target in listed))]
                meant = next(filter(None, (meant_layer(target, untargeted) for target in lost)), None)
                hint = f" Did you mean {meant}?" if meant else ""  # Else it may be one list for many architectures.
                result.add("target_unmatched", message + hint, certain=bool(meant))


def check_tied_head(result: PreflightResult, trainer: Trainer, model: PreTrainedModel) -> None:
    if not isinstance(model, PeftModel) or not getattr(model.config, "tie_word_embeddings", False):
        return
    config = model.active_peft_config
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    if None in layers or getattr(config, "ensure_weight_tying", False):
        return
    learned = [_learned_storages(layer) for layer in layers]
    if learned[0] == learned[1]:
        return
    cause = "The base model ties its head to its embeddings, and the adapter trains them apart."
    tuner = model.base_model
    if hasattr(type(tuner), "merge_and_unload") and "merge_and_unload" not in vars(tuner):
        result.add("tied_head_parted", f"{cause} merge_and_unload() would give a model that computes something else.")
        return
    message = (
        f"{cause} A model that is merged in another process would be tied again when it is loaded, and compute "
        "something else. Merge with `robust-trainer export`; or load the base with tie_word_embeddings=False and a "
        "copy of the embeddings as its head; or set ensure_weight_tying=True in the PEFT config."
    )
    result.add("tied_head_parted", message, certain=False)


def untie_for_merging(trainer: Trainer) -> bool:
    """Has the model untie itself when it is merged.

    Until then the tie does no harm. It saves a copy of the matrix, and checkpoints describe the base as it is stored.
    """
    tuner: Any = uncompiled(extract_model_from_parallel(trainer.model)).base_model
    tuner.merge_and_unload = functools.partial(_merge_untied, tuner)
    return True


def _merge_untied(tuner: Any, *args: object, **kwargs: object) -> PreTrainedModel:
    model = tuner.model
    shared = set(model.get_input_embeddings().parameters())
    for name, layer in model.get_output_embeddings().named_modules():
        weight: Any = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight in shared and "original_module" not in name:  # A merge drops that one.
            layer.weight = torch.nn.Parameter(weight.detach().clone(), weight.requires_grad)
    for config in (model.config, getattr(model.config, "text_config", None) or model.config):
        config.tie_word_embeddings = False
    return type(tuner).merge_and_unload(tuner, *args, **kwargs)


def _learned_storages(layer: torch.nn.Module) -> set[int]:
    trainable = {name: weight for name, weight in layer.named_parameters() if weight.requires_grad}
    return {weight.data_ptr() or id(weight) for name, weight in trainable.items() if "weight" in name or "lora" in name}
