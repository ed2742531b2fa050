"""CSV, TSV and Parquet, one row at a time. A cell of CSV or TSV is text, whatever it looks like."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO, cast

from .rows import MAX_ROW_CHARACTERS, BadFile, BadRow, Row, check_depth, check_size, column_name, to_json, without_nulls
from .shapes import COLUMNS, no_shape, shapes_in
from .text import numbered_lines

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_NO_SEPARATOR = "\x1f"  # In a table of one column, commas and semicolons are text.


def read_table(file: TextIO, notes: set[str]) -> Iterator[Row]:
    header_line, separator, spaced, names = _find_header(file, notes)
    for name in COLUMNS:
        if names.count(name) > 1:
            raise BadFile(f"two columns are named {name!r}. Rename or remove one.", header_line)
    file.seek(0)
    # The limit belongs to the whole process, so it is put back.
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS + 1)
    try:
        for line, text, cells in _records(islice(numbered_lines(file), header_line, None), separator, spaced):
            if isinstance(cells, BadRow):
                yield Row(line, text, cells)
            elif not text.strip(f'{separator}" \t\n\xa0\x1a') or text == "```":
                continue
            elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
                count = f"the row has {len(cells)} cells and the header has {len(names)}"
                yield Row(line, text, BadRow(f"{count}; quote cells that hold {separator!r} or a line break"))
            elif len(names) > 1 and all(column_name(cell) == name for cell, name in zip(cells, names, strict=False)):
                notes.add("Rows that repeat the header were skipped.")
            else:
                yield Row(line, text, dict(zip(names, cells, strict=False)))
    finally:
        csv.field_size_limit(usual_limit)


def _find_header(file: TextIO, notes: set[str]) -> tuple[int, str, bool, list[str]]:
    """The first line that names the columns of a known shape. It settles the separator too."""
    found = None
    first_names: list[str] = []
    title_lines = []
    for number, line in islice(numbered_lines(file), _HEADER_WITHIN_LINES):
        if not line.strip(f'{_SEPARATORS}" \n'):
            continue
        start = line[:50_000].rstrip("\n").replace("\0", "\ufffd")
        splits = {mark: next(csv.reader([start], delimiter=mark, skipinitialspace=True)) for mark in _SEPARATORS}
        tables = {mark: _names(cells) for mark, cells in splits.items()}
        mark = max(tables, key=lambda mark: (bool(shapes_in(tables[mark])), len(splits[mark])))
        names = tables[mark]
        if found and (len(names) == 1 or not shapes_in(names)):
            break
        if shapes_in(names):
            spaced = line.count(mark) == line.count(f"{mark} ") > 0
            found = number, mark if len(splits[mark]) > 1 else _NO_SEPARATOR, spaced, names
            if len(names) > 1:  # A lone word such as "Text" may yet be a title: the next line tells.
                break
        elif len(names) > len(first_names) and number <= 10:
            first_names = names
        title_lines.append(number)
    if not found:
        raise no_shape(first_names)
    if title_lines and title_lines[0] < found[0]:
        notes.add(f"The header is on line {found[0]}; the lines above it were skipped.")
    return found


def _names(cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _records(
    lines: Iterator[tuple[int, str]], separator: str, spaced: bool
) -> Iterator[tuple[int, str, list[str] | BadRow]]:
    """A broken quote costs one line: the lines that it swallowed are read again."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(lines, None):
            size = len(item[1]) + (size if taken else -1)
            taken.append(item)
            check_size(size, taken[0][0], ", or close its quote")
            yield item[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True):
                yield taken[0][0], "".join(text for _, text in taken).removesuffix("\n"), cells
                taken.clear()
            return
        except csv.Error as error:
            line, text = taken[0][0], taken[0][1].removesuffix("\n")
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            # Many writers of TSV never quote, so there a cell may simply start with a quotation.
            literal = separator == "\t" and text.count('"') % 2 == 0
            problem = BadRow(f'a quote is out of place ({error}); inside a quoted cell, write " as ""')
            yield line, text, text.split("\t") if literal else problem


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    line = 0
    try:
        # With a buffer and no read-ahead, one huge row group is not held in memory whole.
        with path.open("rb") as handle, pq.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            wanted = [name for name in names if column_name(name) in COLUMNS]
            if not shapes_in(map(column_name, wanted)):
                raise no_shape(names)
            if len(set(wanted)) < len(wanted):
                raise BadFile(f"two of the columns {wanted} have the same name. Rename or remove one.")
            for batch in file.iter_batches(64, columns=wanted, use_threads=False):
                for fields in cast(list[dict[str, object]], without_nulls(batch.to_pylist())):
                    line += 1
                    text = to_json(fields)
                    check_size(len(text), line)
                    check_depth(text, line)
                    if fields or len(wanted) < len(names):  # Otherwise it is a blank row.
                        yield Row(line, text, {**dict.fromkeys(names), **fields})
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BadFile(f"it can't be read as Parquet ({error}). Copy or export it again.") from None
