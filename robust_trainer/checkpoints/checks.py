"""Checks that a saved model is the trained one, for checkpoints and for ``save_model()``."""

import contextlib
from pathlib import Path

import torch
from transformers import Trainer

from ..compat.overrides import overrides
from ..compat.versions import TORCH_RESTRICTS_UNPICKLING
from . import verify
from .weights import WeightIndex

_UNPICKLED = ("scheduler.pt", "optimizer.pt", "optimizer.bin", "scaler.pt")
SAVE_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler", "_maybe_log_save_evaluate")


def unloadable(folder: Path) -> str | None:
    """Why a resume couldn't unpickle the folder. The weights are worth keeping all the same, so this fails no save."""
    if not TORCH_RESTRICTS_UNPICKLING:
        return None
    for name in _UNPICKLED:
        with contextlib.suppress(OSError, ValueError):  # It isn't there, or has a format of the user's.
            if refused := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(folder / name)):
                return (
                    f"A resume could not load this run's checkpoints: {name} holds {', '.join(refused[:3])}, which "
                    "torch refuses to unpickle. Keep only tensors and Python numbers in that state_dict, or allow the "
                    "class with torch.serialization.add_safe_globals before train()."
                )
    return None


def problem_with(trainer: Trainer, index: WeightIndex, folder: Path) -> str | None:
    """Why the folder doesn't hold the trained model."""
    if lacking := index.missing_from(folder):
        return lacking
    is_stocks = not overrides(trainer, *SAVE_METHODS)  # An override may have a format of its own.
    return "no weights were written" if is_stocks and not verify.has_weights(folder) else None
