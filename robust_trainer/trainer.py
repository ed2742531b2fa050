"""``RobustSFTTrainer``: the four overrides that answer the founding bug reports.

Their guards can be applied twice, and the session applies them again from outside, for a subclass that skips
``super()``. A guard that is disabled is ``None``.
"""

import functools

import torch
from trl import SFTTrainer

from .compat import constructor
from .compat.adapter import Batch
from .compat.masks import keep_masks
from .compat.preparation import Preparation
from .compat.token_counts import counted_on_device
from .guards.checkpoints import Checkpoints
from .guards.loss_scaling import LossScaling
from .guards.optimizer_state import OptimizerState
from .guards.values import Values
from .mixin import GuardedTrainerMixin, session_of
from .sft.checks import check_data
from .sft.rules import SFTBatchRules
from .sft.source import RowFinder, Source


class RobustSFTTrainer(GuardedTrainerMixin, SFTTrainer):
    """trl's ``SFTTrainer``, guarded. It takes the same arguments, in any supported version's spelling.

    A healthy run gives stock's weights bit for bit. Subclasses may override with any supported version's signatures.
    """

    def __init__(self, *args: object, **kwargs: object) -> None:
        given = constructor.translate(args, kwargs)
        source = Source(*given.source, given.settings, given.evaluation)
        rules = SFTBatchRules()
        super().__init__(given, rules, [functools.partial(check_data, source)])
        rules.finder = RowFinder(source, self.train_dataset)
        keep_masks(self, Preparation(self, given.settings))

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, object]:
        """Stock's loss. Without ``num_items_in_batch`` it has the scale of a mean over this batch."""
        session = session_of(self)
        stock = functools.partial(session.overrides.upstream, "compute_loss", super().compute_loss)

        def compute(count: torch.Tensor | None) -> torch.Tensor:
            # trl gathers its token counts, which fails unless they are on the accelerator's device.
            with counted_on_device(session.adapter, model, inputs, self.accelerator.device):
                return stock(model=model, inputs=inputs, return_outputs=return_outputs, num_items_in_batch=count)

        scaling = session.guard(LossScaling)
        return scaling.upstream_loss(compute, inputs, num_items_in_batch) if scaling else compute(num_items_in_batch)

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        """Stock's optimizer. Its state is matched to its parameters' dtype and device before each update."""
        session = session_of(self)
        optimizer = session.overrides.upstream("create_optimizer", super().create_optimizer, model=model)
        if matching := session.guard(OptimizerState):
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
        session = session_of(self)
        if values := session.guard(Values):
            grad_norm = values.grad_norm(grad_norm)  # A number, or the log history could not be saved as JSON.
        session.overrides.upstream(
            "_maybe_log_save_evaluate",
            super()._maybe_log_save_evaluate,
            tr_loss=tr_loss,
            grad_norm=grad_norm,
            model=model,
            trial=trial,
            epoch=epoch,
            ignore_keys_for_eval=ignore_keys_for_eval,
            start_time=start_time,
            learning_rate=learning_rate,
        )

    def _save_checkpoint(self, model: torch.nn.Module, trial: object, metrics: dict[str, float] | None = None) -> None:
        session = session_of(self)
        stock = functools.partial(session.overrides.upstream, "_save_checkpoint", super()._save_checkpoint)
        write = functools.partial(stock, model=model, trial=trial, metrics=metrics)
        if values := session.guard(Values):
            values.clean_state()  # The log history becomes plain JSON, whoever added to it.
        if checkpoints := session.guard(Checkpoints):
            checkpoints.saver.writer.stage(write)  # Out of sight until it is whole.
        else:
            write()
