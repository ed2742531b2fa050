"""The guard that keeps updates which are too small for 16-bit weights from being rounded away."""

import contextlib

import torch

from ..checkpoints import weights
from ..compat.hooks import Hook, Original
from ..engines import optimizers
from ..engines.tensors import innermost, local, spread_sample
from ..session import Session
from ..step import wide_update
from ..step.dither import is_narrow
from ..step.pieces import updates_in_backward
from .base import Guard

_FINDING = "updates_round_away"
_REMEDY = (
    "Load them in float32 and keep bf16=True for the arithmetic, or use an optimizer with Kahan summation or "
    "stochastic rounding."
)


class Rounding(Guard):
    """Decides before the first update whether most of it would round away, and if so has each made in float32."""

    name = "steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._is_decided = False
        self._update: wide_update.WideUpdate | None = None
        self._attached = contextlib.ExitStack()

    def hold(self) -> contextlib.AbstractContextManager[object]:
        return self._attached

    def on_micro_batch(self) -> None:
        if not self._is_decided:
            self._is_decided = True
            self._decide()
        if self._update is None:
            self.leave(Guard.on_micro_batch, Guard.on_step_end)
        elif not self.session.runner.window:
            # Anew for each step, and before the runner's own hook, which may then skip the update and this with it.
            self._attached.close()
            self.session.runner.detach()
            self._attached.enter_context(self.adapter.attach(Hook.OPTIMIZER_STEP, self._step))

    def on_step_end(self) -> None:
        self._attached.close()

    def _step(self, step: Original, /, *args: object, **kwargs: object) -> object:
        optimizer = innermost(self.trainer.optimizer)
        if self._update is None or self._update.optimizer is not optimizer:  # A callback has replaced it.
            self._update = wide_update.WideUpdate(self.adapter, optimizer)
        with self._update.during(int(self.trainer.state.global_step)):
            return step(*args, **kwargs)

    def _decide(self) -> None:
        """Collective, if a trainable weight has 16 bits."""
        session = self.session
        learning = list(weights.trainable(self.trainer.model).values())
        if session.engine.updates_in_backward or not any(map(is_narrow, learning)):
            return
        optimizer = innermost(self.trainer.optimizer)
        if optimizers.keeps_small_updates(optimizer) or not (problem := self._problem(optimizer, learning)):
            return
        if updates_in_backward(self.trainer):
            obstacle: str | None = "this optimizer updates during the backward pass"
        else:
            obstacle = session.ranks.first(wide_update.obstacle(optimizer))
        if obstacle:
            self.findings.add(_FINDING, f"{problem} That can't be cured, as {obstacle}. {_REMEDY}")
            self.findings.enforce(session.ranks)
        elif self.findings.cure(_FINDING, problem):
            self._update = wide_update.WideUpdate(self.adapter, optimizer)

    def _problem(self, optimizer: torch.optim.Optimizer, learning: list[torch.Tensor]) -> str | None:
        """Collective. What is wrong, if an update would leave over half of the weights as they are."""
        dtype = next(weight.dtype for weight in learning if is_narrow(weight))
        if _FINDING in (self.findings.cures or ()):  # The weights or the rate may have changed, but the run is one.
            return f"The trainable weights are in {dtype}, where this run's updates would round away."
        peaks = {weight: _peak_rate(group) for group in optimizer.param_groups for weight in group["params"]}
        if updates_in_backward(self.trainer):  # The optimizer that we see may be a dummy.
            peaks = dict.fromkeys(learning, self.trainer.args.learning_rate)
        lost = sum(_count_unmoved(weight, peaks[weight]) for weight in learning if peaks.get(weight))
        total = sum(local(weight).numel() for weight in learning)
        lost, total = map(sum, zip(*self.session.ranks.gather((lost, total)), strict=True))
        if lost <= total / 2:
            return None
        return (
            f"The trainable weights are in {dtype}, where an update of the size of the learning rate rounds away "
            f"for {lost / total:.0%} of them."
        )


def _peak_rate(group: dict[str, float | None]) -> float:
    """An update is at most about the learning rate. A warm-up begins at 0, so this takes the rate that it leads to."""
    return max(float(group.get(name) or 0) for name in ("lr", "initial_lr", "max_lr"))


def _count_unmoved(weight: torch.Tensor, update: float) -> float:
    """An estimate of how many of this rank's values stay as they are when the update is added."""
    if not is_narrow(weight) or not local(weight).numel() or local(weight).is_meta:
        return 0.0
    sample = spread_sample(weight)
    stays = (sample.float() + update).to(sample.dtype) == sample
    return float(stays.float().mean()) * local(weight).numel()
