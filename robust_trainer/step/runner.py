"""One optimizer step: its micro-batches, the all-reduce that measures it, and the guards' say on its update."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from ..compat.adapter import Batch
from ..compat.attacher import Attachment, assigned
from ..compat.hooks import Hook, Original
from ..compat.overrides import Call, any_handles, overrides
from ..engines.base import Engine, Update
from ..engines.tensors import norms, whole
from ..formats import Part
from ..phase import Phase
from ..ranks import Ranks
from ..roster import Roster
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
    has_labels: bool  # False only where that may explain a step that looks wrong.
    flags: dict[str, float]
    seconds: float
    differs_from_upstream: bool  # Whether upstream has added up other losses: of a failed try, or a NaN that is none.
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


class MicroBatch(NamedTuple):
    """One call of ``training_step``, and its batch as that was before the call."""

    training_step: Original
    call: Call
    inputs: Batch


class _Norm(NamedTuple):
    """A way to the gradient's norm: each rank gives the whole of it, or else its share of the square."""

    of_this_rank: Callable[[], torch.Tensor]
    is_share_of_square: bool


class StepGuard(Protocol):
    """The points of a guard that a step calls. ``guards/base.py`` describes them."""

    def flags(self) -> Mapping[str, bool | torch.Tensor]: ...

    def before_redo(self, seconds_lost: float) -> None: ...

    def check_step(self, stats: StepStats) -> Skip | None: ...

    def before_update(self, stats: StepStats, skip: Skip | None) -> None: ...


class Loop(Protocol):
    """The record of where the training loop is, which a step keeps up to date."""

    phase: Phase

    def tick(self) -> None: ...


