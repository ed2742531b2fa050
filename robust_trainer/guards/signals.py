"""Stops the run on a preemption signal, at a step that every rank agrees on. The handler only sets a flag."""

import contextlib
import inspect
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .. import randomness
from ..compat.attacher import assigned
from ..compat.hooks import Hook
from ..errors import agreed
from ..phase import Phase
from ..session import Session
from ..step.runner import Skip, StepStats
from .base import Boundary, Guard
from .checkpoints import Checkpoints

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]
# Scripts also use these to ask for a report or a reload. So if one has a handler, that decides whether the run ends.
_SCRIPTS_SIGNALS = [number for number in STOP_SIGNALS if number.name in ("SIGUSR1", "SIGHUP")]
_ANY_SIGNAL = "signal"
_FINDING = "own_signal_handler"


class StopRequested(BaseException):
    """Unwinds upstream's loop. It is no ``Exception``, so nothing on the way takes it for an error."""


class Signals(Guard):
    """Handles the stop signals during ``train()``, and ends the run once all ranks know of one."""

    name = "signals"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.received: signal.Signals | None = None  # This rank's signal.
        self.agreed: signal.Signals | None = None  # The one that all ranks know of.
        self.impatient = False  # Whether Ctrl-C followed it.
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}  # The handlers to put back.
        self._waiting: set[signal.Signals] = set()  # This rank's signals that the script's handlers have yet to get.
        self._due: list[signal.Signals] = []  # Those of any rank, as far as all know of them.
        self._handlers_error: BaseException | None = None  # With which the script's handler has ended the run.

    def inactive_reason(self) -> str | None:
        is_main = threading.current_thread() is threading.main_thread()
        return None if is_main else "only the main thread can handle signals, so they keep their usual effect"

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        if not self.inactive_reason():
            for number in STOP_SIGNALS:
                handler = signal.getsignal(number)
                if number in _SCRIPTS_SIGNALS and callable(handler) and self.findings.may_cure(_FINDING):
                    self._replace(number, self._note_for_script)
                elif handler is not signal.SIG_IGN:
                    self._replace(number, self._note)
        try:
            yield
        finally:
            for number, handler in self._earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for number in sorted(self._waiting):  # It came after the last step.
            self._call_scripts_handler(number)

    def _replace(self, number: int, handler: Any) -> None:
        self._earlier.setdefault(number, signal.signal(number, handler))

    def _note_for_script(self, number: int, _frame: FrameType | None) -> None:
        self._waiting.add(signal.Signals(number))

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._pid and number == signal.SIGTERM:  # A forked child, which its parent is ending.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and self.received is not None:
            self.impatient = True
            raise KeyboardInterrupt
        self.received = self.received or signal.Signals(number)
        if hasattr(signal, "SIGCHLD"):
            # A scheduler signals the loader's workers too, and torch would raise for them in mid-update or mid-save.
            self._replace(signal.SIGCHLD, signal.SIG_DFL)

    def flags(self) -> dict[str, bool]:
        return {_ANY_SIGNAL: self.received is not None or bool(self._waiting)}

    def agree(self, flags: dict[str, float] | None = None) -> None:
        """Collective. Learns of any rank's signal, from a step's flags or else by an all-reduce of its own."""
        ranks = self.session.ranks
        self._due = []
        if not (flags or ranks.total(self.flags()))[_ANY_SIGNAL]:
            return
        to_stop = {number.name: number is self.received for number in STOP_SIGNALS}
        for_script = {f"script's {number.name}": number in self._waiting for number in _SCRIPTS_SIGNALS}
        counts = ranks.total(to_stop | for_script)
        self.agreed = self.agreed or next((number for number in STOP_SIGNALS if counts[number.name]), None)
        self._due = [number for number in _SCRIPTS_SIGNALS if counts[f"script's {number.name}"]]

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        self.agree(stats.flags)

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        """An evaluation can outlast a scheduler's notice, so it is left for the resume, or broken off."""
        if self.trainer.control.should_evaluate and self.session.options.enabled("checkpoints"):
            self._stop_if_asked()

    def on_replayed_batch(self) -> None:
        self.agree()
        self._stop_if_asked()

    def on_prediction_step(self) -> None:
        if self.session.phase is Phase.BOUNDARY and self.session.options.enabled("checkpoints"):
            self.agree()
            if self._due and not self.agreed:
                self._serve_script_in_evaluation()
            self._stop_if_asked()

    def _serve_script_in_evaluation(self) -> None:
        """Collective. The handler may be answering a scheduler's notice, which an evaluation can outlast."""
        should_save = self.trainer.control.should_save
        # As if a callback had asked at the step's end, so that a resume from this save evaluates again.
        with assigned(self.session, "phase", Phase.TRAINING):
            self._save_for_script()
        self.trainer.control.should_save = should_save  # A save turns it off, but the step's own is still to come.
        self._serve_script()

    def after_log_save_evaluate(self, boundary: Boundary) -> None:
        if self._due:
            self._save_for_script()

    def _save_for_script(self) -> None:
        """Collective. Save before the script's handler is called, because it may end the process."""
        self.findings.cure(_FINDING, f"{self._due[0].name} has come, for which the script has a handler.")
        checkpoints = self.session.guard(Checkpoints)
        with randomness.preserved():  # The weights must not depend on when a signal comes.
            if checkpoints is None:
                self.adapter.call(Hook.SAVE_CHECKPOINT, trial=self.session.trial)
            elif checkpoints.saver.last_step != self.trainer.state.global_step:
                checkpoints.saver.save_now()

    def on_boundary_end(self, boundary: Boundary) -> None:
        if self._due:
            self._serve_script()
        if not boundary.ends_epoch:
            self._stop_if_asked()

    def _serve_script(self) -> None:
        """Collective. Call the script's handlers once the save stands. If one raises on any rank, all ranks stop."""
        due = self._due
        self._due = []
        if checkpoints := self.session.guard(Checkpoints):
            checkpoints.saver.join()
        for number in due:
            try:
                if number in self._waiting:
                    self._call_scripts_handler(number)
            except BaseException as error:  # Most often SystemExit. It comes out once the records are closed.
                self._handlers_error = error
            if any(self.session.ranks.gather(self._handlers_error is not None)):
                self.agreed = self.agreed or number
                return

    def _call_scripts_handler(self, number: signal.Signals) -> None:
        self._waiting.discard(number)
        self._earlier[number](number, inspect.currentframe())

    def _stop_if_asked(self) -> None:
        if self.agreed:
            raise agreed(StopRequested())

    def exit(self, number: signal.Signals) -> BaseException:
        """Call the program's own handler, which waited for the save because it may exit, then say how to leave."""
        if self._handlers_error is not None:
            return self._handlers_error
        earlier = self._earlier.get(number)
        if self.received is number and callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, None)
        return KeyboardInterrupt() if number is signal.SIGINT else SystemExit(128 + number)
