"""The guard that keeps a gradient for a router's auxiliary loss under gradient checkpointing."""

import functools

import torch

from ..compat import recomputation
from ..session import Session
from .base import Guard


class RouterGradient(Guard):
    """Has layers recomputed in the non-reentrant way, where the reentrant one would leave that loss a constant."""

    name = "steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._layers: list[torch.nn.Module] = []  # Those that are cured.

    def on_train_begin(self) -> None:
        layers = list(filter(recomputation.can_leave_reentrance, recomputation.checkpointed(self.trainer.model)))
        if not layers or not recomputation.loss_overhears_routers(self.trainer):
            return
        message = (
            "The router's auxiliary loss would get no gradient, as reentrant gradient checkpointing gives the routers' "
            "logits none. So nothing would balance the experts."
        )
        if recomputation.needs_reentrance(self.trainer):
            way_out = "Upgrade DeepSpeed to 0.19.3, or turn gradient checkpointing off."
            self.findings.add("router_loss_cut", f"{message} {way_out}")
            self.findings.enforce(self.session.ranks)
        elif self.findings.cure("router_loss_cut", message):
            self._layers = layers

    def on_micro_batch(self) -> None:
        """Each time, since a callback that generates may turn checkpointing off and on again."""
        if not self._layers:
            self.leave(Guard.on_micro_batch)
        for layer in self._layers:
            if recomputation.can_leave_reentrance(layer):
                recompute = vars(layer)["_gradient_checkpointing_func"]
                vars(layer)["_gradient_checkpointing_func"] = functools.partial(recompute, use_reentrant=False)
