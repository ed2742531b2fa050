"""Finds the mean over an evaluation batch's labels behind the loss that upstream returns for it.

Since transformers 4.57 the summed loss may be divided by another count: one over all ranks, or of unshifted labels.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import tracing
from .adapter import TrainerAdapter
from .hooks import Hook, Original
from .overrides import Call, overrides, parameters

_COUNT = "num_items_in_batch"


class EvaluationScale:
    """Watches one ``prediction_step``, to learn what its loss was divided by."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self._adapter = adapter
        self._trainer = adapter.trainer
        self._is_overridden = bool(overrides(self._trainer, "compute_loss"))
        self._count: Any = None
        self._usage = tracing.Usage()
        self._model_got_count = False

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        with self._adapter.attach(Hook.LABEL_COUNT, self._note_count), contextlib.ExitStack() as stack:
            if self._is_overridden:
                stack.enter_context(self._adapter.attach(Hook.COMPUTE_LOSS, self._follow_count))
                stack.enter_context(model.register_forward_pre_hook(self._note_inputs, with_kwargs=True))
            yield

    def _note_count(self, count_labels: Original, /, *args: object, **kwargs: object) -> object:
        self._count = count_labels(*args, **kwargs)
        return self._count

    def _note_inputs(self, _model: object, _args: object, kwargs: Mapping[str, object]) -> None:
        self._model_got_count |= kwargs.get(_COUNT) is not None

    def _follow_count(self, compute_loss: Original, /, *args: object, **kwargs: object) -> object:
        call = Call("compute_loss", args, kwargs)
        if (count := call.get(_COUNT)) is None:
            return call.to(compute_loss)
        result = call.changed(_COUNT, tracing.trace(count, self._usage)).to(compute_loss)
        return (tracing.plain(result[0]), *result[1:]) if isinstance(result, tuple) else tracing.plain(result)

    def mean_of(self, loss: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The mean over this rank's batch, which has that many ``labels``."""
        trainer = self._trainer
        if self._count is None or (self._is_overridden and not (self._usage.used or self._model_got_count)):
            return loss
        if trainer.args.average_tokens_across_devices:
            loss = loss / trainer.args.world_size
        smoother = trainer.label_smoother
        if smoother is not None and _COUNT not in {parameter.name for parameter in parameters(smoother.__call__)}:
            return loss
        return loss * self._count / labels
