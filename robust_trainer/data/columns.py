"""Converts a whole table at once, as ``shapes.convert`` does a row.

It takes only plain rows, and leaves any other to be read singly.
"""

from typing import NamedTuple

import numpy
import pyarrow as pa
import pyarrow.compute as pc

from .rows import Parsed, column_name
from .shapes import ROLES, WRITTEN_TURNS_START, Shape

_SPEAKERS = [speaker for speaker in ROLES if speaker != "function_call"]
_ROLE_NAMES = ["system", "user", "assistant", "tool"]
_SYSTEM, _USER, _ASSISTANT, _TOOL = range(4)
_ROLE_OF_SPEAKER = numpy.array([*(_ROLE_NAMES.index(ROLES[speaker]) for speaker in _SPEAKERS), _TOOL])


class _Turns(NamedTuple):
    """Turns of many rows, with the row that each belongs to."""

    rows: numpy.ndarray
    roles: numpy.ndarray
    contents: pa.Array


def _mask(values: pa.Array) -> numpy.ndarray:
    return values.fill_null(False).to_numpy(zero_copy_only=False)


def _filled(texts: pa.Array) -> numpy.ndarray:
    return _mask(pc.greater(pc.binary_length(texts), 0)) & ~_mask(pc.utf8_is_space(texts))


def _is_list(values: pa.Array) -> bool:
    return pa.types.is_list(values.type) or pa.types.is_large_list(values.type)


def _as_text(values: pa.Array) -> pa.Array:
    is_text = values.type in (pa.string(), pa.large_string())
    return values.cast(pa.string()) if is_text else pa.nulls(len(values), pa.string())


class _Reader:
    """Reads the columns of a table as texts and turns.

    Each method strikes from ``plain`` the rows that need more than it does.
    """

    def __init__(self, table: pa.Table, ignores_weights: bool) -> None:
        self.ignores_weights = ignores_weights
        self.columns = dict(zip(map(column_name, table.column_names), table.columns, strict=True))
        self.size = len(table)
        self.plain = numpy.full(self.size, len(self.columns) == table.num_columns)

    def column(self, name: str) -> pa.Array:
        return self.columns[name].combine_chunks() if name in self.columns else pa.nulls(self.size)

    def text(self, name: str) -> pa.Array:
        texts = _as_text(values := self.column(name))
        if texts.null_count > values.null_count:
            self.plain &= _mask(values.is_null())
        return texts

    def required(self, name: str) -> pa.Array:
        self.plain &= _filled(texts := self.text(name))
        return texts

    def not_turns(self, name: str) -> pa.Array:
        self.plain &= ~_mask(pc.match_substring_regex(texts := self.required(name), WRITTEN_TURNS_START))
        return texts

    def absent(self, *names: str) -> None:
        for name in self.columns.keys() & names:
            if _is_list(values := self.column(name)):
                self.plain &= ~_mask(pc.greater(pc.list_value_length(values), 0))
            else:
                self.plain &= ~_filled(self.text(name))

    def one_turn(self, role: int, contents: pa.Array) -> _Turns:
        return _Turns(numpy.arange(self.size), numpy.full(self.size, role), contents)

    def side(self, name: str, role: int) -> _Turns:
        is_turns = name in self.columns and _is_list(self.columns[name])
        return self.turns(name) if is_turns else self.one_turn(role, self.not_turns(name))

    def turns(self, name: str) -> _Turns:
        lists = self.column(name)
        if not (_is_list(lists) and pa.types.is_struct(lists.type.value_type)):
            self.plain[:] = False
            return self.one_turn(_USER, pa.nulls(self.size, pa.string()))
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        rows = numpy.repeat(numpy.arange(self.size), lengths)
        turns = lists.flatten()
        keys = dict(zip((key.name for key in turns.type), turns.flatten(), strict=True))
        absent = pa.nulls(len(turns))
        speakers, contents = (
            _as_text(keys.pop(min(spellings, key=lambda key: keys.get(key, absent).null_count), absent))
            for spellings in (("role", "from"), ("content", "value"))
        )
        known = pc.index_in(pc.ascii_lower(speakers), pa.array(_SPEAKERS)).fill_null(-1).to_numpy()
        roles = _ROLE_OF_SPEAKER[known]
        may_be_empty = (roles == _SYSTEM) | (roles == _TOOL)
        sound = (known >= 0) & (_filled(contents) | may_be_empty & _mask(contents.is_valid()))
        for key, values in keys.items():
            harmless = _mask(values.is_null())
            if key == "weight" and values.type in (pa.int64(), pa.float64()):
                harmless |= _mask(pc.equal(values, 1))
                harmless |= _mask(pc.equal(values, 0)) & (roles != _ASSISTANT) & self.ignores_weights
            sound &= harmless
        self.plain &= lengths > 0
        self.plain[rows[~sound]] = False
        return _Turns(rows, roles, contents)

    def question(self) -> _Turns:
        instruction = self.required("instruction")
        more = self.text("input")
        self.absent("history")
        if (has_more := _filled(more)).any():
            instruction = pc.if_else(has_more, pc.binary_join_element_wise(instruction, more, "\n\n"), instruction)
        return self.one_turn(_USER, instruction)

    def with_system(self, turns: _Turns) -> _Turns:
        if "system" not in self.columns:
            return turns
        has_system = _filled(system := self.text("system"))
        self.plain &= ~(has_system & self.has(turns, _SYSTEM))
        given = numpy.flatnonzero(has_system)
        order = numpy.argsort(rows := numpy.append(given, turns.rows), kind="stable")
        roles = numpy.append(numpy.full(len(given), _SYSTEM), turns.roles)
        return _Turns(rows[order], roles[order], pa.concat_arrays([system.take(given), turns.contents]).take(order))

    def has(self, turns: _Turns, role: int) -> numpy.ndarray:
        return numpy.bincount(turns.rows[turns.roles == role], minlength=self.size) > 0

    def as_lists(self, turns: _Turns) -> pa.Array:
        starts = numpy.append(0, numpy.bincount(turns.rows, minlength=self.size).cumsum()).astype(numpy.int32)
        values = pa.StructArray.from_arrays(
            [pa.array(_ROLE_NAMES).take(turns.roles), turns.contents], ["role", "content"]
        )
        return pa.ListArray.from_arrays(starts, values)


def convert_table(parsed: Parsed, shape: Shape, ignores_weights: bool, watched: tuple[str, ...]) -> Parsed:
    """Returns the table's plain rows in trl's spelling.

    ``ignores_weights`` is for weights on other turns than answers, once they have been warned of. A row with a
    value in a ``watched`` column is not plain.
    """
    read = _Reader(parsed.table, ignores_weights)
    read.absent(*watched)
    if shape.name == "text":
        columns = [read.required(shape.reads[0])]
    elif not shape.chat:
        read.absent("system", "tools")
        columns = [read.not_turns("prompt"), read.required("completion")]
    else:
        read.absent("tools", "chat_template_kwargs")
        if shape.name == "Alpaca":
            sides = [read.question(), read.one_turn(_ASSISTANT, read.required("output"))]
        elif shape.name == "prompt/completion":
            sides = [read.side("prompt", _USER), read.side("completion", _ASSISTANT)]
        else:
            sides = [read.turns(shape.reads[0])]
        read.plain &= read.has(sides[-1], _ASSISTANT)
        columns = [read.as_lists(turns) for turns in (read.with_system(sides[0]), *sides[1:])]
    table = pa.table(columns, list(shape.writes))
    return Parsed(table if read.plain.all() else table.filter(read.plain), parsed.indices[read.plain])
