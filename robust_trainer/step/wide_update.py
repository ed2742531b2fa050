"""An optimizer's update of 16-bit weights, made on float32 copies and rounded back stochastically.

The copies take the weights' places in the optimizer's groups. The weights themselves are never cast, since torch would
then drop the nodes of the graph on which DDP and FSDP have their hooks.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import host_memory
from ..compat.adapter import TrainerAdapter
from ..compat.hooks import Hook
from ..engines import optimizers
from ..engines.tensors import local
from .dither import Dither, is_narrow

PORTION_SIZE = 1 << 24  # How many weights are in float32 at a time.
_BYTES_PER_WEIGHT = 24  # A weight, its gradient, two moments and two temporary values, all in float32.


class Rows(NamedTuple):
    """Some rows of a weight, or with a ``span`` of None all of it."""

    weight: torch.Tensor
    span: slice | None = None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same rows of a tensor that has the weight's shape."""
        return tensor.detach() if self.span is None else tensor.detach()[self.span]

    @property
    def size(self) -> int:
        return local(self.of(self.weight)).numel()


def narrow_weights(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    return [weight for weight in held if weight.requires_grad and is_narrow(weight)]


def _portions(optimizer: torch.optim.Optimizer, weights: list[torch.Tensor]) -> list[list[Rows]]:
    """The weights, dealt into portions that are updated one after another."""
    if not optimizers.steps_each_tensor_alone(optimizer):
        return [[Rows(weight) for weight in weights]]
    may_cut = optimizers.steps_each_element_alone(optimizer)
    cut: list[list[Rows]] = []
    whole: list[list[Rows]] = []
    room = 0
    for weight in weights:
        size = local(weight).numel()
        is_plain = type(weight.data) is torch.Tensor and not (weight.grad is not None and weight.grad.is_sparse)
        if size > PORTION_SIZE and may_cut and is_plain:
            count = max(PORTION_SIZE * len(weight) // size, 1)
            cut += [[Rows(weight, slice(first, first + count))] for first in range(0, len(weight), count)]
            continue
        # A shard's size differs between ranks, and an optimizer's collectives must come in one order on all.
        if weight.numel() > room or not whole:
            whole.append([])
            room = PORTION_SIZE
        whole[-1].append(Rows(weight))
        room -= weight.numel()
    return cut + whole


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return host_memory.free_bytes()


def obstacle(optimizer: torch.optim.Optimizer) -> str | None:
    """Why this optimizer's update can't be made in float32 on this rank."""
    name = type(optimizer).__name__
    weights = narrow_weights(optimizer)
    is_known = optimizers.steps_each_tensor_alone(optimizer)
    if optimizers.bare_step(optimizer) is None or (not is_known and optimizers.reaches_weights_otherwise(optimizer)):
        return f"{name} can't be handed float32 copies of them"
    has_squares = optimizers.mirrors_parameters(optimizer) and "eps" in optimizer.defaults
    if has_squares and any(weight.dtype is torch.float16 for weight in weights):
        return f"float16 can't hold the squared gradients that {name} keeps"
    sizes = [sum(rows.size for rows in portion) for portion in _portions(optimizer, weights)]
    needed = _BYTES_PER_WEIGHT * max(sizes, default=0)
    for device in {local(weight).device for weight in weights}:
        gradients = sum(2 * local(weight).numel() for weight in weights if local(weight).device == device)
        if needed > _free_bytes(device) - gradients:
            return f"an update by {name} in float32 takes {needed / 1e9:.2g} GB, which {device} doesn't have free"
    return None


class WideUpdate:
    """Has an optimizer update its 16-bit weights in float32, within one call of its ``step``.

    Its state stays in 16 bits too, and is rounded in the same way: to the nearest, a second moment could never decay.
    An optimizer that we don't know gets all weights at once, and keeps the state that it makes in float32.
    """

    def __init__(self, adapter: TrainerAdapter, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._adapter = adapter
        largest = max((local(weight).numel() for weight in narrow_weights(optimizer)), default=0)
        self._dither = Dither(min(max(largest, 1), PORTION_SIZE))
        self._idle = torch.nn.Parameter(torch.empty(0))  # Holds a weight's place, as some optimizers go by index.
        self._state_before: dict[torch.Tensor, dict[str, Any]] = {}

    @contextlib.contextmanager
    def during(self, step: int) -> Iterator[None]:
        """Held around the optimizer's step. Other hooks on that see the real weights and gradients, once."""
        self._dither.begin_step(step)
        depth = 0  # A subclass's step may call its base's, and torch then calls the hooks for both.

        def before(*_: object) -> None:
            nonlocal depth
            depth += 1
            if depth == 1:
                under_way.enter_context(self._updating())

        def after(*_: object) -> None:
            nonlocal depth
            depth -= 1
            if depth == 0:
                under_way.close()

        with (
            contextlib.ExitStack() as under_way,
            self._adapter.register(Hook.BEFORE_WIDE_STEP, before, self.optimizer),
            self._adapter.register(Hook.AFTER_WIDE_STEP, after, self.optimizer) as handle,
        ):
            handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # The others must find the update made.
            yield

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """Held around the body of the optimizer's step."""
        optimizer = self.optimizer
        weights = [weight for weight in narrow_weights(optimizer) if weight.grad is not None]
        self._state_before = {weight: dict(optimizer.state.get(weight, {})) for weight in weights}
        portions = _portions(optimizer, weights)
        bare_step = optimizers.bare_step(optimizer)
        if bare_step and optimizers.steps_each_tensor_alone(optimizer):
            with _without_gradients(weights):  # The call itself updates only the weights that need no help.
                yield
            for portion in portions:
                with self._widened(portion, is_alone=True):
                    bare_step(optimizer)
        else:
            with self._widened(portions[0], is_alone=False):
                yield
        self._state_before = {}

    @contextlib.contextmanager
    def _widened(self, portion: list[Rows], is_alone: bool) -> Iterator[None]:
        """Inside, the optimizer holds float32 copies of these rows, and if they are alone no other weight."""
        optimizer = self.optimizer
        copies = {rows.weight: _wide_copy(rows) for rows in portion}
        originals = [group["params"] for group in optimizer.param_groups]
        try:
            for rows in portion:
                optimizer.state[copies[rows.weight]] = self._wide_state(rows)
            for group, held in zip(optimizer.param_groups, originals, strict=True):
                group["params"] = [copies.get(weight, self._idle if is_alone else weight) for weight in held]
            yield
        finally:
            for group, held in zip(optimizer.param_groups, originals, strict=True):
                group["params"] = held
            states = {weight: optimizer.state.pop(copy, {}) for weight, copy in copies.items()}
        with torch.no_grad():
            for rows in portion:
                self._dither.round_into(rows.of(rows.weight), copies[rows.weight].detach())
                self._keep_state(rows, states[rows.weight])

    def _wide_state(self, rows: Rows) -> dict[str, Any]:
        state = {}
        for name, value in self._state_before[rows.weight].items():
            if rows.span is not None and torch.is_tensor(value):
                # Each cut of a weight counts the step from the same number.
                value = value.clone() if name in optimizers.SCALAR_STATE else rows.of(value)
            state[name] = value.float() if is_narrow(value) else value
        return state

    def _keep_state(self, rows: Rows, wide_state: dict[str, Any]) -> None:
        mirrors = optimizers.mirrors_parameters(self.optimizer)
        for name, value in wide_state.items():
            state = self.optimizer.state[rows.weight]
            is_moment = torch.is_tensor(value) and value.is_floating_point() and name not in optimizers.SCALAR_STATE
            if not (is_moment and (mirrors or is_narrow(state.get(name)))):
                state[name] = value
                continue
            if state.get(name) is None:
                model = value if rows.span is None else rows.weight
                state[name] = torch.zeros_like(model, dtype=rows.weight.dtype)
            if value.is_sparse:  # As SGD's momentum is for a sparse gradient, whose indices change.
                state[name] = value.to(rows.weight.dtype)
            else:
                self._dither.round_into(rows.of(state[name]), value)


def _wide_copy(rows: Rows) -> torch.Tensor:
    weight: Any = rows.weight
    copy = torch.nn.Parameter(rows.of(weight).float())
    copy.grad = rows.of(weight.grad).float()
    vars(copy).update(vars(weight) | vars(copy))  # Scripts mark weights for their optimizers.
    return copy


@contextlib.contextmanager
def _without_gradients(weights: list[torch.Tensor]) -> Iterator[None]:
    gradients = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
