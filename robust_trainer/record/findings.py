"""The findings of one attempt: each is said once, recorded, and acted on as the table says."""

import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import PreflightError, agreed
from ..findings import Found, Policy, is_accepted, line_to_accept
from .events import Events

if TYPE_CHECKING:
    from ..ranks import Ranks

_LEVELS = {
    Policy.NOTE: logging.INFO,
    Policy.CURE: logging.INFO,
    Policy.WARN: logging.WARNING,
    Policy.STOP: logging.ERROR,
}


class Findings:
    """What this attempt has found. A finding that ``accept_findings`` names becomes a note."""

    def __init__(self, events: Events, accepted: Sequence[str]) -> None:
        self._events = events
        self._accepted = accepted
        self._lock = threading.RLock()
        self.found: list[Found] = []

    def add(self, name: str, message: str, *, certain: bool = True) -> None:
        """Report a finding, unless this attempt already has. Any rank or thread may call it, and it never raises."""
        with self._lock:
            if all(earlier.name != name for earlier in self.found):
                self.extend([Found.of(name, message, certain=certain)])

    def extend(self, cases: Iterable[Found], quiet_notes: bool = False) -> None:
        """Report each of these. A resumed run has shown its notes before, and so keeps them out of the log."""
        with self._lock:
            for case in cases:
                accepted = is_accepted(case.name, self._accepted)
                self._record(replace(case, policy=Policy.NOTE) if accepted else case, accepted, quiet_notes)

    def _record(self, case: Found, accepted: bool, quiet_notes: bool) -> None:
        self.found.append(case)
        details = {"finding": case.name, **({"accepted": True} if accepted else {})}
        self._events.keep(case.event, case.message, _LEVELS[case.policy], details)
        # A stop is said by its error.
        is_quiet = case.policy is Policy.STOP or (case.policy is Policy.NOTE and quiet_notes)
        label = f"{case.name}, accepted" if accepted else case.name
        self._events.say(f"{case.message} [{label}]", logging.DEBUG if is_quiet else _LEVELS[case.policy])

    def enforce(self, ranks: "Ranks") -> None:
        """Collective. Takes in what only other ranks have found, and stops all of them if any has found a stop."""
        for theirs in ranks.gather(list(self.found)):
            known = {(case.name, case.policy) for case in self.found}
            self.extend([case for case in theirs if (case.name, case.policy) not in known], quiet_notes=True)
        if stops := [case for case in self.found if case.policy is Policy.STOP]:
            line = line_to_accept([*self._accepted, *(case.name for case in stops)])
            reasons = " ".join(case.message for case in stops)
            raise agreed(PreflightError(f"{reasons} If this is intended, set {line}."))
