"""Tells a failed write, which a run survives, from an error of the user's own, which comes out of ``train()``.

The class alone can't tell: torch reports a full disk as a ``RuntimeError``, and so may any override its own trouble.
"""

import errno
import sys
import traceback

from safetensors import SafetensorError
from torch.distributed.checkpoint.api import CheckpointException

from ..engines.tensors import is_out_of_memory

# A full disk comes as any of these, depending on the library that met it.
WRITE_ERRORS = (OSError, RuntimeError, SafetensorError, CheckpointException)

_TRAINER_MODULES = ("robust_trainer.", "transformers.trainer.", "trl.trainer.")
_LIBRARIES = {
    "robust_trainer", "transformers", "trl", "torch", "accelerate", "peft", "deepspeed", "safetensors",
    "huggingface_hub", *sys.stdlib_module_names,
}  # fmt: skip
_DISK_ERRNOS = {
    errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE,
    errno.EMFILE, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV,
}  # fmt: skip
# What torch's writer says, and what is left of a full disk where a library has dropped the errno.
_DISK_PHRASES = (
    "PytorchStreamWriter", "file write failed", "unexpected pos", "open file failed", "cannot be opened",
    "No space left",
)  # fmt: skip


def has_a_write_errors_class(error: BaseException) -> bool:
    """Whether the libraries raise this class for a failed write. A subclass that the user defined is the user's."""
    if isinstance(error, SafetensorError | CheckpointException):
        return True
    return isinstance(error, WRITE_ERRORS) and _is_library(type(error).__module__)


def is_write_failure(error: BaseException) -> bool:
    """Whether stock's save failed, or the user's code met a disk that refuses to be written to."""
    return has_a_write_errors_class(error) and (_blames_the_machine(error) or not _arose_in_users_code(error))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _blames_the_machine(error: BaseException) -> bool:
    if isinstance(error, SafetensorError | CheckpointException) or is_out_of_memory(error):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _DISK_ERRNOS
    return any(phrase in str(error) for phrase in _DISK_PHRASES)


def _arose_in_users_code(error: BaseException) -> bool:
    """Whether the user's code was running, or had called a library. Within its ``super()``, the work is stock's."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        if not _is_library(module):
            return True
        if f"{module}.".startswith(_TRAINER_MODULES):
            return False
    return False
