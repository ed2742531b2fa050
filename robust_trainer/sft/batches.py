"""Checks on what the model will be fed."""

import inspect
import itertools
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from ..compat import preparation as upstream
from ..compat.adapter import TrainerAdapter
from ..compat.overrides import overrides
from ..compat.preparation import ROWS, Preparation
from ..preflight.findings import CannotJudge, Findings
from ..step.plan import costs_of, why_not_shared
from ..step.regroup import RECOMPUTATION, Row, regroup
from .rules import SFTBatchRules
from .sample import Sample, collate, pick, scan, size

_TEXT_KEYS = {"input_ids", "labels", "attention_mask", "token_type_ids"}


def describe(found: Findings, sample: Sample, trainer: Trainer, how: Preparation) -> None:
    found.summary["rows_sampled"] = sample.rows
    if not (tokens := sum(len(ids) for ids, _ in sample.sequences)):
        return
    trained_share = sum(int(trained.sum()) for _, trained in sample.sequences) / tokens
    found.record("trained_share", trained_share, exact=sample.rows == size(how.dataset))
    if not upstream.groups_by_length(trainer.args):  # else the run's batches are nothing like random ones
        found.record("padding_share", 1 - tokens / sum(rows * width for rows, width in sample.shapes), exact=False)
    ids, trained = next((one for one in sample.sequences if one[1].any()), sample.sequences[0])
    pieces = []
    known = len(how.tokenizer)
    for is_trained, run in itertools.groupby(zip(ids.tolist(), trained.tolist(), strict=True), lambda pair: pair[1]):
        text = how.tokenizer.decode([token for token, _ in run if 0 <= token < known])
        pieces.append([text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}", is_trained])
    found.summary["example"] = pieces if len(pieces) <= 12 else [*pieces[:8], [" ... ", False], *pieces[-3:]]


def check_labels(found: Findings, sample: Sample, trainer: Trainer, how: Preparation, remedy: str) -> None:
    if not sample.sequences:
        raise CannotJudge("the collator returns no labels in the shape of input_ids.")
    bare = sum(not trained.any() for _, trained in sample.sequences)
    dataset = how.dataset
    total = size(how.dataset)
    if bare < len(sample.sequences):
        if bare and not how.packs:
            message = f"{bare} of {len(sample.sequences)} sampled rows have no label to learn from. {remedy}"
            found.add("rows_without_labels", "warning", message)
        return
    if sample.rows == total:
        found.add("no_labels", "error", f"All {total:,} rows have no label to learn from. {remedy}")
        return
    opening = f"All {sample.rows} sampled rows have no label to learn from"
    scans = [scan(dataset, name, lambda values, off=off: values != off) for name, off in upstream.MASK_COLUMNS.items()]
    others = min((rows for rows, _ in scans if len(rows)), key=len, default=np.arange(0))
    if any(whole and not len(rows) for rows, whole in scans):
        found.add("no_labels", "error", f"{opening}, and neither has any other of the {total:,}. {remedy}")
    elif len(others) and any(one.any() for _, one in collate(trainer, how, None, pick(others)).sequences):
        found.add("rows_without_labels", "warning", f"{opening}; {len(others):,} of {total:,} have one. {remedy}")
    elif total is None or sample.rows < ROWS // 8:
        found.add("rows_without_labels", "warning", f"{opening}, though other rows may. {remedy}")
    else:
        doubt = 'If rare rows outside the sample do have labels, keep only those, or set disabled_guards="preflight".'
        found.add("no_labels", "error", f"{opening}, out of {total:,}. {remedy} {doubt}")


def check_token_ids(
    found: Findings, sample: Sample | None, trainer: Trainer, model: PreTrainedModel, how: Preparation
) -> None:
    tables = [one for one in model.get_input_embeddings().modules() if isinstance(one, torch.nn.Embedding)]
    # num_embeddings outlasts sharding, and the weight is right where it was replaced by hand.
    sizes = {max(one.num_embeddings, len(one.weight) if one.weight.ndim == 2 else 0) for one in tables}
    if len(sizes) != 1:
        raise CannotJudge("the model has no single embedding table.")
    count = sizes.pop()
    # Some models swap placeholders for image or audio features before they look anything up.
    settings = vars(model.config).items()
    media = [value for name, value in settings if name.startswith(("image_token", "video_token", "audio_token"))]

    def beyond(ids: set[int]) -> list[int]:
        return sorted(one for one in ids if not 0 <= one < count and one not in media)

    rows, whole = scan(how.dataset, "input_ids", lambda values: (values >= count) | (values < 0))
    remedy = "Use the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
    where = f" ({len(rows):,} stored rows hold such ids, the first at index {rows[0]})" if len(rows) else ""
    if sample is None:
        if len(rows):
            found.add("token_ids", "warning", f"Token ids lie outside the embedding of {count:,}{where}. {remedy}")
        return
    # Only what comes out of the collator is proof: it may cut or map the stored ids.
    bad = beyond(sample.ids) or (beyond(collate(trainer, how, None, pick(rows)).ids) if len(rows) else [])
    if bad and (bad[-1] >= 0 or sample.keys <= _TEXT_KEYS):
        found.add("token_ids", "error", f"Token id {bad[-1]} is outside the embedding of {count:,}{where}. {remedy}")
    elif not whole and "input_ids" in (getattr(how.dataset, "column_names", None) or ()):
        raise CannotJudge("only part of the data was searched for ids beyond the embedding.")


def check_double_bos(found: Findings, sample: Sample, tokenizer: PreTrainedTokenizerBase) -> None:
    bos = tokenizer.bos_token_id
    total = len(sample.sequences)
    if doubled := sum(ids[:2].tolist() == [bos, bos] for ids, _ in sample.sequences):
        remedy = "Take it out of the text or the template, so that only the tokenizer adds one."
        found.add("double_bos", "warning", f"{doubled} of {total} sampled rows start with two BOS tokens. {remedy}")


def check_learns_to_stop(
    found: Findings, sample: Sample, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    total = len(sample.sequences)
    stops: Any = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ends = [
        one for one in [tokenizer.eos_token_id, *np.atleast_1d(stops).tolist(), *found.turn_ends] if one is not None
    ]
    learned = [ids[trained] for ids, trained in sample.sequences if trained.any()]
    if not ends or not learned or np.isin(np.concatenate(learned), ends).any():
        return
    if not any(np.isin(ids[-2:], ends).any() for ids, _ in sample.sequences):
        cause = f"The rows don't end in it: append {tokenizer.eos_token} to each, within max_length."
    elif tokenizer.pad_token_id in ends:
        cause = "The collator masks it because it is also the pad token: give the tokenizer another pad_token."
    else:
        cause = "It is in the rows, but masked: extend the labels or the template's generation block over it."
    message = f"EOS is trained on in 0 of {total} sampled rows, so the model won't learn to stop. {cause}"
    found.add("eos_never_trained", "warning", message)


def check_attention(
    found: Findings, sample: Sample | None, trainer: Trainer, model: PreTrainedModel, how: Preparation
) -> None:
    masked = sample is not None and "attention_mask" in sample.keys
    if sample and sample.joined and not masked:
        if upstream.uses_flash_attention(model):
            return
        if not upstream.masks_by_position(model):
            cause = "this model's attention ignores where they start. Load it with FlashAttention"
        elif _fills_cache(trainer, model):
            cause = "your compute_loss leaves the key-value cache on. Set model.config.use_cache = False"
        else:
            return
        opening = f"{len(sample.sequences)} sampled rows share {sum(rows for rows, _ in sample.shapes)} sequences"
    elif sample and how.packs and not how.skipped and "position_ids" not in sample.keys:
        opening = f"Packing joins rows in each of the {sample.rows} sampled sequences"
        cause = 'nothing marks where they start. Use packing_strategy="bfd" on a trl that has it'
    elif sample is None and how.packs and not how.cuts:
        opening = "Packing joins rows"
        cause = 'nothing marks where they start. Use a trl with packing_strategy="bfd"'
    else:
        return
    message = f"{opening}, and they attend to each other: {cause}, or turn off packing and padding_free."
    found.add("rows_leak", "warning", message)


def _fills_cache(trainer: Trainer, model: PreTrainedModel) -> bool:
    """With a cache, transformers ignores row starts. trl's compute_loss turns it off; a replacement may not."""
    if trainer.args.gradient_checkpointing or not getattr(upstream.text_config(model), "use_cache", False):
        return False
    bodies = [inspect.unwrap(one).__code__ for one in overrides(trainer, "compute_loss") if hasattr(one, "__code__")]
    return any("compute_loss" not in code.co_names and "use_cache" not in repr(code.co_consts) for code in bodies)


def suggest_less_padding(found: Findings, sample: Sample, trainer: Trainer, model: PreTrainedModel) -> None:
    share = found.summary["padding_share"] or 0
    is_saved = any(getattr(trainer.args, name, False) for name in ("trim_padding", "fast_steps"))
    if share <= 1 / 3 or is_saved or not sample.keys <= _TEXT_KEYS:
        return
    own_loss = overrides(trainer, "compute_loss", "training_step") or getattr(trainer, "compute_loss_func", None)
    if own_loss or sample.left_padded:
        advice = "Grouping rows by length would save most of it, but changes which rows share a step."
    elif upstream.padding_free_is_exact(trainer, model) and _flattening_pays(sample, share, model):
        advice = "padding_free=True gives the same update without it."
    else:
        advice = "trim_padding=True in RobustSFTConfig gives the same update with less of it."
    found.add("padding", "info", f"Padding is {share:.0%} of the positions computed. {advice}")


def suggest_fast_steps(found: Findings, sample: Sample, trainer: Trainer, model: PreTrainedModel) -> None:
    """Plans the sampled rows as fast_steps would, if memory allows."""
    args = trainer.args
    adapter = TrainerAdapter(trainer)
    is_plain = sample.keys <= _TEXT_KEYS and not (sample.left_padded or upstream.groups_by_length(args))
    if getattr(args, "fast_steps", False) or not is_plain or SFTBatchRules().why_not_own_loss(trainer):
        return
    rows = [Row(ids, ids) for ids, _ in sample.sequences]
    costs = costs_of(trainer)
    window = args.train_batch_size * args.gradient_accumulation_steps
    may_share = not why_not_shared(adapter)
    ours = sum(costs.total(regroup(rows[at : at + window], costs, may_share)) for at in range(0, len(rows), window))
    stocks = sum(costs.of(count * width, width) for count, width in sample.shapes)
    if ours and (gain := stocks * (RECOMPUTATION if args.gradient_checkpointing else 1) / ours) >= 1.3:
        message = f"fast_steps=True in RobustSFTConfig gives the same update, and should be about {gain:.1f}x as fast."
        found.add("fast_steps", "info", message)


def _flattening_pays(sample: Sample, share: float, model: PreTrainedModel) -> bool:
    """Without FlashAttention each token attends over the whole flattened batch, at a cost that grows with it.

    That costs as much as the rest of a layer at about six times the hidden size; trimming wins from half of that.
    """
    tokens = (1 - share) * np.mean([rows * width for rows, width in sample.shapes])
    return upstream.uses_flash_attention(model) or tokens <= 3 * upstream.text_config(model).hidden_size
