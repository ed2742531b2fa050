"""The engine for DDP, where a batch may take several passes as long as the other ranks see the collectives of one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..compat.adapter import TrainerAdapter
from ..compat.hooks import Hook, Original
from .base import Block, Engine, Feature
from .tensors import uncompiled


class Ddp(Engine):
    """The engine of replicas that all-reduce their gradients.

    While the model isn't wrapped in DDP, this is the engine of one process.
    """

    def __init__(self, adapter: TrainerAdapter) -> None:
        super().__init__(adapter)
        # How far this rank has come in the collectives of one micro-batch.
        self._forward_begun = False
        self._reduction: _Reduction | None = None

    @property
    def _ddp(self) -> DistributedDataParallel | None:
        model = uncompiled(self.trainer.model_wrapped)
        return model if isinstance(model, DistributedDataParallel) else None

    def why_not(self, feature: Feature) -> str | None:
        if feature is Feature.PIECES and getattr(self._ddp, "static_graph", False):
            return "DDP's static graph allows only one pass"
        return super().why_not(feature)

    def begin_passes(self) -> bool:
        self._forward_begun = False
        self._reduction = None
        return self._ddp is not None

    def unsynchronised(self) -> Block:
        return contextlib.nullcontext() if self._ddp is None else self._ddp.no_sync()

    @contextlib.contextmanager
    def running_pass(self, last: bool) -> Iterator[None]:
        if (ddp := self._ddp) is None:
            yield
            return

        def pre_forward(call: Original, /, *args: object, **kwargs: object) -> object:
            result = call(*args, **kwargs)
            self._forward_begun = True
            return result

        def forward(call: Original, /, *args: object, **kwargs: object) -> object:
            self._forward_begun = True
            return call(*args, **kwargs)

        def backward(call: Original, loss: torch.Tensor, **options: object) -> object:
            if ddp.require_backward_grad_sync:
                self._reduction = _Reduction(ddp, loss)
            return call(loss, **options)

        # The second serves where the first is missing. Under torch.compile it would be traced along with the model.
        has_own_step = self.adapter.require(Hook.DDP_PRE_FORWARD, ddp)
        hook, handler = (Hook.DDP_PRE_FORWARD, pre_forward) if has_own_step else (Hook.DDP_FORWARD, forward)
        with (
            self.adapter.attach(hook, handler, ddp),
            self.adapter.attach(Hook.BACKWARD, backward),
            contextlib.nullcontext() if last else ddp.no_sync(),
        ):
            yield
        self._reduction = None  # It would keep the gradient alive after the step.

    def finish_failed_pass(self, token_pass: Callable[[], object]) -> None:
        reduction = self._reduction
        self._reduction = None
        if reduction is not None:
            reduction.finish()
        elif self._ddp is not None:
            self._ddp.require_forward_param_sync &= not self._forward_begun
            token_pass()


class _Reduction:
    """Watches one backward pass under DDP, so that a rank that fails in it can still send what the others await."""

    def __init__(self, ddp: DistributedDataParallel, loss: torch.Tensor) -> None:
        self._loss = loss if ddp.find_unused_parameters else None  # On old torch its grad_fn dies without it.
        trainable = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
        self._before = [(parameter, parameter.grad, getattr(parameter.grad, "_version", 0)) for parameter in trainable]

    def finish(self) -> None:
        """Collective. Feeds zeros to every parameter whose gradient never arrived.

        The sum is wrong, and must be thrown away.
        """
        waiting = [
            parameter
            for parameter, grad, version in self._before
            if parameter.grad is grad and getattr(grad, "_version", 0) == version
        ]
        if self._loss is not None:  # DDP has already excused the parameters outside the graph.
            used = _leaves(self._loss.grad_fn)
            waiting = [parameter for parameter in waiting if id(parameter) in used]
            self._loss = None
        if waiting:
            torch.stack([parameter.sum().float() for parameter in waiting]).sum().mul(0).backward()


def _leaves(root: Any) -> set[int]:
    seen = {root}
    unvisited = [root]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                unvisited.append(node)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
