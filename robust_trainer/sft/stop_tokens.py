"""Checks of the tokens that end the trained turns: whether they are trained on, and whether they can be learned."""

import collections
import contextlib
from typing import Any

import numpy as np
import torch

from ..compat.preparation import Preparation
from ..preflight.result import CannotJudge, PreflightResult
from . import intent
from .examined import Examined
from .sample import Sample, draw

_MARK = "@answer@"
_COLUMNS = 256  # Enough of each row to tell it from the others.
_ALIKE = 0.05  # Of the usual distance between a row and the rows' mean.


def _special_tokens(tokenizer: Any) -> set[int]:
    return {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()} - {tokenizer.unk_token_id}


def _first_word(tokenizer: Any, ids: list[int]) -> int | None:
    words = (token for token in ids if token in range(len(tokenizer)) and tokenizer.decode([token]).strip())
    return next(words, None)


def _template_end(preparation: Preparation) -> int | None:
    """The special token that the chat template puts after an answer."""
    tokenizer = preparation.tokenizer
    with contextlib.suppress(Exception):  # It may have no template, or one that wants other turns.
        if preparation.template or preparation.processor.chat_template:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
            tail = preparation.render(chat, {}).partition(_MARK)[2]
            end = _first_word(tokenizer, tokenizer(tail, add_special_tokens=False)["input_ids"])
            return end if end in _special_tokens(tokenizer) else None
    return None


def stop_tokens_of(model: torch.nn.Module, preparation: Preparation) -> list[int]:
    """The tokens that the tokenizer, the model or the chat template has for the end of an answer."""
    stops: Any = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    candidates = [preparation.tokenizer.eos_token_id, *np.atleast_1d(stops).tolist(), _template_end(preparation)]
    return [token for token in candidates if token is not None]


def turn_ends(sample: Sample, preparation: Preparation) -> list[int]:
    """The EOS and the template's end of an answer, if they are trained on; and what nearly every row ends in."""
    tokenizer = preparation.tokenizer
    learned = [(ids[trained], len(ids) == preparation.limit) for ids, trained in sample.sequences if trained.any()]
    if not learned:
        return []
    ends = {tokenizer.eos_token_id, _template_end(preparation)}
    lasts = collections.Counter(_first_word(tokenizer, ids[:-4:-1].tolist()) for ids, is_cut in learned if not is_cut)
    ends.update(token for token, count in lasts.items() if count >= 0.9 * lasts.total())
    return sorted(_special_tokens(tokenizer) & ends & set(np.concatenate([ids for ids, _ in learned]).tolist()))


def check_trained(result: PreflightResult, data: Examined, sample: Sample) -> None:
    """Finds the tokens that end the turns, and whether any token at which generation stops is among the labels."""
    tokenizer = data.preparation.tokenizer
    result.turn_ends = turn_ends(sample, data.preparation)
    result.has_answers = intent.has_answers(data, sample)
    ends = [*stop_tokens_of(data.model, data.preparation), *result.turn_ends]
    learned = [ids[trained] for ids, trained in sample.sequences if trained.any()]
    if not ends or not learned or np.isin(np.concatenate(learned), ends).any():
        return
    if tokenizer.pad_token_id in ends and _is_masked_as_padding(data, sample):
        cause = "The collator masks it because it is also the pad token."
        is_certain = True
    elif any(_holds_an_end(ids, trained, ends) for ids, trained in sample.sequences):
        cause = "It is in the rows, but masked: extend the labels or the template's generation block over it."
        is_certain = result.has_answers
    else:
        cause = f"The rows don't end in it: append {tokenizer.eos_token} to each, within max_length."
        is_certain = False
    message = f"EOS is trained on in 0 of {len(sample.sequences)} sampled rows, so the model won't learn to stop."
    result.add("eos_never_trained", f"{message} {cause}", certain=is_certain and not sample.has_other_labels)


def _holds_an_end(ids: np.ndarray, trained: np.ndarray, ends: list[int]) -> bool:
    """Whether a stop token follows what a row trains on. One that only ends its prompt doesn't count."""
    follows = np.isin(ids[1:], ends) & trained[:-1]
    return bool(follows.any() or (trained.any() and np.isin(ids[-2:], ends).any()))


def _is_masked_as_padding(data: Examined, sample: Sample) -> bool:
    """Whether the pad token follows trained tokens inside rows, and the user's own masks allow it a label."""
    pad = data.preparation.tokenizer.pad_token_id
    if not any(((ids[1:] == pad) & trained[:-1]).any() for ids, trained in sample.sequences):
        return False
    if "attention_mask" not in sample.keys and not _rows_hold(data, pad):  # Then that was padding.
        return False
    own = intent.self_masked_rows(data)
    return not own or any((ids[allowed] == pad).any() for ids, allowed in own)


def _rows_hold(data: Examined, token: int) -> bool:
    rows = draw(data.preparation.dataset, None, data.preparation.sample_rows)
    return any(token in row.get("input_ids", ()) for row in rows)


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

    def is_untrained(token: int) -> bool:
        distances = (rows - rows[token]).norm(dim=1)
        distances[token] = min(from_mean[token], rows[token].norm())  # New rows begin as the mean, or as zeros.
        return bool(distances.min() < _ALIKE * from_mean.median())

    untrained = [token for token in result.turn_ends if token < len(rows) and is_untrained(token)]
    for token in untrained:
        word = data.preparation.tokenizer.decode([token])
        message = (
            f"The turns end in {word}, whose row in the frozen head is untrained: the "
            "model can't tell it from other tokens, and won't learn to stop. Train the head (in a PEFT config, "
            "modules_to_save=['lm_head']), or end the turns in the base model's own EOS."
        )
        result.add("end_unlearnable", message, certain=result.has_answers and untrained == result.turn_ends)
