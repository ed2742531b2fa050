"""Loads a checkpoint's weights through upstream's own code, and adds what that passes over."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from ..compat.hooks import Hook, Original
from ..compat.overrides import overrides
from ..engines import Engine
from ..engines.tensors import active_adapters, unwrapped
from ..errors import CheckpointError, agreed
from ..record.events import Events
from . import injected_adapter, reloadable, resume_point, saved_values, verify, weights
from .examiner import Examiner
from .problem import listed
from .weights import WeightIndex

_NOT_THE_MODEL = ("optimizer", "scheduler", "scaler", "rng_state", "robust_resume", "README")


class WeightLoader:
    """Loads weights for a resume, for a rollback and for ``load_best_model_at_end``.

    ``index`` returns the model's current index, which is built anew when upstream builds a new model.
    """

    def __init__(self, engine: Engine, events: Events, index: Callable[[], WeightIndex]) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._events = events
        self._index = index

    @contextlib.contextmanager
    def resuming(self, folder: Path) -> Iterator[None]:
        """Prepare the model for upstream's load of this folder. ``complete`` has to follow."""
        with (
            reloadable.named_as_in(self._engine, folder),
            self._engine.loading_adapter(folder),
            self._engine.loading_weights(self._index().trainable_names),
        ):
            yield

    def complete(self, folder: Path) -> None:
        """Load what upstream passed over, and raise if the folder lacks a trainable weight."""
        if self._engine.is_sharded:
            return
        if why := self._index().missing_from(folder):
            raise agreed(CheckpointError(f"{folder} doesn't fit this model: {why}. Build the model as it was built."))
        if self._index().complete_load(self._trainer.model, folder):
            message = (
                "This model is saved under other names than it holds, which stock doesn't load. They were converted."
            )
            self._events.once("weights_renamed", message, logging.INFO)

    def roll_back(self, folder: Path) -> None:
        """Collective. Load the folder's weights and optimizer state in mid-run."""
        adapter = self._engine.adapter
        with (
            adapter.loadable_device(),
            reloadable.named_as_in(self._engine, folder),
            adapter.attach(Hook.LOAD_WEIGHTS, self.load),
        ):
            self._engine.roll_back(folder, self._index().trainable_names, lambda: self.complete(folder))

    def load(self, upstream: Original, checkpoint: str, /, *args: object, **kwargs: object) -> None:
        """Upstream's load of the weights, unless it is of a kind that upstream can't load."""
        if not injected_adapter.load(self._trainer.model, Path(checkpoint)):
            upstream(checkpoint, *args, **kwargs)

    def load_best(self, examiner: Examiner, load_best_model: Callable[[], None]) -> None:
        """Collective. Verify the best checkpoint, have upstream load it, and see that its weights arrived."""
        best = Path(self._trainer.state.best_model_checkpoint)
        found = examiner.examine(best).problems
        # People delete the optimizer from older checkpoints to save space, and loading the best model doesn't need it.
        if problems := [problem for problem in found if not (problem.file or "").startswith(_NOT_THE_MODEL)]:
            message = f"The best checkpoint, {best}, can't be loaded: {listed(problems)}."
            raise agreed(
                CheckpointError(f"{message} Restore it, or unset load_best_model_at_end to keep the last weights.")
            )
        with reloadable.named_as_in(self._engine, best), self._engine.loading_weights(self._index().trainable_names):
            if overrides(self._trainer, "_load_best_model") or not injected_adapter.load(self._trainer.model, best):
                load_best_model()
        if self._engine.is_sharded:
            message = "The best checkpoint is verified, but its weights are not compared with the shards once loaded."
            self._events.once("best_loaded", message, logging.INFO)
        elif overrides(self._trainer, "_load_best_model"):  # That may mean to end with other weights, such as a mean.
            self.complete(best)
        else:
            self._load_named_adapters(best)
            self.complete(best)
            self._make_sure_of(best)

    def _load_named_adapters(self, best: Path) -> None:
        """Stock looks only for the adapter that is called ``default``. peft saves any other in a subfolder."""
        model: Any = unwrapped(self._trainer.model)
        active = active_adapters(model) if isinstance(model, PeftModel) else []
        named = [name for name in active if name != "default" and verify.has_any(best / name, verify.ADAPTER_FILES)]
        if not named:
            return
        with reloadable.named_as_in(self._engine, best), self._engine.loading_adapter(best):
            for name in named:
                model.load_adapter(str(best / name), name)
        message = f"The adapter {', '.join(named)} is loaded from {best.name}, where stock doesn't find it."
        self._events.once("best_loaded", message, logging.INFO)

    def _make_sure_of(self, best: Path) -> None:
        """Load each trainable weight that still differs from the checkpoint's. Raise if there is none to load."""
        model = self._trainer.model
        state = model.state_dict()
        mended = []
        for name, saved in saved_values.differing(self._index(), state, best):
            with torch.no_grad():
                state[name].copy_(saved)
            mended.append(name)
        if mended:
            message = f"{len(mended)} tensors of {best.name}, among them {mended[0]}, had not arrived, and are loaded."
            self._events.once("best_loaded", message, logging.INFO)
        point = None if verify.has_weights(best) else resume_point.read(best, self._trainer.args.process_index)
        if point and (unloaded := weights.first_unloaded(model, point["weights"])):
            message = (
                f"The best checkpoint, {best}, has no weights that stock can load, so {unloaded} is still the last "
                "step's. Override _load_best_model to read your format, or unset load_best_model_at_end."
            )
            raise agreed(CheckpointError(message))
