"""The one list of checks that a saved model is the trained one, for checkpoints and for ``save_model()``."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..compat.overrides import overrides
from . import verify

if TYPE_CHECKING:
    from ..session import Session

SAVE_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler", "_maybe_log_save_evaluate")


def _lacks_tensors(session: "Session", folder: Path) -> str | None:
    return session.weights.missing_from(folder)


def _lacks_weights(session: "Session", folder: Path) -> str | None:
    is_stocks = not overrides(session.trainer, *SAVE_METHODS)  # An override may have a format of its own.
    return "no weights were written" if is_stocks and not verify.has_weights(folder) else None


CHECKS = (_lacks_tensors, _lacks_weights)


def problem_with(session: "Session", folder: Path) -> str | None:
    return next(filter(None, (check(session, folder) for check in CHECKS)), None)
