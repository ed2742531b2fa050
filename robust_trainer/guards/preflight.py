"""The guard that runs the checks before step 1."""

import logging

from .. import preflight
from ..checkpoints import reloadable
from ..errors import PreflightError, agreed
from .base import Guard


class Preflight(Guard):
    """Runs the checks before step 1, and stops the run if a finding calls for it."""

    name = "preflight"

    def before_train(self) -> None:
        session = self.session
        is_resumed = bool(session.start)  # Then the summary and the tips have been shown before.
        result = preflight.examine(self.trainer, session.task.checks)
        self.events.say(result.text, logging.DEBUG if is_resumed else logging.INFO)
        self.events.keep("preflight", result.text, logging.INFO, {"summary": result.summary})
        self.findings.extend(result.found, quiet_notes=is_resumed)
        self._run_own_checks()
        self.findings.enforce(session.ranks)
        if session.options.enabled("checkpoints"):
            session.has_own_stops |= reloadable.stop_at(self.trainer, self.events, self.findings, result.turn_ends)

    def _run_own_checks(self) -> None:
        """Collective. The error of a user's check comes out unchanged on its rank, and stops the others too."""
        error: Exception | None = None
        failure = None
        for check in self.session.own_checks:
            try:
                self.findings.extend(preflight.run_own(check, self.trainer))
            except Exception as raised:
                error = raised
                failure = f"Your preflight check {preflight.name_of(check)} raised {type(raised).__name__}: {raised}."
                break
        if failure := self.session.ranks.first(failure):
            raise agreed(PreflightError(failure) if error is None else error)
