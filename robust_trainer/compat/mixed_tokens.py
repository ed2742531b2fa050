"""Tokenizes the parts of a mixture, each as trl would alone, and joins them so that trl can cut and pack them."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import datasets
import numpy as np

from .chats import Row
from .completions import labelled_completion
from .fields import read
from .mends import EARLIER_COLUMNS
from .mixtures import CHAT_EXTRAS, SHAPE_COLUMNS, whole_text
from .versions import CUTS_WHILE_TOKENIZING

_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_TOKEN_COLUMNS = ("input_ids", "labels", *_MASKS, *EARLIER_COLUMNS)


def tokenized_by_trl(stock: Callable[..., Any], part: datasets.Dataset, processor: Any, **arguments: Any) -> Any:
    """trl's own preparation, up to where it would cut, drop, pack or shuffle rows."""
    args = copy.copy(arguments["args"])
    args.max_length = None
    args.shuffle_dataset = False
    return stock(part, processor, **{**arguments, "args": args, "packing": False})


def labelled_by_us(settings: Any, length: int | None, part: datasets.Dataset, processor: Any, **_: object) -> Any:
    """The preparation for a trl that takes no masks. It leaves nothing for trl to do."""
    masks_prompts = read(settings, "completion_only_loss") is not False
    label = functools.partial(
        _labelled, processor, length, masks_prompts, read(settings, "dataset_text_field") or "text"
    )
    consumed = [name for name in part.column_names if name in (*SHAPE_COLUMNS, *CHAT_EXTRAS)]
    return part.map(label, remove_columns=consumed, num_proc=read(settings, "dataset_num_proc"))


def _labelled(tokenizer: Any, length: int | None, masks_prompts: bool, text_field: str, row: Row) -> Row:
    if "completion" in row:
        tokens = labelled_completion(tokenizer, length, row)
        return tokens if masks_prompts else {**tokens, "labels": tokens["input_ids"]}
    text = whole_text(tokenizer, row, text_field)
    is_plain = "messages" not in row
    if is_plain and not (CUTS_WHILE_TOKENIZING or text.endswith(tokenizer.eos_token)):
        text += tokenizer.eos_token
    ids = tokenizer(text, add_special_tokens=is_plain, verbose=False)["input_ids"][:length]
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}


def joined(parts: Sequence[datasets.Dataset], places: Sequence[np.ndarray]) -> datasets.Dataset:
    """The tokenized parts as one dataset, with their rows back at their ``places`` if each is still one row."""
    shared = set.intersection(*(set(part.column_names) for part in parts)) - {*SHAPE_COLUMNS, *CHAT_EXTRAS}
    features = {
        name: feature
        for part in parts
        for name, feature in part.features.items()
        if name in _TOKEN_COLUMNS or name in shared
    }
    whole = datasets.concatenate_datasets([_with_features(part, datasets.Features(features)) for part in parts])
    if any(len(part) != len(its_places) for part, its_places in zip(parts, places, strict=True)):
        return whole
    order = np.argsort(np.concatenate(places))
    # A prepared row is traced to the given one by its place in the table.
    return whole if (order == np.arange(len(order))).all() else whole.select(order).flatten_indices()


def _with_features(part: datasets.Dataset, features: datasets.Features) -> datasets.Dataset:
    part = part.with_format(None).select_columns([name for name in features if name in part.column_names])
    if part.features == features:
        return part
    return part.map(functools.partial(_filled, list(features)), batched=True, features=features)


def _filled(columns: list[str], batch: Row) -> Row:
    """A mask that a part lacks masks nothing."""
    ids = batch["input_ids"]
    absent = {name: [[1] * len(row) for row in ids] for name in _MASKS if name in columns and name not in batch}
    absent |= {"labels": ids, **dict.fromkeys(EARLIER_COLUMNS, [None] * len(ids))}
    return {name: batch[name] if name in batch else absent[name] for name in columns}
