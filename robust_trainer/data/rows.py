"""The rows, blocks and errors that all readers of data files share, and the limits on one row."""

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy
import pyarrow as pa

from ..errors import DataError

Fields = dict[str, object]  # As a file has them, so nothing is known of the values.

MAX_ROW_CHARACTERS = 16_000_000
MOST_BYTES_A_CHARACTER = 4
MAX_DEPTH = 64
MAX_BAD_PERCENT = 1

_BETWEEN_FILES = re.compile(r"[\s\ufeff]+")
# Strings are matched only to be passed over. One that is never closed ends with its line.
JSON_TOKEN = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|[\[\]{}]')


class BadRow(Exception):
    """The reason why one row is unusable. The others are still read."""


class BadFile(Exception):
    """The reason why a file can't be read any further. The loader adds its name and raises ``DataError``."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


@contextlib.contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except BadFile as problem:
        raise DataError(f"{path}{f', line {problem.line}' if problem.line else ''}: {problem}") from None
    except UnicodeError as error:
        remedy = "Save it as UTF-8, or pass the right encoding="
        raise DataError(f"{path} can't be decoded ({error}). {remedy}.") from None
    except MemoryError:
        cause = f"it unpacks to more than memory holds, so a row is probably over the limit of {MAX_ROW_CHARACTERS:,}"
        raise DataError(f"{path}: {cause} characters. Split such rows, or write it in smaller batches.") from None
    except OSError as error:
        remedy = "Check that it is readable, and that HF_DATASETS_CACHE has room for a copy"
        raise DataError(f"{path} can't be loaded ({error}). {remedy}.") from error


@dataclass
class Row:
    """One row of a file: the line that it starts on, its text as written, and its fields or why it has none."""

    line: int
    text: str
    fields: Fields | BadRow
    may_be_cut: bool = False  # It ends the file, and nothing shows that it is whole.


class Parsed(NamedTuple):
    """The rows of a block that pyarrow has read, and their places in it."""

    table: pa.Table
    indices: numpy.ndarray


class Block(ABC):
    """Rows that can be read singly, or many at once by pyarrow."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def row(self, index: int) -> Row | None:
        """None if it is blank."""

    @abstractmethod
    def parse(self) -> Parsed | None:
        """Only rows that are within the limits, and for which ``row`` gives the same fields, nulls apart."""

    def rows_at(self, index: int) -> list[Row]:
        return [row] if (row := self.row(index)) else []

    def rows(self) -> Iterator[Row]:
        return (row for index in range(len(self)) for row in self.rows_at(index))


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.10 is not trained as 1.1."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def check_size(characters: int, line: int, hint: str = "") -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise BadFile(f"this row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it{hint}.", line)


def check_depth(text: str, line: int | None = None) -> None:
    if text.count("[") + text.count("{") <= MAX_DEPTH:
        return
    depth = 0
    for token in JSON_TOKEN.finditer(text):
        first = text[token.start()]
        depth += (first in "[{") - (first in "]}")
        if depth > MAX_DEPTH:
            raise BadFile(f"this row is nested over the limit of {MAX_DEPTH} levels. Flatten or remove it.", line)


def _without_repeats(pairs: list[tuple[str, object]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise BadRow(f"the key {next(a for a, b in zip(keys, keys[1:], strict=False) if a == b)!r} appears twice")
    return fields


# Python and pandas write a missing value as NaN.
_DECODER = json.JSONDecoder(
    parse_float=WrittenFloat, parse_constant=lambda _: None, object_pairs_hook=_without_repeats, strict=False
)


def parse_json(text: str, what: str, line: int | None = None) -> object:
    check_depth(text, line)
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise BadRow(f"{what} is not valid JSON ({cause} at character {error.pos + 1})") from None
    except ValueError:
        raise BadRow(f"{what} holds a number with too many digits") from None


def json_row(line: int, text: str) -> Row | None:
    if not (text := text.strip()):
        return None
    try:
        fields = parse_json(text.removesuffix(","), "the row", line)
    except BadRow as problem:
        return Row(line, text, problem)
    return Row(line, text, fields if isinstance(fields, dict) else BadRow("the row is not a JSON object"))


def joined_rows(row: Row) -> list[Row]:
    """The objects of a line that holds nothing else, as ``cat`` makes of files without a last line end, or none."""
    found = []
    start = 0
    while start < len(row.text):
        try:
            fields, end = _DECODER.raw_decode(row.text, start)
        except (ValueError, BadRow):
            return []
        if not isinstance(fields, dict):
            return []
        found.append(Row(row.line, row.text[start:end], fields))
        gap = _BETWEEN_FILES.match(row.text, end)
        start = gap.end() if gap else end
    return found


def printable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def column_name(written: str) -> str:
    return written.strip().lower()


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def without_nulls(value: object) -> object:
    """Arrow and Parquet give each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
