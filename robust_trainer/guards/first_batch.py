"""The base of the guards that try something out before step 1, once the model is ready and a real batch is at hand."""

from ..compat import versions
from ..compat.adapter import Batch
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import Call
from ..findings import UNCHECKED_PREFIX
from ..formats import Part
from ..preflight.result import CannotJudge
from ..session import Session
from ..step.isolation import CannotTry
from .base import Guard


class FirstBatchGuard(Guard):
    """Calls ``examine`` before a run's first pass, and at a resume only if the stack or the ranks have changed."""

    name = "preflight"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._is_due = True
        self._examined_on: Part | None = None

    def examine(self, inputs: Batch, count: object) -> None:
        """Collective. ``count`` is the step's number of labels, if upstream passes it."""
        raise NotImplementedError

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.TRAINING_STEP: self._micro_batch}

    def run_step(self, training_step: Original, call: Call) -> object:
        """Passes a micro-batch on, after the examination. By default it leaves the later ones alone."""
        self.adapter.detach(Hook.TRAINING_STEP, self._micro_batch)
        return call.to(training_step)

    def _micro_batch(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        call = Call("training_step", args, kwargs)
        if self._is_due:
            self._is_due = False
            self._examine_if_new(call)
        return self.run_step(training_step, call)

    def _examine_if_new(self, call: Call) -> None:
        ranks = self.session.ranks
        set_up = {**versions.stack_versions(), "ranks": ranks.size}
        if any(ranks.gather(set_up != self._examined_on)):
            self.examine(call.get("inputs"), call.get("num_items_in_batch"))
            self.session.tick()
            self.findings.enforce(ranks)
            self._examined_on = set_up

    def state_dict(self) -> Part:
        return {"examined_on": self._examined_on}

    def load_state_dict(self, saved: Part) -> None:
        self._examined_on = saved.get("examined_on")

    def leave_out(self, what: str, why: object) -> None:
        """Say in a note what was not tried."""
        is_accident = isinstance(why, Exception) and not isinstance(why, CannotTry | CannotJudge)
        reason = f"{type(why).__name__}: {str(why)[:300]}" if is_accident else str(why).rstrip(".")
        self.findings.add(UNCHECKED_PREFIX + what.replace(" ", "_"), f"The {self.part} left out the {what}: {reason}.")
