"""Reads JSON Lines and JSON arrays. The content tells which it is, not the name."""

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from .files import DataFile
from .json_lines import read_json_lines
from .rows import JSON_TOKEN, BadFile, Block, Row, check_depth, check_size, json_row
from .text import as_text, utf8_chunks

_CHUNK = 1 << 18
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_BARE_WORD = re.compile(r'[^\n,"\[\]{}]+')
_HINT = ", or check for a missing bracket; rows belong at the top level, not under a key"


def read_json(file: DataFile) -> Iterator[Row | Block]:
    chunks = utf8_chunks(file)
    first = list(islice(chunks, 1))
    chunks = chain(first, chunks)
    if _spread_over_lines(b"".join(first)[:_CHUNK].decode("utf-8", "replace").removeprefix("\ufeff").lstrip()):
        yield from filter(None, (json_row(line, text) for line, text in _values(as_text(chunks))))
    else:
        yield from read_json_lines(chunks)


def _spread_over_lines(head: str) -> bool:
    if re.match(r'\[\s*([{\["\]]|$)|\{[ \t]*\n\s+"', head):
        return True
    with contextlib.suppress(ValueError, RecursionError):
        return "\n" in head[: json.JSONDecoder().raw_decode(head)[1]]
    return False


def _values(file: TextIO) -> Iterator[tuple[int, str]]:
    """The line and text of each item of an array, or of each of several indented objects."""
    buffer = ""
    start = 0
    line = 1
    in_array = False
    while True:
        gap = _BETWEEN_ROWS.match(buffer, start)
        assert gap
        line += gap.group().count("\n")
        start = gap.end()
        if buffer.startswith("]" if in_array else "[", start):
            start += 1
            in_array = not in_array
        elif (end := _end_of_value(buffer, start, line)) is not None:
            check_size(end - start, line, _HINT)
            yield line, buffer[start:end]
            line += buffer.count("\n", start, end)
            start = end
        else:
            buffer = buffer[start:]
            start = 0
            check_size(len(buffer), line, _HINT)
            if more := file.read(max(_CHUNK, len(buffer))):
                buffer += more
            elif in_array or buffer.startswith("{"):
                check_depth(buffer, line)
                raise BadFile("the JSON is never closed, so the file was probably cut short. Export it again.", line)
            else:
                yield line, buffer
                return


def _end_of_value(buffer: str, start: int, line: int) -> int | None:
    """None if the value may go on beyond the buffer."""
    if not buffer.startswith(("{", "["), start):
        word = JSON_TOKEN.match(buffer, start) or _BARE_WORD.match(buffer, start)
        return word.end() if word and word.end() < len(buffer) - 1 + buffer.endswith("]") else None
    closers = []
    for token in JSON_TOKEN.finditer(buffer, start):
        first = buffer[token.start()]
        if first in "[{":
            closers.append("]" if first == "[" else "}")
        elif first != '"':
            if first != closers.pop():
                raise BadFile("this row's brackets don't match, so the rows after it can't be found. Mend it.", line)
            if not closers:
                return token.end()
    return None
