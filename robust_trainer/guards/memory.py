"""Runs a micro-batch in pieces: after memory ran out, or to skip its padding.

A rank that runs out of memory never retries alone. It completes the collectives that the others are waiting in, and
the step's vote then has every rank throw its gradient away and redo the whole step.
"""

import contextlib
import gc
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import batches
from ..batches import Piece
from ..compat import engines, seams
from ..compat.token_counts import Gathers
from ..context import Context
from ..errors import MemoryExhaustedError
from ..ranks import agreed

_SYMPTOMS = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _SYMPTOMS)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@dataclass
class _Shortage:
    rows: int
    width: int
    opening: str


@dataclass
class _Passes:
    """How far this rank has come in the collectives of one micro-batch."""

    gathers: Gathers
    forward_begun: bool = False
    reduction: engines.Reduction | None = None


class Memory:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._trainer = context.trainer
        # auto_find_batch_size needs to see the error itself.
        self._recovers = context.options.enabled("memory") and not self._trainer.args.auto_find_batch_size
        self._failed_size = math.inf
        self._lone_failures: set[str] = set()
        self._pass_cost: float | None = None
        self.shortage: _Shortage | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"failed_size": self._failed_size}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._failed_size = saved["failed_size"]

    def refuse(self, error: BaseException, why: str) -> None:
        """Raise our error if this is a shortage that can't be retried."""
        if self._recovers and is_out_of_memory(error):
            raise MemoryExhaustedError(
                f"Rank {self._context.ranks.rank} ran out of memory in step {self._trainer.state.global_step + 1}, "
                f"which can't be redone in pieces: {why}. Lower per_device_train_batch_size and raise "
                "gradient_accumulation_steps to match, or lower max_length; then run again to resume."
            ) from error

    def micro_batch(self, training_step: Callable[..., Any], model: Any, inputs: Any, count: Any) -> torch.Tensor:
        ddp, pieces = engines.as_ddp(model), self._plan(inputs)
        nothing = torch.zeros((), device=self._trainer.args.device)
        if self.shortage and ddp is None:
            return nothing  # The step is going to be redone.
        passes, piece = _Passes(Gathers(self._trainer)), None
        try:
            if not pieces and ddp is None:
                return training_step(model, inputs, count)
            total = nothing
            for piece in pieces or [None]:  # type: ignore[list-item]
                last = not pieces or piece is pieces[-1]
                total = total + self._pass(training_step, model, inputs, count, piece, last, passes)
            return total
        except Exception as error:
            if not (self._recovers and is_out_of_memory(error)):
                raise
            if why := batches.why_not(self._trainer, inputs):
                self.refuse(error, why)
        # Outside the handler, so that the failed pass's activations can go.
        release_memory()
        ids = (inputs if piece is None else piece.of(inputs))["input_ids"]
        self.shortage = self.shortage or _Shortage(ids.shape[0], ids.shape[1], self._context.opening_words(ids))
        if ddp is not None and passes.reduction is not None:
            passes.reduction.finish()
        elif ddp is not None:
            ddp.require_forward_param_sync &= not passes.forward_begun
            passes.gathers.restart()
            self._pass(training_step, model, inputs, count, Piece([0], 2, 1.0, 1.0), True, passes)
        return nothing

    def _pass(
        self,
        training_step: Callable[..., Any],
        model: Any,
        inputs: Any,
        count: Any,
        piece: Piece | None,
        last: bool,
        passes: _Passes,
    ) -> torch.Tensor:
        ddp = engines.as_ddp(model)

        def pre_forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            passes.forward_begun = True
            return result

        def backward(call: Callable[..., Any], loss: torch.Tensor, **options: Any) -> Any:
            if ddp is not None and ddp.require_backward_grad_sync:
                passes.reduction = engines.Reduction(ddp, loss)
            return call(loss, **options)

        with contextlib.ExitStack() as stack:
            stack.enter_context(passes.gathers.piece(piece.token_share if piece else 1.0, last))
            if ddp is not None:
                stack.enter_context(seams.around(ddp, "_pre_forward", pre_forward))
                stack.enter_context(seams.around(self._trainer.accelerator, "backward", backward))
                stack.enter_context(contextlib.nullcontext() if last else ddp.no_sync())
            if piece is not None:
                stack.enter_context(self._trainer._scaling.piece(piece.label_share))
            return training_step(model, inputs if piece is None else piece.of(inputs), count)

    def _plan(self, inputs: Any) -> list[Piece]:
        """The pieces, or none if the batch is to go through as it is."""
        trainer, wants_trim = self._trainer, self._context.options.trim_padding
        if not wants_trim and self._failed_size == math.inf:
            return []
        if why := batches.why_not(trainer, inputs):
            return self._untrimmed(why)
        too_big, why = inputs["input_ids"].numel() >= self._failed_size, batches.why_not_trimmed(trainer)
        if not too_big and (why or not wants_trim):
            return self._untrimmed(why)
        rows = batches.Rows(inputs)
        if rows.left_padded and not too_big:
            return self._untrimmed("the batch is padded on the left")
        if wants_trim and self._pass_cost is None:
            self._pass_cost = batches.pass_cost(trainer)
            if any(isinstance(module, torch.nn.Dropout) and module.p for module in trainer.model.modules()):
                message = "With trim_padding, dropout draws other masks than stock would, at the same rate."
                self._context.events.once("trim_padding", message, logging.INFO)
        pieces = rows.cut(
            trim=why is None,
            multiple=getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1,
            limit=self._failed_size // 2 if too_big else math.inf,
            cost=self._pass_cost or 1e9,
        )
        return [] if pieces[0].size == inputs["input_ids"].numel() else pieces

    def _untrimmed(self, why: str | None) -> list[Piece]:
        if why and self._context.options.trim_padding:
            self._context.events.once("trim_padding", f"trim_padding leaves batches as they are when {why}.")
        return []

    def settle(self, seconds: float) -> None:
        """Every rank calls this when any has run short, before they redo the step."""
        context, step = self._context, self._trainer.state.global_step + 1
        own, self.shortage = self.shortage, None
        if own is not None:
            self._failed_size = min(self._failed_size, own.rows * own.width)
        shortages = {rank: one for rank, one in enumerate(context.ranks.gather(own)) if one is not None}
        for rank, shortage in shortages.items():
            where = f"Rank {rank}" if context.ranks.size > 1 else "Training"
            # A lone row gets a second try, on an emptied cache.
            if shortage.rows == 1 and (key := f"{step}/{rank}/{shortage}") in self._lone_failures:
                raise agreed(
                    MemoryExhaustedError(
                        f"A single row of {shortage.width} tokens doesn't fit in memory (step {step}, rank {rank}). "
                        f"It begins {shortage.opening!r}. Lower max_length or turn on gradient checkpointing, then "
                        "run again to resume."
                    )
                )
            if shortage.rows == 1:
                self._lone_failures.add(key)
            context.events.report(
                "out_of_memory",
                f"{where} ran out of memory on {shortage.rows} rows of {shortage.width} positions in step {step}. The "
                "step is redone in smaller pieces, with the same update, and so are later batches of that size. A "
                "smaller per_device_train_batch_size with more accumulation avoids the detour.",
                seconds=seconds / len(shortages),
                step=step,
            )
        release_memory()
