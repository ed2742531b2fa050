"""Breaks off a tracker that blocks the main thread. Its call can't move to another, since its state is per thread."""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

import psutil

from ..record.messages import logger

EXIT_HOOK_SECONDS = 8.0
_PACKAGES = {"aim", "clearml", "comet_ml", "mlflow", "neptune", "swanlab", "trackio", "wandb"}
_SIGNAL = getattr(signal, "SIGURG", None)  # It is ignored by default, and all but unused.
_MOVING_BYTES = 1 << 20


class _Cut(BaseException):
    """Raised in a call to break it off. It is no ``Exception``, so that the tracker's own retries don't swallow it."""


class Traffic:
    """Tells a slow upload from one that is stuck, by what the host sends."""

    def __init__(self) -> None:
        self._sent = self._count()
        self.moved_at = time.monotonic()

    def _count(self) -> int:
        cards = psutil.net_io_counters(pernic=True)
        return sum(card.bytes_sent for name, card in cards.items() if not name.startswith("lo"))

    def quiet_seconds(self) -> float:
        if (sent := self._count()) - self._sent > _MOVING_BYTES:
            self._sent = sent
            self.moved_at = time.monotonic()
        return time.monotonic() - self.moved_at


class Cutoff:
    """Breaks off the main thread's call into a tracker, by a signal whose handler raises.

    There is one instance, as there is one main thread. The handler is set during ``train()``, and again from the moment
    that the interpreter begins to exit. In between, the signal is the program's.
    """

    def __init__(self) -> None:
        self.started: float | None = None  # When the call under way began.
        self._doomed: float | None = None  # When the call began that is to be broken off.
        self._exit_watch: threading.Thread | None = None
        self._waits_for_uploads = True

    @contextlib.contextmanager
    def installed(self) -> Iterator[bool]:
        """Handles the signal inside, unless the program does. Yields whether a call can be broken off."""
        was_free = self._install()
        try:
            yield _on_main_thread() and self._handles_signal()
        finally:
            # A handler that the program has set meanwhile stays, and so does that of an enclosing train().
            if _SIGNAL is not None and was_free and self._handles_signal():
                signal.signal(_SIGNAL, signal.SIG_DFL)

    def _install(self) -> bool:
        """Takes the signal if it has no handler. Returns whether it did so."""
        if _SIGNAL is None or not _on_main_thread() or signal.getsignal(_SIGNAL) is not signal.SIG_DFL:
            return False
        signal.signal(_SIGNAL, self._interrupt)
        return True

    def _handles_signal(self) -> bool:
        return _SIGNAL is not None and signal.getsignal(_SIGNAL) == self._interrupt

    def _interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self.started is not None and self.started == self._doomed:  # Or the call has returned meanwhile.
            raise _Cut

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        if not _on_main_thread():
            yield
            return
        started = time.monotonic()
        try:
            try:
                self.started = started
                yield
            finally:
                self.started = None
        except _Cut:
            raise TimeoutError(
                f"it was broken off after {time.monotonic() - started:.0f} s without an answer"
            ) from None

    def cut(self, started: float) -> None:
        self._doomed = started
        if _SIGNAL is not None and self._handles_signal():
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def bound_exit_hooks(self, waits_for_uploads: bool) -> None:
        """Limits how long trackers hold up the interpreter's exit, where they wait as long as their service is down."""
        self._waits_for_uploads = waits_for_uploads
        if self._exit_watch is None or not self._exit_watch.is_alive():
            exiting = threading.Event()
            # Unlike atexit's hooks, these run before the interpreter waits for the trackers' threads.
            threading._register_atexit(self._begin_exit, exiting)  # type: ignore[attr-defined]  # noqa: SLF001
            self._exit_watch = threading.Thread(target=self._watch_exit, args=(exiting,), daemon=True)
            self._exit_watch.start()

    def _begin_exit(self, exiting: threading.Event) -> None:
        """Takes the signal again, which ``train()`` gave back. Only the main thread can, and it runs this hook."""
        self._install()
        exiting.set()

    def _watch_exit(self, exiting: threading.Event) -> None:
        exiting.wait()
        waited = 0.0
        traffic = Traffic()
        while True:
            time.sleep(0.5)
            package = _holding_the_exit()
            if package:
                waited += 0.5
            quiet = traffic.quiet_seconds() if self._waits_for_uploads else waited
            if package and min(waited, quiet) > EXIT_HOOK_SECONDS:
                logger.warning(f"{package} holds up the exit, and is broken off. trainer_log.jsonl has every row.")
                self.started = time.monotonic()
                self.cut(self.started)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _holding_the_exit() -> str | None:
    """The tracker whose exit hook is running, or whose thread the interpreter waits for."""
    frames = sys._current_frames()  # noqa: SLF001

    def modules(thread: threading.Thread) -> list[str]:
        frame = frames.get(thread.ident or 0)
        stack = traceback.walk_stack(frame) if frame else ()
        return [caller.f_globals.get("__name__", "").partition(".")[0] for caller, _ in stack]

    main = modules(threading.main_thread())
    is_joining = main[-1:] == ["threading"]
    waited_for = [thread for thread in threading.enumerate() if not thread.daemon] if is_joining else []
    return next((name for names in (main, *map(modules, waited_for)) for name in names if name in _PACKAGES), None)


CUTOFF = Cutoff()
