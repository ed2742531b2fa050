"""One call of ``train()``, from taking the folder to the last record."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable

from transformers.trainer_utils import TrainOutput

from . import preflight, watchdog
from .checkpoints import choose
from .compat import versions
from .dispatch import Dispatcher
from .endings import Ending, write_report
from .findings import check_accepted
from .phase import Phase
from .record.command_line import known_flags
from .record.status import StatusFile
from .session import Session
from .storage import storage_at


class DryRunOver(BaseException):
    """Ends a dry run, which is no failure and has nothing to save."""


def train(session: Session, upstream: Callable[[object], TrainOutput], resume: object, trial: object) -> TrainOutput:
    """Run upstream's ``train``, which takes what to resume from, between the guards."""
    with session.attempt(), contextlib.ExitStack() as held:
        _check_options(session)
        session.trial = trial
        session.storage = storage_at(session.adapter.run_dir(trial))
        if not session.guards:
            return _train_as_stock(session, upstream, resume)
        session.start = choose.requested(resume, session.trainer.args)
        for guard in session.guards:
            held.enter_context(guard.hold())
        _write_first_status(session)
        held.enter_context(watchdog.watched(session))
        ending = Ending(session)
        held.callback(ending.close_records)
        dispatcher = Dispatcher(session)
        held.callback(dispatcher.detach)
        try:
            _prepare(session, dispatcher)
            output = upstream(session.start or None)
            dispatcher.check_all_fired()
            session.deliver()
            output = ending.finished(output, dispatcher.stop_was_asked)
        except DryRunOver:
            raise
        except BaseException as error:
            _open_records(session, fresh=False)
            ending.early(error)
            if not ending.signals.agreed:
                raise
    if stop := ending.signals.agreed:
        raise ending.signals.exit(stop)
    return output


def _check_options(session: Session) -> None:
    """What can be judged only now that the trainer is complete."""
    check_accepted(session.options.accept_findings, list(map(preflight.name_of, session.own_checks)))
    if session.options.plot_loss:
        from .record import report

        report.require_plotting()


def _train_as_stock(session: Session, upstream: Callable[[object], TrainOutput], resume: object) -> TrainOutput:
    """With every guard disabled, the run and its files are stock's."""
    _warn_of_unused_hooks(session)
    output = upstream(resume)
    if session.ranks.is_owner:
        write_report(session, verifies=True)
    return output


def _write_first_status(session: Session) -> None:
    session.last_guard_report = session.guard_report()
    session.status = StatusFile(session.storage.path, session.ranks.is_owner)
    session.status.write(
        known_flags=known_flags(sys.orig_argv, (field.name for field in dataclasses.fields(session.trainer.args))),
        world_size=session.ranks.size,
        versions=versions.stack_versions(),
        guards=session.last_guard_report,
        own_loss=not session.task.knows_loss,
        accept_findings=session.options.accept_findings,
    )
    session.events.speaks = session.ranks.is_owner
    session.events.step = 0


def _prepare(session: Session, dispatcher: Dispatcher) -> None:
    """Any guard may still refuse the run here. Only then does the folder become this run's."""
    for guard in session.guards:
        session.start = guard.choose_start(session.start)
    session.task.begin(session.trainer, session.findings, session.events)
    for guard in session.guards:
        guard.before_train()
    dispatcher.attach()
    _open_records(session, fresh=not session.start)
    _warn_of_unused_hooks(session)
    session.log_file.run_dir = session.storage.path
    if not session.start:
        session.log_file.start_afresh()
        session.status.write(step=0, last_checkpoint=None, best_checkpoint=None, run=None)
    for guard in session.guards:
        guard.on_start()
    session.phase = Phase.TRAINING


def _open_records(session: Session, fresh: bool) -> None:
    if not session.events.is_open:
        status = session.status.fields
        session.events.open(session.storage.path, status["attempt"], fresh, status["versions"])


def _warn_of_unused_hooks(session: Session) -> None:
    for name, given in (("checkpoints", session.registered), ("preflight", session.own_checks)):
        if given and not session.options.enabled(name):
            message = f"What you added to the {name} guard has no effect, as it is in disabled_guards."
            session.events.once("unused_hook", message)
