"""Takes the text of training rows out of an event, for readers outside the machine."""

from collections.abc import Mapping

from ..formats import EVENTS_FILE
from .secrets import MASK


def without_row_texts(event: Mapping[str, object]) -> dict[str, object]:
    """A copy of the event that names rows only by their indices. Only an event that has ``texts`` quotes any."""
    cleaned = dict(event)
    if event.get("texts"):
        cleaned["message"] = f"{event['kind']} at step {event['step']}. The message quotes a row, so see {EVENTS_FILE}."
    for key in ("rows", "texts"):
        if isinstance(rows := event.get(key), list):
            cleaned[key] = [row for row in rows if isinstance(row, int)]
    if "first_tokens" in event:
        cleaned["first_tokens"] = MASK
    return cleaned
