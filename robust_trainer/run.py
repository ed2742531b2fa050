"""One call to ``train()``: claiming the folder, choosing where to start, and each way of ending."""

import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .checkpoints import choose, lock, verify
from .compat import engines, versions
from .compat.overrides import installed_call
from .context import Context
from .errors import CheckpointError
from .guards.signals import Signals, StopRequested
from .guards.stalls import Watchdog
from .options import Options
from .ranks import Ranks, is_agreed
from .record.status import Status, describe_error
from .training import Training

_ROLL_CALL_SECONDS = 3.0


class Run:
    def __init__(self, trainer: Any, trial: Any, ignore_keys_for_eval: list[str] | None) -> None:
        self._trainer = trainer
        self._loop_values = {"trial": trial, "ignore_keys_for_eval": ignore_keys_for_eval}
        self._options = Options.of(trainer.args)
        self._run_dir = Path(trainer._get_output_dir(trial))
        self._ranks = Ranks(trainer.args)
        self._events = trainer._events
        self._signals = Signals()
        self._training: Training | None = None
        self._opened = False

    def train(self, upstream_train: Callable[[Any], Any], resume_from_checkpoint: Any) -> Any:
        if self._options.plot_loss:
            from .record import report

            report.require_plotting()
        with contextlib.ExitStack() as stack:
            self._claim_folder(stack)
            try:
                with contextlib.ExitStack() as guards:
                    output = self._guarded(guards, upstream_train, resume_from_checkpoint)
            finally:
                self._close_records()
        if stop := self._signals.agreed:
            raise self._signals.exit(stop)
        return output

    def _claim_folder(self, stack: contextlib.ExitStack) -> None:
        ranks, refusal = self._ranks, None
        if ranks.is_owner and self._options.enabled("checkpoints"):
            try:
                refusal = stack.enter_context(lock.exclusive(self._run_dir))
            except OSError as error:
                refusal = f"{self._run_dir} can't be written to ({error}). Choose another output_dir."
        if refusal := ranks.first(refusal):
            raise CheckpointError(refusal)
        self._status = Status(self._run_dir, ranks.is_owner)
        self._status.write(world_size=ranks.size, versions=versions.stack_versions())
        self._events.speaks, self._events.step = ranks.is_owner, 0
        self._watchdog = Watchdog(self._run_dir, ranks, self._events, self._status)
        stack.enter_context(self._watchdog.running())
        if self._options.enabled("signals"):
            stack.enter_context(self._signals.handled())

    def _guarded(self, guards: contextlib.ExitStack, upstream_train: Callable[[Any], Any], resume: Any) -> Any:
        try:
            output = upstream_train(self._prepare(guards, resume))
        except BaseException as error:
            self._end_early(error)
            if self._signals.agreed:
                return None
            raise
        # A signal after the last step still ends the program, though it no longer costs the run anything.
        self._signals.count(self._ranks.total(self._signals.ballot()))
        state = self._trainer.state
        self._events.report("finished", f"The run finished at step {state.global_step}.", logging.INFO)
        self._status.write(state="finished", stopped_early=state.global_step < state.max_steps)
        return (
            output._replace(training_loss=self._training.losses.mean(output.training_loss))
            if self._training
            else output
        )

    def _prepare(self, guards: contextlib.ExitStack, resume: Any) -> Any:
        """Returns what upstream is to resume from. A refusal leaves the folder to the run that had it."""
        trainer, status = self._trainer, self._status
        context = Context(trainer, self._options, self._run_dir, self._ranks, self._events, status, self._watchdog.tick)
        request = choose.requested(resume, trainer.args)
        choice = choose.Chooser(context).choose(request) if self._options.enabled("checkpoints") else None
        start = request or None if choice is None else choice.path and str(choice.path)
        if self._options.enabled("preflight"):
            trainer._preflight(self._ranks, quiet=bool(start))
        trainer._take_inventory()
        self._training = Training(context, choice, self._signals, self._watchdog, self._loop_values)
        self._training.attach(guards)
        self._open_records(fresh=not start)
        trainer._log_file.run_dir = self._run_dir
        if not start:
            trainer._log_file.start_afresh()
            status.fields.update(step=0, last_checkpoint=None, best_checkpoint=None)
        status.write(run=choice.lineage.as_json() if choice else None)
        return start

    def _open_records(self, fresh: bool) -> None:
        if not self._opened:
            self._opened = True
            fields = self._status.fields
            self._events.open(self._run_dir, fields["attempt"], fresh, versions=fields["versions"])

    def _end_early(self, error: BaseException) -> None:
        trainer, ranks, signals = self._trainer, self._ranks, self._signals
        self._watchdog.leaving = True
        self._open_records(fresh=False)
        together, cause = is_agreed(error), describe_error(error, ranks.rank)
        if signals.received and ranks.size == 1 and not signals.impatient and "DataLoader worker" in str(error):
            signals.agreed = signals.received  # The same signal killed the loader's workers.
        elif not isinstance(error, StopRequested):
            signals.agreed = None
        if not together:
            cause = ranks.board.claim("error", cause)  # The first to fail is the cause, and the others its effects.
        interrupted = signals.agreed or (signals.received if signals.impatient else None)
        if not interrupted:
            self._status.write(state="failed", error=cause)
        saved = self._save_what_can_be_saved(together)
        if interrupted:
            message = f"{interrupted.name} stopped the run at step {self._events.step}. {saved} Run again to resume."
            self._events.report("interrupted", message, signal=interrupted.name)
            self._status.write(state="interrupted", signal=interrupted.name)
        else:
            where = f" on rank {cause['rank']}" if ranks.size > 1 and not together else ""
            message = f"The run failed{where} after step {self._events.step} with {cause['type']}. {saved}"
            self._events.report("failed", message, logging.ERROR, error=cause)
        self._watchdog.disarm()
        trainer._trackers.close_as_failed(trainer, bool(interrupted))
        trainer.is_in_train = False
        if hook := getattr(trainer, "neftune_hook_handle", None):  # Or training again would add its noise twice.
            hook.remove()

    def _save_what_can_be_saved(self, together: bool) -> str:
        training, trainer = self._training, self._trainer
        if training is None:
            return "Nothing was trained."
        timeline, note = training.timeline, ""
        try:
            if why := self._why_not_saved(training, together):
                note = f"This step was not saved, because {why}. "
                if timeline:
                    timeline.saver.abandon(
                        0 if self._signals.impatient else _ROLL_CALL_SECONDS if self._ranks.size > 1 else None
                    )
            elif timeline:
                timeline.save_last_step()
            elif self._signals.agreed:
                values = {"model": trainer.model_wrapped, "trial": self._loop_values["trial"]}
                installed_call("_save_checkpoint", values).to(trainer._save_checkpoint)
                return f"checkpoint-{trainer.state.global_step} is saved."
        except Exception as error:  # The error that ended the run is the one to come out.
            note = f"Saving it failed too ({type(error).__name__}: {error}). "
        last = self._status.fields["last_checkpoint"]
        return note + (
            f"The last good checkpoint is {last}." if last else "There is no checkpoint." if timeline else ""
        )

    def _why_not_saved(self, training: Training, together: bool) -> str | None:
        why = None
        if self._signals.impatient:
            return "Ctrl-C was pressed again"
        if training.gate.updating:
            why = "the update was under way"
        elif self._loop_values["trial"] is not None and not together:
            why = "this is a trial of a hyperparameter search"
        elif training.gate.in_step and not together and engines.engine_name(self._trainer) != "plain":
            why = "a sharded engine can't save in mid-step"
        if together or self._ranks.size == 1:
            return why
        # Saving takes every rank. One verdict stands for all, so that a latecomer can't wait in a save alone.
        board, key = self._ranks.board, f"failed/{self._events.step}"
        deadline, arrived = time.monotonic() + _ROLL_CALL_SECONDS, board.add(key, why is None)
        while arrived < self._ranks.size and time.monotonic() < deadline and board.read("save") is None:
            time.sleep(0.05)
            arrived = board.add(key, 0)
        return None if board.claim("save", arrived == self._ranks.size) else why or "the other ranks couldn't join in"

    def _close_records(self) -> None:
        if self._options.plot_loss and self._ranks.is_owner and not self._signals.impatient:
            from .record import report

            try:
                report.write_loss_plots(self._run_dir)
                # A scheduler's notice is too short to read every checkpoint again.
                page = report.write_report(self._run_dir, [] if self._signals.agreed else verify.survey(self._run_dir))
                self._events.report("report", f"The report is in {page}.", logging.INFO)
            except Exception as error:  # The run's own outcome matters more.
                self._events.report("report", f"The report can't be written ({error}). Try `robust-trainer report`.")
        self._events.summarise()
        self._events.close()
