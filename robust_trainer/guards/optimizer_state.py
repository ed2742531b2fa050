"""Keeps gradients and optimizer state in their parameter's dtype and on its device, at every step."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from ..compat import versions
from ..compat.hooks import Handler, Hook, Original
from ..engines import Feature
from ..engines.optimizers import SCALAR_STATE, mirrors_parameters
from ..engines.tensors import innermost
from ..session import Session
from ..step.runner import Skip, StepStats
from .base import Guard


class SynchronisedSteps(Guard):
    """Cures the usual cause of a mismatch: a step on a backward pass that ran under ``no_sync``."""

    name = "optimizer_state"

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.NO_SYNC: self._unless_stepping} if versions.UNSYNCHRONISED_STEP else {}

    def _unless_stepping(self, no_sync: Original, model: torch.nn.Module) -> object:
        return contextlib.nullcontext() if self.trainer.accelerator.sync_gradients else no_sync(model)


class OptimizerState(Guard):
    """Converts a gradient or a state tensor that differs from its parameter before each update, whatever the cause."""

    name = "optimizer_state"
    lasting = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._armed: RemovableHandle | None = None

    def inactive_reason(self) -> str | None:
        return self.session.engine.why_not(Feature.STATE_MATCH)

    def arm(self, optimizer: torch.optim.Optimizer) -> None:
        """From now on the match is made before each of its updates."""
        inner = innermost(optimizer)
        if self._armed is not None:
            last_hook = next(reversed(getattr(inner, "_optimizer_step_pre_hooks", {})), None)
            if last_hook == self._armed.id:
                return
            self._armed.remove()
        if not self.inactive_reason() and mirrors_parameters(inner):
            self._armed = self.adapter.register(Hook.BEFORE_INNER_STEP, self._match, inner)

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        self.arm(self.trainer.optimizer)  # It may not have come from our create_optimizer.

    def _match(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not self.session.options.enabled(self.name):  # It was disabled after it had been armed.
            return
        repaired = []
        for group in optimizer.param_groups:
            repaired += _repair(group, optimizer.state)
        if repaired:
            message = (
                f"{len(repaired)} optimizer tensors were converted to match their parameters; for one, {repaired[0]}. "
                "If you didn't mean to cast or move the model after the optimizer was built, look for what did."
            )
            self.events.once("state_repaired", message, key=repaired[0], this_rank=True)


def _repair(group: dict[str, Any], states: Mapping[torch.Tensor, dict[str, object]]) -> list[str]:
    """Converts the gradients and the state of one group of parameters, and says what was amiss."""
    # These kernels read the step count on the device. The others take it wherever it is.
    left_alone = () if group.get("fused") or group.get("capturable") else SCALAR_STATE
    repaired = []
    for parameter in group["params"]:
        if (grad := parameter.grad) is None:
            continue
        dtype = parameter.dtype
        device = parameter.device
        if grad.dtype is not dtype or grad.device != device:
            repaired.append(f"a gradient was {grad.dtype} on {grad.device}, its parameter {dtype} on {device}")
            grad.data = grad.data.to(device, dtype)
        state = states.get(parameter) or {}
        for name, value in state.items():
            if name in left_alone or not isinstance(value, torch.Tensor):
                continue
            its_dtype = value.dtype if name in SCALAR_STATE else dtype  # bfloat16 can't count past 256.
            if (value.dtype is not its_dtype or value.device != device) and value.is_floating_point():
                repaired.append(f"{name} was {value.dtype} on {value.device}, its parameter {dtype} on {device}")
                state[name] = value.to(device, its_dtype)
    return repaired
