"""The ways in which ``train()`` ends: finished, interrupted or failed, and what can still be saved."""

import logging
import time

from transformers.trainer_utils import TrainOutput

from .checkpoints import verify
from .checkpoints.resume_point import has_stopped_early
from .compat.hooks import Hook
from .engines import Feature
from .errors import is_agreed
from .guards.checkpoints import Checkpoints
from .guards.losses import Losses
from .guards.signals import Signals, StopRequested
from .phase import Phase
from .record.status import describe_error
from .session import Session

_ROLL_CALL_SECONDS = 3.0
_UNDER_WAY = {Phase.UPDATE: "the update was under way", Phase.ROLLBACK: "a rollback was under way"}


class Ending:
    """Records how one ``train()`` has ended, and after a failure or a signal saves what can be saved."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._trainer = session.trainer
        self._ranks = session.ranks
        self._events = session.events
        self._checkpoints = session.guard(Checkpoints)
        self.signals = session.guard(Signals) or Signals(session)  # One that isn't held receives nothing.

    def finished(self, output: TrainOutput, stop_was_asked: bool) -> TrainOutput:
        for guard in self._session.guards:
            guard.before_exit(bool(self.signals.received))
        self.signals.agree()  # A signal after the last step still ends the program, though it costs the run nothing.
        state = self._trainer.state
        losses = self._session.guard(Losses)
        status = self._session.status
        is_short = state.global_step < state.max_steps
        if is_short and stop_was_asked and not has_stopped_early(self._trainer):
            message = (
                f"A callback stopped the run at step {state.global_step} of {state.max_steps}. Run again to go on."
            )
            self._events.report("interrupted", message, logging.INFO, signal=None)
            status.write(state="interrupted", stopped_early=True)
        else:
            self._events.report("finished", f"The run finished at step {state.global_step}.", logging.INFO)
            status.write(state="finished", stopped_early=is_short)
        return output._replace(training_loss=losses.mean(output.training_loss)) if losses else output

    def early(self, error: BaseException) -> None:
        session = self._session
        ranks = self._ranks
        signals = self.signals
        failed_in = session.phase
        session.phase = Phase.ENDING
        together = is_agreed(error)
        cause = describe_error(error, ranks.rank)
        if signals.received and ranks.size == 1 and not signals.impatient and "DataLoader worker" in str(error):
            signals.agreed = signals.received  # The same signal killed the loader's workers.
        elif not isinstance(error, StopRequested):
            signals.agreed = None
        if not together:
            cause = ranks.store.claim("error", cause)  # The first to fail is the cause, and the others its effects.
        interrupted = signals.agreed or (signals.received if signals.impatient else None)
        if not interrupted:
            session.status.write(state="failed", error=cause)
        saved = "Nothing was trained." if failed_in is Phase.PREPARING else self._save(failed_in, together)
        if interrupted:
            message = f"{interrupted.name} stopped the run at step {self._events.step}. {saved} Run again to resume."
            self._events.report("interrupted", message, signal=interrupted.name)
            session.status.write(state="interrupted", signal=interrupted.name)
        else:
            where = f" on rank {cause['rank']}" if ranks.size > 1 and not together else ""
            message = f"The run failed{where} after step {self._events.step} with {cause['type']}. {saved}"
            self._events.report("failed", message, logging.ERROR, error=cause)
        session.deliver()
        all_are_here = together or ranks.size == 1 or ranks.store.read("save")
        if all_are_here and failed_in is not Phase.PREPARING and not signals.impatient:
            for guard in session.guards:
                guard.before_exit(bool(interrupted))
        for guard in session.guards:
            guard.after_failure(bool(interrupted))
        self._trainer.is_in_train = False
        if hook := getattr(self._trainer, "neftune_hook_handle", None):  # Or training again would add its noise twice.
            hook.remove()

    def _save(self, failed_in: Phase, together: bool) -> str:
        session = self._session
        checkpoints = self._checkpoints
        note = ""
        try:
            if why := self._why_not_saved(failed_in, together):
                note = f"This step was not saved, because {why}. "
                if checkpoints:
                    checkpoints.saver.abandon(self._seconds_for_a_commit())
            elif checkpoints:
                checkpoints.save_last_step(failed_in)
            elif self.signals.agreed:
                session.adapter.call(Hook.SAVE_CHECKPOINT, trial=session.trial)
                return f"checkpoint-{self._trainer.state.global_step} is saved."
        except Exception as error:  # The error that ended the run is the one to come out.
            stands = checkpoints and checkpoints.saver.kept_step == self._events.step
            what = "A callback or override failed after the save" if stands else "Saving it failed too"
            note = f"{what} ({type(error).__name__}: {error}). "
        if last := session.status.fields["last_checkpoint"]:
            return f"{note}The last good checkpoint is {last}."
        return f"{note}There is no checkpoint." if checkpoints else note

    def _seconds_for_a_commit(self) -> float | None:
        """How long to wait for one that is under way. A lone process can wait for good, but other ranks may be gone."""
        if self.signals.impatient:
            return 0
        return _ROLL_CALL_SECONDS if self._ranks.size > 1 else None

    def _why_not_saved(self, failed_in: Phase, together: bool) -> str | None:
        if self.signals.impatient:
            return "Ctrl-C was pressed again"
        session = self._session
        why = _UNDER_WAY.get(failed_in)
        if not together and session.trial is not None:
            why = why or "this is a trial of a hyperparameter search"
        if not together and session.runner.window:
            why = why or session.engine.why_not(Feature.MID_STEP_SAVE)
        why = why or (self._checkpoints.why_weights_are_mixed() if self._checkpoints else None)
        if together or self._ranks.size == 1:
            return why
        # Saving takes every rank. One verdict stands for all, so that a latecomer can't wait in a save alone.
        store = self._ranks.store
        key = f"failed/{self._events.step}"
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        arrived = store.add(key, why is None)
        while arrived < self._ranks.size and time.monotonic() < deadline and store.read("save") is None:
            time.sleep(0.05)
            arrived = store.add(key, 0)
        return None if store.claim("save", arrived == self._ranks.size) else why or "the other ranks couldn't join in"

    def close_records(self) -> None:
        self._session.log_file.flush()
        if self._ranks.is_owner and not self.signals.impatient:
            write_report(self._session, verifies=not self.signals.agreed)  # A scheduler's notice is too short for it.
        self._events.summarise()
        self._events.close()


def write_report(session: Session, verifies: bool) -> None:
    if not session.options.plot_loss:
        return
    from .record import report

    run_dir = session.storage.path
    try:
        report.write_loss_plots(run_dir)
        page = report.write_report(run_dir, verify.survey(run_dir) if verifies else [])
        session.events.report("report", f"The report is in {page}.", logging.INFO)
    except Exception as error:  # The run's own outcome matters more.
        session.events.report("report", f"The report can't be written ({error}). Try `robust-trainer report`.")
