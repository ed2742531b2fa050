"""Measures each optimizer step across the ranks, in one vote, and lets it through or holds it back."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..batches import IGNORED
from ..compat import engines, seams, token_counts
from ..compat.overrides import Call, handles
from ..context import Context
from . import optimizer_state
from .memory import Memory


@dataclass
class Measure:
    """The same on every rank."""

    loss: float
    norm: float
    labels: float
    votes: dict[str, float]
    seconds: float
    loss_scale: float | None = None  # Set where an fp16 scaler is at work and the gradient overflowed.
    norm_is_scaled: bool = False
    redone: bool = False
    origin_is_lost: bool = False  # Clipping has spread whatever was wrong over the whole gradient.


def _norms(gradients: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """One norm per tensor. Half precision is summed in float32, where it can't overflow."""
    groups = defaultdict(list)
    for index, values in enumerate(map(engines.local, gradients)):
        groups[values.device, values.dtype].append((index, values))
    found: dict[int, torch.Tensor] = {}
    for (_, dtype), group in groups.items():
        indices, tensors = zip(*group, strict=True)
        if dtype is torch.float16:
            norms = [torch.linalg.vector_norm(values, dtype=torch.float32) for values in tensors]
        else:
            norms = list(torch._foreach_norm(tensors))
        found.update(zip(indices, norms, strict=True))
    return [found[index] for index in sorted(found)]


