"""Takes the text of training rows out of an event, for readers outside the machine."""

import re
from collections.abc import Mapping

from .secrets import MASK

# A message quotes a row as Python writes a string, after one of these phrases.
_QUOTED_ROW = re.compile(r"""\b(begins|among them) (?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)""")


def without_row_texts(event: Mapping[str, object]) -> dict[str, object]:
    """A copy of the event that names rows only by their indices."""
    cleaned = {**event, "message": _QUOTED_ROW.sub(rf"\1 {MASK}", str(event.get("message", "")))}
    for key in ("rows", "texts"):
        if isinstance(rows := event.get(key), list):
            cleaned[key] = [row for row in rows if isinstance(row, int)]
    if "first_tokens" in event:
        cleaned["first_tokens"] = MASK
    return cleaned
