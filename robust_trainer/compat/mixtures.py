"""The layout of a dataset whose rows have several shapes. trl takes only one, so it is cut up for trl.

Each shape has its own columns, which are null in the rows of another.
"""

from collections.abc import Mapping
from typing import Any

import datasets
import numpy as np

from .adapter import row_order
from .chats import Mend, Row, chat_text

CHAT_EXTRAS = ("tools", "chat_template_kwargs")
# A column can't hold both strings and turns. So beside pairs of turns, pairs of strings have these columns.
PLAIN_PAIR = {"plain_prompt": "prompt", "plain_completion": "completion"}
TURN_KEYS = {"from": "role", "value": "content"}  # As trl renames them.
_SHAPES = (("messages",), ("prompt", "completion"), tuple(PLAIN_PAIR), ("text",))
SHAPE_COLUMNS = tuple(name for shape in _SHAPES for name in shape)


def _shapes_of(dataset: datasets.Dataset) -> list[tuple[str, ...]]:
    return [shape for shape in _SHAPES if set(shape) <= set(dataset.column_names)]


def is_mixed(dataset: Any) -> bool:
    """Whether it has the columns of several shapes, and as many values in them as if each row had one shape."""
    if not isinstance(dataset, datasets.Dataset) or "input_ids" in dataset.column_names:
        return False
    stored = dataset.data
    filled = [stored.num_rows - stored.column(shape[0]).null_count for shape in _shapes_of(dataset)]
    return len(filled) > 1 and sum(filled) == stored.num_rows


def parts_of(mixture: datasets.Dataset) -> list[tuple[np.ndarray, datasets.Dataset]]:
    """For each shape, the places of its rows, and those rows as a dataset of that shape alone would have them."""
    if not is_mixed(mixture):
        return [(np.arange(len(mixture)), mixture)]
    parts = []
    for shape in _shapes_of(mixture):
        has_shape = mixture.data.column(shape[0]).is_valid().to_numpy()[row_order(mixture)]
        if len(places := np.flatnonzero(has_shape)):
            parts.append((places, _with_only(shape, mixture.select(places, keep_in_memory=True))))
    return sorted(parts, key=lambda part: part[0][0])


def _with_only(shape: tuple[str, ...], rows: datasets.Dataset) -> datasets.Dataset:
    is_plain = isinstance(rows.features[shape[0]], datasets.Value)
    foreign = {*SHAPE_COLUMNS, *(CHAT_EXTRAS if is_plain else ())}.difference(shape)
    rows = rows.remove_columns([name for name in rows.column_names if name in foreign])
    return rows.rename_columns(PLAIN_PAIR) if shape[0] in PLAIN_PAIR else rows


def as_alone(row: Any) -> Any:
    """A mixture's row as a dataset of its shape alone would give it. Any other row is returned as it is."""
    if not isinstance(row, Mapping):
        return row
    shapes = [shape for shape in _SHAPES if shape[0] in row]
    if len(shapes) < 2 or "input_ids" in row or sum(row[shape[0]] is not None for shape in shapes) != 1:
        return row
    own = {name: value for name, value in row.items() if name not in SHAPE_COLUMNS or value is not None}
    return {PLAIN_PAIR.get(name, name): value for name, value in own.items()}


def whole_text(tokenizer: Any, row: Row, text_field: str = "text", mend: Mend = list) -> str:
    """All the text of a row of one shape, with conversations as the chat template renders them."""
    if turns := row.get("conversations"):
        row = {**row, "messages": [{TURN_KEYS.get(key, key): value for key, value in turn.items()} for turn in turns]}
    if row.get("messages") or isinstance(row.get("completion"), list):
        return chat_text(tokenizer, row, mend=mend)
    return row["prompt"] + row["completion"] if "completion" in row else row[text_field]
