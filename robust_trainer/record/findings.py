"""The findings of one attempt: each is said once, recorded, and acted on as the table says."""

import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import PreflightError, agreed
from ..findings import FINDINGS, Found, Policy, Reach, is_accepted, line_to_accept, row_of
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
    """What this attempt has found, and which cures and stops apply to its run.

    A finding that ``accept_findings`` names becomes a note.
    """

    def __init__(self, events: Events, accepted: Sequence[str]) -> None:
        self._events = events
        self._accepted = accepted
        self._lock = threading.RLock()
        self._is_resumed = False
        self._cures: list[str] | None = []
        self._reopened: set[str] = set()
        self._decided: dict[str, bool] = {}
        self._said: set[tuple[str, bool]] = set()
        self.found: list[Found] = []

    def resume(self, cures: Sequence[str] | None) -> None:
        """Go on with a run whose checkpoint records these cures. None is a run that stock or release 0.1 began."""
        self._is_resumed = True
        self._cures = None if cures is None else list(cures)

    @property
    def cures(self) -> list[str] | None:
        """The cures of this run so far, as a checkpoint records them."""
        if self._cures is None:
            return None
        return [name for name in self._cures if not is_accepted(name, self._accepted)]

    def reopen(self, name: str) -> None:
        """Let a cure begin in mid-run, because a change at this resume may have brought its fault about."""
        self._reopened.add(name)

    def may_cure(self, name: str) -> bool:
        """Whether this run gets a cure: the user has not accepted the finding, and the run didn't begin without it."""
        if is_accepted(name, self._accepted):
            return False
        reach = FINDINGS[name].reach
        if reach is Reach.EVERY_RUN or not self._is_resumed:
            return True
        return self._cures is not None and (reach is Reach.NEW_RUNS or name in {*self._cures, *self._reopened})

    def cure(self, name: str, message: str) -> bool:
        """Report a finding that has a cure, unless this attempt already has. Returns whether to apply the cure.

        Every rank gets the same answer. A finding that only some ranks make has to be shared before this is asked.
        """
        with self._lock:
            if name not in self._decided:
                self._decided[name] = self.may_cure(name)
                if self._decided[name]:
                    self._report_cure(name, message)
                else:
                    self.extend([Found.of(name, message)])
            return self._decided[name]

    def keep_cure(self, name: str) -> None:
        """Record a cure that every new run gets, whether it needs it or not, so that a resume applies it too."""
        if self._cures is not None and name not in self._cures:
            self._cures.append(name)

    def _report_cure(self, name: str, message: str) -> None:
        self.keep_cure(name)
        way_out = f"To leave it as it was, set {line_to_accept([*self._accepted, name])}."
        case = Found.of(name, f"{message} Cured: {FINDINGS[name].cure} {way_out}")
        self._record(case, {"cured": True})

    def add(self, name: str, message: str, *, certain: bool = True) -> None:
        """Report a finding, unless this attempt already has. Any rank or thread may call it, and it never raises.

        A stop takes effect at the next ``enforce``. So does a finding whose cure can't be applied.
        """
        with self._lock:
            if (name, True) not in self._said and (name, certain) not in self._said:
                self._said.add((name, certain))
                self.extend([Found.of(name, message, certain=certain)])

    def extend(self, cases: Iterable[Found], quiet_notes: bool = False) -> None:
        """Report each of these. A resumed run has shown its notes before, and so keeps them out of the log."""
        with self._lock:
            for case in cases:
                if is_accepted(case.name, self._accepted):
                    self._record(replace(case, policy=Policy.NOTE), {"accepted": True}, quiet_notes)
                else:
                    self._record(self._for_this_run(case), {}, quiet_notes)

    def would_stop(self, case: Found) -> bool:
        return not is_accepted(case.name, self._accepted) and self._for_this_run(case).policy is Policy.STOP

    def _for_this_run(self, case: Found) -> Found:
        """A run goes on as it began, and is told what a fresh start would do. What is left uncured is a stop."""
        row = row_of(case.name)
        if row is None or not case.acts:
            return case
        if case.policy is Policy.CURE and case.name in FINDINGS and not self.may_cure(case.name):
            outlook = f"This run goes on as it began. A fresh start would cure it, or stop: {row.cure}"
        elif self._cures is None and row.reach is not Reach.EVERY_RUN:
            outlook = "This run goes on as it began. A fresh start would stop for it."
        else:
            return replace(case, policy=Policy.STOP)
        return replace(case, policy=Policy.WARN, message=f"{case.message} {outlook}")

    def _record(self, case: Found, marks: dict[str, bool], quiet_notes: bool = False) -> None:
        self.found.append(case)
        self._events.keep(case.event, case.message, _LEVELS[case.policy], {"finding": case.name, **marks})
        # A stop is said by its error.
        is_quiet = case.policy is Policy.STOP or (case.policy is Policy.NOTE and quiet_notes)
        label = ", ".join([case.name, *marks])
        self._events.say(f"{case.message} [{label}]", logging.DEBUG if is_quiet else _LEVELS[case.policy])

    @property
    def stops(self) -> list[Found]:
        return [case for case in self.found if case.policy is Policy.STOP]

    def enforce(self, ranks: "Ranks") -> None:
        """Collective. Takes in what only other ranks have found, and stops all of them if any has found a stop."""
        for theirs in ranks.gather(list(self.found)):
            known = {(case.name, case.policy) for case in self.found}
            for case in theirs:
                if (case.name, case.policy) not in known:
                    self._record(case, {}, quiet_notes=True)
        if stops := self.stops:
            row = row_of(stops[0].name)
            error = row.error if row else PreflightError
            line = line_to_accept([*self._accepted, *(case.name for case in stops)])
            reasons = " ".join(case.message for case in stops)
            raise agreed(error(f"{reasons} If this is intended, set {line}."))
