"""Digests of the training data, by which a resume tells whether it is the same, and in the same order."""

from collections.abc import Collection, Sequence

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ..compat.adapter import row_order
from ..compat.preparation import MASK_COLUMNS
from ..formats import Settings
from . import row_digests
from .any_data import is_list, is_text

_SAMPLED_ROWS = 256


def describe(dataset: datasets.Dataset, token_columns: Sequence[str], markers: Collection[int] = ()) -> Settings:
    """Reads the Arrow table directly, so that no transform runs. ``datasets``' own fingerprint isn't stable."""
    try:
        found: Settings = {"rows": len(dataset)}
    except TypeError:
        return {"rows": None}
    if not (columns := _columns(dataset, token_columns)):
        return found
    order = np.arange(dataset.data.num_rows)[row_order(dataset)]
    lengths = np.sum([_lengths(column) for column in columns], axis=0)[order].astype("<i8")
    rows = [int(row) for row in order[:: max(len(order) // _SAMPLED_ROWS, 1)]]
    mask_names = [name for name in MASK_COLUMNS if name in dataset.column_names]
    masks = [dataset.data.column(name) for name in mask_names]
    contents = {
        "lengths": lengths.tobytes(),
        "sorted_lengths": np.sort(lengths).tobytes(),
        "sample": str([column[row].as_py() for column in columns for row in rows]).encode(),
        "labels": str([column[row].as_py() for column in masks for row in rows]).encode(),
    }
    found |= {name: xxhash.xxh3_64_hexdigest(content) for name, content in contents.items()}
    return found | {"mask_columns": mask_names, "each_row": [_row(columns, masks, row, markers) for row in rows]}


def _row(columns: list[pa.ChunkedArray], masks: list[pa.ChunkedArray], row: int, markers: Collection[int]) -> str:
    tokens = [token for column in columns for token in column[row].as_py() or ()]
    return row_digests.describe(tokens, [column[row].as_py() for column in masks], markers)


def _columns(dataset: object, names: Sequence[str]) -> list[pa.ChunkedArray]:
    """Of the named columns, those whose values have a length."""
    if not isinstance(dataset, datasets.Dataset):
        return []
    present = [name for name in names if name in dataset.column_names]
    columns = [dataset.data.column(name) for name in present]
    return [column for column in columns if is_list(column.type) or is_text(column.type)]


def _lengths(column: pa.ChunkedArray) -> np.ndarray:
    measure = pc.list_value_length if is_list(column.type) else pc.binary_length
    return measure(column).fill_null(0).to_numpy()
