"""Renders a conversation as today's trl would, for the releases that can't."""

import inspect
import json
from typing import Any

Row = dict[str, Any]  # A row or a batch, as the datasets library hands it over.


def chat_text(tokenizer: Any, row: Row, add_generation_prompt: bool = False) -> str:
    if row.get("messages") is not None:
        messages = row["messages"]
    elif isinstance(row["prompt"], str):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    else:
        messages = row["prompt"] + row["completion"]
    messages = _without_nulls(messages)
    tools = row.get("tools")
    tools = json.loads(tools) if tools and isinstance(tools, str) else _without_nulls(tools)
    variables = {**({"tools": tools} if tools else {}), **_without_nulls(row.get("chat_template_kwargs") or {})}
    prompting = {"add_generation_prompt": variables.pop("add_generation_prompt", add_generation_prompt)}
    if not variables or "tools" in inspect.signature(tokenizer.apply_chat_template).parameters:
        return tokenizer.apply_chat_template(messages, tokenize=False, **prompting, **variables)
    # transformers 4.38 has no way to hand a variable to the template.
    template = tokenizer._compile_jinja_template(tokenizer.chat_template or tokenizer.default_chat_template)
    return template.render({**tokenizer.special_tokens_map, **variables}, messages=messages, **prompting)


def _without_nulls(value: Any) -> Any:
    """Drops the keys whose value is None.

    Arrow gives every message the keys of all the others, and templates test for a key's presence.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
