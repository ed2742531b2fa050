"""Reads Parquet and Arrow files, a block of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy
import pyarrow as pa
import pyarrow.parquet as pq

from .files import DataFile
from .rows import (
    MAX_ROW_CHARACTERS,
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

_BLOCK_BYTES = 1 << 20
_MOST_ROWS = 2048  # Parquet gives the size of its encoding, in which a repeated text takes next to nothing.
_MOST_CHARACTERS_A_BYTE = 6  # As JSON has it: \u0001.


@dataclass
class _Records(Block):
    """A block of rows that Arrow already holds. ``names`` are all the columns of the file."""

    table: pa.Table  # Only the columns that some shape reads.
    names: list[str]
    first_line: int

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Row | None:
        line = self.first_line + index
        fields = cast(
            Fields, without_nulls({name: self.table[name][index].as_py() for name in self.table.schema.names})
        )
        text = to_json(fields)
        check_size(len(text), line)
        check_depth(text, line)
        is_blank = not fields and self.table.num_columns == len(self.names)
        return None if is_blank else Row(line, text, {**dict.fromkeys(self.names), **fields})

    def parse(self) -> Parsed | None:
        if self.table.nbytes * _MOST_CHARACTERS_A_BYTE > MAX_ROW_CHARACTERS:
            return None
        columns = [self.table[name] if name in self.table.schema.names else pa.nulls(len(self)) for name in self.names]
        return Parsed(pa.table(columns, self.names), numpy.arange(len(self)))


def read_columnar(file: DataFile) -> Iterator[Block]:
    read_batches = _parquet if file.format == "Parquet" else _arrow
    line = 1
    try:
        for names, batch in read_batches(file):
            size = max(len(batch) * _BLOCK_BYTES // max(batch.nbytes, 1), 1)
            for start in range(0, len(batch), size):
                yield _Records(pa.Table.from_batches([batch.slice(start, size)]), names, line + start)
            line += len(batch)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadFile(f"it can't be read as {file.format} ({error}). Copy or export it again.") from None


def _wanted(names: list[str], text_column: str | None) -> list[str]:
    wanted = [name for name in names if column_name(name) in known_columns(text_column)]
    if not shapes_in(map(column_name, wanted), text_column):
        raise no_shape(names, text_column)
    if len(set(wanted)) < len(wanted):
        raise BadFile(f"two of the columns {wanted} have the same name. Rename or remove one.")
    return wanted


def _parquet(file: DataFile) -> Iterator[tuple[list[str], pa.RecordBatch]]:
    # With a buffer and no read-ahead, one huge row group is not held in memory whole.
    with file.path.open("rb") as handle, pq.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False) as parquet:
        names = parquet.schema_arrow.names
        layout = parquet.metadata
        unpacked = sum(layout.row_group(index).total_byte_size for index in range(layout.num_row_groups))
        size = min(layout.num_rows * _BLOCK_BYTES // max(unpacked, 1) + 1, _MOST_ROWS)
        for batch in parquet.iter_batches(size, columns=_wanted(names, file.text_column), use_threads=False):
            batch.validate(full=True)
            file.position = handle.tell()
            yield names, batch


def _arrow(file: DataFile) -> Iterator[tuple[list[str], pa.RecordBatch]]:
    with pa.memory_map(str(file.path)) as handle:
        is_stream = handle.read(6) != b"ARROW1"
        handle.seek(0)
        reader = pa.ipc.open_stream(handle) if is_stream else pa.ipc.open_file(handle)
        names = reader.schema.names
        file.position = 0
        wanted = _wanted(names, file.text_column)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        for whole in batches:
            batch = whole.select(wanted)
            batch.validate(full=True)
            file.position += whole.nbytes
            yield names, batch
