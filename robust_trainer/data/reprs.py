"""Parses a list or an object in a cell: JSON, or the repr of Python or numpy that pandas writes to CSV."""

import ast
import json
import re

from .rows import JSON_TOKEN, BadRow, parse_json, without_nulls

_TOKEN = re.compile(
    r"""(?P<text>'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*")"""
    r"""|,\s*dtype=[\w'<>]+|(?P<call>(?:array|np\.\w+)\()|[-+.\w]+|\S"""
)
_WORDS = {"None": "null", "nan": "null", "True": "true", "False": "false", "np.True_": "true", "np.False_": "false"}


def parse_cell(text: str, what: str) -> object:
    if "'" not in text or "'" not in JSON_TOKEN.sub("", text):
        return parse_json(text, what)
    try:
        translated, from_numpy = _as_json(text)
        value = parse_json(translated, what)
    except (BadRow, SyntaxError, ValueError, IndexError):
        raise BadRow(
            f"{what} is not valid JSON, nor a whole list as Python prints it; write it with json.dumps"
        ) from None
    return without_nulls(value) if from_numpy else value  # pandas has such arrays from Arrow, with its padding.


def _as_json(text: str) -> tuple[str, bool]:
    """Token by token: numpy prints no commas, so ``literal_eval`` of the whole would read ['a' 'b'] as ['ab']."""
    parts = []
    closers = []
    after_value = False
    from_numpy = False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token[0] == "," and token != ",":
            continue
        if after_value and token not in ",:)]}":
            parts.append(",")
            from_numpy = True
        after_value = not match["call"] and token not in ",:([{"
        if match["text"]:
            parts.append(json.dumps(ast.literal_eval(token) if "\\" in token else token[1:-1]))
        elif match["call"] or token == "(":
            from_numpy |= token == "array("
            parts.append("[" if token == "(" else "")
            closers.append("]" if token == "(" else "")
        elif token in ("'", '"'):
            raise ValueError("a quote is never closed")
        else:
            parts.append(closers.pop() if token == ")" else _WORDS.get(token, token))
    return "".join(parts), from_numpy
