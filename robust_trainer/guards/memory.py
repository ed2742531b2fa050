"""A step that runs out of memory is redone in smaller pieces.

A rank that runs short never retries alone. It completes the collectives that the others are waiting in, and the
step's all-reduce then has every rank throw its gradient away and redo the whole step.

A sharded engine has collectives all through a pass, which can't be completed. There the job ends, with the shortage
in its status, and the relaunch takes that step in pieces.
"""

import functools
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from accelerate.utils import release_memory

from .. import formats
from ..compat.adapter import Batch
from ..compat.hooks import Handler, Hook, Original
from ..compat.token_counts import Gathers
from ..engines import Feature
from ..engines.tensors import is_out_of_memory
from ..errors import MemoryExhaustedError
from ..formats import Part
from ..ranks import agreed
from ..step import culprits
from ..step.culprits import Culprits
from ..step.plan import Pass, StepPlanner, count_sequences
from ..step.runner import REDO
from .base import Guard
from .loss_scaling import LossScaling

if TYPE_CHECKING:
    from ..session import Session


Keeping = Callable[[Batch], AbstractContextManager[None] | None]  # Turns recomputation off, if that pass may.


@dataclass(frozen=True)
class Shortage:
    """The pass that didn't fit."""

    rows: int
    positions: int
    opening: str
    culprits: Culprits = field(compare=False)
    was_kept: bool = False  # Whether fast_steps kept activations that the user's settings recompute.
    was_regrouped: bool = False  # trl's own loss may hold fewer logits at once than that of fast_steps.

    @property
    def has_no_way_out(self) -> bool:
        return self.rows == 1 and not self.was_kept and not self.was_regrouped


def _single_row(shortage: Shortage, step: int, rank: int) -> MemoryExhaustedError:
    where = f", and is dataset row {indices[0]}" if (indices := shortage.culprits.indices) else ""
    return MemoryExhaustedError(
        f"A single row of {shortage.positions} tokens doesn't fit in memory (step {step}, rank {rank}). It begins "
        f"{shortage.opening!r}{where}. Lower max_length or turn on gradient checkpointing, then run again to resume."
    )


