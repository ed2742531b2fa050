"""Collates conversations with images as they are served. Only a processor knows how many tokens an image takes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ...compat.chats import Row
from ...compat.completions import IGNORED
from ...errors import DataError
from .sequences import Sequencer, Tokens, turns_of

_HEADER_TOKENS = 3  # Before an answer, by which it is told from the same words in a question.


@dataclass
class ServedVisionCollator:
    """Stands in for trl's collator, which is ``stocks``, and has its settings."""

    stocks: Any
    sequencer: Sequencer

    def __call__(self, rows: list[Row]) -> Any:
        sequences = [pair for row in rows for pair in self._sequences_of(row)]
        processor = self.stocks.processor
        # The last answer is put in afterwards, so that its first token can't merge with the prompt's last.
        filler = processor.tokenizer.eos_token
        texts = [tokens.prompt + filler * (len(tokens.ids) - tokens.prompt_tokens) for tokens, _ in sequences]
        images = [of_sequence for _, of_sequence in sequences]
        padding = {"padding": True, "padding_side": "right", "pad_to_multiple_of": self.stocks.pad_to_multiple_of}
        batch = processor(
            images=images if any(images) else None, text=texts, return_tensors="pt", add_special_tokens=False, **padding
        )
        batch["labels"] = torch.full_like(batch["input_ids"], IGNORED)
        for place, (tokens, _) in enumerate(sequences):
            length = int(batch["attention_mask"][place].sum())
            _put_answers(tokens, batch["input_ids"][place, :length], batch["labels"][place, :length])
        shape = batch["input_ids"].shape
        for name in [name for name, values in batch.items() if getattr(values, "shape", ())[:2] == shape]:
            batch[name] = batch[name][:, : self.stocks.max_length]
        return batch

    def _sequences_of(self, row: Row) -> list[tuple[Tokens, list[Any]]]:
        """Each with the images that its last prompt shows."""
        images = [row["image"]] if row.get("image") is not None else list(row.get("images") or ())
        row = _with_places_for(images, row)
        turns, _ = turns_of(row)
        counts = np.cumsum([0, *map(_count_images, turns)])
        if counts[-1] != len(images):
            raise DataError(f"The row has {len(images)} images, and places for {counts[-1]}.")
        chat = self.sequencer.chat(row)
        if counts[chat.exchanges[-1].turns_before] < len(images):  # No answer follows the last image.
            chat = replace(chat, whole="")
        (sequences,) = self.sequencer.sequences([chat])
        return [(tokens, images[: counts[tokens.turns_before]]) for tokens in sequences]


def _count_images(turn: Row) -> int:
    content = turn.get("content")
    return sum(part.get("type") == "image" for part in content) if isinstance(content, list) else 0


def _with_places_for(images: list[Any], row: Row) -> Row:
    """As in trl, images that have no parts of their own open the first question."""
    column = "prompt" if isinstance(row.get("prompt"), list) else "messages"
    turns = [_without_null_parts(turn) for turn in row[column]]
    asked = [place for place, turn in enumerate(turns) if turn["role"] == "user" and isinstance(turn["content"], str)]
    if asked and not any(map(_count_images, turns)):
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": turns[asked[0]]["content"]}]
        turns[asked[0]] = {**turns[asked[0]], "content": parts}
    return {**row, column: turns}


def _without_null_parts(turn: Row) -> Row:
    """Templates take any part that has the key ``image`` for one, and Arrow gives every part that key."""
    if not isinstance(turn.get("content"), list):
        return turn
    parts = [{name: value for name, value in part.items() if value is not None} for part in turn["content"]]
    return {**turn, "content": parts}


def _put_answers(tokens: Tokens, ids: torch.Tensor, labels: torch.Tensor) -> None:
    """Writes the last answer into a row whose images are spelled out, and labels every answer, from the last back."""
    rest = tokens.ids[tokens.prompt_tokens :]
    ids[len(ids) - len(rest) :] = torch.tensor(rest)
    spelled_out = ids.tolist()
    bounds = np.flatnonzero(np.diff([0, *tokens.mask, 0])).reshape(-1, 2)
    before = len(spelled_out)
    for start, end in bounds[::-1].tolist():
        wanted = tokens.ids[max(start - _HEADER_TOKENS, 0) : end]
        ends = (at for at in range(before, len(wanted) - 1, -1) if spelled_out[at - len(wanted) : at] == wanted)
        if (found := next(ends, None)) is None:
            raise DataError("The processor has changed an answer's tokens. Unset assistant_only_loss.")
        before = found - (end - start)
        labels[before:found] = ids[before:found]
