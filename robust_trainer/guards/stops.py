"""The guard that ends a run for a finding which was made in mid-run."""

from ..session import Session
from ..step.runner import Skip, StepStats
from .base import Boundary, Guard


class Stops(Guard):
    """Stops all ranks after a step, if any of them has a finding that calls for it. The step is then saved."""

    name = "stops"
    serves = ("steps", "checkpoints")

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._is_due = False

    def flags(self) -> dict[str, bool]:
        return {"stop": bool(self.findings.stops)}

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        self._is_due = bool(stats.flags["stop"])

    def on_boundary_end(self, boundary: Boundary) -> None:
        # One process needn't wait for the next step's all-reduce.
        if self._is_due or (self.session.ranks.size == 1 and self.findings.stops):
            self.findings.enforce(self.session.ranks)

    def on_train_end(self) -> None:
        self.findings.enforce(self.session.ranks)
