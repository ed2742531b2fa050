"""Supplies ``completion_only_loss`` and ``pad_token`` on the trl releases that lack them."""

from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from .chats import Mend, Row, chat_text

IGNORED = -100


def labelled_completion(tokenizer: Any, length: int | None, row: Row, mend: Mend = list) -> Row:
    """The tokens that trl 0.17 and later make of a prompt and its completion, with labels for the completion only."""
    if "completion_mask" in row:
        ids = list(row["input_ids"])
        trained = row["completion_mask"]
    else:
        prompt = row["prompt"]
        whole = prompt + row["completion"]
        if is_chat := not isinstance(prompt, str):
            prompt = chat_text(tokenizer, {**row, "messages": prompt}, add_generation_prompt=True, mend=mend)
            whole = chat_text(tokenizer, {**row, "messages": whole}, mend=mend)
        elif not whole.endswith(tokenizer.eos_token):
            whole += tokenizer.eos_token
        prompt_ids, ids = tokenizer([prompt, whole], add_special_tokens=not is_chat)["input_ids"]
        trained = [place >= len(prompt_ids) for place in range(len(ids))]
    labels = [token if is_trained else IGNORED for token, is_trained in zip(ids, trained, strict=True)]
    return {"input_ids": ids[:length], "attention_mask": [1] * len(ids[:length]), "labels": labels[:length]}


class PaddingCollator:
    """Pads on the right and masks only the padding, as later releases do. Old ones mask the pad token everywhere."""

    def __init__(self, pad_token_id: int) -> None:
        self.pad_token_id = pad_token_id

    def __call__(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        ids = [torch.as_tensor(row["input_ids"]) for row in rows]
        labels = [torch.as_tensor(row.get("labels", row["input_ids"])) for row in rows]
        return {
            "input_ids": pad_sequence(ids, True, self.pad_token_id),
            "attention_mask": pad_sequence([torch.ones_like(row_ids) for row_ids in ids], True, 0),
            "labels": pad_sequence(labels, True, IGNORED),
        }
