"""Takes the snapshot for ``background_save``, from which a thread writes the large files."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from .. import host_memory
from ..compat import reporting
from ..compat.hooks import Hook, Original
from ..compat.overrides import handles, overrides
from ..engines import Engine, Feature
from .checks import SAVE_METHODS
from .snapshot_memory import SnapshotMemory

State = dict[str, Any]
_HEADROOM = 1.25
_PINNED_HEADROOM = 2.0  # torch rounds each pinned allocation up to a power of two.


class Snapshot:
    """A copy of the weights and optimizer state in host memory, which a thread writes while training goes on.

    Its buffers are allocated by the first save.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._memory = SnapshotMemory()
        self._uncopied: str | None = None  # Why a state of the current save is still the live one.

    def obstacle(self, needed_bytes: int) -> str | None:
        """Why this save has to be written in the foreground."""
        trainer = self._trainer
        if why := self._engine.why_not(Feature.BACKGROUND_SAVE):
            return why
        if getattr(trainer.model, "hf_quantizer", None) is not None and not isinstance(trainer.model, PeftModel):
            return "a quantized model is saved from its live weights"
        if trainer.args.push_to_hub:
            return "push_to_hub needs the files at once"
        for method in SAVE_METHODS:
            if overrides(trainer, method):
                return f"{type(trainer).__name__}.{method} may need the files at once"
        for callback in trainer.callback_handler.callbacks:
            if handles(callback, "on_save") and not reporting.leaves_checkpoints_alone(callback):
                return f"{type(callback).__name__}.on_save may need the files at once"
        headroom = _PINNED_HEADROOM if trainer.args.device.type == "cuda" else _HEADROOM
        if not self._memory.is_allocated and needed_bytes * headroom > host_memory.free_bytes():
            return f"a snapshot of {needed_bytes / 1e9:.1f} GB doesn't fit in the free host memory"
        return None

    @contextlib.contextmanager
    def deferring(
        self, folder: Path, jobs: list[Callable[[], object]], announce_obstacle: Callable[[str], None]
    ) -> Iterator[None]:
        """Let upstream's save write the small files, and turn the weights and the optimizer into ``jobs``.

        If a state can't be copied, the jobs are done on leaving, before training can change it.
        """
        self._uncopied = None
        try:
            with self._writes_as_jobs(folder, jobs):
                yield
        finally:
            self._memory.end()
        if self._uncopied:
            announce_obstacle(self._uncopied)
            while jobs:
                jobs.pop(0)()

    @contextlib.contextmanager
    def _writes_as_jobs(self, folder: Path, jobs: list[Callable[[], object]]) -> Iterator[None]:
        model = self._trainer.model
        attach = self._engine.adapter.attach

        def save_pretrained(call: Original, _path: str, state_dict: State | None = None, **kwargs: object) -> None:
            state = model.state_dict() if state_dict is None else state_dict
            if isinstance(model, PeftModel):
                copy = {**state, **self._copy(_adapters_changing_part(model, state), "model")}
            else:
                copy = self._copy(state, "model")
            # Not to the path given, which transformers 4.38 will have renamed by then.
            jobs.append(functools.partial(call, str(folder), state_dict=copy, **kwargs))

        def optimizer_state(call: Original) -> dict[str, object]:
            jobs.append(functools.partial(torch.save, self._copy(call(), "optimizer"), str(folder / "optimizer.pt")))
            return {}

        def defer(call: Original, *args: object, **kwargs: object) -> None:
            jobs.append(functools.partial(call, *args, **kwargs))

        # A prompt encoder's output is computed when it is saved, so that can't wait.
        live = isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning
        with attach(Hook.OPTIMIZER_STATE, optimizer_state), contextlib.ExitStack() as stack:
            if isinstance(model, PeftModel | PreTrainedModel) and not live:
                stack.enter_context(attach(Hook.SAVE_PRETRAINED, save_pretrained))
            if not overrides(self._trainer, "create_model_card"):
                stack.enter_context(attach(Hook.MODEL_CARD, defer))
            yield

    def _copy(self, state: State, owner: str) -> State:
        """Return a copy of the state, or else note why there is none and return the state itself."""
        if self._uncopied is None:
            try:
                return self._memory.copy(state)
            except Exception as error:  # Pickling runs the code of whatever the state holds.
                self._uncopied = f"the {owner}'s state can't be copied ({type(error).__name__})"
        return state


def _adapters_changing_part(model: PeftModel, state: State) -> State:
    """What peft may write and training may change: the trainable weights, and the adapter's own buffers.

    The rest is the base, which may keep its weights and their scales in buffers, or in no attribute at all.
    """
    trainable = {weight.data_ptr() for weight in model.parameters() if weight.requires_grad}
    frozen = {weight.data_ptr() for weight in model.parameters() if not weight.requires_grad}

    def may_change(name: str, value: object) -> bool:
        if not isinstance(value, torch.Tensor) or value.data_ptr() in trainable:
            return True
        is_adapters = not model.peft_config.keys().isdisjoint(name.split("."))
        return is_adapters and value.data_ptr() not in frozen

    return {name: value for name, value in state.items() if may_change(name, value)}
