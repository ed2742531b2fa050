"""The tokens that end the trained turns: whether the model can learn them, and whether it will stop at them."""

import collections
import contextlib

import numpy as np
import torch
from transformers import PreTrainedModel

from ..compat.preparation import Preparation
from ..preflight.findings import CannotJudge, Findings
from .sample import Sample

_MARK = "@answer@"
_COLUMNS = 256  # Enough of each row to tell it from the others.
_ALIKE = 0.05  # Of the usual distance between a row and the rows' mean.


def turn_ends(sample: Sample, how: Preparation) -> list[int]:
    """The EOS and the template's end of an answer, if they are trained on; and what nearly every row ends in."""
    tokenizer = how.tokenizer
    marks = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()} - {tokenizer.unk_token_id}
    learned = [(ids[trained], len(ids) == how.limit) for ids, trained in sample.sequences if trained.any()]
    if not learned:
        return []

    def first_word(ids: list[int]) -> int | None:
        return next((one for one in ids if one in range(len(tokenizer)) and tokenizer.decode([one]).strip()), None)

    ends = {tokenizer.eos_token_id}
    with contextlib.suppress(Exception):  # It may have no template, or one that wants other turns.
        if how.template or how.processor.chat_template:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
            tail = how.render(chat, {}).partition(_MARK)[2]
            ends.add(first_word(tokenizer(tail, add_special_tokens=False)["input_ids"]))
    lasts = collections.Counter(first_word(ids[:-4:-1].tolist()) for ids, is_cut in learned if not is_cut)
    ends.update(token for token, count in lasts.items() if count >= 0.9 * lasts.total())
    return sorted(ends & marks & set(np.concatenate([ids for ids, _ in learned]).tolist()))


def check_head(found: Findings, model: PreTrainedModel, how: Preparation) -> None:
    """A token that pretraining never saw has the row of all such tokens, and nothing below the head can part them."""
    head = model.get_output_embeddings() if found.turn_ends else None
    if head is None or any(one.requires_grad for one in head.parameters()):
        return
    weight = head.weight
    if type(weight) is not torch.nn.Parameter or weight.ndim != 2 or weight.is_meta or not weight.is_floating_point():
        raise CannotJudge("the head is sharded, offloaded or quantized.")
    rows = weight.detach()[:, :_COLUMNS].float()
    from_mean = (rows - rows.mean(0)).norm(dim=1)
    for token in [one for one in found.turn_ends if one < len(rows)]:
        distances = (rows - rows[token]).norm(dim=1)
        distances[token] = min(from_mean[token], rows[token].norm())  # New rows begin as the mean, or as zeros.
        if distances.min() < _ALIKE * from_mean.median():
            message = (
                f"The turns end in {how.tokenizer.decode([token])}, whose row in the frozen head is untrained: the "
                "model can't tell it from other tokens, and won't learn to stop. Train the head (in a PEFT config, "
                "modules_to_save=['lm_head'] or trainable_token_indices), or end the turns in the base model's own EOS."
            )
            found.add("end_unlearnable", "warning", message)
