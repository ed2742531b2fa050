"""When the loss of supervised fine-tuning is a plain mean over labels, which can be computed in other passes."""

from transformers import PreTrainedModel, Trainer

from ..compat.overrides import assigned_on, overrides
from ..compat.token_counts import GATHERS_LOGITS


def why_not_summed(trainer: Trainer) -> str | None:
    """Why the losses of a batch's pieces would not add up to its own."""
    config = getattr(trainer.model, "config", None)
    if assigned_on(trainer, "compute_loss"):  # It stands outside the hook that weighs each piece.
        return "the loss is assigned on the instance (define it in a subclass, with loss_is_token_mean = True)"
    is_custom = overrides(trainer, "compute_loss") or getattr(trainer, "compute_loss_func", None) is not None
    if is_custom and not trainer.loss_is_token_mean:
        return "the loss is custom (set loss_is_token_mean = True on your trainer class if it is a mean over labels)"
    if GATHERS_LOGITS and trainer.args.world_size > 1:
        return "this trl gathers the logits of whole batches (0.15.2 doesn't)"
    if getattr(trainer, "aux_loss_enabled", False) or getattr(config, "output_router_logits", False):
        return "the router's auxiliary loss depends on the whole batch"
    prompted = getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False)
    if prompted or getattr(config, "is_encoder_decoder", False):
        return "this model lines its labels up in its own way"
    return None


def why_not_own_loss(trainer: Trainer) -> str | None:
    """Why a cross-entropy of ours can't stand in for the trainer's loss."""
    args = trainer.args
    if overrides(trainer, "compute_loss", "_prepare_inputs") or getattr(trainer, "compute_loss_func", None):
        return "the loss or the inputs are your own code's"
    if model_has_own_loss(trainer):
        return "the model's forward or loss_function is your own code's"
    if trainer.label_smoother is not None or "nll" not in (getattr(args, "loss_type", None) or "nll"):
        return "the loss is not the plain cross-entropy"
    fuses_loss = (getattr(args, "liger_kernel_config", None) or {}).get("fused_linear_cross_entropy", True)
    if (getattr(args, "use_liger_kernel", False) and fuses_loss) or getattr(args, "use_liger", False):
        return "liger's kernel computes the loss"
    return why_not_summed(trainer)


def model_has_own_loss(trainer: Trainer) -> bool:
    """Whether the model's ``forward`` or its loss function comes from neither transformers nor trl."""
    model = next((module for module in trainer.model.modules() if isinstance(module, PreTrainedModel)), trainer.model)
    loss = vars(model).get("_loss_function") or vars(model).get("loss_function")
    functions = [function for function in (loss, type(model).forward) if function is not None]
    homes = [getattr(function, "__module__", None) or "" for function in functions]
    return not all(home.startswith(("transformers.", "trl.")) for home in homes)
