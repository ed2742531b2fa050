"""Takes the text of training rows out of events and errors, for readers outside the machine.

Any message that passes on the words of a user's code may quote a row. So what is known not to is listed here, and
all else is withheld.
"""

import builtins
import re
from collections.abc import Mapping

from ..formats import EVENTS_FILE
from .secrets import MASK

_WITHHELD = f"The message may quote a row, so it is only in {EVENTS_FILE} on the machine that ran the job."
# Kinds of events whose messages are made of names, numbers, and the errors of storage and trackers.
_PLAIN_KINDS = frozenset(
    """
    started finished interrupted stall report already_finished fresh_start earlier_run resumed inexact_resume
    setting_changed saved save_failed doubtful_save background_save disk_space rotation superseded quarantined
    moved_aside edited best_loaded best_lost rollback fetched mirror_error mirror_recovered mirror_damaged not_mirrored
    step_skipped spike scaler out_of_memory state_repaired non_finite_evaluation value_replaced tracker_error
    tracker_recovered speed untested_stack unused_hook unused_override log_file ranks_changed
    """.split()  # noqa: SIM905
)
_PLAIN_ERRORS = {"CheckpointError", "ConfigError", "DivergedError", "Hang", "OutOfMemoryError"}
_PLAIN_ERRORS |= {name for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, OSError)}
_PASSED_ON_ERROR = re.compile(r"\(\w+: ")
_OF_THE_DEVICE = re.compile(r"(CUDA|HIP|NCCL|cuDNN)\b")
_FRAME = re.compile(r'^  File ".+", line \d+, in \S+\n(?:    .*\n)*', re.MULTILINE)


def without_row_texts(event: Mapping[str, object]) -> dict[str, object]:
    """A copy of the event that names rows only by their indices."""
    cleaned = with_indices_only(event)
    if _may_quote_a_row(event):
        cleaned["message"] = f"{event.get('finding') or event.get('kind')} at step {event.get('step')}. {_WITHHELD}"
    if "first_tokens" in event:
        cleaned["first_tokens"] = MASK
    if isinstance(summary := event.get("summary"), Mapping):
        cleaned["summary"] = {**summary, "example": []}
    if isinstance(error := event.get("error"), Mapping):
        cleaned["error"] = error_without_row_texts(error)
    return cleaned


def _may_quote_a_row(event: Mapping[str, object]) -> bool:
    kind = str(event.get("kind"))
    if kind == "interrupted" and _PASSED_ON_ERROR.search(str(event.get("message"))):  # Of a callback in the last save.
        return True
    return bool(event.get("texts")) or "finding" in event or kind not in _PLAIN_KINDS


def with_indices_only(record: Mapping[str, object]) -> dict[str, object]:
    """A copy of an event or a shortage without the texts among its rows, which stand in where data has no indices."""
    cleaned = dict(record)
    for key in ("rows", "texts"):
        if isinstance(rows := record.get(key), list):
            cleaned[key] = [row for row in rows if isinstance(row, int)]
    return cleaned


def error_without_row_texts(error: Mapping[str, object]) -> dict[str, object]:
    """A copy of the error with its traceback's frames, and with its message only if that can't hold a row."""
    frames = "".join(_FRAME.findall(str(error.get("traceback", ""))))
    message = str(error.get("message", ""))
    is_written_in_the_code = message in frames
    is_plain = str(error.get("type")) in _PLAIN_ERRORS or _OF_THE_DEVICE.match(message) or is_written_in_the_code
    cleaned = {**error, "traceback": frames, "message": message if is_plain else _WITHHELD}
    if isinstance(shortage := error.get("shortage"), Mapping):
        cleaned["shortage"] = with_indices_only(shortage)
    return cleaned