class StepRunner:
    """Runs the micro-batches of each step, and lets its update through, skips it, or redoes the step.

    A *window* is the micro-batches of one step. The update is judged only while one is open.
    """

    def __init__(
        self, engine: Engine, ranks: Ranks, task: Task, namer: RowNamer, guards: Roster[Any], loop: Loop
    ) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._adapter = engine.adapter
        self._ranks = ranks
        self._task = task
        self._namer = namer
        self._flags = guards.at(StepGuard.flags)
        self._before_redo = guards.at(StepGuard.before_redo)
        self._check_step = guards.at(StepGuard.check_step)
        self._before_update = guards.at(StepGuard.before_update)
        self._loop = loop
        self._device = self._trainer.args.device
        self._attached: list[Attachment] = []
        self._optimizer: object = None  # What those are attached to.
        self._accelerator: object = None
        self._has_own_code = bool(code_of_loss(self._trainer) or overrides(self._trainer, "training_step"))
        self._restorers: list[Callable[[], None]] = []  # Of the window's batches, which that code may write into.
        self._losses: list[torch.Tensor] = []
        self._places: list[int] = []  # In the window, of the micro-batch that each loss is of.
        self._running = 0
        self._metrics_before: Part = {}
        self._started = 0.0
        self._stats: StepStats | None = None
        self._unclipped: dict[torch.Tensor, torch.Tensor] | None = None
        self.window: list[MicroBatch] = []
        self.is_regrouped = False  # Whether the window's passes mix its micro-batches.
        self.keeps_evidence = True  # Clipping spreads a NaN to every gradient, so in trouble we look before it.

    def micro_batch(self, training_step: Original, call: Call) -> torch.Tensor:
        if not self.window:
            self._started = time.monotonic()
            self._metrics_before = self._adapter.running_metrics()
            self._losses = []
            self._places = []
            self._stats = None
            self._unclipped = None
            self._keep_intercepting()
        inputs = call.get("inputs")
        if isinstance(inputs, Mapping):
            if self._has_own_code:
                self._restorers.append(batch_snapshot(inputs))
            inputs = copy.copy(inputs)  # For a redo, because overrides take things out of the batch.
        self.window.append(MicroBatch(training_step, call, inputs))
        return self._run(training_step, call, len(self.window) - 1)

    def close_window(self) -> None:
        self.window.clear()
        self._restorers.clear()
        self.is_regrouped = False

    def _keep_intercepting(self) -> None:
        """A callback may have replaced the optimizer or the accelerator, or a method of theirs."""
        optimizer = self._trainer.optimizer
        accelerator = self._trainer.accelerator
        has_same_owners = optimizer is self._optimizer and accelerator is self._accelerator
        if has_same_owners and all(map(Attachment.is_in_front, self._attached)):
            return
        self.detach()
        self._attached += self._engine.intercept_update(self._decide, self._note)
        self._attached.append(self._adapter.attach(Hook.CLIP, self._clip))
        self._optimizer = optimizer
        self._accelerator = accelerator

    def detach(self) -> None:
        self._optimizer = None
        while self._attached:
            self._attached.pop().close()

    def culprits(self, is_guilty: Callable[[float], bool] | None) -> Culprits:
        """Collective. The rows that may have spoiled this step. ``is_guilty`` judges the loss of one row."""
        batches = [micro_batch.inputs for micro_batch in self.window]
        spoiled = []
        if len(self._losses) == len(batches) and not self.is_regrouped:  # Or the losses can't be told apart.
            losses = torch.stack(self._losses).tolist()
            spoiled = [batch for batch, loss in zip(batches, losses, strict=True) if not math.isfinite(loss)]
        return Culprits.joined(self._ranks.gather(self._namer.in_step(batches, spoiled, is_guilty)))

    def opening_words(self) -> str:
        return self._adapter.opening_words(self.window[0].inputs)

    def _run(self, training_step: Original, call: Call, place: int) -> torch.Tensor:
        self._running = place
        outer = self._loop.phase
        self._loop.phase = Phase.MICRO_BATCH
        loss = training_step(*call.args, **call.kwargs)
        if self._loop.phase is Phase.MICRO_BATCH:  # DeepSpeed has updated the weights by now, in the last.
            self._loop.phase = outer
        if not self._engine.updates_in_backward:
            self._note(loss)
        return loss

    def _note(self, loss: torch.Tensor) -> None:
        # A copy, since a captured graph writes its next loss to the same place.
        loss = (loss.detach() if loss.requires_grad else loss).to(self._device, torch.float32, copy=True)
        self._losses.append(loss.mean() if loss.ndim else loss)
        self._places.append(self._running)

    def _measure(self, norm: _Norm, redone: bool = False) -> StepStats:
        """Collective. A healthy step's one all-reduce. A redo takes one more, and so does a step that looks wrong."""
        flags: dict[str, bool | torch.Tensor] = {}
        for guards_flags in self._flags:
            flags.update(guards_flags())
        # Such a callback, on any rank, may change the gradient after it was measured.
        flags["watched"] = any_handles(self._trainer.callback_handler.callbacks, "on_pre_optimizer_step")
        # A rank that asks for a redo may have no gradient to unscale and clip.
        share = torch.zeros((), device=self._device) if flags.get(REDO) else norm.of_this_rank()
        totals = self._ranks.total({"loss": _sum(self._losses), "norm": share, **flags})
        if totals.get(REDO) or totals.get(TAKE_BACK):
            self._redo()
            return self._measure(norm, redone=True)
        stats = StepStats(
            step=self._trainer.state.global_step + 1,
            loss=totals["loss"] / self._ranks.size,
            norm=math.sqrt(totals["norm"]) if norm.is_share_of_square else totals["norm"] / self._ranks.size,
            has_labels=True,
            flags=totals,
            seconds=time.monotonic() - self._started,
            differs_from_upstream=redone,
        )
        if math.isnan(stats.loss) or not stats.norm > 0:
            self._look_at_labels(stats)
        return stats

    def _look_at_labels(self, stats: StepStats) -> None:
        """Collective. A mean over no labels is NaN with a gradient of zero, so it adds nothing to the step."""
        for restore in self._restorers:
            restore()
        is_empty = [self._has_no_labels(micro_batch.inputs).to(self._device) for micro_batch in self.window]
        noted = zip(self._losses, self._places, strict=True)
        self._losses = [torch.where(is_empty[place] & loss.isnan(), 0, loss) for loss, place in noted]
        totals = self._ranks.total({"loss": _sum(self._losses), "with labels": ~torch.stack(is_empty).all()})
        stats.differs_from_upstream |= math.isnan(stats.loss)
        stats.loss = totals["loss"] / self._ranks.size
        stats.has_labels = bool(totals["with labels"])

    def _has_no_labels(self, inputs: Batch) -> torch.Tensor:
        labels = self._task.count_labels(inputs)
        return _ignores_every_label(inputs, self._device) if labels is None else labels == 0

    def _redo(self) -> None:
        """A failed pass may have added part of its gradient, so the whole step starts again."""
        self._trainer.model.zero_grad()
        for before_redo in self._before_redo:
            before_redo(time.monotonic() - self._started)
        self._adapter.restore_running_metrics(self._metrics_before)
        self._adapter.forget_unscaling()
        self._started = time.monotonic()
        self._losses = []
        self._places = []
        for restore in self._restorers:
            restore()
        for place, (training_step, call, inputs) in enumerate(self.window):
            with self._before_the_last() if place + 1 < len(self.window) else contextlib.nullcontext():
                self._run(training_step, call.changed("inputs", copy.copy(inputs)), place)
            self._loop.tick()

    @contextlib.contextmanager
    def _before_the_last(self) -> Iterator[None]:
        """A script's loss may ask the accelerator whether its micro-batch ends the step."""
        with self._engine.unsynchronised(), assigned(self._trainer.accelerator.gradient_state, "sync_gradients", False):
            yield

    def _clip(self, clip: Original, parameters: Iterable[torch.Tensor], *args: object, **kwargs: object) -> object:
        """Upstream computes the norm here anyway, which saves us a pass over the gradient."""
        if self._loop.phase is not Phase.TRAINING or self._stats is not None or not (self.window and self._losses):
            return clip(parameters, *args, **kwargs)
        parameters = list(parameters)
        norm = None

        def clipped() -> torch.Tensor:
            nonlocal norm
            if self.keeps_evidence:
                held = self._engine.updated_parameters()
                self._unclipped = dict(zip(held, norms(parameter.grad for parameter in held), strict=True))
            norm = clip(parameters, *args, **kwargs)
            return whole(norm)

        self._stats = self._measure(_Norm(clipped, is_share_of_square=False))
        self._stats.origin_is_lost = self._unclipped is None
        return norm

    def _decide(self) -> Update:
        stats = self._stats
        self._stats = None
        if not (self.window and self._losses):
            return Update.APPLY
        scaler_knows = stats is None or not math.isfinite(stats.norm)  # Clipping has it check, once.
        if stats is None or stats.flags["watched"]:
            again = self._measure(_Norm(self._engine.squared_grad_norm, is_share_of_square=True))
            if stats is None or (math.isfinite(stats.norm) and not math.isfinite(again.norm)):
                again.norm_is_scaled = stats is None and self._trainer.accelerator.scaler is not None
                stats = again
                self._unclipped = None
        if scaler_knows and not math.isfinite(stats.norm):
            stats.loss_scale = self._engine.overflowed_scale(self.bad_parameters)
        skip = None
        for check_step in self._check_step:
            skip = skip or check_step(stats)
        self._loop.phase = Phase.UPDATE  # From here on the guards' state is no longer the last step's.
        for before_update in self._before_update:
            before_update(stats, skip)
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
