"""Bytes to lines: which encoding a file has."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from .rows import MAX_ROW_CHARACTERS, BadFile, check_size

# In order of preference. With more to choose from, French passes for Windows-1250.
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32", "utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be"]
_MOST_MESS = 0.5  # The library's 0.2 refuses Finnish, and short rows with prices.
_CONTEXT_BYTES = 1024


def open_text(path: Path, encoding: str) -> TextIO:
    """Every line end becomes ``\\n``. Undecodable bytes become lone surrogates, which spoil only their row."""
    wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return path.open(encoding=encoding, errors="surrogatepass" if wide else "surrogateescape")


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        check_size(len(line) - line.endswith("\n"), number)
        yield number, line.removeprefix("\ufeff")  # Files that were joined keep their marks.


def find_encoding(path: Path, given: str | None, warnings: list[str]) -> str:
    line, sample = _sample(path)
    matches = from_bytes(sample, threshold=_MOST_MESS, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    found = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if given and not (found and found.bom):
        return given
    if found is None:
        raise BadFile("it can't be decoded as Unicode or Windows-1252. Save it as UTF-8, or pass its encoding=.", line)
    if found.encoding == "cp1252":
        shown = next(text for text in str(found).split("\n") if not text.isascii()).rstrip()[-120:]
        warnings.append(
            f"It is not UTF-8, and was read as Windows-1252: line {line} has {shown!r}. "
            "If that is wrong, pass encoding= or save the file as UTF-8."
        )
    return found.encoding


def _sample(path: Path) -> tuple[int | None, bytes]:
    """The first line that is not ASCII, and what precedes it; or else the start. A whole file may not fit in memory."""
    with path.open("rb") as file:
        line = offset = 0
        while (text := file.readline(4 * _CONTEXT_BYTES)) and text.isascii():
            line, offset = line + text.endswith(b"\n"), offset + len(text)
        start = file.seek(max(offset // 4 * 4 - _CONTEXT_BYTES, 0) if text else 0)
        sample = bytearray(file.read(offset + len(text) - start if text else _CONTEXT_BYTES))
        while (len(sample) % 4 or not sample[-1:].isascii()) and (more := file.read(1)):  # Never end in a character.
            sample += more
    return line + 1 if text else None, bytes(sample)
