"""Reads Parquet and Arrow files, a block of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy
import pyarrow as pa

from .batches import BLOCK_BYTES, arrow_batches, parquet_batches, unpacked_bytes
from .features import coded_features, decoded
from .files import DataFile
from .images import IMAGE_COLUMNS
from .meaning import WATCHED
from .rows import (
    MAX_ROW_CHARACTERS,
    MOST_BYTES_A_CHARACTER,
    BadFile,
    Block,
    Fields,
    Parsed,
    Row,
    check_depth,
    check_size,
    column_name,
    to_json,
    without_nulls,
)
from .shapes import known_columns, no_shape, shapes_in

_MOST_CHARACTERS_A_BYTE = 6  # As JSON has it: \u0001.


@dataclass
class _Records(Block):
    """A block of rows that Arrow already holds. ``names`` are all the columns of the file."""

    table: pa.Table  # Only the columns that are read or watched.
    names: list[str]
    features: dict[str, Any]  # Of those that need decoding.
    first_line: int

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Row | None:
        line = self.first_line + index
        stored = without_nulls({name: self.table[name][index].as_py() for name in self.table.schema.names})
        fields = {name: decoded(value, self.features.get(name)) for name, value in cast(Fields, stored).items()}
        text = to_json(fields)
        check_size(len(text), line)
        check_depth(text, line)
        is_blank = not fields and self.table.num_columns == len(self.names)
        return None if is_blank else Row(line, text, {**dict.fromkeys(self.names), **fields})

    def parse(self) -> Parsed | None:
        is_coded = self.features.keys() & self.table.schema.names
        if is_coded or self.table.nbytes * _MOST_CHARACTERS_A_BYTE > MAX_ROW_CHARACTERS:
            return None
        columns = [self.table[name] if name in self.table.schema.names else pa.nulls(len(self)) for name in self.names]
        return Parsed(pa.table(columns, self.names), numpy.arange(len(self)))


def read_columnar(file: DataFile) -> Iterator[Block]:
    read_batches = parquet_batches if file.format == "Parquet" else arrow_batches
    line = 1
    try:
        for schema, batch in read_batches(file, partial(_wanted, file)):
            batch.validate(full=True)
            features = coded_features(schema)
            for piece in _pieces(batch, line):
                yield _Records(pa.Table.from_batches([piece]), schema.names, features, line)
                line += len(piece)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or "Out of memory" in str(error):  # Parquet's reader rewraps it.
            raise MemoryError from None
        raise BadFile(f"it can't be read as {file.format} ({error}). Copy or export it again.") from None


def _pieces(batch: pa.RecordBatch, line: int) -> Iterator[pa.RecordBatch]:
    """Slices of about a block's size. A row far over the limit is refused before Python makes a copy of it."""
    size = sum(map(unpacked_bytes, batch.columns))
    if len(batch) == 1:
        check_size(size // MOST_BYTES_A_CHARACTER, line)
    if len(batch) > 1 and size > 2 * BLOCK_BYTES:
        half = len(batch) // 2
        yield from _pieces(batch.slice(0, half), line)
        yield from _pieces(batch.slice(half), line + half)
    elif len(batch):
        yield batch


def _wanted(file: DataFile, names: list[str]) -> list[str]:
    wanted = [name for name in names if column_name(name) in known_columns(file.text_column)]
    if not shapes_in(map(column_name, wanted), file.text_column):
        raise no_shape(names, file.text_column)
    if file.watches_columns:
        wanted += [name for name in names if column_name(name) in WATCHED]
    elif file.reads_images:
        wanted += [name for name in names if column_name(name) in IMAGE_COLUMNS]
    if len(set(wanted)) < len(wanted):
        raise BadFile(f"two of the columns {wanted} have the same name. Rename or remove one.")
    return wanted
