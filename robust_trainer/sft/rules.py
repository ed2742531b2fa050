"""When the batches of supervised fine-tuning may be cut by rows, and trimmed."""

from collections.abc import Mapping

import torch
from transformers import Trainer

from ..compat.adapter import Batch
from ..compat.overrides import assigned_on, overrides
from ..step.plan import IGNORED, BatchRules

_ROW_WISE = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids", "completion_mask"}


class SFTBatchRules(BatchRules):
    """The loss is a mean over label tokens, to which each row adds its own."""

    def count_labels(self, inputs: Batch) -> torch.Tensor | None:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, torch.Tensor):
            return None
        return ((labels[..., 1:] if labels.dim() > 1 and labels.shape[-1] > 1 else labels) != IGNORED).sum()

    def why_not_by_rows(self, trainer: Trainer, inputs: Batch) -> str | None:
        if not all(torch.is_tensor(inputs.get(name)) and inputs[name].dim() == 2 for name in ("input_ids", "labels")):
            return "the batch has no input_ids and labels to cut by"
        shape = inputs["input_ids"].shape
        for name, value in inputs.items():
            fits = torch.is_tensor(value) and value.shape[:1] == shape[:1]
            is_flag = value is None or isinstance(value, bool)
            if not (is_flag or (fits and (value.shape == shape if name in _ROW_WISE else trainer.loss_is_token_mean))):
                return f"the batch holds {name}, which can't be cut by rows (as in packed or multimodal batches)"
        return None

    def why_not_summed(self, trainer: Trainer) -> str | None:
        config = getattr(trainer.model, "config", None)
        if assigned_on(trainer, "compute_loss"):  # It stands outside the hook that weighs each piece.
            return "the loss is assigned on the instance (define it in a subclass, with loss_is_token_mean = True)"
        is_custom = overrides(trainer, "compute_loss") or getattr(trainer, "compute_loss_func", None) is not None
        if is_custom and not trainer.loss_is_token_mean:
            return (
                "the loss is custom (set loss_is_token_mean = True on your trainer class if it is a mean over labels)"
            )
        if getattr(trainer, "aux_loss_enabled", False) or getattr(config, "output_router_logits", False):
            return "the router's auxiliary loss depends on the whole batch"
        prompted = getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False)
        if prompted or getattr(config, "is_encoder_decoder", False):
            return "this model lines its labels up in its own way"
        return None
