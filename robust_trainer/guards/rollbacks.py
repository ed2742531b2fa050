"""Takes a run that has diverged back to an earlier checkpoint if it may, and otherwise stops it."""

import time

from ..checkpoints import rollback
from ..engines import Feature
from ..errors import ConfigError
from ..formats import Part
from ..phase import Phase
from ..session import Session
from .base import Boundary, Guard
from .checkpoints import Checkpoints
from .steps import Steps, diverged


class Rollbacks(Guard):
    """Rolls back or stops a diverged run. Divergence shows in skipped steps, or in weights that were to be saved."""

    name = "steps"
    part = "rollbacks"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._used = 0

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
        budget = session.options.max_rollbacks
        steps = session.guard(Steps)
        checkpoints = session.guard(Checkpoints)
        why = (checkpoints and checkpoints.saver.take_refusal()) or (steps and steps.divergence())
        if not why:
            return
        if checkpoints:
            checkpoints.take_point(boundary)
            checkpoints.fill_point()
        if checkpoints and steps and self._used < budget:
            checkpoints.mark_boundary_pending()  # So that a resume from this step rolls back too.
            checkpoints.commit()
            checkpoints.saver.join()
            session.deliver()  # While the checkpoint that it may announce is still there.
            if (step := self._roll_back(checkpoints, steps.suspect_step, why)) is not None:
                checkpoints.saver.last_step = step
                checkpoints.saver.kept_step = step
                self._used += 1
                boundary.is_busy = True
                checkpoints.saver.save_now()
                return
            why += " There is no checkpoint to roll back to."
        elif budget:
            why += f" All {budget} rollbacks are spent."
        raise diverged(self.adapter, why)

    on_boundary_end = after_log_save_evaluate  # A save of our own may have found more.

    def _roll_back(self, checkpoints: Checkpoints, suspect_step: int, why: str) -> int | None:
        """Collective. Go back to before ``suspect_step``, or as far as possible. Returns the step, if there is one."""
        session = self.session
        ranks = session.ranks
        started = time.monotonic()
        now = self.trainer.state.global_step
        lineage = checkpoints.saver.lineage
        target = rollback.find_target(
            session.storage, ranks, checkpoints.examiner, checkpoints.chooser, lineage, suspect_step
        )
        if target is None:
            return None
        outer = session.phase
        session.phase = Phase.ROLLBACK  # After an error it stays, so that half-loaded weights aren't saved.
        parts = rollback.load(self.trainer, checkpoints.weight_loader, target, ranks.rank)
        for guard in session.guards:
            guard.on_rollback(parts)
        rollback.forget_later_best(self.trainer.state, ranks, target)
        checkpoints.give_up_after(target.step)
        rollback.quarantine_later(session.storage, ranks, self.events, target)
        session.status.write(last_checkpoint=target.path.name)
        session.phase = outer
        lost = now - target.step
        self.events.report(
            "rollback",
            f"The run diverged: {why} It is back at the weights of {target.path.name}, giving up {lost} steps, and "
            f"goes on with the next batch. That was rollback {self._used + 1} of {session.options.max_rollbacks}.",
            checkpoint=target.path.name,
            steps_lost=lost,
            seconds=time.monotonic() - started + lost * session.log_file.elapsed / now,
        )
        return target.step
