"""Bytes to lines: which encoding a file has."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from .rows import MAX_ROW_CHARACTERS, BadFile, check_size

_MARKS = {  # UTF-32 first: its little-endian mark starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"PAR1": "Parquet. End its name with .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_OTHER_ENCODINGS = ("cp1252", "cp1250", "cp1251", "cp1254", "mac_roman", "cp932", "gb18030", "big5", "cp949")
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
# What other encodings look like when read as Windows-1252, and Western European text hardly ever does.
_NOT_WESTERN = re.compile(
    r"[\ufffdƒ‚ˆ‡ýðþ]|[^\x00-\x7f]{4,}|[a-z][À-ÖØ-ÞŽŠŒŸ]|[A-Za-z][³¹¿¡±¶¼¾£¥†‰¯¸¨„][a-z]|(?<![A-Za-zÀ-ÿ])[À-ÿ]{2,}(?![A-Za-zÀ-ÿ])"
)


def open_text(path: Path, encoding: str) -> TextIO:
    """Every line end becomes ``\\n``. Undecodable bytes become lone surrogates, which spoil only their row."""
    wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return path.open(encoding=encoding, errors="surrogatepass" if wide else "surrogateescape")


def numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        check_size(len(line) - line.endswith("\n"), number)
        yield number, line.removeprefix("\ufeff")  # Files that were joined keep their marks.


def find_encoding(path: Path, given: str | None, notes: list[str]) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise BadFile(f"it is {what}.")
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), given):
        return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    if _mostly_utf8(path):
        return "utf-8"
    line, sample = _first_undecodable(path)
    if _looks_western(path):
        notes.append(
            f"It is not UTF-8, and was read as Windows-1252: line {line} has {sample.decode('cp1252', 'replace')!r}. "
            "If that is wrong, pass encoding= or save the file as UTF-8."
        )
        return "cp1252"
    readings = {name: sample.decode(name, "replace") for name in _OTHER_ENCODINGS}
    choices = "; ".join(f"{name}: {text!r}" for name, text in readings.items() if "\ufffd" not in text[:-1])
    raise BadFile(
        "this is not UTF-8, and its encoding is ambiguous. Save the file as UTF-8, or pass load_sft_dataset the "
        f"encoding= that reads right ({choices}).",
        line,
    )


def _chunks(path: Path, encoding: str, errors: str) -> Iterator[str]:
    with path.open(encoding=encoding, errors=errors) as file:
        yield from iter(lambda: file.read(1 << 18), "")


def _mostly_utf8(path: Path) -> bool:
    """A few damaged bytes must not turn every sound accent of a UTF-8 file into two wrong letters."""
    sound = damaged = 0
    for chunk in _chunks(path, "utf-8", "surrogateescape"):
        if not chunk.isascii():
            escaped = len(_ESCAPED_BYTE.findall(chunk))
            damaged += escaped
            sound += len(chunk) - len(chunk.encode("ascii", "ignore")) - escaped
    return sound >= damaged


def _looks_western(path: Path) -> bool:
    odd = runs = 0
    for chunk in _chunks(path, "cp1252", "replace"):
        if not chunk.isascii():
            odd += len(_NOT_WESTERN.findall(chunk))
            runs += len(_NON_ASCII.findall(chunk))
    return odd <= runs / 50


def _first_undecodable(path: Path) -> tuple[int, bytes]:
    with open_text(path, "utf-8") as file:
        for number, line in numbered_lines(file):
            if _ESCAPED_BYTE.search(line):
                raw = line.rstrip().encode("utf-8", "surrogateescape")
                start = max(0, next(index for index, byte in enumerate(raw) if byte > 127) - 12)
                return number, raw[start : start + 32]
    raise BadFile("it changed while it was being read. Load it again once it is complete.")
