"""Keeps upstream's choice of the best checkpoint as it would be without staging, extra saves and failed ones."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

from ..compat.adapter import TrainerAdapter
from ..compat.hooks import Hook, Original
from ..formats import Part
from ..storage.base import Storage, step_of

_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class Best:
    """Corrects and protects upstream's choice of the best checkpoint, which stays in the trainer's state."""

    def __init__(self, adapter: TrainerAdapter, storage: Storage) -> None:
        self._adapter = adapter
        self._trainer = adapter.trainer
        self._storage = storage
        self.committed: Part = {}  # The choice as of the last commit.
        self.last_scheduled: int | None = None  # The newest save that stock would have made too.

    def current(self) -> Part:
        return {name: getattr(self._trainer.state, name) for name in _FIELDS if hasattr(self._trainer.state, name)}

    @property
    def name(self) -> str | None:
        path = self._trainer.state.best_model_checkpoint
        return Path(path).name if path else None

    def can_rank(self, metrics: Part) -> bool:
        """Whether the metric can be ranked. Old stacks take a first metric of NaN for the best, for ever."""
        value = metrics.get(f"eval_{(self._trainer.args.metric_for_best_model or '').removeprefix('eval_')}")
        return not (isinstance(value, float) and math.isnan(value))

    def _newest_is_best(self) -> bool:
        return self.last_scheduled is not None and self.last_scheduled == self.current().get("best_global_step")

    @contextlib.contextmanager
    def corrected(self, name: str, scheduled: bool) -> Iterator[None]:
        """Correct the best checkpoint's path during a save, in which upstream sees only the staging folder."""
        state = self._trainer.state
        before = state.best_model_checkpoint

        def correct() -> None:
            if Path(state.best_model_checkpoint or "") == self._storage.staging / name:
                state.best_model_checkpoint = str(self._storage.path / name) if scheduled else before
            elif scheduled and self._newest_is_best():  # It was evaluated after its save.
                state.best_model_checkpoint = str(self._storage.path / f"checkpoint-{self.last_scheduled}")

        def save_to_json(call: Original, path: str) -> None:
            correct()
            call(path)

        with self._adapter.attach(Hook.SAVE_STATE, save_to_json):
            yield
        correct()

    def protected(self) -> set[str | None]:
        """What rotation must keep. Some stacks don't name the best when it is the only thing that they save."""
        is_unnamed = self._trainer.args.save_strategy == "best" or self._newest_is_best()
        return {self.name, f"checkpoint-{self.last_scheduled}" if is_unnamed else None}

    def forget(self, unsaved_step: int) -> None:
        """Drop a best model that wasn't saved, so that a later, saved one can become the best."""
        current = self.current()
        if unsaved_step in (step_of(self.name or ""), current.get("best_global_step")):
            for field in current:
                setattr(self._trainer.state, field, self.committed.get(field))
