"""Digests of training data whose columns we know nothing of, in the keys that ``data_digests`` uses."""

import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash

from ..compat.adapter import TrainerAdapter, row_order
from ..compat.alignment import REFERENCE_COLUMN
from ..formats import Settings
from ..preflight import child

_LISTED_ROWS = 256  # Their digests are stored one by one.
_HASHED_ROWS = 2048  # Fewer than twice as many are all read.
_DIGITS = 4  # They tell rows apart well enough for a count, and are too few to work a text out from.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Hashes = dict[str, list[int]]  # Of some rows' values, by column.


def describe(adapter: TrainerAdapter) -> Settings:
    """The training data's digests. A stream has none."""
    dataset = adapter.trainer.train_dataset
    try:
        count = len(dataset)
    except TypeError:
        return {"rows": None}
    if isinstance(dataset, datasets.Dataset):
        return describe_table(dataset, adapter.columns_in_use(dataset.column_names))
    if isinstance(dataset, torch.utils.data.IterableDataset):
        return {"rows": count}
    places = range(0, count, max(count // _LISTED_ROWS, 1))
    if type(dataset) in (list, tuple):
        places = range(0, count, max(count // _HASHED_ROWS, 1))
        return _described(count, _hashes_of_items(dataset, places))
    try:  # The user's code may count or use up what it reads.
        return _described(count, child.run(lambda: _repeatable(lambda: _hashes_of_items(dataset, places))))
    except Exception:  # If the fault is the dataset's, training will raise it.
        return {"rows": count}


def describe_table(dataset: datasets.Dataset, names: Collection[str]) -> Settings:
    """Reads the Arrow table directly, so that no transform runs. What a reference model has added may round anew."""
    columns = {name: dataset.data.column(name) for name in sorted(names) if not REFERENCE_COLUMN.fullmatch(name)}
    order = np.arange(dataset.data.num_rows)[row_order(dataset)]
    sampled = order[:: max(len(order) // _HASHED_ROWS, 1)].tolist()
    hashes = {name: [_hash(_stored(column.slice(row, 1))) for row in sampled] for name, column in columns.items()}
    if len(sampled) == len(order) or not columns:
        return _described(len(order), hashes)
    outlines = _joined([_outline(column)[order] for column in columns.values()])
    return _described(len(order), hashes) | _order_digests(outlines)


def count_others(was: Settings, now: Settings) -> tuple[int, int]:
    """How many of the listed rows differ in a column that both have, and how many were compared."""
    shared = was.keys() & now.keys()
    rows = [zip(was[name].split(), now[name].split(), strict=False) for name in shared]
    differs = [any(old != new for old, new in row) for row in zip(*rows, strict=False)]
    return sum(differs), len(differs)


def _described(count: int, hashes: Hashes) -> Settings:
    if not hashes or not count:
        return {"rows": count}
    rows = _joined([np.array(hashes[name], np.uint64) for name in sorted(hashes)])
    stride = max(len(rows) // _LISTED_ROWS, 1)
    listed = {name: " ".join(f"{value:016x}"[:_DIGITS] for value in hashes[name][::stride]) for name in hashes}
    found = {"rows": count, "sample": xxhash.xxh3_64_hexdigest(rows.tobytes()), "by_column": listed}
    return found | _order_digests(rows) if len(rows) == count else found


def _order_digests(rows: np.ndarray) -> Settings:
    """If only the first of these differs, the same rows are in another order."""
    return {
        "lengths": xxhash.xxh3_64_hexdigest(rows.tobytes()),
        "sorted_lengths": xxhash.xxh3_64_hexdigest(np.sort(rows).tobytes()),
    }


def _joined(columns: list[np.ndarray]) -> np.ndarray:
    """One number for each row."""
    rows = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        rows = (rows ^ column) * _MULTIPLIER
        rows ^= rows >> np.uint64(32)
    return rows


def _hash(parts: Iterator[bytes]) -> int:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _outline(column: pa.ChunkedArray) -> np.ndarray:
    """What can be had of every row without reading much: a number's value, and the length of a list or a text."""
    if is_list(column.type):
        column = pc.list_value_length(column)
    elif is_text(column.type):
        column = pc.binary_length(column)
    if not _is_number(column.type):
        return np.zeros(len(column), np.uint64)
    return column.to_numpy().astype("<f8").view(np.uint64)


def _stored(values: pa.ChunkedArray) -> Iterator[bytes]:
    """The content of some cells, whatever the width of their numbers. Python's lists would be slow for images."""
    yield str(len(values)).encode()
    if isinstance(values.type, pa.BaseExtensionType):
        yield from _stored(pa.chunked_array([chunk.storage for chunk in values.chunks], values.type.storage_type))
    elif is_list(values.type):
        yield from _stored(pc.list_flatten(values))
    elif _is_number(values.type):
        yield values.to_numpy().astype("<f8").tobytes()
    elif pa.types.is_struct(values.type):
        for field in values.flatten():
            yield from _stored(field)
    else:
        yield repr(values.to_pylist()).encode()


def _hashes_of_items(dataset: Sequence[object], places: range) -> Hashes:
    rows = [_hashes_of_item(dataset[place]) for place in places]
    return {name: [row.get(name, 0) for row in rows] for name in sorted({name for row in rows for name in row})}


def _hashes_of_item(item: Any) -> dict[str, int]:
    fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", None) or {"item": item}
    return {str(name): _hash(_held(value)) for name, value in fields.items()}


def _held(value: Any) -> Iterator[bytes]:
    """The content of a Python value. Of an object that we can't read, only its kind counts."""
    if isinstance(value, torch.Tensor):
        yield value.detach().to("cpu", torch.float64).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        yield from _held(value.tolist()) if value.dtype.kind not in "biuf" else [value.astype("<f8").tobytes()]
    elif isinstance(value, Mapping):
        yield from _held(sorted(value.items(), key=lambda pair: str(pair[0])))
    elif isinstance(value, numbers.Real):
        yield np.float64(value).tobytes()
    elif isinstance(value, list | tuple) and all(type(item) in (int, float) for item in value):
        yield np.array(value, "<f8").tobytes()
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _held(item)
    else:
        yield repr(value if isinstance(value, str | bytes) else type(value).__name__).encode()


def _repeatable(read: Callable[[], Hashes]) -> Hashes:
    """The columns that two readings agree on. The others are augmented at random, or depend on what was read before."""
    first = read()
    second = read()
    return {name: hashes for name, hashes in first.items() if second.get(name) == hashes}
