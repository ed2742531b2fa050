"""``RobustSFTTrainer``: the four overrides that answer the founding bug reports.

Each does its guard's work over what ``RobustTrainerMixin`` gives any trainer. The guards also stand outside every
override, for a subclass that skips ``super()``, and doing their work twice is harmless. A disabled guard is ``None``.
"""

import functools
from typing import cast

import torch
from trl import SFTTrainer

from .compat import constructor
from .compat.adapter import Batch
from .compat.token_counts import counted_on_device, counts_off_device
from .guards.loss_scaling import LossScaling
from .guards.optimizer_state import OptimizerState
from .guards.values import Values
from .mixin import RobustTrainerMixin, session_of
from .sft.task import SFTTask


class RobustSFTTrainer(RobustTrainerMixin, SFTTrainer):
    """trl's ``SFTTrainer``, guarded. It takes the same arguments, in any supported version's spelling.

    A healthy run gives stock's weights bit for bit. Subclasses may override with any supported version's signatures.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        given = constructor.translate(args, kwargs)
        super().__init__(_task=SFTTask(given), **given.kwargs)

    def _prepare_dataset(self, *args: object, **kwargs: object) -> object:
        """Stock's rows. Conversations get mended tool calls, and with ``assistant_only_loss`` their served prompts."""
        task = cast(SFTTask, session_of(self).task)
        return task.datasets.prepare(self, super()._prepare_dataset, *args, **kwargs)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, object]:
        """Stock's loss. Without ``num_items_in_batch`` it has the scale of a mean over this batch."""
        session = session_of(self)
        upstream = session.overrides.upstream("compute_loss", super().compute_loss)
        stock = functools.partial(upstream, model, inputs, return_outputs=return_outputs)

        def compute(count: torch.Tensor | None) -> torch.Tensor:
            if not counts_off_device(inputs):
                return stock(num_items_in_batch=count)
            with counted_on_device(session.adapter, model, inputs, self.accelerator.device):
                return stock(num_items_in_batch=count)

        scaling = session.guard(LossScaling)
        return scaling.upstream_loss(compute, inputs, num_items_in_batch) if scaling else compute(num_items_in_batch)

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        """Stock's optimizer. Its state is matched to its parameters' dtype and device before each update."""
        optimizer = super().create_optimizer(model)
        if matching := session_of(self).guard(OptimizerState):
            matching.arm(self.optimizer)
        return optimizer

    def _maybe_log_save_evaluate(
        self,
        tr_loss: torch.Tensor,
        grad_norm: object,
        model: torch.nn.Module,
        trial: object,
        epoch: float,
        ignore_keys_for_eval: list[str] | None,
        start_time: float | None = None,
        learning_rate: float | None = None,
    ) -> None:
        """Stock's logging, evaluation and saving, with a gradient norm that the log history can be saved with."""
        if values := session_of(self).guard(Values):
            grad_norm = values.grad_norm(grad_norm)
        super()._maybe_log_save_evaluate(
            tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate
        )

    def _save_checkpoint(self, model: torch.nn.Module, trial: object, metrics: dict[str, float] | None = None) -> None:
        """Stock's checkpoint, with a log history of plain JSON, whoever added to it."""
        if values := session_of(self).guard(Values):
            values.clean_state()
        super()._save_checkpoint(model, trial, metrics)  # The mixin keeps it out of sight until it is whole.
