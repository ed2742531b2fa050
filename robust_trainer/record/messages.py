"""The ``robust_trainer`` logger."""

import logging
import sys

logger = logging.getLogger("robust_trainer")


class _UnlessConfigured(logging.Handler):
    """Prints to stderr until the program sets up logging of its own, so that nothing is silent or doubled."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.getLogger().handlers):
            level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
            print(f"robust_trainer: {level}{record.getMessage()}", file=sys.stderr, flush=True)


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
