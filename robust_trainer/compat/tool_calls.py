"""Gives a chat template the turns and tools that were meant, however the dataset stores them."""

import contextlib
import copy
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import datasets

from . import chats
from .answers_only import TURN_COLUMNS
from .chats import Row

_PROBED_ARGUMENTS = {"city": "Oslo"}


@dataclass(frozen=True)
class CallCare:
    """Drops the keys that Arrow padded with nulls, and gives each call's arguments the type that the template reads."""

    turn_feature: Any = None  # How one turn is stored, if that is known.
    tool_feature: Any = None
    argument_type: type | None = None  # None if the template takes both text and objects, or neither.

    @classmethod
    def of(cls, dataset: Any, processor: Any) -> "CallCare":
        features = getattr(dataset, "features", None) or {}
        # A prompt and its completion each have only their own keys.
        turn_features = [_item_of(features[name]) for name in TURN_COLUMNS if name in features]
        structs = [feature for feature in turn_features if isinstance(feature, dict)]
        turn_feature = {name: field for struct in structs for name, field in struct.items()} or None
        return cls(turn_feature, _item_of(features.get("tools")), _argument_type(processor))

    def turns(self, turns: list[Row]) -> list[Row]:
        return [self._turn(turn) for turn in turns]

    def tools(self, tools: Any) -> Any:
        if isinstance(tools, str):
            return json.loads(tools) if tools.strip() else None
        return tools and [_without_padding(tool, self.tool_feature) for tool in tools]

    def _turn(self, turn: Row) -> Row:
        turn = _without_padding(turn, self.turn_feature)
        if not turn.get("tool_calls"):
            return turn
        calls = [self._call(call) for call in turn["tool_calls"]]
        return {**turn, "content": turn.get("content") or "", "tool_calls": calls}

    def _call(self, call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if isinstance(call.get("function"), dict):
            return {**call, "function": self._call(call["function"])}
        arguments = call.get("arguments")
        if self.argument_type is str and isinstance(arguments, dict):
            return {**call, "arguments": json.dumps(arguments, ensure_ascii=False)}
        if self.argument_type is dict and isinstance(arguments, str):
            with contextlib.suppress(ValueError):  # A call may take plain text, such as code.
                parsed = json.loads(arguments or "{}")
                return {**call, "arguments": parsed} if isinstance(parsed, dict) else call
        return call


def may_need_care(dataset: Any) -> bool:
    """Whether a dataset has tools, or turns with more than a role and a content. A stream may not know."""
    if not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        return False
    if dataset.features is None:
        return True
    turns = [_item_of(dataset.features[name]) for name in TURN_COLUMNS if name in dataset.features]
    is_plain = all(turn is None or (isinstance(turn, dict) and len(turn) <= 2) for turn in turns)
    return "tools" in dataset.features or not is_plain


def with_care(processor: Any, care: CallCare) -> Any:
    """A stand-in for a tokenizer or a processor, whose chat template gets mended turns and tools."""
    careful = copy.copy(processor)
    vars(careful)["apply_chat_template"] = functools.partial(_apply_with_care, processor.apply_chat_template, care)
    return careful


def _apply_with_care(apply: Callable[..., object], care: CallCare, conversation: Any, *args: Any, **named: Any) -> Any:
    is_batch = bool(conversation) and isinstance(conversation[0], list)
    mended = [care.turns(turns) for turns in conversation] if is_batch else care.turns(conversation)
    if named.get("tools"):
        named["tools"] = care.tools(named["tools"])
    return apply(mended, *args, **named)


def _item_of(feature: Any) -> Any:
    """The feature of a list's items, or None if it is no list."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def _without_padding(value: Any, feature: Any) -> Any:
    """Only a struct is padded. A null inside JSON text was written there."""
    if isinstance(value, list):
        return [_without_padding(item, _item_of(feature)) for item in value]
    if not (isinstance(value, dict) and isinstance(feature, dict)):
        return value
    return {name: _without_padding(item, feature.get(name)) for name, item in value.items() if item is not None}


def probed_call(arguments: object = _PROBED_ARGUMENTS) -> Row:
    """An answer that calls a tool. Some templates insist on an id of nine characters."""
    call = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _argument_type(processor: Any) -> type | None:
    """Tries a call both ways. A template that has only the wrong one fails, or escapes it, or prints Python's."""

    def rendered(arguments: object) -> str | None:
        with contextlib.suppress(Exception):  # A template can raise any of Python's errors.
            return chats.render(processor, [{"role": "user", "content": "?"}, probed_call(arguments)], {})
        return None

    as_text = json.dumps(_PROBED_ARGUMENTS)
    from_text = rendered(as_text)
    from_object = rendered(_PROBED_ARGUMENTS)
    if from_object is None or str(_PROBED_ARGUMENTS) in from_object:
        return str if as_text in (from_text or "") else None
    return None if "".join(from_object.split()) == "".join((from_text or "").split()) else dict
