"""Bytes to lines: which encoding a file has."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import charset_normalizer

from .rows import MAX_ROW_CHARACTERS, BadFile, check_size
from .shapes import COLUMNS

# With more to choose from, French passes for Windows-1250.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
# A column's name in single bytes, or any word as wide as UTF-16 and UTF-32 make it.
_WORD = re.compile("|".join([*COLUMNS, r"(?P<wide>([ -~]\0{1,3}){4,})"]).encode(), re.IGNORECASE)
_SAMPLE_BYTES = 1 << 14


def open_text(path: Path, encoding: str) -> TextIO:
    """Every line end becomes ``\\n``. Undecodable bytes become lone surrogates, which spoil only their row."""
    wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return path.open(encoding=encoding, errors="surrogatepass" if wide else "surrogateescape")


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        check_size(len(line) - line.endswith("\n"), number)
        yield number, line.removeprefix("\ufeff")  # Files that were joined keep their marks.


def find_encoding(path: Path, given: str | None, warnings: list[str]) -> str:
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    if head.startswith(codecs.BOM_UTF8):  # Any other encoding would make three letters of the mark.
        return "utf-8-sig"
    if given:
        return given
    line, sample = _sample(path, head)
    # The usual threshold of 0.2 refuses Finnish, and short rows with prices. Rows in other scripts score over 0.6.
    matches = charset_normalizer.from_bytes(sample, threshold=0.5, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    found = matches.best()
    if found is None:
        raise BadFile("it can't be decoded as Unicode or Windows-1252. Save it as UTF-8, or pass its encoding=.", line)
    if found.encoding == "cp1252":
        warnings.append(
            f"It is not UTF-8, and was read as Windows-1252: line {line} has {str(found).splitlines()[0]!r}. "
            "If that is wrong, pass encoding= or save the file as UTF-8."
        )
    return found.encoding


def _sample(path: Path, head: bytes) -> tuple[int | None, bytes]:
    """The bytes that speak against UTF-8, wherever in the file they are, and the line of the first.

    Sound UTF-8 is left out, since the detector takes it for something else if it is dense with symbols. An empty
    sample is UTF-8 to it.
    """
    if (word := _WORD.search(head)) and word["wide"]:  # Wide words after a narrow header are only a cell's.
        return None, head[: word.end() // 4 * 4]  # Never ends inside a character.
    line, first, sample, sound, damaged = 1, None, b"", 0, 0
    with open_text(path, "utf-8") as file:
        while text := file.readline(_SAMPLE_BYTES):
            if not text.isascii():
                escaped = len(text.encode("utf-8", "surrogateescape")) - len(text.encode("utf-8", "ignore"))
                damaged += escaped
                sound += len(text) - len(text.encode("ascii", "ignore")) - escaped
                if escaped and len(sample) < _SAMPLE_BYTES and (byte := _ESCAPED_BYTE.search(text)):
                    excerpt = text[max(0, byte.start() - 40) : byte.end() + 80].rstrip("\n")
                    first, sample = first or line, sample + excerpt.encode("utf-8", "surrogateescape") + b"\n"
            line += text.endswith("\n")
    if sound >= damaged:  # A few damaged bytes must not turn every sound accent of a UTF-8 file into two wrong letters.
        return None, b""
    sample += head[:64]  # A word or two alone is too little to judge.
    return first, sample.ljust(len(sample) | 1)  # Almost any even number of bytes can pass for UTF-16.
