"""Looks at a dataset's first row and its columns, without using up a stream."""

import copy
from typing import Any

import datasets

from .chats import Row
from .versions import PEEKING_CONSUMES


def first_row(data: Any) -> Row:
    is_spent = PEEKING_CONSUMES and isinstance(data, datasets.IterableDataset)
    return next(iter(copy.deepcopy(data) if is_spent else data), {})


def columns_of(data: Any) -> list[str]:
    return getattr(data, "column_names", None) or list(first_row(data))
