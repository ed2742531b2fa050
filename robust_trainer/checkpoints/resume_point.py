"""Takes and restores resume points: all that a resume needs of one moment, besides what stock saves.

One is taken at every step, so that a failure at any later moment can still save that step exactly.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from transformers import EarlyStoppingCallback, Trainer

from .. import randomness
from ..compat.adapter import TrainerAdapter
from ..formats import Part, ResumePoint
from ..record.log_file import LogFile
from .loader import unpacked
from .manifest import resume_file


def early_stoppers(trainer: Trainer) -> list[EarlyStoppingCallback]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, EarlyStoppingCallback)]


def has_stopped_early(trainer: Trainer) -> bool:
    """Whether early stopping ended the run. A stop by any other callback may be a time limit, and so is a pause."""
    spent = any(
        stopper.early_stopping_patience_counter >= stopper.early_stopping_patience
        for stopper in early_stoppers(trainer)
    )
    return spent and trainer.control.should_training_stop


def take(adapter: TrainerAdapter, log_file: LogFile, parts: dict[str, Part]) -> ResumePoint:
    """Record this moment of the run. ``parts`` is the guards' state."""
    trainer = adapter.trainer
    of_state, of_trainer = adapter.counters()
    stoppers = early_stoppers(trainer)
    return {
        "step": trainer.state.global_step,
        "random": randomness.capture(trainer.data_collator),
        "history": len(trainer.state.log_history),
        "log": log_file.place(),
        "state": of_state,
        "trainer": of_trainer,
        "metrics": adapter.running_metrics(),
        "patience": [stopper.early_stopping_patience_counter for stopper in stoppers],
        "patience_limits": [stopper.early_stopping_patience for stopper in stoppers],
        "stopped_early": bool(stoppers) and has_stopped_early(trainer),
        "evaluation_workers": adapter.evaluation_workers(),
        "parts": parts,
    }


def restore(adapter: TrainerAdapter, point: ResumePoint, load_parts: Callable[[Mapping[str, Part]], None]) -> None:
    """Restore all but the random state and the data position, which have to be restored together."""
    adapter.restore_counters(point["state"], point["trainer"])
    adapter.restore_running_metrics(point["metrics"])
    for stopper, counter in zip(early_stoppers(adapter.trainer), point["patience"], strict=False):
        stopper.early_stopping_patience_counter = counter
    load_parts(point["parts"])


def make_metrics_loadable(point: ResumePoint) -> None:
    """A team may add NumPy's numbers to trl's metrics, and a resume could not unpickle those."""
    for moment in [moment for moment in (point, point["closed"]) if moment]:
        lists = {name: list(map(_without_numpy, values)) for name, values in moment["metrics"]["lists"].items()}
        moment["metrics"] = {**moment["metrics"], "lists": lists}


def _without_numpy(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def read(checkpoint: Path, rank: int) -> ResumePoint | None:
    """Read this rank's point, or if it is new to the job another's. A checkpoint that stock wrote has none."""
    own = checkpoint / resume_file(rank)
    source = own if own.is_file() else min(checkpoint.glob(resume_file("*")), default=None)
    if source is None:
        return None
    point = torch.load(source, "cpu", weights_only=True)
    return {**point, "position": unpacked(point["position"])}
