"""Finds a file's encoding, and turns its bytes into UTF-8 and lines."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import numpy
from charset_normalizer import from_bytes

from .files import DataFile
from .rows import MAX_ROW_CHARACTERS, BadFile, check_size

# In order of preference. With more to choose from, French passes for Windows-1250.
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32", "utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be"]
_MOST_MESS = 0.5  # The library's 0.2 refuses Finnish, and short rows with prices.
_CONTEXT_BYTES = 1024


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
    """ASCII reads the same in UTF-8 and Windows-1252, so the choice waits for the first other byte."""
    chunks = file.chunks()
    lines = 0
    for index, chunk in enumerate(chunks):
        if not (is_ascii := chunk.isascii()):
            chunk += next(chunks, b"")  # The line may go on there.
        if index == 0 or not is_ascii:
            file.encoding = _find_encoding(file, chunk[: 4 * _CONTEXT_BYTES] if is_ascii else chunk, lines)
        if not is_ascii or file.given_encoding or file.encoding != "utf_8":
            yield from _as_utf8(chain([chunk], chunks), codecs.lookup(file.encoding))
            return
        lines += int(numpy.count_nonzero(numpy.frombuffer(chunk, numpy.uint8) == ord("\n")))
        yield chunk


def _as_utf8(chunks: Iterator[bytes], codec: codecs.CodecInfo) -> Iterator[bytes]:
    if codec.name == "utf-8":
        return chunks
    errors = "surrogatepass" if codec.name.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return (text.encode("utf-8", "surrogatepass") for text in codecs.iterdecode(chunks, codec.name, errors))


def _find_encoding(file: DataFile, chunk: bytes, lines_before: int) -> str:
    line, sample = _sample(io.BytesIO(chunk), lines_before)
    matches = from_bytes(sample, threshold=_MOST_MESS, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    found = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if file.given_encoding and not (found and found.bom):
        return file.given_encoding
    if found is None:
        raise BadFile("it can't be decoded as Unicode or Windows-1252. Save it as UTF-8, or pass its encoding=.", line)
    if found.encoding == "cp1252":
        shown = next(text for text in str(found).split("\n") if not text.isascii()).rstrip()[-120:]
        file.warnings.add(
            f"It is not UTF-8, and was read as Windows-1252: line {line} has {shown!r}. "
            "If that is wrong, pass encoding= or save the file as UTF-8."
        )
    return found.encoding


def _sample(file: io.BytesIO, line: int) -> tuple[int | None, bytes]:
    """The first line that is not ASCII, and what precedes it; or else the start."""
    offset = 0
    while (text := file.readline(4 * _CONTEXT_BYTES)) and text.isascii():
        if text.endswith(b"\n"):
            line += 1
        offset += len(text)
    start = file.seek(max(offset // 4 * 4 - _CONTEXT_BYTES, 0) if text else 0)
    sample = bytearray(file.read(offset + len(text) - start if text else _CONTEXT_BYTES))
    while (len(sample) % 4 or not sample[-1:].isascii()) and (more := file.read(1)):  # Never end in a character.
        sample += more
    return line + 1 if text else None, bytes(sample)
