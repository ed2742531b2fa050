"""Finds a file's shape (text, messages, Alpaca and so on), and converts each row to trl's spelling of it."""

import datetime
import decimal
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar, cast

from .reprs import parse_cell
from .rows import MAX_BAD_PERCENT, BadFile, BadRow, Fields, Row, WrittenFloat, column_name, to_json

Example = Mapping[str, str | Fields | list[Fields]]  # A row in trl's spelling.
_Nested = TypeVar("_Nested", list[object], Fields)

_NEEDS = {
    "messages": ("messages",),
    "ShareGPT": ("conversations",),
    "prompt/completion": ("prompt", "completion"),
    "Alpaca": ("instruction", "output"),
    "text": ("text",),
}
_CHAT_COLUMNS = ("system", "tools", "chat_template_kwargs")
COLUMNS = (*(name for names in _NEEDS.values() for name in names), "input", "history", *_CHAT_COLUMNS)
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
}
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:)""", re.DOTALL)
WRITTEN_TURNS_START = r"^[^!-~]*\[[^!-~]*\{"  # For pyarrow, whose \s is narrower: all that the above may match.
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "reasoning_text", "thinking")
_REASONING_KEYS = ("reasoning_content", "thinking")  # Most templates read the first, and gpt-oss's the second.
_IMAGE_PARTS = ("image", "image_url", "input_image")
_WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
VOTING_ROWS = 1000


class NoShape(BadFile):
    """Raised when a file's columns fit no shape, or two."""


class NoRows(BadFile):
    """Raised when a file is empty, as one shard among many may be."""


class OtherKind(BadRow):
    """Raised for a row that is sound, but can't be stored with the file's others."""


class NotText(OtherKind):
    """Raised for a row that is meant for a model that sees or hears."""


@dataclass(frozen=True)
class Shape:
    """The layout of a file's examples: which columns hold them, and whether they are conversations."""

    name: str
    chat: bool
    text_column: str | None = None  # Where the text is, if the user has named a column.

    def __str__(self) -> str:
        return f"{self.name} as conversations" if self.name == "prompt/completion" and self.chat else self.name

    @property
    def reads(self) -> tuple[str, ...]:
        if self.text_column:
            return (self.text_column,)
        alpaca = ("input", "history") if self.name == "Alpaca" else ()
        return (*_NEEDS[self.name], *alpaca, *(_CHAT_COLUMNS if self.chat else ()))

    @property
    def writes(self) -> tuple[str, ...]:
        if self.name in ("messages", "ShareGPT"):
            return ("messages",)
        return ("text",) if self.name == "text" else ("prompt", "completion")


def known_columns(text_column: str | None) -> tuple[str, ...]:
    """The columns that a shape may read."""
    return (text_column,) if text_column else COLUMNS


def shapes_in(names: Iterable[str], text_column: str | None) -> list[str]:
    """The shapes that these columns fit. With a named column of text, only that one counts."""
    present = set(names)
    if text_column:
        return ["text"] if text_column in present else []
    found = [shape for shape, needs in _NEEDS.items() if present.issuperset(needs)]
    # Beside a richer shape, `text` is usually that shape rendered for some other model.
    return [shape for shape in found if shape != "text"] or found


def no_shape(names: Iterable[str], text_column: str | None) -> BadFile:
    found = ", ".join(repr(name[:40]) for name in islice(names, 12))
    if not found:
        return NoRows("it has no rows. Export it again.")
    if text_column:
        return NoShape(f"it has no column {text_column!r}, only {found}. Set dataset_text_field to one of those.")
    known = "; ".join(" and ".join(needs) for needs in _NEEDS.values())
    return NoShape(
        f"its columns ({found}) fit no known shape. Name them, in a header row or as the keys of top-level "
        f"objects, as one of: {known}."
    )


def named_fields(row: Row, text_column: str | None = None) -> Fields:
    if isinstance(row.fields, BadRow):
        raise row.fields
    fields: Fields = {}
    for written, value in row.fields.items():
        name = column_name(written)
        if name in fields and name in known_columns(text_column):
            raise BadRow(f"two keys are named {name!r}")
        fields[name] = value
    return fields


