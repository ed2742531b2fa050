"""The guard that runs the checks before step 1."""

import logging

from .. import preflight
from ..checkpoints import reloadable
from ..errors import PreflightError, agreed
from ..findings import UNCHECKED_PREFIX, Policy
from ..preflight.result import PreflightResult
from ..task import OWN_LOSS
from .base import Guard


class Preflight(Guard):
    """Runs the checks before step 1, cures what it can, and stops the run if a finding calls for it."""

    name = "preflight"

    def inactive_reason(self) -> str | None:
        if self.session.task.knows_loss:
            return None
        return f"the audit, the rehearsal of batches and the checks on labels are off, because {OWN_LOSS}"

    def before_train(self) -> None:
        session = self.session
        is_resumed = bool(session.start)  # Then the summary and the tips have been shown before.
        result = self._examine_and_cure()
        if session.task.checks:  # They are what fills the summary.
            self.events.say(result.text, logging.DEBUG if is_resumed else logging.INFO)
        self.events.keep("preflight", result.text, logging.INFO, {"summary": result.summary})
        self.findings.extend(result.found, quiet_notes=is_resumed)
        self._run_own_checks()
        self.findings.enforce(session.ranks)
        if session.options.enabled("checkpoints"):
            session.has_own_stops |= reloadable.stop_at(self.trainer, self.events, self.findings, result.turn_ends)

    def _examine_and_cure(self) -> PreflightResult:
        """Collective. Returns what is found once all that can be cured is."""
        session = self.session
        # A resume must not depend on finding them again, which the checks' child may fail to do.
        recorded = dict.fromkeys(self.findings.cures or (), "This run had that from its start.")
        self._cure(recorded | session.cured)
        result = preflight.examine(self.trainer, session.task.checks)
        curable = {case.name: case.message for case in result.found if case.policy is Policy.CURE}
        on_any_rank = {name: message for theirs in session.ranks.gather(curable) for name, message in theirs.items()}
        if self._cure({name: message for name, message in on_any_rank.items() if name not in session.cured}):
            result = preflight.examine(self.trainer, session.task.checks)
        return self._confirmed(result)

    def _confirmed(self, result: PreflightResult) -> PreflightResult:
        """No run is stopped on the child's word alone, as data code may need this very process."""
        if not any(map(self.findings.would_stop, result.from_child)):
            return result
        result = preflight.examine(self.trainer, self.session.task.checks, is_confirming=True)
        if not any(map(self.findings.would_stop, result.found)):
            message = (
                "Your data code gives other rows in a forked process, so preflight has read its sample in this one. "
                'If that code counts or uses up what it reads, set disabled_guards="preflight".'
            )
            result.add(f"{UNCHECKED_PREFIX}fork", message)
        return result

    def _cure(self, messages: dict[str, str]) -> bool:
        """Apply the cures of these findings, as far as the run may have them. Returns whether any has acted."""
        cured = self.session.cured
        before = len(cured)
        for name, cure in {**preflight.CURES, **self.session.task.cures}.items():
            if name in messages and self.findings.may_cure(name) and (name in cured or cure(self.trainer)):
                cured.setdefault(name, messages[name])
                self.findings.cure(name, cured[name])
        return len(cured) > before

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
