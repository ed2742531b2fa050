"""Stops the run on a preemption signal, at a step that every rank agrees on. The handler only sets a flag."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..errors import agreed
from ..phase import Phase
from ..session import Session
from ..step.runner import Skip, StepStats
from .base import Boundary, Guard

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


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

    def inactive_reason(self) -> str | None:
        is_main = threading.current_thread() is threading.main_thread()
        return None if is_main else "only the main thread can handle signals, so they keep their usual effect"

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        if not self.inactive_reason():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._replace(number, self._note)
        try:
            yield
        finally:
            for number, handler in self._earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _replace(self, number: int, handler: Any) -> None:
        self._earlier.setdefault(number, signal.signal(number, handler))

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
        received = self.received
        return {number.name: number is received for number in STOP_SIGNALS}

    def agree(self, flags: dict[str, float] | None = None) -> None:
        """Collective. Learns of any rank's signal, from a step's flags or else by an all-reduce of its own."""
        flags = flags or self.session.ranks.total(self.flags())
        self.agreed = self.agreed or next((number for number in STOP_SIGNALS if flags[number.name]), None)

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
            self._stop_if_asked()

    def on_boundary_end(self, boundary: Boundary) -> None:
        if not boundary.ends_epoch:
            self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        if self.agreed:
            raise agreed(StopRequested())

    def exit(self, number: signal.Signals) -> BaseException:
        """Call the program's own handler, which waited for the save because it may exit, then say how to leave."""
        earlier = self._earlier.get(number)
        if self.received is number and callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, None)
        return KeyboardInterrupt() if number is signal.SIGINT else SystemExit(128 + number)
