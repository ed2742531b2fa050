"""Reads the record batches of Parquet and Arrow files: all of them, and none that unpacks to too much."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..compat.readers import PARQUET_CHECKS
from .files import DataFile
from .rows import BadFile

Batches = Iterator[tuple[pa.Schema, pa.RecordBatch]]  # The schema is the file's, with the columns that aren't read.
Choose = Callable[[list[str]], list[str]]

BLOCK_BYTES = 1 << 20
_MOST_ROWS = 2048
_MOST_BATCH_BYTES = 1 << 26
# Where one file ends and another begins. Only the last one's footer is read, and it then points into the first.
_PARQUET_JOINT = b"\0PAR1PAR1\x15"
_ARROW_JOINT = b"\0ARROW1ARROW1\0\0"


def unpacked_bytes(values: pa.Array) -> int:
    """The size of the values with each repeat written out, which a dictionary holds once."""
    if pa.types.is_dictionary(values.type) and _is_text(values.dictionary):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices), min_count=0).as_py()
    if inner := _children(values):
        return sum(map(unpacked_bytes, inner))
    return max(values.nbytes, len(values))


def _longest(values: pa.Array) -> int:
    """The size of the longest value, in use or only in the dictionary."""
    if pa.types.is_dictionary(values.type):
        return _longest(values.dictionary)
    if _is_text(values):
        return pc.max(pc.binary_length(values)).as_py() or 0
    return max(map(_longest, _children(values)), default=1)


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def _children(values: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(values.type):
        return values.flatten()
    return [values.flatten()] if pa.types.is_list(values.type) or pa.types.is_large_list(values.type) else []


def parquet_batches(file: DataFile, choose: Choose) -> Batches:
    with file.path.open("rb") as handle:
        # With a buffer and no read-ahead, one huge row group is not held in memory whole.
        reopen = partial(pq.ParquetFile, handle, buffer_size=1 << 20, pre_buffer=False, **PARQUET_CHECKS)
        parquet = reopen()
        schema = parquet.schema_arrow
        columns = choose(schema.names)
        layout = parquet.metadata
        for index in range(layout.num_row_groups):
            group = layout.row_group(index)
            read = partial(pq.ParquetFile.iter_batches, row_groups=[index], columns=columns, use_threads=False)
            leaves = [group.column(at) for at in range(group.num_columns)]
            leaves = [leaf for leaf in leaves if leaf.path_in_schema.partition(".")[0] in columns]
            repeating = [leaf.path_in_schema for leaf in leaves if _has_only_dictionary_encodings(leaf)]
            compact = reopen(metadata=layout, read_dictionary=repeating)
            size = _rows_that_fit(group.num_rows, leaves, read(compact, 1))
            batches = read(parquet, size) if size else read(compact, 1)
            rows = 0
            for batch in batches:
                rows += len(batch)
                file.position = handle.tell()
                yield schema, batch
            if rows != group.num_rows:
                raise OSError(f"a group of {group.num_rows:,} rows gave {rows:,}")
    _check_not_joined(file.path, _PARQUET_JOINT)


def _has_only_dictionary_encodings(leaf: pq.ColumnChunkMetaData) -> bool:
    """Whether pyarrow can read this column as a dictionary."""
    return leaf.physical_type == "BYTE_ARRAY" and not any(name.startswith("DELTA") for name in leaf.encodings)


def _rows_that_fit(rows: int, leaves: list[pq.ColumnChunkMetaData], probe: Iterator[pa.RecordBatch]) -> int:
    """How many of a group's rows to unpack at once. 0 if even one may be too much.

    Parquet gives the size of its encoding, in which a repeated text takes next to nothing. So ``probe`` gives the
    first row with its dictionaries, and each value is reckoned at the longest of those.
    """
    encoded = sum(leaf.total_uncompressed_size for leaf in leaves)
    size = min(rows * BLOCK_BYTES // max(encoded, 1) + 1, _MOST_ROWS)
    if not (first := next(probe, None)):
        return size
    longest = dict(zip(first.schema.names, map(_longest, first.columns), strict=True))
    at_worst = sum(leaf.num_values * longest[leaf.path_in_schema.partition(".")[0]] for leaf in leaves)
    return min(size, rows * _MOST_BATCH_BYTES // max(at_worst, 1))


def arrow_batches(file: DataFile, choose: Choose) -> Batches:
    with pa.memory_map(str(file.path)) as handle:
        is_stream = handle.read(6) != b"ARROW1"
        handle.seek(0)
        file.position = 0
        batches = _of_streams(handle) if is_stream else _of_file(handle)
        for batch in batches:
            file.position += batch.nbytes
            yield batch.schema, batch.select(choose(batch.schema.names))
    if not is_stream:
        _check_not_joined(file.path, _ARROW_JOINT)


def _of_file(handle: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(handle, options=pa.ipc.IpcReadOptions(use_threads=False))
    return map(reader.get_batch, range(reader.num_record_batches))


def _of_streams(handle: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    while True:
        reader = pa.ipc.open_stream(handle, options=pa.ipc.IpcReadOptions(use_threads=False))
        end_of_rows = handle.tell()
        for batch in reader:
            end_of_rows = handle.tell()
            yield batch
        if handle.tell() == end_of_rows:
            raise BadFile("it lacks the mark that ends an Arrow stream, so it was cut short. Copy or export it again.")
        if handle.tell() == handle.size():
            return


def _check_not_joined(path: Path, joint: bytes) -> None:
    with path.open("rb") as handle:
        window = b""
        while chunk := handle.read(BLOCK_BYTES):
            window = window[-len(joint) :] + chunk
            if joint in window:
                raise BadFile("it is several files joined, which this format can't hold. Load the parts by a glob.")
