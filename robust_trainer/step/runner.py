"""One optimizer step: its micro-batches, the all-reduce that measures it, and the guards' say on its update."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from ..compat.attacher import assigned
from ..compat.hooks import Hook, Original
from ..compat.overrides import Call, handles, overrides
from ..engines.base import Engine, Update
from ..engines.tensors import norms, whole
from ..formats import Part
from ..phase import Phase
from ..ranks import Ranks
from ..task import Task
from .culprits import Culprits, RowNamer
from .own_state import batch_snapshot, code_of_loss
from .pieces import IGNORED

REDO = "redo"  # The flag that has every rank throw its gradient away and run the step again.
TAKE_BACK = "take back"  # The same, from a rank whose passes all ended. It still clips, which may be a collective.
UPDATE_HOOKS = (Hook.CLIP, Hook.OPTIMIZER_STEP, Hook.ZERO_STEP)


@dataclass
class StepStats:
    """The measures of one step, which are the same on every rank. ``flags`` counts the ranks that raised each."""

    step: int
    loss: float
    norm: float
    labels: float
    flags: dict[str, float]
    seconds: float
    redone: bool
    loss_scale: float | None = None  # Set where an fp16 scaler is at work and the gradient overflowed.
    norm_is_scaled: bool = False
    origin_is_lost: bool = False  # Clipping has spread whatever was wrong over the whole gradient.

    @property
    def is_scalers_own_skip(self) -> bool:
        return self.loss_scale is not None and self.loss_scale > 1 and math.isfinite(self.loss)


@dataclass(frozen=True)
class Skip:
    """A guard's veto of a step. ``reason`` goes into the event, and ``description`` into its message."""

    reason: str
    description: str
    culprits: Culprits = field(default_factory=Culprits)


class StepGuard(Protocol):
    """The points of a guard that a step calls. ``guards/base.py`` describes them."""

    def flags(self) -> Mapping[str, bool | torch.Tensor]: ...

    def before_redo(self, seconds_lost: float) -> None: ...

    def check_step(self, stats: StepStats) -> Skip | None: ...

    def before_update(self, stats: StepStats, skip: Skip | None) -> None: ...


class StepGuards(Protocol):
    """The guards of a run."""

    def at(self, point: str) -> Sequence[StepGuard]: ...


class Loop(Protocol):
    """The record of where the training loop is, which a step keeps up to date."""

    phase: Phase

    def tick(self) -> None: ...


