"""Tells a bad row, which holds nothing to learn, from one that stands for sound rows that would be lost."""

import contextlib
import json
import re
from collections import deque

from .rows import BadFile, BadRow, Fields, Row, column_name
from .shapes import OtherKind, Shape, convert, is_blank, named_fields, shapes_in

_OPENS_AN_OBJECT = re.compile(r'\{\s*"')
_MOST_TRIES = 300


def check_nothing_is_lost(row: Row, problem: BadRow, shape: Shape) -> None:
    if row.may_be_cut:
        raise BadFile(
            f"the last line is broken and has no line end, so the file was probably cut short ({problem}). Copy or "
            "export it again; if it is whole, mend or remove that line.",
            row.line,
        )
    if isinstance(problem, OtherKind):
        raise BadFile(f"{problem}. Give all rows one shape, or put such rows in a file of their own.", row.line)
    if isinstance(row.fields, BadRow) and _ends_with_a_row(row.text, shape):
        raise BadFile(
            "this line has a whole row after something else, as when a file that was cut short is joined to "
            "another. Check that none is missing, and give each row a line of its own.",
            row.line,
        )
    if other := _other_shape(row, shape):
        raise BadFile(
            f"this row's shape is {other}, and that of the file's first rows is {shape}. Give all rows one shape, or "
            "put such rows in a file of their own.",
            row.line,
        )


def _ends_with_a_row(text: str, shape: Shape) -> bool:
    if not re.match(r'\[?\s*\{\s*"', text):
        return False
    decoder = json.JSONDecoder(strict=False)
    last = len(text.rstrip("], "))
    for opening in deque(_OPENS_AN_OBJECT.finditer(text, 1), _MOST_TRIES):
        with contextlib.suppress(ValueError):
            fields, end = decoder.raw_decode(text, opening.start())
            if end == last and shape.name in shapes_in(map(column_name, fields), shape.text_column):
                return True
    return False


def _other_shape(row: Row, shape: Shape) -> str | None:
    """The shape in which this row is sound, if there is one."""
    with contextlib.suppress(BadRow):
        fields = named_fields(row)
        for name in shapes_in((name for name, value in fields.items() if not is_blank(value)), shape.text_column):
            if name != shape.name and not _only_renders_it(fields, name, shape):
                convert(fields, Shape(name, chat=name != "text"))
                return name
    return None


def _only_renders_it(fields: Fields, name: str, shape: Shape) -> bool:
    """Beside a part of the file's own shape, ``text`` is usually that same broken row, rendered."""
    return name == "text" and not all(is_blank(fields.get(column)) for column in shape.reads)