def find_shape(rows: Iterable[Row], warnings: list[str], text_column: str | None = None) -> Shape:
    """Finds the shape by a vote of the first rows, so that one odd row is set aside instead of all the others."""
    votes: Counter[tuple[str, ...]] = Counter()
    names: list[str] = []
    chats: list[int] = []
    unreadable = None
    for row in islice(rows, VOTING_ROWS):
        try:
            fields = named_fields(row, text_column)
        except BadRow as problem:
            reason = f"{problem}. It starts {row.text[:40]!r}, and no row after it can be read. Mend or remove it."
            unreadable = unreadable or BadFile(reason, row.line)
            continue
        names = names or list(fields)
        filled = shapes_in((name for name, value in fields.items() if not is_blank(value)), text_column)
        # A `text` column must not stand in for answers that are missing.
        found = shapes_in(fields, text_column) if filled in ([], ["text"]) else filled
        if found:
            votes[tuple(found)] += 1
            if _is_chat(fields):
                chats.append(row.line)
    if not votes:
        raise unreadable if unreadable and not names else no_shape(names, text_column)
    winners = votes.most_common(1)[0][0]
    if len(winners) > 1:
        both = " and ".join(f"{name} ({', '.join(_NEEDS[name])})" for name in winners)
        raise NoShape(f"it is ambiguous: its columns fit {both}. Rename or remove the ones not to train on.")
    if winners[0] != "prompt/completion":
        return Shape(winners[0], winners[0] != "text", text_column)
    chat = len(chats) * 100 > votes.total() * MAX_BAD_PERCENT  # Fewer are likelier a mistake, and are refused.
    if chat and 2 * len(chats) <= votes.total():
        warnings.append(
            f"{len(chats):,} of the first {votes.total():,} rows have 'system', 'tools' or turns (line {chats[0]}), so "
            "all rows became conversations, which get the chat template. To train on plain strings, remove those."
        )
    return Shape(winners[0], chat)


def _is_chat(fields: Fields) -> bool:
    return _is_turns(fields.get("prompt")) or not (is_blank(fields.get("system")) and is_blank(fields.get("tools")))


def _is_turns(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], dict) or _is_turns(f"[{value[0]}"))
    return isinstance(value, str) and bool(_WRITTEN_TURNS.match(value))


def convert(fields: Fields, shape: Shape) -> Example:
    if shape.name == "text":
        return {"text": _required(fields, shape.reads[0])}
    if not shape.chat:
        if _is_chat(fields):
            raise OtherKind(
                "the row is a conversation ('system', 'tools' or turns), and the file's first rows are plain strings"
            )
        return {"prompt": _required(fields, "prompt"), "completion": _required(fields, "completion")}
    if shape.name == "Alpaca":
        row = {"prompt": _alpaca_prompt(fields), "completion": [_turn("assistant", _required(fields, "output"))]}
    elif shape.name == "prompt/completion":
        row = {"prompt": _side(fields, "prompt", "user"), "completion": _side(fields, "completion", "assistant")}
    else:
        row = {"messages": _turns(fields, _NEEDS[shape.name][0])}
    if not any(turn["role"] == "assistant" for turn in row[shape.writes[-1]]):
        roles = sorted({str(turn["role"]) for turn in row[shape.writes[-1]]})
        raise BadRow(f"there is no assistant turn to learn from, only {roles}")
    opening = row[shape.writes[0]]
    if (system := _text(fields.get("system"), "'system'")).strip():
        if opening[0]["role"] != "system":
            opening.insert(0, _turn("system", system))
        elif opening[0]["content"] != system:
            raise BadRow("'system' and the conversation's own system turn differ")
    extras: Example = {
        "tools": [_as_function(tool, "a tool") for tool in nested(fields.get("tools"), "'tools'", list)],
        "chat_template_kwargs": nested(fields.get("chat_template_kwargs"), "'chat_template_kwargs'", dict),
    }
    return {**row, **{name: value for name, value in extras.items() if value}}


def unusual_roles(row: Example, shape: Shape) -> set[str]:
    return {str(turn["role"]) for name in shape.writes for turn in cast(list[Fields], row[name])} - set(ROLES)