class Memory(Guard):
    """Sends each micro-batch through the planner's passes, which ``trim_padding`` needs too."""

    name = "memory"
    serves = ("memory", "trim_padding")

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        # auto_find_batch_size needs to see the error itself.
        self._recovers = session.options.enabled("memory") and not self.trainer.args.auto_find_batch_size
        self.planner = StepPlanner(session)
        self._lone_failures: set[tuple[int, int, Shortage]] = set()
        self.shortage: Shortage | None = None
        self._foreseen: formats.Shortage | None = None  # What ended an earlier attempt.

    def inactive_reason(self) -> str | None:
        if self.trainer.args.auto_find_batch_size:
            return "auto_find_batch_size is on, so stock handles a shortage in training"
        return self.session.engine.why_not(Feature.PIECES) or self.session.rules.why_not_summed(self.trainer)

    def on_start(self) -> None:
        self._foreseen = self.session.ranks.first(self.session.status.fields["shortage"] if self._recovers else None)

    def on_micro_batch(self) -> None:
        if (shortage := self._foreseen) and self.trainer.state.global_step + 1 >= shortage["step"]:
            self._foreseen = None
            self.planner.failed_size = min(self.planner.failed_size, shortage["positions"])
            message = (
                f"An earlier attempt ran out of memory on {shortage['positions']} positions in step "
                f"{shortage['step']}. From here on batches are taken in pieces of a quarter of that, with the same "
                "update. A smaller per_device_train_batch_size with more accumulation avoids the detour."
            )
            rows = {"rows": shortage.get("rows", []), "texts": shortage.get("texts", [])}
            self.events.record(
                "out_of_memory", message, logging.WARNING, {"seconds": 0.0, "step": shortage["step"], **rows}
            )

    def on_train_end(self) -> None:
        if self.session.status.fields["shortage"] and not self._foreseen:
            self.session.status.write(shortage=None)

    def state_dict(self) -> Part:
        return {"failed_size": self.planner.failed_size}

    def load_state_dict(self, saved: Part) -> None:
        self.planner.failed_size = saved.get("failed_size", math.inf)

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.TRAINING_STEP: self._outside_overrides} if self._recovers else {}

    def _outside_overrides(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        try:
            return training_step(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise self._refusal("training_step is overridden, or the engine steps inside it") from error

    def _refusal(self, why: str) -> MemoryExhaustedError:
        return MemoryExhaustedError(
            f"Rank {self.session.ranks.rank} ran out of memory in step {self.trainer.state.global_step + 1}, "
            f"which can't be redone in pieces: {why}. Lower per_device_train_batch_size and raise "
            "gradient_accumulation_steps to match, or lower max_length; then run again to resume."
        )

    def micro_batch(self, stock: Original, inputs: Batch, keeping: Keeping = lambda _: None) -> torch.Tensor:
        """``stock`` is upstream's ``training_step``, and takes the batch alone."""
        engine = self.session.engine
        passes = self.planner.plan(inputs)
        kept = None
        others_wait = engine.begin_passes()
        total = torch.zeros((), device=self.trainer.args.device)
        if self.shortage and not others_wait:
            return total  # The step is going to be redone.

        def training_step(batch: Batch) -> torch.Tensor:
            nonlocal kept
            with (kept := keeping(batch)) or nullcontext():
                return stock(batch)

        gathers = Gathers(self.adapter)
        piece = None
        run = functools.partial(self._pass, training_step, inputs, gathers)
        is_agreed = engine.is_sharded and self.planner.may_cut
        idle = self.session.ranks.most(len(passes) or 1) - (len(passes) or 1) if is_agreed else 0
        try:
            for piece in [min(passes, key=lambda one: one.size, default=None)] * idle:
                self._idle_pass(training_step, inputs, piece)
            if not passes:
                return run(None) if others_wait else training_step(inputs)
            for piece in passes:
                total = total + run(piece, last=piece is passes[-1])
            return total
        except Exception as error:
            if not (self._recovers and is_out_of_memory(error)):
                raise
            if not kept and (why := self.planner.why_not_cut(inputs)):
                raise self._refusal(why) from error
            failed = inputs if piece is None else piece.of(inputs)
            opening = self.adapter.opening_words(failed)
            rows = culprits.in_batch(self.session, failed)
            self.admit(Shortage(count_sequences(failed), failed["input_ids"].numel(), opening, rows, bool(kept)), error)
        gathers.restart()
        return self.leave_pass(lambda: run(Pass([0], 2, 1.0, 1.0)))

    def admit(self, shortage: Shortage, error: BaseException) -> None:
        if self.session.engine.why_not(Feature.REDO):
            raise self._left_for_the_relaunch(shortage) from error
        self.shortage = self.shortage or shortage

    def leave_pass(self, token_pass: Callable[[], object]) -> torch.Tensor:
        """Outside the handler, so that the failed pass's activations can go."""
        self.adapter.forget_offloaded()
        release_memory()
        self.session.engine.finish_failed_pass(token_pass)
        return torch.zeros((), device=self.trainer.args.device)

    def _left_for_the_relaunch(self, shortage: Shortage) -> MemoryExhaustedError:
        step = self.trainer.state.global_step + 1
        rank = self.session.ranks.rank
        if shortage.has_no_way_out:
            return _single_row(shortage, step, rank)
        error = MemoryExhaustedError(
            f"Rank {rank} ran out of memory on {shortage.rows} rows in step {step}, which can't be redone in this "
            f"process: {Feature.REDO.value}. Run again, or let torchrun's --max-restarts do it: that step is then "
            "taken in smaller pieces."
        )
        vars(error)["_shortage"] = {"step": step, "positions": shortage.positions, **shortage.culprits.details()}
        return error

    def _idle_pass(self, step: Original, inputs: Batch, piece: Pass | None) -> None:
        """It adds nothing, and is there for the collectives of a rank that has more pieces."""
        with self.adapter.attach(Hook.BACKWARD, lambda backward, loss, **options: backward(loss * 0, **options)):
            self._pass(step, dict(inputs), Gathers(self.adapter), piece, last=False)

    def _pass(
        self, step: Original, inputs: Batch, gathers: Gathers, piece: Pass | None, last: bool = True
    ) -> torch.Tensor:
        with gathers.piece(piece.token_share if piece else 1.0, last), self.session.engine.running_pass(last):
            scaling = self.session.guard(LossScaling)
            if piece is None or scaling is None:
                return step(inputs)
            with scaling.piece(piece.label_share):
                return step(piece.of(inputs))

    def flags(self) -> dict[str, bool]:
        return {REDO: self.shortage is not None}

    def before_redo(self, seconds_lost: float) -> None:
        ranks = self.session.ranks
        step = self.trainer.state.global_step + 1
        own = self.shortage
        self.shortage = None
        if own is not None and not own.was_kept:
            self.planner.failed_size = min(self.planner.failed_size, own.positions)
        shortages = {rank: one for rank, one in enumerate(ranks.gather(own)) if one is not None}
        for rank, shortage in shortages.items():
            if (step, rank, shortage) in self._lone_failures:
                raise agreed(_single_row(shortage, step, rank))
            if shortage.has_no_way_out:  # A lone row gets a second try, on an emptied cache.
                self._lone_failures.add((step, rank, shortage))
            outcome = (
                "in smaller pieces, with the same update, and so are later batches of that size. A smaller "
                "per_device_train_batch_size with more accumulation avoids the detour"
            )
            if shortage.was_kept:
                outcome = "with recomputation, and from now on fast_steps keeps the activations of half as many"
            message = (
                f"{f'Rank {rank}' if ranks.size > 1 else 'Training'} ran out of memory on {shortage.rows} rows with "
                f"{shortage.positions} positions in step {step}. The step is redone {outcome}."
            )
            details = {"seconds": seconds_lost / len(shortages), "step": step, **shortage.culprits.details()}
            self.events.record("out_of_memory", message, logging.WARNING, details)
        release_memory()
