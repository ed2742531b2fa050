"""Watches what a script's own loss does to tensors, outside the model's body. It changes nothing."""

import contextlib
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function
from transformers import PreTrainedModel

from ...compat.adapter import TrainerAdapter
from ...compat.attacher import assigned
from ...compat.hooks import Hook, Original
from ...compat.libraries import library_packages

_WAYS_OUT_OF_TORCH = {"item", "tolist", "numpy", "__float__", "__int__", "__array__", "__format__", "__repr__"}
# Stock's own loss is reached through us. The others wrap the model or talk to other ranks, which a trial leaves out.
_NOT_THE_SCRIPTS_WORK = ("robust_trainer.", "accelerate.", "torch.nn.parallel.", "torch.distributed.")
_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)  # From torch 2.3.


class Operation(NamedTuple):
    """A line of the script, and the function of torch's that it calls. There is none if a library calls for it."""

    file: str
    line: int
    function: str | None


class LossWatch(TorchFunctionMode):
    """Notes the operations of a loss, and if ``keeps_values``, the tensors that it turns into plain numbers."""

    def __init__(self, adapter: TrainerAdapter, keeps_values: bool = False) -> None:
        super().__init__()
        self._adapter = adapter
        self._keeps_values = keeps_values
        self._libraries = library_packages()
        self._is_listening = False
        self._applied: set[Operation] = set()
        self._times_zero: set[Operation] = set()
        self.values: list[torch.Tensor] = []

    @property
    def operations(self) -> set[Operation]:
        """A term that is multiplied by zero has not shown yet what it does."""
        return self._applied - self._times_zero

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        adapter = self._adapter
        models = (module for module in adapter.trainer.model.modules() if isinstance(module, PreTrainedModel))
        body = next((model for model in models if model.base_model is model), None)
        with (
            adapter.attach(Hook.COMPUTE_LOSS, self._loss),
            adapter.attach(Hook.LOG, self._unwatched),  # A trial never gets to the callbacks.
            contextlib.nullcontext() if body is None else adapter.attach(Hook.MODULE_FORWARD, self._unwatched, body),
        ):
            yield

    def _loss(self, compute_loss: Original, /, *args: object, **kwargs: object) -> object:
        with self, assigned(self, "_is_listening", True):
            return compute_loss(*args, **kwargs)

    def _unwatched(self, method: Original, /, *args: object, **kwargs: object) -> object:
        """torch shows a mode nothing from within one function, so the body's many operations cost nothing."""
        if not self._is_listening:
            return method(*args, **kwargs)
        return handle_torch_function(lambda: method(*args, **kwargs), ())

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if _is_compiling():
            return function(*args, **(kwargs or {}))
        self._note(getattr(function, "__name__", ""), args)
        with assigned(self, "_is_listening", False):
            return function(*args, **(kwargs or {}))

    def _note(self, name: str, args: tuple[object, ...]) -> None:
        frame, is_direct = self._scripts_frame()
        if frame is None:
            return
        operation = Operation(frame.f_code.co_filename, frame.f_lineno, name if is_direct else None)
        self._applied.add(operation)
        if is_direct and "mul" in name and any(isinstance(value, int | float) and value == 0 for value in args):
            self._times_zero.add(operation)
        if self._keeps_values and name in _WAYS_OUT_OF_TORCH and isinstance(args[0], torch.Tensor):
            self.values.append(args[0].detach().clone())

    def _scripts_frame(self) -> tuple[FrameType | None, bool]:
        """The nearest one, and whether only torch lies between."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_globals is globals():
            frame = frame.f_back
        is_direct = True
        while frame is not None:
            module = frame.f_globals.get("__name__", "")
            if module.startswith(_NOT_THE_SCRIPTS_WORK):
                break
            if (package := module.partition(".")[0]) not in self._libraries:
                return frame, is_direct
            is_direct = is_direct and package == "torch"
            frame = frame.f_back
        return None, False
