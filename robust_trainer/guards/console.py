"""Lets a run outlive the reader of its output: a ``tee`` that the same signal killed, or a closed terminal."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from .base import Guard


class _Forgiving:
    """A stream that is pointed at the null device once nobody reads it."""

    def __init__(self, stream: TextIO, on_lost: Callable[[], None]) -> None:
        self.stream = stream
        self._on_lost = on_lost

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("stream"), name)

    def __eq__(self, other: object) -> bool:
        """Log handlers and progress bars hold the real stream, and are compared with ``sys.stderr``."""
        return self is other or self.stream == other

    def __hash__(self) -> int:
        return hash(self.stream)

    @contextlib.contextmanager
    def _reader_may_be_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as null:
                os.dup2(null.fileno(), self.stream.fileno())
            self._on_lost()

    def write(self, text: str) -> int:
        with self._reader_may_be_gone():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._reader_may_be_gone():
            self.stream.flush()


class Console(Guard):
    """Stands in for ``sys.stdout`` and ``sys.stderr``, to which progress bars and callbacks print."""

    name = "signals"

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        message = "Nothing reads this job's output any more, so it is dropped. The run goes on; see trainer_log.jsonl."
        names = [name for name in ("stdout", "stderr") if getattr(sys, name) is not None]
        ours = {
            name: _Forgiving(getattr(sys, name), lambda: self.events.once("output_lost", message)) for name in names
        }
        vars(sys).update(ours)
        try:
            yield
        finally:
            for name, stream in ours.items():
                if getattr(sys, name) is stream:
                    setattr(sys, name, stream.stream)
