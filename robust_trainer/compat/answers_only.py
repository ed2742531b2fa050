"""Tells when a constructor call asks for a loss on the answers alone, and what the installed trl would make of it."""

import contextlib
import sys
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import trl

from .adapter import row_order
from .fields import FOREIGN

TURN_COLUMNS = ("messages", "conversations", "prompt", "completion")
ANSWER_ROLES = ("assistant", "model", "gpt", "bot")
TRL_TAKES_MASKS = "assistant_only_loss" not in FOREIGN
_WEIGHT_OF_ZERO = r'"weight": ?0(\.0)?[,}]'


def may_hold_conversations(dataset: Any) -> bool:
    """Whether it is a ``Dataset`` or a stream of turns, as far as can be told without running the user's code."""
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return False
    if dataset.features is None:
        return True
    schema = dataset.features.arrow_schema
    has_turns = any(_is_list(schema.field(name).type) for name in TURN_COLUMNS if name in schema.names)
    return has_turns and "input_ids" not in schema.names


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def skips_a_turn(dataset: Any) -> bool:
    """Whether a turn of a ``Dataset`` has ``weight: 0``. A stream can't be searched."""
    if not isinstance(dataset, datasets.Dataset):
        return False
    for name in set(TURN_COLUMNS) & set(dataset.column_names):
        stored = [_has_weight_of_zero(chunk) for chunk in dataset.data.column(name).chunks]
        if stored and np.concatenate(stored)[row_order(dataset)].any():
            return True
    return False


def _has_weight_of_zero(conversations: pa.Array) -> np.ndarray:
    """For each of them."""
    found = np.zeros(len(conversations), bool)
    if not _is_list(conversations.type):
        return found
    turns = conversations.flatten()
    turns = getattr(turns, "storage", turns)
    if pa.types.is_string(turns.type):  # Each turn is JSON text.
        is_zero = pc.match_substring_regex(turns, _WEIGHT_OF_ZERO).fill_null(False).to_pylist()
    elif pa.types.is_struct(turns.type) and turns.type.get_field_index("weight") >= 0:
        is_zero = [weight == 0 for weight in pc.struct_field(turns, "weight").to_pylist()]
    else:
        return found
    owners = np.repeat(np.arange(len(found)), pc.list_value_length(conversations).fill_null(0).to_numpy())
    found[owners[np.array(is_zero, bool)]] = True
    return found


def trls_template(processor: Any) -> str | None:
    """The marked template that trl would put in the place of the saved one, if it has any."""
    swap = getattr(sys.modules[trl.SFTTrainer.__module__], "get_training_chat_template", None)
    for options in ({"require_prefix_preservation": False}, {}):
        with contextlib.suppress(TypeError, ValueError):
            return swap(processor, **options) if swap else None
    return None
