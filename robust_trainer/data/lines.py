"""Cuts files of one row a line into blocks of whole lines, and reads plain text, the simplest of them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from .files import DataFile
from .rows import MAX_ROW_CHARACTERS, MOST_BYTES_A_CHARACTER, BadFile, Block, Parsed, Row, check_size
from .text import utf8_chunks


class Lines(Block):
    """A block of whole lines of UTF-8, each with its end."""

    def __init__(self, data: bytes, first_line: int) -> None:
        self.data = data
        self.first_line = first_line
        self.is_unended = False  # It is the file's last line, and was given the end that it lacked.
        self.codes = numpy.frombuffer(data, numpy.uint8)
        self.starts = numpy.append(0, numpy.flatnonzero(self.codes == ord("\n")) + 1).astype(numpy.int32)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def text(self, index: int) -> str:
        text = self.data[self.starts[index] : self.starts[index + 1] - 1].decode("utf-8", "surrogateescape")
        check_size(len(text), self.first_line + index)
        return text.removeprefix("\ufeff")  # Files that were joined keep their marks.

    def array(self) -> pa.Array:
        """The lines with their ends, uncopied."""
        return pa.Array.from_buffers(pa.binary(), len(self), [None, pa.py_buffer(self.starts), pa.py_buffer(self.data)])


def cut_at_lines(chunks: Iterator[bytes], kind: Callable[[bytes, int], Lines]) -> Iterator[Lines]:
    line = 1
    unfinished: list[bytes | memoryview] = []
    for chunk in chunks:
        if end := chunk.rfind(b"\n") + 1:
            lines = kind(b"".join([*unfinished, memoryview(chunk)[:end]]), line)
            if not lines.data.isspace():
                yield lines
            line += len(lines)
            unfinished = []
        unfinished.append(chunk[end:])
        check_size(sum(map(len, unfinished)) // MOST_BYTES_A_CHARACTER, line)
    if any(unfinished):
        last = kind(b"".join([*unfinished, b"\n"]), line)
        last.is_unended = True
        yield last


class _TextLines(Lines):
    """A block of plain text, in which each line is a row with one column."""

    def __init__(self, data: bytes, first_line: int, column: str) -> None:
        super().__init__(data, first_line)
        self.column = column

    def row(self, index: int) -> Row | None:
        text = self.text(index)
        return Row(self.first_line + index, text, {self.column: text}, self.is_unended) if text.strip() else None

    def parse(self) -> Parsed | None:
        if len(self.data) > MAX_ROW_CHARACTERS:
            return None
        lines = self.array()
        plain = numpy.flatnonzero(pc.invert(pc.starts_with(lines, "\ufeff")))
        try:
            return Parsed(pa.table({self.column: pc.utf8_rtrim(lines.take(plain).cast(pa.string()), "\n")}), plain)
        except pa.ArrowInvalid:
            return None


def read_text(file: DataFile) -> Iterator[Block]:
    for lines in cut_at_lines(utf8_chunks(file), partial(_TextLines, column=file.text_column or "text")):
        if lines.first_line == 1 and "\0" in lines.text(0):
            raise BadFile("it has zero bytes, so it is not text in this encoding. Save it as UTF-8.", 1)
        if lines.first_line == 1 and (first := lines.text(0).strip()).startswith('{"') and first.endswith("}"):
            file.warnings.add(
                "It looks like JSON, and was read as plain text. If it is JSON, end its name with .jsonl."
            )
        yield lines
