"""Turns every rank's findings into one verdict, and says it."""

import logging

from ..errors import PreflightError
from ..ranks import Ranks, agreed
from ..record.events import Events
from .findings import Findings


def announce(findings: Findings, ranks: Ranks, events: Events, summary_level: int, own_error: Exception | None) -> None:
    """Raises on every rank if any rank found a reason to refuse."""
    everyone = ranks.gather(findings.notes)
    notes = list(everyone[0])
    for others in everyone[1:]:
        known = {(note.name, note.level) for note in notes}
        notes += [note for note in others if (note.name, note.level) not in known]
    events.report("preflight", findings.text, summary_level, summary=findings.summary)
    for note in notes:
        if note.level != "error":
            level = logging.WARNING if note.level == "warning" else summary_level
            events.report("preflight_finding", note.message, level, finding=note.name)
    if own_error is not None:
        raise agreed(own_error)
    if refusals := [note.message for note in notes if note.level == "error"]:
        raise agreed(PreflightError(" ".join([*refusals, "If this is wrong, set disabled_guards=['preflight']."])))
