"""Reads CSV and TSV, one row at a time. A cell is text, whatever it looks like."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from .files import DataFile
from .rows import MAX_ROW_CHARACTERS, BadFile, BadRow, Row, check_size, column_name
from .shapes import known_columns, no_shape, shapes_in
from .text import numbered_lines

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_NO_SEPARATOR = "\x1f"  # In a table of one column, commas and semicolons are text.
_MANY_LINES = 5
_LONGEST_NAME = 40


@dataclass
class _Spans:
    """Tells a stray quote, which a later one happened to close, from a cell that was meant to have several lines."""

    separator: str
    spaced: bool
    width: int
    rows: int = 0
    spanning: int = 0
    doubtful: int = 0
    longest: tuple[int, int] = (0, 0)  # How many lines it took in, and where it starts.

    def add(self, line: int, text: str) -> None:
        self.rows += 1
        if "\n" not in text:
            return
        self.spanning += 1
        if self._are_like_rows(text.split("\n")[1:]):
            self.doubtful += 1
            self.longest = max(self.longest, (text.count("\n"), line))

    def is_cut(self, lines: list[str]) -> bool:
        """Whether a quote that these last lines leave open is that of a cell that was cut, rather than a stray one."""
        later = lines[1:]
        if lines[-1].endswith("\n"):
            return any(map(str.strip, later)) and not self._are_like_rows(later)
        return self.width == 1 or len(later) < _MANY_LINES or not self._are_like_rows(later)

    def _are_like_rows(self, lines: list[str]) -> bool:
        # In prose a space follows a comma, and in code a tab opens the line.
        mark = re.escape(self.separator) + ("" if self.spaced else "(?! )")
        # Empty columns after a cell's closing quote don't make its last line a row.
        trimmed = [bare if (bare := line.rstrip(self.separator)).endswith('"') else line for line in lines[-1:]]
        filled = [line for line in [*lines[:-1], *trimmed] if line.strip()]
        like_rows = sum(len(re.findall(mark, line)) == self.width - 1 and line[0] != "\t" for line in filled)
        return like_rows > 0.8 * len(filled)

    def warnings(self) -> Iterator[str]:
        taken, line = self.longest
        if self.width > 1:
            is_stray = taken >= _MANY_LINES or 2 * self.doubtful > self.spanning
        else:  # Any line looks like a row, so only rarity tells.
            is_stray = taken >= _MANY_LINES and 100 * (self.spanning - 1) < self.rows and self.rows > taken
        if is_stray:
            yield (
                f"A quote on line {line} runs to line {line + taken}, over lines that look like rows of their own, "
                f"and all were read as one row ({self.doubtful:,} such in all). If the quote is part of the text, put "
                'its cell in quotes and write it as "".'
            )


def read_table(file: DataFile) -> Iterator[Row]:
    header_line, separator, spaced, names = _find_header(file)
    for name in known_columns(file.text_column):
        if names.count(name) > 1:
            raise BadFile(f"two columns are named {name!r}. Rename or remove one.", header_line)
    spans = _Spans(separator, spaced, len(names))
    for line, written, cells in _records(islice(numbered_lines(file), header_line, None), spans):
        text = written.removesuffix("\n")
        may_be_cut = text == written
        spans.add(line, text)
        if isinstance(cells, BadRow):
            yield Row(line, text, cells)
        elif not text.strip(f'{separator}" \t\n\xa0\x1a') or text == "```":
            continue
        elif _is_another_header(cells, names, file.text_column):
            raise BadFile("this is a second header, with other columns than the first. Load the tables apart.", line)
        elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            count = f"the row has {len(cells)} cells and the header has {len(names)}"
            problem = BadRow(f"{count}; quote cells that hold {separator!r} or a line break")
            yield Row(line, text, problem, may_be_cut and len(cells) < len(names))
        elif len(names) > 1 and all(column_name(cell) == name for cell, name in zip(cells, names, strict=False)):
            file.notes.add("Rows that repeat the header were skipped.")
        else:
            yield Row(line, text, dict(zip(names, cells, strict=False)), may_be_cut)
    file.warnings.update(spans.warnings())


def opens_with_a_header(file: DataFile) -> bool:
    """Whether a text file is a table, as those that a spreadsheet saves as text are."""
    _, line = next(numbered_lines(file), (0, ""))
    for mark in _SEPARATORS:
        names = _names([cell.strip('"\n') for cell in line.split(mark)])
        shapes = shapes_in(names, file.text_column)
        # Prose may open with "Text, images and sound", but hardly with two columns' names.
        is_telling = mark == "\t" or len(set(names).intersection(known_columns(file.text_column))) > 1
        if shapes and len(names) > 1 and is_telling:
            return True
    return False


def _is_another_header(cells: list[str], names: list[str], text_column: str | None) -> bool:
    """Whether a table with its columns in another order, or with more of them, was joined on."""
    if len(cells) < 2 or len(cells[0]) > _LONGEST_NAME or len(cells[1]) > _LONGEST_NAME:
        return False
    own = _names(cells)
    shared = set(own).intersection(names) - {""}
    return own != names and len(shared) > 1 and bool(shapes_in(shared, text_column))


def _find_header(file: DataFile) -> tuple[int, str, bool, list[str]]:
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
        mark = max(tables, key=lambda mark: (bool(shapes_in(tables[mark], file.text_column)), len(splits[mark])))
        names = tables[mark]
        if found and (len(names) == 1 or not shapes_in(names, file.text_column)):
            break
        if shapes_in(names, file.text_column):
            spaced = line.count(mark) == line.count(f"{mark} ") > 0
            found = number, mark if len(splits[mark]) > 1 else _NO_SEPARATOR, spaced, names
            if len(names) > 1:  # A lone word such as "Text" may yet be a title: the next line tells.
                break
        elif len(names) > len(first_names) and number <= 10:
            first_names = names
        title_lines.append(number)
    if not found:
        raise no_shape(first_names, file.text_column)
    if title_lines and title_lines[0] < found[0]:
        file.notes.add(f"The header is on line {found[0]}; the lines above it were skipped.")
    return found


def _names(cells: list[str]) -> list[str]:
    names = [column_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _records(lines: Iterator[tuple[int, str]], spans: _Spans) -> Iterator[tuple[int, str, list[str] | BadRow]]:
    """A broken quote costs one line: the lines that it swallowed are read again."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    separator = spans.separator

    def feed() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(lines, None):
            size = len(item[1]) + (size if taken else -1)
            taken.append(item)
            check_size(size, taken[0][0], ", or close its quote")
            yield item[1]
        if taken and spans.is_cut([text for _, text in taken]):
            cause = "this row's quote is never closed, so the file was probably cut short"
            raise BadFile(f"{cause}. Copy or export it again; if it is whole, mend the quote.", taken[0][0])

    while True:
        try:
            reader = csv.reader(feed(), delimiter=separator, skipinitialspace=spans.spaced, strict=True)
            while (cells := _next_cells(reader)) is not None:
                yield taken[0][0], "".join(text for _, text in taken), cells
                taken.clear()
            return
        except csv.Error as error:
            line, text = taken[0]
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            # Many writers of TSV never quote, so there a cell may simply start with a quotation.
            literal = separator == "\t" and text.count('"') % 2 == 0
            problem = BadRow(f'a quote is out of place ({error}); inside a quoted cell, write " as ""')
            yield line, text, text.removesuffix("\n").split("\t") if literal else problem


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS + 1)  # It belongs to the whole process, so it is put back.
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(usual_limit)
