"""Gives up on a driver's call that never returns, which nothing can break off in the thread that made it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import IO, TypeVar

from fsspec.spec import AbstractBufferedFile

_Value = TypeVar("_Value")
_SLOWEST_BYTES_PER_SECOND = 1e6


class Unanswered(TimeoutError):
    """A call has not returned in time. It may still take effect later."""


def within(seconds: float, call: Callable[[], _Value]) -> _Value:
    """Make the call from a thread of its own, and leave that behind if it takes longer."""
    outcome: Future[_Value] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="robust_trainer.driver", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise Unanswered(f"no answer for {seconds:.0f} s")
    return outcome.result()


class PatientFile:
    """A driver's open file, each of whose calls has a time limit."""

    def __init__(self, file: IO[bytes], seconds: float) -> None:
        self._file = file
        self._seconds = seconds
        self._written = 0

    def read(self, count: int = -1) -> bytes:
        return within(self._seconds, lambda: self._file.read(count) if count >= 0 else self._file.read())

    def write(self, content: bytes) -> None:
        within(self._seconds, lambda: self._file.write(content))
        self._written += len(content)

    def close(self) -> None:
        """Close the file. Some drivers and mounts send all of it only now, so a large one gets longer."""
        within(self._seconds + self._written / _SLOWEST_BYTES_PER_SECOND, self._file.close)

    def discard(self) -> None:
        """Give up a write. Closing would publish what has been sent, so that is left to drivers with no other way."""
        if isinstance(self._file, AbstractBufferedFile):
            within(self._seconds, self._file.discard)
            self._file.closed = True
        else:
            self.close()
