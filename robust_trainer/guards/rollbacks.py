"""A run that has diverged goes back to an earlier checkpoint if it may, and otherwise stops."""

from ..checkpoints import rollback
from ..engines import Feature
from ..errors import ConfigError
from ..formats import Part
from .base import Boundary, Guard
from .checkpoints import Checkpoints
from .steps import Steps, diverged


class Rollbacks(Guard):
    """Divergence shows in skipped steps, or in the weights that were to be saved."""

    name = "steps"
    part = "rollbacks"
    _used = 0

    def before_train(self) -> None:
        args = self.trainer.args
        options = self.session.options
        if not options.max_rollbacks:
            return
        if why := self.session.engine.why_not(Feature.ROLLBACK):
            raise ConfigError(f"{why}. Set it to 0 on this engine.")
        if args.save_only_model or (args.save_strategy == "no" and not options.save_every_minutes):
            raise ConfigError("max_rollbacks needs full checkpoints. Set save_steps, and leave save_only_model off.")

    def state_dict(self) -> Part:
        return {"used": self._used}

    def load_state_dict(self, saved: Part) -> None:
        self._used = saved.get("used", 0)

    def after_log_save_evaluate(self, boundary: Boundary) -> None:
        session = self.session
        budget = self.session.options.max_rollbacks
        steps = session.guard(Steps)
        checkpoints = session.guard(Checkpoints)
        why = (checkpoints and checkpoints.saver.take_refusal()) or (steps and steps.divergence())
        if not why:
            return
        if checkpoints:
            checkpoints.take_point(boundary)
        if checkpoints and steps and self._used < budget:
            checkpoints.owe_boundary()  # So that a resume from this step rolls back too.
            checkpoints.commit()
            checkpoints.saver.join()
            session.deliver()  # While the checkpoint that it may announce is still there.
            count = f"{self._used + 1} of {budget}"
            if (
                step := rollback.restore(session, checkpoints.saver.lineage, steps.suspect_step, why, count)
            ) is not None:
                checkpoints.saver.last_step = step
                checkpoints.saver.kept_step = step
                self._used = self._used + 1
                boundary.is_busy = True
                return checkpoints.saver.save_now()
            why += " There is no checkpoint to roll back to."
        elif budget:
            why += f" All {budget} rollbacks are spent."
        raise diverged(self.adapter, why)

    on_boundary_end = after_log_save_evaluate  # A save of our own may have found more.
