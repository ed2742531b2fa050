"""Tells when a constructor call asks for a loss on the answers alone, and what the installed trl would make of it."""

import contextlib
import sys
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import trl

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
    """Whether a turn has ``weight: 0``. Of a stream, whether its turns are known to have weights."""
    if isinstance(dataset, datasets.IterableDataset):
        return "'weight'" in repr(dataset.features)
    columns = [dataset.data.column(name) for name in TURN_COLUMNS if name in dataset.column_names]
    return any(_has_weight_of_zero(chunk) for column in columns for chunk in column.chunks)


def _has_weight_of_zero(conversations: pa.Array) -> bool:
    if not _is_list(conversations.type):
        return False
    turns = conversations.flatten()
    turns = getattr(turns, "storage", turns)
    if pa.types.is_string(turns.type):  # Each turn is JSON text.
        return bool(pc.any(pc.match_substring_regex(turns, _WEIGHT_OF_ZERO)).as_py())
    if not pa.types.is_struct(turns.type) or turns.type.get_field_index("weight") < 0:
        return False
    return 0 in pc.unique(pc.struct_field(turns, "weight")).to_pylist()


def trls_template(processor: Any) -> str | None:
    """The marked template that trl would put in the place of the saved one, if it has any."""
    swap = getattr(sys.modules[trl.SFTTrainer.__module__], "get_training_chat_template", None)
    for options in ({"require_prefix_preservation": False}, {}):
        with contextlib.suppress(TypeError, ValueError):
            return swap(processor, **options) if swap else None
    return None