def is_blank(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _text(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.spelling
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    raise BadRow(f"{what} is a {type(value).__name__}, not text")


def _required(fields: Fields, name: str) -> str:
    text = _text(fields.get(name), repr(name))
    if not text.strip():
        raise BadRow(f"{name!r} is {'empty' if name in fields else 'missing'}")
    return text


def nested(value: object, what: str, kind: type[_Nested]) -> _Nested:
    """A list or an object, given as such or as JSON text, as it must be in a table's cell."""
    if isinstance(value, str) and value.strip():
        value = parse_cell(value, what)
    if is_blank(value):
        return kind()
    if kind is list and isinstance(value, dict):
        value = [value]
    if not isinstance(value, kind):
        raise BadRow(f"{what} is not {'a list' if kind is list else 'an object'}")
    return value


def _turn(role: str, content: object) -> Fields:
    return {"role": role, "content": content}


def _alpaca_prompt(fields: Fields) -> list[Fields]:
    turns = []
    for pair in nested(fields.get("history"), "'history'", list):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow("'history' is not a list of [question, answer] pairs")
        turns += [_message(_turn("user", pair[0])), _message(_turn("assistant", pair[1]))]
    parts = [_text(fields.get(name), repr(name)) for name in ("instruction", "input")]
    question = "\n\n".join(part for part in parts if part.strip())
    if "instruction" not in fields or not question:
        _required(fields, "instruction")
    return [*turns, _turn("user", question)]


def _side(fields: Fields, name: str, role: str) -> list[Fields]:
    return _turns(fields, name) if _is_turns(fields.get(name)) else [_turn(role, _required(fields, name))]


def _turns(fields: Fields, name: str) -> list[Fields]:
    turns = [_message(turn) for turn in nested(fields.get(name), repr(name), list)]
    if not turns:
        raise BadRow(f"{name!r} is {'empty' if name in fields else 'missing'}")
    return turns


def _message(written: object) -> Fields:
    rest = {}
    for key, value in nested(written, "a turn", dict).items():
        if value is not None:
            name = column_name(key)
            rest[name if name in ("role", "from", "content", "value", "weight") else key] = value
    speaker = rest.pop("role" if "role" in rest else "from", None)
    if not isinstance(speaker, str) or not speaker.strip():
        raise BadRow("a turn has no 'role' or 'from'")
    content = rest.pop("content" if "content" in rest else "value", None)
    if "weight" in rest:
        if (weight := _WEIGHTS.get(str(rest["weight"]).lower())) is None:
            raise BadRow(f"a turn's 'weight' is {str(rest['weight'])[:40]!r}, and only 0 and 1 can be honoured")
        rest["weight"] = weight
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if column_name(speaker) == "function_call" and not calls:
        calls = content
        content = ""
    role = ROLES.get(column_name(speaker), speaker)
    if role == "assistant" and _is_parts(content):
        content, reasoning = _without_reasoning(cast(list[Fields], content))
        rest |= dict.fromkeys(_REASONING_KEYS, reasoning) if reasoning.strip() else {}
    message = {**_turn(role, _content(content, role)), **rest}
    if calls := nested(calls, "a tool call", list):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    elif content is None or (role in ("user", "assistant") and is_blank(message["content"])):
        raise BadRow(f"a turn of {role!r} is empty")
    return message


def _is_parts(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(part, dict) and "type" in part for part in value)


def _held_by(part: Fields, *keys: str) -> object:
    """What a part holds. Files keep that under one of these keys, under the part's type, or under ``value``."""
    return next((part[key] for key in (*keys, str(part["type"]), "value") if part.get(key) is not None), None)


def _without_reasoning(parts: list[Fields]) -> tuple[list[Fields] | str, str]:
    """An answer's other parts, and its reasoning."""
    thoughts = [_held_by(part, "text", "content", "summary") for part in parts if part["type"] in _REASONING_PARTS]
    others = [part for part in parts if part["type"] not in _REASONING_PARTS]
    return others or "", "".join(map(_reasoning_text, thoughts))


def _reasoning_text(thought: object) -> str:
    if _is_parts(thought):
        return "".join(_reasoning_text(_held_by(part, "text")) for part in cast(list[Fields], thought))
    return _text(thought or None, "the reasoning of a turn")


def _is_text_part(part: Fields) -> bool:
    return part["type"] in _TEXT_PARTS and ("text" in part or "value" in part)


def _part(written: Fields) -> Fields:
    if _is_text_part(written):
        return {"type": "text", "text": _text(_held_by(written, "text"), "a part of a turn")}
    return {"type": "image", "image": _held_by(written, "image_url", "path", "url")}


def _content(value: object, role: str) -> str | list[Fields]:
    """One string, unless a question shows images."""
    if _is_parts(value):
        parts = cast(list[Fields], value)
        others = [part["type"] for part in parts if not _is_text_part(part)]
        if not others:
            return "".join(str(_part(part)["text"]) for part in parts)
        if role == "user" and all(kind in _IMAGE_PARTS for kind in others):
            return [_part(part) for part in parts]
        if role != "tool":
            raise NotText(f"a turn of {role!r} has parts that are not text; load such rows with the datasets library")
    if role == "tool" and isinstance(value, dict | list):
        return to_json(value)
    return _text(value, f"a turn of {role!r}")


def _as_function(written: object, what: str) -> Fields:
    """Chat templates expect ``{"type": "function", "function": {"name": ...}}``; ShareGPT leaves the wrapper out."""
    entry = nested(written, what, dict)
    if "function" not in entry:
        entry = {"type": "function", "function": {key: value for key, value in entry.items() if key != "type"}}
    if not isinstance(entry["function"], dict) or not entry["function"].get("name"):
        raise BadRow(f"{what} has no function name")
    return entry


def _tool_call(written: object) -> Fields:
    call = _as_function(written, "a tool call")
    function = cast(Fields, call["function"])
    if "id" in function:
        call["id"] = function.pop("id")
    # Templates serialise the arguments themselves, so OpenAI's JSON text would be quoted twice.
    arguments = function.pop("arguments", None) or function.pop("parameters", None)
    function["arguments"] = nested(arguments, "a tool call's 'arguments'", dict)
    return call
