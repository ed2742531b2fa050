"""Tells when trl computes the cross-entropy from the last hidden states, without asking the model for its logits."""

import sys

import torch
import trl
from peft import PeftModel
from transformers import Trainer


def way_around(trainer: Trainer) -> str | None:
    """What makes trl use the model's own logits. None if it does already, or if its loss is no plain cross-entropy."""
    loss_type = getattr(trainer.args, "loss_type", None) or ""
    if not isinstance(trainer, trl.SFTTrainer) or "nll" not in loss_type or trainer.label_smoother is not None:
        return None
    if hasattr(sys.modules[trl.SFTTrainer.__module__], "add_fused_lm_head"):
        return "Pass a compute_loss_func, which is given the model's own logits, or use an earlier trl."
    return 'Set loss_type="nll".' if loss_type == "chunked_nll" else None


def chunked_backbone(trainer: Trainer) -> torch.nn.Module | None:
    """The module after which trl's ``chunked_nll`` computes the loss, if that is in use and no part is compiled."""
    if getattr(trainer.args, "loss_type", None) != "chunked_nll" or trainer.args.torch_compile:
        return None
    model = trainer.model.get_base_model() if isinstance(trainer.model, PeftModel) else trainer.model
    backbone = getattr(model, "base_model", None)
    return None if backbone is model or hasattr(model, "_orig_mod") else backbone
