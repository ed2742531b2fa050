"""Turns a file's bytes into UTF-8 and lines."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

from .encoding import find_encoding, is_wide, without_utf8_lines
from .files import DataFile
from .rows import MAX_ROW_CHARACTERS, check_size


def utf8_chunks(file: DataFile) -> Iterator[bytes]:
    """Every line end becomes ``\\n``. Undecodable bytes stay invalid, and spoil only their row."""
    after_return = False
    for chunk in filter(None, _recoded(file)):
        ends_in_return = chunk.endswith(b"\r")
        chunk = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = ends_in_return
        yield chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


class _Stream(io.RawIOBase):
    """A readable file over an iterator of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks = filter(None, chunks)
        self.chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self.chunk.readinto(buffer):
            return size
        self.chunk = io.BytesIO(next(self.chunks, b""))
        return self.chunk.readinto(buffer)


def as_text(chunks: Iterator[bytes]) -> TextIO:
    return io.TextIOWrapper(io.BufferedReader(_Stream(chunks)), "utf-8", "surrogateescape", "\n")


def numbered_lines(file: DataFile) -> Iterator[tuple[int, str]]:
    text = as_text(utf8_chunks(file))
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        check_size(len(line) - line.endswith("\n"), number)
        yield number, line.removeprefix("\ufeff")  # Files that were joined keep their marks.


def _recoded(file: DataFile) -> Iterator[bytes]:
    """ASCII reads the same in most encodings, so the choice waits for the first other byte."""
    chunks = file.chunks()
    for index, chunk in enumerate(chunks):
        is_first = index == 0
        if chunk.isascii() and not (is_first and (file.given_encoding or is_wide(chunk))):
            yield chunk
            continue
        chunk += next(chunks, b"")  # The only accent may go on there.
        file.encoding = file.encoding or find_encoding(file, chunk, is_first)
        rest: Iterator[bytes] = chain([chunk], chunks)
        if not (file.given_encoding or file.encoding.startswith("utf")):
            rest = without_utf8_lines(rest)
        yield from _as_utf8(rest, codecs.lookup(file.encoding))
        return


def _as_utf8(chunks: Iterator[bytes], codec: codecs.CodecInfo) -> Iterator[bytes]:
    if codec.name == "utf-8":
        return chunks
    errors = "surrogatepass" if codec.name.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return (text.encode("utf-8", "surrogatepass") for text in codecs.iterdecode(chunks, codec.name, errors))
