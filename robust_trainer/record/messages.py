"""The ``robust_trainer`` logger, and how its messages reach the terminal."""

import contextlib
import logging
import sys
from typing import Any, TextIO

logger = logging.getLogger("robust_trainer")


def say(text: object, stream: TextIO | None = None) -> None:
    """``print``, for a reader who may have gone."""
    with contextlib.suppress(OSError, ValueError):
        print(text, file=stream, flush=True)


def _bars() -> list[Any]:
    """tqdm's open bars. Its lock is never taken: the watchdog speaks when the holder may be stuck."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        bars = sys.modules["tqdm"].tqdm._instances  # noqa: SLF001
        return [bar for bar in bars if bar.fp in (sys.stderr, sys.stdout)]
    return []


class _UnlessConfigured(logging.Handler):
    """Prints to stderr until the program sets up logging of its own, so that nothing is silent or doubled.

    It runs before the program's handlers, so it can end a progress bar's line for them too.
    """

    def emit(self, record: logging.LogRecord) -> None:
        handlers = [*logger.handlers, *(logging.getLogger().handlers if logger.propagate else ())]
        theirs = [handler for handler in handlers if handler is not self]
        streams = [getattr(handler, "stream", None) for handler in theirs if handler.level <= record.levelno]
        if theirs and sys.stderr not in streams and sys.stdout not in streams:
            return
        bars = _bars()
        with contextlib.suppress(Exception):
            if bars and (theirs or not bars[0].fp.isatty()):
                say("", bars[0].fp)
            else:
                for bar in bars:
                    bar.clear(nolock=True)
        if not theirs:
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            with contextlib.suppress(Exception):
                say(f"robust_trainer: {level}{record.getMessage()}", sys.stderr)
                for bar in bars:
                    bar.refresh(nolock=True)


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
