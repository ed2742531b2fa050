"""Makes the copies of the status and the events that leave the machine: without secrets and without training text."""

import functools
import json

from ..storage.files import strict_json
from .command_line import with_known_values
from .row_texts import error_without_row_texts, with_indices_only, without_row_texts
from .secrets import masked_values


@functools.lru_cache(maxsize=1 << 16)  # The whole file is sent again whenever it has grown.
def event_line(line: bytes) -> bytes:
    """One line of the event file, as it may leave. Nothing is left of a torn one."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return b""
    if not isinstance(event, dict):
        return b""
    return strict_json(masked_values(without_row_texts(event))).encode() + b"\n"


def status_file(content: bytes) -> bytes:
    """The content of the status file, as it may leave."""
    status = json.loads(content)
    if status.get("command"):
        status["command"] = with_known_values(status["command"], status.get("known_flags", []))
    if status.get("error"):
        status["error"] = error_without_row_texts(status["error"])
    if status.get("shortage"):
        status["shortage"] = with_indices_only(status["shortage"])
    return strict_json(status, indent=1).encode() + b"\n"
