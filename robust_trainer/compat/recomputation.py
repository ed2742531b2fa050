"""What gradient checkpointing will do on the installed transformers."""

import torch
from peft import PeftModel
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, Trainer, TrainingArguments

from .versions import installed

# Later releases have the embeddings' output require a gradient whenever they turn checkpointing on for text.
_KEEPS_THE_GRAPH = any(
    "main_input_name" in getattr(getattr(method, "__code__", None), "co_names", ())
    for name, method in vars(PreTrainedModel).items()
    if name.endswith("checkpointing_enable")
)


def checkpointed(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that have gradient checkpointing turned on."""
    return [module for module in model.modules() if vars(module).get("gradient_checkpointing") is True]


def may_be_reentrant(layer: torch.nn.Module) -> bool:
    """Whether its first pass may run without a gradient. Then whatever leaves it on the side has none."""
    recompute = vars(layer).get("_gradient_checkpointing_func")
    return getattr(recompute, "keywords", {}).get("use_reentrant") is not False


def can_leave_reentrance(layer: torch.nn.Module) -> bool:
    """Whether it is recomputed in the reentrant way, by a function that also knows the other."""
    recompute = vars(layer).get("_gradient_checkpointing_func")
    is_torchs = getattr(recompute, "func", None) is checkpoint
    return may_be_reentrant(layer) and (is_torchs or bool(getattr(recompute, "keywords", {}).get("use_reentrant")))


def needs_input_gradient(model: PreTrainedModel, args: TrainingArguments) -> bool:
    """Whether layers will be recomputed in the reentrant way, which gives no gradient unless their input needs one."""
    if getattr(args, "activation_checkpointing", False) or vars(args).get("gradient_checkpointing"):
        if _KEEPS_THE_GRAPH or getattr(model, "_hf_peft_config_loaded", False):
            return False
        return (args.gradient_checkpointing_kwargs or {}).get("use_reentrant") is not False
    return any(
        may_be_reentrant(layer) for layer in checkpointed(model) if "_gradient_checkpointing_func" in vars(layer)
    )


def has_input_gradient(model: PreTrainedModel) -> bool:
    """Whether a hook, such as that of ``enable_input_require_grads``, has the embeddings' output require one."""
    layers = model.get_input_embeddings().modules()
    hooks = [hook for layer in layers for hook in vars(layer)["_forward_hooks"].values()]
    names = [name for hook in hooks for name in getattr(getattr(hook, "__code__", None), "co_names", ())]
    return any(name.startswith("requires_grad") for name in names)


def loss_overhears_routers(trainer: Trainer) -> bool:
    """Whether the loss has a term of the routers' logits, which the model takes from within its layers by hooks.

    Older models hand them out as the layers' results, and those have a gradient under any recomputation.
    """
    for model in trainer.model.modules():
        if "router_logits" in (getattr(model, "_can_record_outputs", None) or ()):
            is_asked_for = getattr(model.config, "output_router_logits", False)
            weight = getattr(trainer, "router_aux_loss_coef", getattr(model.config, "router_aux_loss_coef", 0))
            if weight and (is_asked_for or getattr(trainer, "aux_loss_enabled", False)):
                return True
    return False


def needs_reentrance(trainer: Trainer) -> bool:
    """Before DeepSpeed 0.19.3, ZeRO-3 with an adapter fails under any other recomputation (trl issue 2514)."""
    stage = getattr(getattr(trainer.accelerator.state, "deepspeed_plugin", None), "zero_stage", 0)
    return stage == 3 and isinstance(trainer.model, PeftModel) and installed("deepspeed").release < (0, 19, 3)
