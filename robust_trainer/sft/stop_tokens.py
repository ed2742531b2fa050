"""Checks of the tokens that end the trained turns: whether they are trained on, and whether they can be learned."""

import collections
import contextlib
from typing import Any

import numpy as np
import torch

from ..compat.preparation import Preparation
from ..preflight.result import CannotJudge, PreflightResult
from .examined import Examined
from .sample import Sample

_MARK = "@answer@"
_COLUMNS = 256  # Enough of each row to tell it from the others.
_ALIKE = 0.05  # Of the usual distance between a row and the rows' mean.


def turn_ends(sample: Sample, preparation: Preparation) -> list[int]:
    """The EOS and the template's end of an answer, if they are trained on; and what nearly every row ends in."""
    tokenizer = preparation.tokenizer
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()} - {tokenizer.unk_token_id}
    learned = [(ids[trained], len(ids) == preparation.limit) for ids, trained in sample.sequences if trained.any()]
    if not learned:
        return []

    def first_word(ids: list[int]) -> int | None:
        words = (token for token in ids if token in range(len(tokenizer)) and tokenizer.decode([token]).strip())
        return next(words, None)

    ends = {tokenizer.eos_token_id}
    with contextlib.suppress(Exception):  # It may have no template, or one that wants other turns.
        if preparation.template or preparation.processor.chat_template:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
            tail = preparation.render(chat, {}).partition(_MARK)[2]
            ends.add(first_word(tokenizer(tail, add_special_tokens=False)["input_ids"]))
    lasts = collections.Counter(first_word(ids[:-4:-1].tolist()) for ids, is_cut in learned if not is_cut)
    ends.update(token for token, count in lasts.items() if count >= 0.9 * lasts.total())
    return sorted(ends & special & set(np.concatenate([ids for ids, _ in learned]).tolist()))


def check_trained(result: PreflightResult, data: Examined, sample: Sample) -> None:
    """Finds the tokens that end the turns, and whether any token at which generation stops is among the labels."""
    tokenizer = data.preparation.tokenizer
    result.turn_ends = turn_ends(sample, data.preparation)
    stops: Any = getattr(getattr(data.model, "generation_config", None), "eos_token_id", None)
    candidates = [tokenizer.eos_token_id, *np.atleast_1d(stops).tolist(), *result.turn_ends]
    ends = [token for token in candidates if token is not None]
    learned = [ids[trained] for ids, trained in sample.sequences if trained.any()]
    if not ends or not learned or np.isin(np.concatenate(learned), ends).any():
        return
    if not any(np.isin(ids[-2:], ends).any() for ids, _ in sample.sequences):
        cause = f"The rows don't end in it: append {tokenizer.eos_token} to each, within max_length."
    elif tokenizer.pad_token_id in ends:
        cause = "The collator masks it because it is also the pad token: give the tokenizer another pad_token."
    else:
        cause = "It is in the rows, but masked: extend the labels or the template's generation block over it."
    message = f"EOS is trained on in 0 of {len(sample.sequences)} sampled rows, so the model won't learn to stop."
    result.add("eos_never_trained", f"{message} {cause}")


def check_head(result: PreflightResult, data: Examined) -> None:
    """Whether a frozen head can tell the ends of turns from other tokens.

    A token that pretraining never saw has the row of all such tokens, and nothing below the head can part them.
    """
    head = data.model.get_output_embeddings() if result.turn_ends else None
    if head is None or any(parameter.requires_grad for parameter in head.parameters()):
        return
    weight = head.weight
    if type(weight) is not torch.nn.Parameter or weight.ndim != 2 or weight.is_meta or not weight.is_floating_point():
        raise CannotJudge("the head is sharded, offloaded or quantized.")
    rows = weight.detach()[:, :_COLUMNS].float()
    from_mean = (rows - rows.mean(0)).norm(dim=1)
    for token in [token for token in result.turn_ends if token < len(rows)]:
        distances = (rows - rows[token]).norm(dim=1)
        distances[token] = min(from_mean[token], rows[token].norm())  # New rows begin as the mean, or as zeros.
        if distances.min() < _ALIKE * from_mean.median():
            word = data.preparation.tokenizer.decode([token])
            message = (
                f"The turns end in {word}, whose row in the frozen head is untrained: the "
                "model can't tell it from other tokens, and won't learn to stop. Train the head (in a PEFT config, "
                "modules_to_save=['lm_head'] or trainable_token_indices), or end the turns in the base model's own EOS."
            )
            result.add("end_unlearnable", message)
