"""The guard that says when an evaluation before step 1 measured something else than the later ones will."""

from ..session import Session
from .base import Guard

_CURES_OF_BATCHES = {"rows_leak", "padding_leaks"}


class Baseline(Guard):
    """Cures begin in ``train()``, so a script's ``evaluate()`` before it has had none."""

    name = "preflight"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._is_due = not session.cured
        self._uncured: set[str] = set()  # The cures that an evaluation has come before.
        if self._has_evaluated_at_step_0():
            self._uncured = {*_CURES_OF_BATCHES, *session.task.cures}

    def _has_evaluated_at_step_0(self) -> bool:
        first_rows = [row for row in self.trainer.state.log_history if not row.get("step")]
        return any(name.endswith("_loss") for row in first_rows for name in row)

    def on_step_end(self) -> None:
        self.leave(Guard.on_step_end)
        if not self._is_due:
            return
        self._is_due = False
        if self.trainer.state.global_step == 1 and self._has_evaluated_at_step_0():
            self._uncured |= _CURES_OF_BATCHES  # eval_on_start comes after preflight, and before the audit.
        if late := sorted(self._uncured.intersection(self.findings.cures or ())):
            message = (
                f"The evaluation before step 1 was made without the cure for {', '.join(late)}, so don't compare it "
                "with later ones. For a baseline that compares, remove that finding's cause."
            )
            self.events.once("uncured_baseline", message)