class StepRunner:
    """Runs the micro-batches of each step, and lets its update through, skips it, or redoes the step.

    A *window* is the micro-batches of one step. The update is intercepted only while one is open.
    """

    def __init__(
        self, engine: Engine, ranks: Ranks, task: Task, namer: RowNamer, guards: StepGuards, loop: Loop
    ) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._adapter = engine.adapter
        self._ranks = ranks
        self._task = task
        self._namer = namer
        self._guards = guards
        self._loop = loop
        self._device = self._trainer.args.device
        self._attached = contextlib.ExitStack()
        self._has_own_code = bool(code_of_loss(self._trainer) or overrides(self._trainer, "training_step"))
        self._restorers: list[Callable[[], None]] = []  # Of the window's batches, which that code may write into.
        self._losses: list[torch.Tensor] = []
        self._labels: list[torch.Tensor] = []
        self._has_no_labels = torch.zeros((), dtype=torch.bool)  # Of the latest micro-batch.
        self._metrics_before: Part = {}
        self._started = 0.0
        self._stats: StepStats | None = None
        self._unclipped: dict[torch.Tensor, torch.Tensor] | None = None
        self.window: list[tuple[Original, Call]] = []
        self.is_regrouped = False  # Whether the window's passes mix its micro-batches.
        self.keeps_evidence = True  # Clipping spreads a NaN to every gradient, so in trouble we look before it.

    def micro_batch(self, training_step: Original, call: Call) -> torch.Tensor:
        if not self.window:
            self._started = time.monotonic()
            self._metrics_before = self._adapter.running_metrics()
            self._losses = []
            self._labels = []
            self._stats = None
            self._unclipped = None
            # Anew for each step, so that it holds when a callback replaces the optimizer or its step.
            self._attached.enter_context(self._engine.intercept_update(self._decide, self._note))
            self._attached.enter_context(self._adapter.attach(Hook.CLIP, self._clip))
        inputs = call.values["inputs"]
        # A copy is kept for a redo, because overrides take things out of the batch.
        kept = call.changed("inputs", copy.copy(inputs)) if isinstance(inputs, Mapping) else call
        self.window.append((training_step, kept))
        if self._has_own_code and isinstance(inputs, Mapping):
            self._restorers.append(batch_snapshot(inputs))
        return self._run(training_step, call)

    def close_window(self) -> None:
        self.window.clear()
        self._restorers.clear()
        self.is_regrouped = False
        self._attached.close()

    def culprits(self, is_guilty: Callable[[float], bool] | None) -> Culprits:
        """Collective. The rows that may have spoiled this step. ``is_guilty`` judges the loss of one row."""
        batches = [call.values["inputs"] for _, call in self.window]
        spoiled = []
        if len(self._losses) == len(batches) and not self.is_regrouped:  # Or the losses can't be told apart.
            losses = torch.stack(self._losses).tolist()
            spoiled = [batch for batch, loss in zip(batches, losses, strict=True) if not math.isfinite(loss)]
        return Culprits.joined(self._ranks.gather(self._namer.in_step(batches, spoiled, is_guilty)))

    def opening_words(self) -> str:
        return self._adapter.opening_words(self.window[0][1].values["inputs"])

    def _run(self, training_step: Original, call: Call) -> torch.Tensor:
        labels = self._task.count_labels(call.values["inputs"])
        self._labels.append((torch.ones((), dtype=torch.long) if labels is None else labels).to(self._device))
        self._has_no_labels = (
            _ignores_every_label(call.values["inputs"], self._device) if labels is None else labels == 0
        )
        outer = self._loop.phase
        self._loop.phase = Phase.MICRO_BATCH
        loss = call.to(training_step)
        if self._loop.phase is Phase.MICRO_BATCH:  # DeepSpeed has updated the weights by now, in the last.
            self._loop.phase = outer
        return loss if self._engine.updates_in_backward else self._note(loss)

    def _note(self, loss: torch.Tensor) -> torch.Tensor:
        """A mean over no labels is NaN with a gradient of zero, so it adds nothing to the step."""
        loss = torch.where(self._has_no_labels.to(loss.device) & loss.isnan(), 0, loss)
        self._losses.append(loss.detach().float().mean().to(self._device))
        return loss

    def _measure(self, squared_norm: Callable[[], torch.Tensor], redone: bool = False) -> StepStats:
        """Collective. The step's one all-reduce, and one more for each time that it is redone."""
        step = self._trainer.state.global_step + 1
        flags = {name: value for guard in self._guards.at("flags") for name, value in guard.flags().items()}
        # Such a callback, on any rank, may change the gradient after it was measured.
        callbacks = self._trainer.callback_handler.callbacks
        flags["watched"] = any(handles(callback, "on_pre_optimizer_step") for callback in callbacks)
        sums = {"loss": _sum(self._losses), "labels": _sum(self._labels)}
        # A rank that asks for a redo may have no gradient to unscale and clip.
        sums["squares"] = torch.zeros((), device=self._device) if flags.get(REDO) else squared_norm()
        totals = self._ranks.total({**sums, **flags})
        if totals.get(REDO) or totals.get(TAKE_BACK):
            self._redo()
            return self._measure(squared_norm, redone=True)
        loss = totals["loss"] / self._ranks.size
        norm = math.sqrt(totals["squares"])
        return StepStats(step, loss, norm, totals["labels"], totals, time.monotonic() - self._started, redone)

    def _redo(self) -> None:
        """A failed pass may have added part of its gradient, so the whole step starts again."""
        self._trainer.model.zero_grad()
        for guard in self._guards.at("before_redo"):
            guard.before_redo(time.monotonic() - self._started)
        self._adapter.restore_running_metrics(self._metrics_before)
        self._adapter.forget_unscaling()
        self._started = time.monotonic()
        self._losses = []
        self._labels = []
        for restore in self._restorers:
            restore()
        for index, (training_step, call) in enumerate(self.window, 1):
            with self._before_the_last() if index < len(self.window) else contextlib.nullcontext():
                self._run(training_step, call.changed("inputs", copy.copy(call.values["inputs"])))
            self._loop.tick()

    @contextlib.contextmanager
    def _before_the_last(self) -> Iterator[None]:
        """A script's loss may ask the accelerator whether its micro-batch ends the step."""
        with self._engine.unsynchronised(), assigned(self._trainer.accelerator.gradient_state, "sync_gradients", False):
            yield

    def _clip(self, clip: Original, parameters: Iterable[torch.Tensor], *args: object, **kwargs: object) -> object:
        """Upstream computes the norm here anyway, which saves us a pass over the gradient."""
        if self._loop.phase is not Phase.TRAINING or self._stats is not None or not self._losses:
            return clip(parameters, *args, **kwargs)
        parameters = list(parameters)
        norm = None

        def squared_norm() -> torch.Tensor:
            nonlocal norm
            if self.keeps_evidence:
                held = self._engine.updated_parameters()
                self._unclipped = dict(zip(held, norms(parameter.grad for parameter in held), strict=True))
            norm = clip(parameters, *args, **kwargs)
            return whole(norm).to(self._device, torch.float32).square() / self._ranks.size

        self._stats = self._measure(squared_norm)
        self._stats.origin_is_lost = self._unclipped is None
        return norm

    def _decide(self) -> Update:
        stats = self._stats
        self._stats = None
        if not self._losses:
            return Update.APPLY
        scaler_knows = stats is None or not math.isfinite(stats.norm)  # Clipping has it check, once.
        if stats is None or stats.flags["watched"]:
            again = self._measure(self._engine.squared_grad_norm)
            if stats is None or (math.isfinite(stats.norm) and not math.isfinite(again.norm)):
                again.norm_is_scaled = stats is None and self._trainer.accelerator.scaler is not None
                stats = again
                self._unclipped = None
        if scaler_knows and not math.isfinite(stats.norm):
            stats.loss_scale = self._engine.overflowed_scale(self.bad_parameters)
        skip = next(filter(None, (guard.check_step(stats) for guard in self._guards.at("check_step"))), None)
        for guard in self._guards.at("before_update"):
            guard.before_update(stats, skip)
        self._loop.phase = Phase.UPDATE
        if skip is None:
            return Update.APPLY
        return Update.SKIP if stats.loss_scale is None else Update.OVERFLOW

    def bad_parameters(self) -> list[str]:
        """Collective. The names of those with a non-finite gradient on any rank, in backward order."""
        return self._ranks.first(self._engine.non_finite_gradients(self._unclipped)[::-1]) or []


def _sum(scalars: list[torch.Tensor]) -> torch.Tensor:
    return scalars[0] if len(scalars) == 1 else torch.stack(scalars).sum()


def _ignores_every_label(inputs: object, device: torch.device) -> torch.Tensor:
    """For a trainer whose labels aren't counted. In any batch, -100 marks a label that torch's losses leave out."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    if isinstance(labels, torch.Tensor) and labels.dtype is torch.int64:
        return (labels == IGNORED).all()
    return torch.zeros((), dtype=torch.bool, device=device)
