"""Stores converted rows in an Arrow file, so that they read back exactly as they were written.

Arrow gives each object of a column the keys of all the others, in one order and with one type each, and a chat
template would render that. So turns with more than a role and a content, and tools, are stored as JSON text and
parsed as they are read.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import datasets
import numpy
import pyarrow as pa
from datasets.table import MemoryMappedTable

from .rows import Fields, to_json, without_nulls
from .shapes import Example, Shape

_BATCH_ROWS = 1000
_BATCH_CHARACTERS = 2_000_000
_EXTRAS = ("tools", "chat_template_kwargs")


@dataclass
class _StandIn:
    """A substitute for ``datasets.Json``, for the releases that lack it."""

    decode: bool = True
    id: str | None = field(default=None, repr=False)
    pa_type: ClassVar[pa.DataType] = pa.string()

    def __call__(self) -> pa.DataType:
        return self.pa_type

    def encode_example(self, value: object) -> str | None:
        return value if value is None or isinstance(value, str) else to_json(value)

    def cast_storage(self, storage: pa.Array) -> pa.Array:
        return pa.array([self.encode_example(without_nulls(value)) for value in storage.to_pylist()], self.pa_type)


@dataclass
class ExactJson(getattr(datasets, "Json", _StandIn)):  # type: ignore[misc]
    """A column type for JSON text that keeps its numbers exact.

    ``datasets.Json`` alone reads 0.3 back as 0.30000000000000004.
    """

    _type: str = field(default="ExactJson", init=False, repr=False)

    def decode_example(self, text: str | None, token_per_repo_id: object = None) -> object:
        return None if text is None else json.loads(text)


_HAS_JSON_FEATURE = datasets.features.features.decode_nested_example(ExactJson(), "1") == 1
if _HAS_JSON_FEATURE:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It calls itself experimental, which is nothing that a user can act on.
        datasets.features.features.register_feature(ExactJson, "ExactJson")

_JSON = ExactJson() if _HAS_JSON_FEATURE else datasets.Value("string")
# The columns of conversations that are stored as JSON text. An image is opened when its row is read.
JSON_FEATURES = datasets.Features(
    {name: [_JSON] for name in ("messages", "prompt", "completion", "tools")}
    | {"chat_template_kwargs": _JSON, "images": [datasets.Image()]}
)


class NeedsJson(Exception):
    """Raised when a row has more than roles and contents, so that the file is written again with ``as_json``."""


def _features(shape: Shape, as_json: bool) -> datasets.Features:
    text = datasets.Value("string")
    if not as_json:
        return datasets.Features(
            {name: [{"role": text, "content": text}] if shape.chat else text for name in shape.writes}
        )
    return datasets.Features({name: JSON_FEATURES[name] for name in (*shape.writes, *_EXTRAS, "images")})


class RowWriter:
    """Writes rows to an Arrow stream.

    It gathers single rows into batches, and keeps them in order with whole tables.
    """

    def __init__(self, stream: pa.RecordBatchStreamWriter, schema: pa.Schema, chat: bool, as_json: bool) -> None:
        self.stream = stream
        self.schema = schema
        self.chat = chat
        self.as_json = as_json
        self.unused = set(schema.names) if as_json else set()  # The columns that no row has had.
        self.waiting: list[Example] = []
        self.characters = 0

    def add(self, row: Example, characters: int) -> None:
        self.waiting.append(row)
        self.characters += characters
        if len(self.waiting) == _BATCH_ROWS or self.characters > _BATCH_CHARACTERS:
            self.flush()

    def add_table(self, table: pa.Table, others: list[Example], order: numpy.ndarray) -> None:
        """``order`` puts the table's rows, followed by the others, back as the file had them."""
        self.flush()
        table = table.cast(self.schema)
        self.stream.write_table(pa.concat_tables([table, self._table(others)]).take(order) if others else table)

    def flush(self) -> None:
        if self.waiting:
            self.stream.write_table(self._table(self.waiting))
        self.waiting = []
        self.characters = 0

    def _table(self, rows: list[Example]) -> pa.Table:
        if self.as_json:
            self.unused.difference_update(*rows)
            storage = {name: pa.list_(pa.string()) for name in self.schema.names} | {_EXTRAS[1]: pa.string()}
            storage["images"] = self.schema.field("images").type
            return pa.Table.from_pylist([_as_json(row) for row in rows], pa.schema(storage)).cast(self.schema)
        if self.chat and any(
            name in (*_EXTRAS, "images") or max(map(len, row[name])) > 2 for row in rows for name in row
        ):
            raise NeedsJson
        return pa.Table.from_pylist(rows, self.schema)


@contextlib.contextmanager
def writing_rows(path: Path, shape: Shape, as_json: bool) -> Iterator[RowWriter]:
    schema = _features(shape, as_json).arrow_schema
    with path.open("wb") as file, pa.ipc.new_stream(file, schema) as stream:
        yield (writer := RowWriter(stream, schema, shape.chat, as_json))
        writer.flush()


def _as_json(row: Example) -> Fields:
    names = [name for name in row if name not in ("chat_template_kwargs", "images")]
    lists = {name: [to_json(item) for item in row[name]] for name in names}
    variables = to_json(row.get("chat_template_kwargs", {}))
    return {**lists, "chat_template_kwargs": variables, "images": row.get("images", [])}


def _parse(batch: dict[str, list[object]]) -> dict[str, object]:
    def parse(value: object) -> object:
        if isinstance(value, list):
            return [parse(item) for item in value]
        return json.loads(value) if isinstance(value, str) and value.startswith("{") else value

    def parse_column(name: str, cells: list[object]) -> object:
        if name in ("messages", "prompt", "completion"):  # In a mixture, a prompt may be a plain string.
            return [cell if isinstance(cell, str) else parse(cell) for cell in cells]
        return parse(cells) if name in _EXTRAS else cells

    return {name: parse_column(name, cells) for name, cells in batch.items()}


def open_rows(path: Path, unused: list[str], as_json: bool, fingerprint: str) -> datasets.Dataset:
    dataset = datasets.Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=fingerprint)
    if unused:
        dataset = dataset.remove_columns(unused)
    return dataset.with_transform(_parse) if as_json and not _HAS_JSON_FEATURE else dataset
