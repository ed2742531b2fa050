"""``background_save``: a snapshot in reused host memory, from which a thread writes the large files."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from .. import host_memory
from ..compat import reporting
from ..compat.hooks import Hook, Original
from ..compat.overrides import handles, overrides
from ..engines import Engine, Feature
from .checks import SAVE_METHODS

_HEADROOM = 1.25
_PINNED_HEADROOM = 2.0  # torch rounds each pinned allocation up to a power of two.


class Snapshot:
    """Its buffers are allocated by the first save."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._buffers: list[torch.Tensor] = []
        self._copied: dict[tuple[torch.device, int], torch.Tensor] = {}
        self._frozen: set[int] = set()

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
        if not self._buffers and needed_bytes * headroom > host_memory.free_bytes():
            return f"a snapshot of {needed_bytes / 1e9:.1f} GB doesn't fit in the free host memory"
        return None

    @contextlib.contextmanager
    def deferring(self, folder: Path, jobs: list[Callable[[], object]]) -> Iterator[None]:
        """Inside, upstream's save writes the small files, and the weights and the optimizer become ``jobs``."""
        model = self._trainer.model
        attach = self._engine.adapter.attach
        self._copied = {}
        # An adapter's save is handed the frozen base too, which never changes and isn't written.
        frozen = [one for one in model.parameters() if not one.requires_grad] if isinstance(model, PeftModel) else []
        self._frozen = {one.data_ptr() for one in frozen}

        def save_pretrained(call: Original, _path: str, state_dict: object = None, **kwargs: object) -> None:
            copy = self._copy(model.state_dict() if state_dict is None else state_dict)
            # Not to the path given, which transformers 4.38 will have renamed by then.
            jobs.append(functools.partial(call, str(folder), state_dict=copy, **kwargs))

        def optimizer_state(call: Original) -> dict[str, object]:
            jobs.append(functools.partial(torch.save, self._copy(call()), str(folder / "optimizer.pt")))
            return {}

        def later(call: Original, *args: object, **kwargs: object) -> None:
            jobs.append(functools.partial(call, *args, **kwargs))

        # A prompt encoder's output is computed when it is saved, so that can't wait.
        live = isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning
        with attach(Hook.OPTIMIZER_STATE, optimizer_state) as stack:
            if isinstance(model, PeftModel | PreTrainedModel) and not live:
                stack.enter_context(attach(Hook.SAVE_PRETRAINED, save_pretrained))
            if not overrides(self._trainer, "create_model_card"):
                stack.enter_context(attach(Hook.MODEL_CARD, later))
            yield
        for device in {device for device, _ in self._copied if device.type == "cuda"}:
            torch.cuda.synchronize(device)

    def _copy(self, value: object) -> object:
        if isinstance(value, dict):
            copy = type(value)((key, self._copy(item)) for key, item in value.items())
            if hasattr(value, "_metadata"):
                copy._metadata = value._metadata  # type: ignore[attr-defined]
            return copy
        if type(value) is list:
            return [self._copy(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.is_sparse:
            return value.detach().to("cpu", copy=True)
        if value.is_meta or value.data_ptr() in self._frozen:
            return value
        # Whole storages are copied, once each, so that tied weights stay tied.
        storage = value.untyped_storage()
        key = (value.device, storage.data_ptr())
        if key not in self._copied:
            source = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
            buffer = self._buffer(len(self._copied), len(source), pinned=value.is_cuda)
            self._copied[key] = buffer.copy_(source, non_blocking=value.is_cuda)
        view = torch.empty(0, dtype=value.dtype, device="cpu")
        return view.set_(self._copied[key].untyped_storage(), value.storage_offset(), value.shape, value.stride())

    def _buffer(self, index: int, size: int, pinned: bool) -> torch.Tensor:
        if index >= len(self._buffers) or len(self._buffers[index]) != size:
            self._buffers[index : index + 1] = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)]
        return self._buffers[index]
