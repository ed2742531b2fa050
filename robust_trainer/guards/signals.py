"""Preemption signals set a flag. The run stops at a step that every rank agrees on."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class StopRequested(BaseException):
    """Unwinds upstream's loop. It is no ``Exception``, so nothing on the way takes it for an error."""


class Signals:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.agreed: signal.Signals | None = None
        self.impatient = False
        self._pid = os.getpid()
        self._earlier: dict[int, Any] = {}

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        """Only the main thread can handle signals; elsewhere they keep their usual effect."""
        if threading.current_thread() is threading.main_thread():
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

    def ballot(self) -> dict[str, bool]:
        received = self.received
        return {number.name: number is received for number in STOP_SIGNALS}

    def count(self, votes: dict[str, float]) -> None:
        self.agreed = self.agreed or next((number for number in STOP_SIGNALS if votes[number.name]), None)

    def exit(self, number: signal.Signals) -> BaseException:
        """Call the program's own handler, which waited for the save because it may exit, then say how to leave."""
        earlier = self._earlier.get(number)
        if self.received is number and callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, None)
        return KeyboardInterrupt() if number is signal.SIGINT else SystemExit(128 + number)
