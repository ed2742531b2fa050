"""A trial that no other rank hears of, and that leaves the model's modules as they were."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..compat.adapter import Batch, TrainerAdapter
from ..compat.hooks import Hook
from ..compat.overrides import installed_call
from ..engines import Engine
from ..engines.tensors import is_compiled, unwrapped
from .trial import trial_mode

LARGEST_COPIED = 1 << 20  # A larger buffer is a mask or a table, and no running statistic.
_CONTAINERS = (dict, OrderedDict, list, set)
_WEIGHT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class CannotTry(Exception):
    """The reason why a trial can't be made."""


@contextlib.contextmanager
def isolated(engine: Engine) -> Iterator[torch.nn.Module]:
    """``trial_mode`` with a gradient where that is allowed, for trials that every run makes unasked."""
    model = unwrapped(engine.trainer.model)
    with contextlib.ExitStack() as stack:
        if is_compiled(engine.trainer.model_wrapped if engine.is_sharded else model):
            if not hasattr(getattr(torch, "compiler", None), "set_stance"):
                raise CannotTry("this torch would compile the model again for it")
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(gathering_nothing(engine.adapter))
        if not engine.is_sharded:  # Such an engine keeps its own state in the modules, and takes no gradient here.
            stack.enter_context(modules_restored(model))
            stack.enter_context(weights_unwatched(model))
        to_call = stack.enter_context(trial_mode(engine, with_gradient=True))
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and type(getattr(module, "weight", None)) is not torch.nn.Parameter:
                module.training = True  # Outside training, a quantized layer may repack its weight for inference.
        yield to_call


def gathering_nothing(adapter: TrainerAdapter) -> contextlib.AbstractContextManager[object]:
    """trl gathers its metrics inside the loss, and a rank whose trial failed would leave the others waiting."""
    return adapter.attach(Hook.GATHER, lambda _gather, value: torch.atleast_1d(value))


@contextlib.contextmanager
def modules_restored(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what a forward pass notes in its modules: a counter, a running mean, a rotary table, a hook of its own."""
    attributes = [vars(module) for module in model.modules()]
    held = [value for table in attributes for value in table.values() if type(value) in _CONTAINERS]
    containers: list[Any] = [*attributes, *held]
    before = [container.copy() for container in containers]
    restore_buffers = tensors_snapshot(buffer for buffer in model.buffers() if buffer.numel() <= LARGEST_COPIED)
    try:
        yield
    finally:
        for container, items in zip(containers, before, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        restore_buffers()


def tensors_snapshot(tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Returns what undoes all later writes into these tensors."""
    copies = [(tensor, tensor._version, tensor.detach().clone()) for tensor in tensors if not tensor.is_inference()]

    def restore() -> None:
        for tensor, version, before in copies:
            if tensor._version != version:
                tensor.detach().copy_(before)

    return restore


@contextlib.contextmanager
def weights_unwatched(model: torch.nn.Module) -> Iterator[None]:
    """Silences the hooks on the weights, in which some optimizers step, and sets their gradients back."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [weight.grad for weight in weights]
    tables = [table for weight in weights for name in _WEIGHT_HOOKS if (table := getattr(weight, name, None))]
    hooks = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        for weight in weights:
            weight.grad = None
        yield
    finally:
        for table, entries in zip(tables, hooks, strict=True):
            table.update(entries)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient


def stocks_loss(adapter: TrainerAdapter, model: torch.nn.Module, batch: Batch, count: object = None) -> torch.Tensor:
    """Upstream's own ``compute_loss``, past any override."""
    values: dict[str, object] = {"model": model, "inputs": dict(batch), "num_items_in_batch": count}
    compute_loss = adapter.base.compute_loss.__get__(adapter.trainer)  # type: ignore[attr-defined]
    return installed_call(adapter.base, "compute_loss", values).to(compute_loss)
