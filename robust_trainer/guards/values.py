"""Turns logged values into plain JSON before a callback or the trainer state sees them."""

import enum
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..compat.hooks import Handler, Hook, Original, ignore
from ..session import Session
from .base import Boundary, Guard

MAX_DEPTH = 32
MAX_ELEMENTS = 100_000


class _Unconvertible(Exception):
    """A value that has no JSON form. Its message says why, where the type alone doesn't."""


def plain_json(value: object, replaced: Callable[[str], None], within: tuple[int, ...] = ()) -> object:
    """The value as plain JSON. ``replaced`` is told of each part that had to become a description of itself."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    try:
        if len(within) >= MAX_DEPTH or id(value) in within:
            raise _Unconvertible(f"nested in itself or over {MAX_DEPTH} deep")
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            return _container(value, replaced, (*within, id(value)))
        return plain_json(_simpler(value), replaced, (*within, id(value)))
    except Exception as error:  # Anything can be logged, and so can fail in any way.
        why = f", {error}" if isinstance(error, _Unconvertible) and str(error) else ""
        description = f"<{type(value).__name__}{why}>"
        replaced(description)
        return description


def _container(value: Any, replaced: Callable[[str], None], within: tuple[int, ...]) -> object:
    if len(value) > MAX_ELEMENTS:
        raise _Unconvertible(f"over {MAX_ELEMENTS:,} elements")

    def convert(item: object) -> object:
        return plain_json(item, replaced, within)

    if isinstance(value, Mapping):
        return {str(convert(key)): convert(item) for key, item in value.items()}
    return [convert(item) for item in value]


def _simpler(value: object) -> object:
    if isinstance(value, torch.Tensor | np.ndarray):
        size = math.prod(value.shape)
        if size > MAX_ELEMENTS:
            raise _Unconvertible(f"over {MAX_ELEMENTS:,} elements")
        if isinstance(value, torch.Tensor):
            value = value.detach()
            value = value.dequantize() if value.is_quantized else value.to_dense()
        return value.item() if size == 1 else value.tolist()
    if isinstance(value, enum.Enum):
        return value.value
    for kind, convert in _SCALARS:
        if isinstance(value, kind):
            return convert(value)
    raise _Unconvertible


_SCALARS: tuple[tuple[type, Callable[..., object]], ...] = (
    (np.bool_, bool),
    (numbers.Integral, int),
    (numbers.Real, float),
    (str, lambda text: "".join(text)),
    (os.PathLike, os.fsdecode),
)


class Values(Guard):
    """Converts the logs, the metrics and the state's history to plain JSON. Each conversion can be applied twice."""

    name = "values"
    lasting = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._history: Sequence[dict[str, object]] = ()
        self._cleaned = 0  # How many of its entries have been converted.

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.EVALUATION_LOOP: self._evaluation, Hook.ON_LOG: self._on_log, Hook.SAVE_CHECKPOINT: self._save}

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        if self.trainer.control.should_log:
            boundary.call = boundary.call.changed("grad_norm", self.grad_norm(boundary.call.get("grad_norm")))

    def grad_norm(self, norm: object) -> object:
        """The norm as a number, on a step that logs it.

        Reading it waits for the device, so on the other steps it stays a tensor.
        """
        return plain_json(norm, ignore) if self.trainer.control.should_log else norm

    def _on_log(
        self, on_log: Original, args: object, state: object, control: object, logs: dict[str, object], **kwargs: object
    ) -> object:
        self.clean(logs)
        self.clean_state()
        return on_log(args, state, control, logs, **kwargs)

    def _save(self, save_checkpoint: Original, /, *args: object, **kwargs: object) -> object:
        self.clean_state()
        return save_checkpoint(*args, **kwargs)

    def clean(self, logs: dict[str, object]) -> None:
        """Converts in place, because upstream hands the same mapping to callbacks and returns it to the caller."""
        for name in list(logs):
            if type(name) is not str or type(logs[name]) not in (bool, int, float, str):
                value = logs.pop(name) if type(name) is not str else logs[name]
                logs[str(name)] = plain_json(value, lambda what, name=name: self._warn(name, what))  # type: ignore[misc]

    def _warn(self, name: object, description: str) -> None:
        self.events.once(
            "value_replaced",
            f"The logged value {name!r} holds {description}, which can't be written as JSON, so that text stands in "
            "for it. Log numbers, strings, or lists and mappings of them.",
            key=str(name),
        )

    def clean_state(self) -> None:
        """Converts the state's history, with the entries that a subclass or callback appended itself."""
        state = self.trainer.state
        if state.log_history is not self._history:
            self._history = state.log_history
            self._cleaned = 0
        for entry in self._history[min(self._cleaned, len(self._history) - 1) :]:
            self.clean(entry)
        self._cleaned = len(self._history)
        state.best_metric = plain_json(state.best_metric, ignore)

    def _evaluation(self, evaluation_loop: Original, /, *args: object, **kwargs: object) -> object:
        # Upstream's own conversion comes first, and fails on what it doesn't know.
        def compute_metrics(*inner_args: object, **inner_kwargs: object) -> object:
            metrics = users(*inner_args, **inner_kwargs)
            if isinstance(metrics, Mapping):
                self.clean(metrics := dict(metrics))
            return metrics

        users = self.trainer.compute_metrics
        with self.adapter.assign(Hook.COMPUTE_METRICS, users and compute_metrics):
            output = evaluation_loop(*args, **kwargs)
        self.clean(output.metrics or {})
        return output
