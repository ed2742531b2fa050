"""Renders a conversation as today's trl would, on any release."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]  # A row or a batch, as the datasets library hands it over.
Mend = Callable[[list[Row]], list[Row]]  # Puts a conversation's turns right.


def chat_text(tokenizer: Any, row: Row, add_generation_prompt: bool = False, mend: Mend = list) -> str:
    if row.get("messages") is not None:
        messages = row["messages"]
    elif isinstance(row["prompt"], str):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    else:
        messages = row["prompt"] + row["completion"]
    tools = row.get("tools")
    tools = json.loads(tools) if tools and isinstance(tools, str) else _without_nulls(tools)
    variables = {**({"tools": tools} if tools else {}), **_without_nulls(row.get("chat_template_kwargs") or {})}
    return render(
        tokenizer, mend(_without_nulls(messages)), {"add_generation_prompt": add_generation_prompt, **variables}
    )


def render(tokenizer: Any, messages: list[Row], variables: Row) -> str:
    """The text that the chat template makes of these messages, given these variables."""
    kind: Any = type(tokenizer)
    if variables.keys() <= {"add_generation_prompt"} or _takes_variables(kind):
        return tokenizer.apply_chat_template(messages, tokenize=False, **variables)
    # transformers 4.38 has no way to hand a variable to the template.
    template = tokenizer._compile_jinja_template(tokenizer.chat_template or tokenizer.default_chat_template)
    return template.render({**tokenizer.special_tokens_map, **variables}, messages=messages)


def in_parts(turn: Row) -> Row:
    """The turn with its content as a list of parts, as the template of a processor wants it."""
    content = turn.get("content")
    return {**turn, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


@functools.cache
def _takes_variables(kind: Any) -> bool:
    is_recent = not hasattr(kind, "_compile_jinja_template")
    return is_recent or "tools" in inspect.signature(kind.apply_chat_template).parameters


def _without_nulls(value: Any) -> Any:
    """Drops the keys whose value is None.

    Arrow gives every message the keys of all the others, and templates test for a key's presence.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
