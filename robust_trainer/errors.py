"""The errors of this package, by cause. Each message names the cause and the remedy."""

from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


class RobustTrainerError(Exception):
    """The base of every error that this package raises."""


class ConfigError(RobustTrainerError, ValueError):
    """An option is unknown, contradicts another, or can't be honoured by the installed stack."""


class DataError(RobustTrainerError, ValueError):
    """A data file is unreadable or ambiguous, or has too many bad rows."""


class PreflightError(RobustTrainerError):
    """The run could not learn, or would fail later, so it was refused before step 1."""


class CheckpointError(RobustTrainerError):
    """A checkpoint can't be saved or resumed from, or another job holds ``output_dir``."""


class DivergedError(RobustTrainerError):
    """Too many steps in a row were skipped, no update ever landed, or the weights are not finite."""


class MemoryExhaustedError(RobustTrainerError):
    """Memory ran out, and the work could not be redone in smaller pieces."""


def agreed(error: _Error) -> _Error:
    """Mark an error that every rank raises at the same point, so that they can still save together."""
    vars(error)["_agreed"] = True
    return error


def is_agreed(error: BaseException) -> bool:
    return "_agreed" in vars(error)
