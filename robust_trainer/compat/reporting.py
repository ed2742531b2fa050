"""Which callbacks are trackers, and how to tell each one what upstream doesn't."""

import copy
import functools
import operator

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import CallbackHandler

from ..storage.files import strict_json
from .hooks import Original

_HOMES = ("transformers.integrations.", "aim.")
_CLASS = operator.attrgetter("__class__")


@functools.cache
def _integrations(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__ if base.__module__.startswith(_HOMES))


def kinds_of(callback: TrainerCallback) -> frozenset[str]:
    return _integrations(callback.__class__)


def is_tracker(callback: TrainerCallback) -> bool:
    return bool(kinds_of(callback))


def has_tracker(callbacks: list[TrainerCallback]) -> bool:
    return any(map(_integrations, map(_CLASS, callbacks)))


def leaves_checkpoints_alone(callback: TrainerCallback) -> bool:
    """Whether this is a tracker whose ``on_save`` is switched off."""
    if not callback.on_save.__module__.startswith(_HOMES):
        return False
    if "MLflowCallback" in kinds_of(callback):
        return not callback._log_artifacts
    return "WandbCallback" in kinds_of(callback) and callback._log_model != "checkpoint"


def send_metadata(tracker: TrainerCallback, metadata: dict[str, object]) -> None:
    """Trackers not named here record the config, which holds ``run_metadata``."""
    kinds = kinds_of(tracker)
    as_text = {name: value if isinstance(value, str) else strict_json(value) for name, value in metadata.items()}
    if "TensorBoardCallback" in kinds and tracker.tb_writer is not None:
        tracker.tb_writer.add_text("run_metadata", strict_json(metadata))
    elif "MLflowCallback" in kinds:
        tracker._ml_flow.set_tags(as_text)
    elif "AimCallback" in kinds:
        tracker.experiment.set("run_metadata", metadata, strict=False)


def close(tracker: TrainerCallback, trainer: Trainer, interrupted: bool) -> None:
    kinds = kinds_of(tracker)
    outcome = "interrupted" if interrupted else "failed"
    if "MLflowCallback" in kinds:
        if tracker._auto_end_run and tracker._ml_flow.active_run():  # A run that the user started is theirs to end.
            tracker._auto_end_run = False
            tracker._initialized = False  # Or its destructor would wait for the server again.
            tracker._ml_flow.end_run("KILLED" if interrupted else "FAILED")
    elif "WandbCallback" in kinds:
        if tracker._wandb.run is not None:
            tracker._initialized = False
            tracker._wandb.finish(exit_code=1)
    elif "ClearMLCallback" in kinds:
        if getattr(tracker, "_clearml_task", None) is not None and getattr(
            tracker, "_should_close_on_train_end", False
        ):
            # While a task is open, ClearML takes a change of its status for an abort, and kills the process.
            identity = tracker._clearml_task.id
            tracker._clearml_task.close()
            tracker._initialized = False
            task = tracker._clearml.Task.get_task(task_id=identity)
            (task.mark_stopped if interrupted else task.mark_failed)(status_message=outcome, force=True)
    elif kinds & {"TensorBoardCallback", "AimCallback"}:
        if getattr(tracker, "tb_writer", None) is not None:
            tracker.tb_writer.add_text("status", outcome, trainer.state.global_step)
        elif getattr(tracker, "_run", None) is not None:
            tracker._run["status"] = outcome
            tracker._run.add_tag(outcome)
        tracker.on_train_end(trainer.args, trainer.state, trainer.control, model=trainer.model)
    # The others may publish the model in on_train_end, so they are left to notice that the process is gone.


def call_only(handler: CallbackHandler, callbacks: list[TrainerCallback]) -> Original:
    """Upstream's own dispatch, over a view of the handler that has these callbacks."""
    view = copy.copy(handler)
    view.callbacks = callbacks
    return functools.partial(type(handler).call_event, view)
