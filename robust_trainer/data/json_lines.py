"""Reads JSON Lines, with pyarrow wherever that is sure to find what Python's parser would."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial

import numpy
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .lines import Lines, cut_at_lines
from .rows import MAX_ROW_CHARACTERS, BadFile, BadRow, Block, Fields, Parsed, Row, column_name, joined_rows, json_row

_SAMPLED_LINES = 8
_PIECES = 8
_FEWEST_LINES = 32  # Below this, another call to pyarrow costs as much as reading the lines singly.
_MOST_LAYOUT_CHARACTERS = 4000  # Where each row has keys of its own, a table would be mostly nulls.
_THREAD_BYTES = 1 << 18


class _JsonLines(Lines):
    """A block of lines that each hold a JSON object.

    pyarrow is given a schema, since its own guess would read text as dates and follow any depth of nesting.
    """

    def __init__(self, data: bytes, first_line: int, known: Fields) -> None:
        super().__init__(data, first_line)
        self.known = known  # Shared by the file's blocks: the keys and types that earlier ones had.

    def row(self, index: int) -> Row | None:
        row = json_row(self.first_line + index, self.text(index))
        if row:
            row.may_be_cut = self.is_unended and isinstance(row.fields, BadRow)
        return row

    def rows_at(self, index: int) -> list[Row]:
        rows = super().rows_at(index)
        is_broken = bool(rows) and isinstance(rows[0].fields, BadRow)
        return (is_broken and joined_rows(rows[0])) or rows

    def parse(self) -> Parsed | None:
        if len(self.data) > MAX_ROW_CHARACTERS or b"\0" in self.data:  # pyarrow takes a zero byte for the end.
            return None
        # No JSON value holds "}\n{", so none of these lines can be read as part of another.
        opens = self.codes[self.starts[:-1]] == ord("{")
        closes = self.codes[self.starts[1:] - 2] == ord("}")
        whole = numpy.flatnonzero(opens & closes)
        layout = _widened(self._layout(whole[:: -(len(whole) // _SAMPLED_LINES + 1)]), self.known)
        self.known.clear()
        if not layout or len(shown := str(layout)) > _MOST_LAYOUT_CHARACTERS or "\\ud" in shown:  # Or a broken key.
            return None
        options = pyarrow.json.ParseOptions(pa.schema([*pa.infer_type([layout])]), unexpected_field_behavior="error")
        lines = self.array() if len(whole) == len(self) else self.array().take(whole)
        pieces = list(_pieces(lines, whole, options))
        read = numpy.concatenate([whole[:0], *(piece.indices for piece in pieces)])
        missed = numpy.setdiff1d(whole, read, assume_unique=True) if len(read) < len(whole) else whole[:0]
        self.known.update(_widened(layout, self._layout(missed[: _FEWEST_LINES * _PIECES])))
        return Parsed(pa.concat_tables(piece.table for piece in pieces), read) if pieces else None

    def _layout(self, indices: Iterable[int]) -> Fields:
        layout: Fields = {}
        for index in indices:
            with contextlib.suppress(BadFile):  # The row will raise it again, in its turn.
                if (row := self.row(index)) and isinstance(row.fields, dict):
                    layout = _widened(layout, row.fields)
            if len(str(layout)) > _MOST_LAYOUT_CHARACTERS:
                break
        return layout


def read_json_lines(chunks: Iterator[bytes]) -> Iterator[Block]:
    return cut_at_lines(chunks, partial(_JsonLines, known={}))


def _widened(layout: Fields, fields: Fields) -> Fields:
    """Of two spellings of a column only the first is taken, so that pyarrow fails on the rows with the other."""
    spellings = {column_name(key): key for key in reversed([*layout, *fields])}
    return {key: _merged(layout.get(key), fields.get(key)) for key in spellings.values()}


def _merged(layout: object, value: object) -> object:
    """The smallest value with the keys and the types of both. Where the types differ, ``layout`` has its way."""
    if isinstance(value, dict) and isinstance(layout := {} if layout is None else layout, dict):
        return layout | {key: _merged(layout.get(key), item) for key, item in value.items()}
    if isinstance(value, list) and isinstance(layout := [None] if layout is None else layout, list):
        for item in value[:_FEWEST_LINES]:
            layout = [_merged(layout[0], item)]
    if layout is not None or value is None:
        return layout
    if isinstance(value, str):
        return ""
    return value if isinstance(value, bool) else 0.0


def _pieces(lines: pa.Array, indices: numpy.ndarray, options: pyarrow.json.ParseOptions) -> Iterator[Parsed]:
    """Narrows a failure down to a few lines, and leaves those out."""
    if not len(lines):
        return
    if (table := _table(lines, options)) is not None:
        yield Parsed(table, indices)
    elif len(lines) > _FEWEST_LINES:
        size = max(-(-len(lines) // _PIECES), _FEWEST_LINES // 2)
        for start in range(0, len(lines), size):
            yield from _pieces(lines[start : start + size], indices[start : start + size], options)


def _table(lines: pa.Array, options: pyarrow.json.ParseOptions) -> pa.Table | None:
    _, offsets, data = lines.buffers()
    starts = numpy.frombuffer(offsets, numpy.int32)[lines.offset : lines.offset + len(lines) + 1]
    share = max(_THREAD_BYTES, int(numpy.diff(starts).max()) + 1)
    reading = pyarrow.json.ReadOptions(use_threads=bool(starts[-1] - starts[0] > share), block_size=share)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data[starts[0] : starts[-1]]), reading, options)
        table.validate(full=True)
    except (pa.ArrowException, IndexError):
        return None
    return table if len(table) == len(lines) and all(map(_is_finite, table.columns)) else None


def _is_finite(values: pa.ChunkedArray) -> bool:
    """pyarrow also takes ``Inf`` and ``-NaN`` for numbers, and integers of any length."""
    if pa.types.is_struct(values.type):
        return all(map(_is_finite, values.flatten()))
    if pa.types.is_list(values.type):
        return _is_finite(pc.list_flatten(values))
    return not pa.types.is_floating(values.type) or pc.all(pc.is_finite(values), min_count=0).as_py()
