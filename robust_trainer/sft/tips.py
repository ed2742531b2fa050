"""Tips on speed, which preflight gives as notes."""

import numpy as np
from transformers import PreTrainedModel

from ..compat import preparation as upstream
from ..compat.adapter import TrainerAdapter
from ..compat.overrides import overrides
from ..preflight.result import PreflightResult
from ..step.fast.check import why_not_shared
from ..step.fast.planner import costs_of
from ..step.fast.regroup import RECOMPUTATION, Row, regroup
from .examined import Examined
from .loss_rules import why_not_own_loss
from .sample import Sample

_MUCH_PADDING = 1 / 3
_WORTHWHILE_GAIN = 1.3


def suggest_less_padding(result: PreflightResult, data: Examined, sample: Sample) -> None:
    trainer = data.trainer
    share = result.summary["padding_share"] or 0
    is_avoided = any(getattr(trainer.args, name, False) for name in ("trim_padding", "fast_steps"))
    if share <= _MUCH_PADDING or is_avoided or not sample.is_text:
        return
    own_loss = overrides(trainer, "compute_loss", "training_step") or getattr(trainer, "compute_loss_func", None)
    if own_loss or sample.left_padded:
        advice = "Grouping rows by length would save most of it, but changes which rows share a step."
    elif upstream.padding_free_is_exact(trainer, data.model) and _flattening_pays(sample, share, data.model):
        advice = "padding_free=True gives the same update without it."
    else:
        advice = "trim_padding=True in RobustSFTConfig gives the same update with less of it."
    result.add("padding", f"Padding is {share:.0%} of the positions computed. {advice}")


def _flattening_pays(sample: Sample, share: float, model: PreTrainedModel) -> bool:
    """Without FlashAttention each token attends over the whole flattened batch, at a cost that grows with it.

    That costs as much as the rest of a layer at about six times the hidden size; trimming wins from half of that.
    """
    tokens = (1 - share) * np.mean([rows * width for rows, width in sample.shapes])
    return upstream.uses_flash_attention(model) or tokens <= 3 * upstream.text_config(model).hidden_size


def suggest_fast_steps(result: PreflightResult, data: Examined, sample: Sample) -> None:
    """Plans the sampled rows as fast_steps would, if memory allows."""
    args = data.trainer.args
    adapter = TrainerAdapter(data.trainer)
    is_plain = sample.is_text and not (sample.left_padded or upstream.groups_by_length(args))
    if getattr(args, "fast_steps", False) or not is_plain or why_not_own_loss(data.trainer):
        return
    rows = [Row(ids, ids) for ids, _ in sample.sequences]
    costs = costs_of(adapter)
    window = args.train_batch_size * args.gradient_accumulation_steps
    may_share = not why_not_shared(adapter)
    ours = sum(costs.total(regroup(rows[at : at + window], costs, may_share)) for at in range(0, len(rows), window))
    stocks = sum(costs.of(count * width, width) for count, width in sample.shapes)
    if ours and (gain := stocks * (RECOMPUTATION if args.gradient_checkpointing else 1) / ours) >= _WORTHWHILE_GAIN:
        message = f"fast_steps=True in RobustSFTConfig gives the same update, and should be about {gain:.1f}x as fast."
        result.add("fast_steps", message)
