"""Logged values become plain JSON before a callback or the trainer state sees them."""

import enum
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..compat import seams
from ..record.events import Events

MAX_DEPTH = 32
MAX_ELEMENTS = 100_000


class _Unconvertible(Exception):
    pass


def plain_json(value: Any, replaced: Callable[[str], None], within: tuple[int, ...] = ()) -> Any:
    """``replaced`` is told of each part that had to become a description of itself."""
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


def _container(value: Any, replaced: Callable[[str], None], within: tuple[int, ...]) -> Any:
    if len(value) > MAX_ELEMENTS:
        raise _Unconvertible(f"over {MAX_ELEMENTS:,} elements")

    def convert(item: Any) -> Any:
        return plain_json(item, replaced, within)

    if isinstance(value, Mapping):
        return {str(convert(key)): convert(item) for key, item in value.items()}
    return [convert(item) for item in value]


def _simpler(value: Any) -> Any:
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


_SCALARS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (np.bool_, bool),
    (numbers.Integral, int),
    (numbers.Real, float),
    (str, lambda text: "".join(text)),
    (os.PathLike, os.fsdecode),
)


class Values:
    def __init__(self, trainer: Any, events: Events) -> None:
        self._trainer = trainer
        self._events = events
        self._history: list[Any] = []
        self._cleaned = 0
        seams.wrap(trainer, "evaluation_loop", self._evaluation)

    def clean(self, logs: dict[Any, Any]) -> None:
        """In place, because upstream hands the same mapping to callbacks and returns it to the caller."""
        for name in list(logs):
            if type(name) is not str or type(logs[name]) not in (bool, int, float, str):
                value = logs.pop(name) if type(name) is not str else logs[name]
                logs[str(name)] = plain_json(value, lambda what, name=name: self._warn(name, what))  # type: ignore[misc]

    def _warn(self, name: Any, description: str) -> None:
        self._events.once(
            "value_replaced",
            f"The logged value {name!r} holds {description}, which can't be written as JSON, so that text stands in "
            "for it. Log numbers, strings, or lists and mappings of them.",
            key=str(name),
        )

    def clean_state(self) -> None:
        """Also covers entries that a subclass or callback appended to the history itself."""
        state = self._trainer.state
        if state.log_history is not self._history:
            self._history, self._cleaned = state.log_history, 0
        for entry in self._history[min(self._cleaned, len(self._history) - 1) :]:
            self.clean(entry)
        self._cleaned = len(self._history)
        state.best_metric = plain_json(state.best_metric, seams.ignore)

    def _evaluation(self, evaluation_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer

        # Upstream's own conversion comes first, and fails on what it doesn't know.
        def compute_metrics(*inner_args: Any, **inner_kwargs: Any) -> Any:
            metrics = users(*inner_args, **inner_kwargs)
            if isinstance(metrics, Mapping):
                self.clean(metrics := dict(metrics))
            return metrics

        users = trainer.compute_metrics
        with seams.assigned(trainer, "compute_metrics", users and compute_metrics):
            output = evaluation_loop(*args, **kwargs)
        self.clean(output.metrics or {})
        return output
