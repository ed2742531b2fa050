"""When the batches of supervised fine-tuning may be cut by rows, and trimmed."""

from collections.abc import Mapping

import torch
from transformers import PreTrainedModel, Trainer

from ..compat.adapter import Batch
from ..compat.overrides import assigned_on, overrides
from ..compat.preparation import masks_by_position, uses_flash_attention
from ..compat.token_counts import GATHERS_LOGITS
from ..engines.tensors import uncompiled
from ..step.plan import BOUNDS, IGNORED, BatchRules, is_joined
from .source import RowFinder

_ROW_WISE = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids", "completion_mask", "seq_idx"}


def _why_not_by_sequences(trainer: Trainer, inputs: Batch) -> str | None:
    if inputs["position_ids"].shape != inputs["labels"].shape:
        return "the batch's position_ids don't show where its sequences begin"
    if (inputs["labels"][:, 1:][inputs["position_ids"][:, 1:] == 0] != IGNORED).any():
        return "the first token of a packed sequence is predicted from the sequence before it"
    model = uncompiled(trainer.model)
    if not (uses_flash_attention(model) or masks_by_position(model)):
        return "this model lets packed sequences see each other, so cutting them apart would change the update"
    return None


class SFTBatchRules(BatchRules):
    """The loss is a mean over label tokens, to which each row adds its own."""

    finder: RowFinder

    def indices_of(self, trainer: Trainer, rows: list[list[list[int]]]) -> list[int] | None:
        return self.finder.indices(trainer, rows)

    def count_labels(self, inputs: Batch) -> torch.Tensor | None:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, torch.Tensor):
            return None
        return ((labels[..., 1:] if labels.dim() > 1 and labels.shape[-1] > 1 else labels) != IGNORED).sum()

    def why_not_by_rows(self, trainer: Trainer, inputs: Batch) -> str | None:
        if not all(torch.is_tensor(inputs.get(name)) and inputs[name].dim() == 2 for name in ("input_ids", "labels")):
            return "the batch has no input_ids and labels to cut by"
        shape = inputs["input_ids"].shape
        joined = is_joined(inputs)
        if joined and (why := _why_not_by_sequences(trainer, inputs)):
            return why
        for name, value in [item for item in inputs.items() if not (joined and item[0] in BOUNDS)]:
            fits = torch.is_tensor(value) and value.shape[:1] == shape[:1]
            is_flag = value is None or isinstance(value, bool)
            if not (is_flag or (fits and (value.shape == shape if name in _ROW_WISE else trainer.loss_is_token_mean))):
                return f"the batch holds {name}, which can't be cut by rows (as in multimodal batches)"
        return None

    def why_not_own_loss(self, trainer: Trainer) -> str | None:
        args = trainer.args
        if overrides(trainer, "compute_loss", "_prepare_inputs") or getattr(trainer, "compute_loss_func", None):
            return "the loss or the inputs are your own code's"
        if self.model_has_own_loss(trainer):
            return "the model's forward or loss_function is your own code's"
        if args.label_smoothing_factor or "nll" not in (getattr(args, "loss_type", None) or "nll"):
            return "the loss is not the plain cross-entropy"
        if getattr(args, "use_liger_kernel", False) or getattr(args, "use_liger", False):
            return "liger's kernel computes the loss"
        return self.why_not_summed(trainer)

    def model_has_own_loss(self, trainer: Trainer) -> bool:
        model = next((one for one in trainer.model.modules() if isinstance(one, PreTrainedModel)), trainer.model)
        loss = vars(model).get("_loss_function") or vars(model).get("loss_function")
        forward = type(model).forward
        homes = [getattr(one, "__module__", None) or "" for one in (loss, forward) if one is not None]
        return not all(home.startswith(("transformers.", "trl.")) for home in homes)

    def why_not_summed(self, trainer: Trainer) -> str | None:
        config = getattr(trainer.model, "config", None)
        if assigned_on(trainer, "compute_loss"):  # It stands outside the hook that weighs each piece.
            return "the loss is assigned on the instance (define it in a subclass, with loss_is_token_mean = True)"
        is_custom = overrides(trainer, "compute_loss") or getattr(trainer, "compute_loss_func", None) is not None
        if is_custom and not trainer.loss_is_token_mean:
            return (
                "the loss is custom (set loss_is_token_mean = True on your trainer class if it is a mean over labels)"
            )
        if GATHERS_LOGITS and trainer.args.world_size > 1:
            return "this trl gathers the logits of whole batches (0.15.2 doesn't)"
        if getattr(trainer, "aux_loss_enabled", False) or getattr(config, "output_router_logits", False):
            return "the router's auxiliary loss depends on the whole batch"
        prompted = getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False)
        if prompted or getattr(config, "is_encoder_decoder", False):
            return "this model lines its labels up in its own way"
        return None
