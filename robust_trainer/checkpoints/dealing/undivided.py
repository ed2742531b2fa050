"""Finds out how a loss counts in a step, where upstream leaves the division to a trainer whose loss we don't know."""

import contextlib
from collections.abc import Iterator

import torch

from ...compat import tracing
from ...compat.overrides import Call

_COUNT = "num_items_in_batch"


class UndividedLoss:
    """A loss that upstream trusts to divide by the step's count. A classifier's takes the count, and returns a mean.

    Upstream then adds up the micro-batches' means, so the gradient's size depends on how the step is divided.
    """

    def __init__(self, trainer: object) -> None:
        self._usage = tracing.Usage()
        self._is_followed = False
        # Upstream's own compute_loss multiplies by the counted ranks, and shows itself by handing on the count.
        self.is_multiplied_by_ranks = getattr(trainer, "compute_loss_func", None) is not None

    @property
    def divides_by_count(self) -> bool:
        return self._usage.used

    @contextlib.contextmanager
    def following(self, call: Call) -> Iterator[Call]:
        """Gives the call of ``training_step`` to make. The first one shows what becomes of the count."""
        count = call.get(_COUNT)
        if self._is_followed or count is None:
            yield call
            return
        self._is_followed = True
        with call.get("model").register_forward_pre_hook(self._note_arguments, with_kwargs=True):
            yield call.changed(_COUNT, tracing.trace(count, self._usage))

    def _note_arguments(self, _model: torch.nn.Module, _args: object, kwargs: dict[str, object]) -> None:
        self.is_multiplied_by_ranks |= _COUNT in kwargs