class Gate:
    def __init__(
        self, context: Context, memory: Memory, ballot: Callable[[], dict[str, bool]], allows: Callable[[Measure], bool]
    ) -> None:
        self._context = context
        self._trainer = context.trainer
        self._memory = memory
        self._ballot = ballot
        self._allows = allows
        self._device = self._trainer.args.device
        self._window: list[tuple[Callable[..., Any], Call]] = []
        self._losses: list[torch.Tensor] = []
        self._labels: list[torch.Tensor] = []
        self._metrics_before: dict[str, Any] = {}
        self._started = 0.0
        self._in_micro_batch = False
        self._measure: Measure | None = None
        self._unclipped: dict[torch.Tensor, torch.Tensor] | None = None
        self.keeps_evidence = True  # Clipping spreads a NaN to every gradient, so in trouble we look before it.
        self.updating = False

    def attach(self, stack: contextlib.ExitStack) -> None:
        """Called once the optimizer and the engine exist."""
        trainer = self._trainer
        self._window.clear()
        stack.enter_context(seams.around(trainer, "training_step", self._micro_batch))
        stack.enter_context(seams.around(trainer, "_train_on", self._memory.micro_batch))
        if trainer.is_deepspeed_enabled:  # It steps inside the last backward call.
            stack.enter_context(seams.around(trainer.accelerator, "backward", self._deepspeed_backward))
            stack.enter_context(seams.around(trainer.model_wrapped.optimizer, "step", self._deepspeed_step))
        else:
            stack.enter_context(seams.around(trainer.accelerator, "clip_grad_norm_", self._clip))
            stack.enter_context(seams.around(trainer.optimizer, "step", self._step))

    def step_ended(self) -> None:
        self._window.clear()
        self.updating = False

    @property
    def in_step(self) -> bool:
        return bool(self._window)

    @property
    def first_inputs(self) -> Any:
        return self._window[0][1].values["inputs"] if self._window else {}

    def _micro_batch(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._window:
            self._started, self._metrics_before = time.monotonic(), token_counts.running_metrics(self._trainer)
            self._losses, self._labels, self._measure, self._unclipped = [], [], None, None
        call = Call("training_step", args, kwargs)
        inputs = call.values["inputs"]
        # A copy is kept for a redo, because overrides take things out of the batch.
        self._window.append((training_step, call.changed("inputs", dict(inputs)) if hasattr(inputs, "keys") else call))
        return self._run(training_step, call)

    def _run(self, training_step: Callable[..., Any], call: Call) -> Any:
        inputs = call.values["inputs"]
        labels = inputs.get("labels") if hasattr(inputs, "keys") else None
        if torch.is_tensor(labels):
            shifted = labels[..., 1:] if labels.dim() > 1 and labels.shape[-1] > 1 else labels
            self._labels.append((shifted != IGNORED).sum().to(self._device))
        else:
            self._labels.append(torch.ones((), dtype=torch.long, device=self._device))
        try:
            self._in_micro_batch = True
            loss = call.to(training_step)
        except Exception as error:
            self._memory.refuse(error, "training_step is overridden, or the engine steps inside it")
            raise
        finally:
            self._in_micro_batch = False
        return loss if self._trainer.is_deepspeed_enabled else self._note(loss)

    def _note(self, loss: torch.Tensor) -> torch.Tensor:
        """A mean over no labels is NaN with a gradient of zero, so it adds nothing to the step."""
        loss = torch.where((self._labels[-1].to(loss.device) == 0) & loss.isnan(), 0, loss)
        self._losses.append(loss.detach().float().mean().to(self._device))
        return loss

    def _parameters(self) -> list[torch.Tensor]:
        groups = self._trainer.optimizer.param_groups
        return [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]

    def _squares(self, gradients: Iterable[torch.Tensor]) -> torch.Tensor:
        norms = [norm.to(self._device, torch.float32) for norm in _norms(gradients)]
        squares = torch.stack(norms).square().sum() if norms else torch.zeros((), device=self._device)
        is_replicated = engines.engine_name(self._trainer) in ("plain", "zero0")
        return squares / self._context.ranks.size if is_replicated else squares

    def _vote(self, squares: Callable[[], torch.Tensor]) -> Measure:
        ranks, redone = self._context.ranks, False
        # Such a callback, on any rank, may change the gradient after it was measured.
        watched = any(handles(one, "on_pre_optimizer_step") for one in self._trainer.callback_handler.callbacks)
        while True:
            sums = {"loss": torch.stack(self._losses).sum(), "labels": torch.stack(self._labels).sum()}
            is_short = self._memory.shortage is not None  # Then there may be no gradient to unscale and clip.
            sums["squares"] = torch.zeros((), device=self._device) if is_short else squares()
            votes = ranks.total({**sums, "memory": is_short, "watched": watched, **self._ballot()})
            if not votes["memory"]:
                norm, seconds = math.sqrt(votes["squares"]), time.monotonic() - self._started
                return Measure(votes["loss"] / ranks.size, norm, votes["labels"], votes, seconds, redone=redone)
            self._redo()
            redone = True

    def _redo(self) -> None:
        """A failed pass may have added part of its gradient, so the whole step starts again."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        trainer.model.zero_grad()
        self._memory.settle(time.monotonic() - self._started)
        token_counts.restore_running_metrics(trainer, self._metrics_before)
        if accelerator.scaler is not None:
            accelerator.scaler._per_optimizer_states.clear()  # It remembers having unscaled the old gradient.
        self._started, self._losses, self._labels = time.monotonic(), [], []
        for index, (training_step, call) in enumerate(self._window, 1):
            ddp = engines.as_ddp(call.values["model"])
            with ddp.no_sync() if ddp is not None and index < len(self._window) else contextlib.nullcontext():
                self._run(training_step, call.changed("inputs", dict(call.values["inputs"])))
            self._context.tick()

    def _clip(self, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Upstream computes the norm here anyway, which saves us a pass over the gradient."""
        if self._in_micro_batch or self._measure is not None or not self._window:
            return clip(parameters, *args, **kwargs)
        parameters, norm = list(parameters), None

        def squares() -> torch.Tensor:
            nonlocal norm
            if self.keeps_evidence:
                held = self._parameters()
                self._unclipped = dict(zip(held, _norms(one.grad for one in held), strict=True))  # type: ignore[misc]
            norm = clip(parameters, *args, **kwargs)
            whole = norm.full_tensor() if hasattr(norm, "full_tensor") else torch.as_tensor(norm)
            return whole.to(self._device, torch.float32).square() / self._context.ranks.size

        self._measure = self._vote(squares)
        self._measure.origin_is_lost = self._unclipped is None
        return norm

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trainer, measure, self._measure = self._trainer, self._measure, None
        if not self._losses:
            return step(*args, **kwargs)
        scaler = trainer.accelerator.scaler
        scaler_knows = measure is None or not math.isfinite(measure.norm)  # Clipping has it check, once.
        if measure is None or measure.votes["watched"]:
            again = self._vote(lambda: self._squares(one.grad for one in self._parameters()))  # type: ignore[misc]
            if measure is None or (math.isfinite(measure.norm) and not math.isfinite(again.norm)):
                again.norm_is_scaled = measure is None and scaler is not None
                measure, self._unclipped = again, None
        if scaler is not None and scaler_knows and not math.isfinite(measure.norm) and self.bad_parameters():
            measure.loss_scale = scaler.get_scale()
        allowed = self._allows(measure)
        self.updating = True
        if allowed or measure.loss_scale is not None:  # The scaler skips by itself, and must learn that it did.
            if self._context.options.enabled("optimizer_state"):
                optimizer_state.match_parameters(trainer.optimizer, self._context.events)
            return step(*args, **kwargs)
        if scaler is not None:
            scaler._per_optimizer_states.clear()
            trainer.optimizer._is_overflow = False
        return None

    def _deepspeed_backward(self, backward: Callable[..., Any], loss: torch.Tensor, **options: Any) -> Any:
        divisor = self._trainer.args.gradient_accumulation_steps if options.get("scale_wrt_gas", True) else 1
        self._note(loss.detach() / divisor)
        return backward(loss, **options)

    def _deepspeed_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine = self._trainer.model_wrapped
        measure = self._vote(lambda: self._squares(engines.deepspeed_gradients(engine)))
        if engine.fp16_enabled():
            scale = float(getattr(engine.optimizer, "loss_scale", None) or engine.optimizer.cur_scale)
            measure.norm, measure.loss_scale = measure.norm / scale, None if math.isfinite(measure.norm) else scale
        allowed = self._allows(measure)
        self.updating = True
        if allowed:
            return step(*args, **kwargs)
        engines.skip_deepspeed_step(engine.optimizer, lambda: step(*args, **kwargs))
        return None

    def bad_parameters(self) -> list[str]:
        """The names of those with a non-finite gradient on any rank, in backward order. A collective."""
        trainer, names = self._trainer, []
        if not trainer.is_deepspeed_enabled:
            norms = self._unclipped
            for name, one in trainer.model.named_parameters():
                values = (norms.get(one) if norms else one.grad) if one.requires_grad else None
                if values is not None and not engines.local(values).isfinite().all():
                    names.append(name.replace("_fsdp_wrapped_module.", ""))
        return self._context.ranks.first(names[::-1]) or []
