"""The one loop over the forward and backward passes of a micro-batch.

A rank that runs short of memory never retries alone. It completes the collectives that the others are waiting in, and
the step's all-reduce then has every rank throw its gradient away and redo the whole step.

A sharded engine has collectives all through a pass, which can't be completed. There the job ends, with the shortage
in its status, and the relaunch takes that step in pieces.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from accelerate.utils import release_memory

from ..compat.adapter import Batch
from ..compat.attacher import assigned
from ..compat.hooks import Hook, Original, ignore
from ..compat.token_counts import Gathers
from ..engines import Engine, Feature
from ..engines.tensors import is_out_of_memory
from ..ranks import Ranks
from .culprits import RowNamer
from .fast.regroup import Group
from .pieces import Piece, PiecePlanner, count_sequences, two_tokens_of
from .rows.label_losses import Reading
from .shortage import Shortage, cannot_be_cut, left_for_the_relaunch

TrainingStep = Callable[[Batch, float], torch.Tensor]  # Upstream's, given a batch and its share of the labels.
Context = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass, with its shares of the micro-batch's labels and tokens."""

    inputs: Batch
    label_share: float = 1.0
    token_share: float = 1.0
    contexts: Sequence[Context] = ()  # Held over both directions.
    is_whole: bool = False  # Whether it is the micro-batch as stock would send it.
    is_idle: bool = False  # Whether it adds nothing, and is there for the collectives of a rank that has more.
    keeps_activations: bool = False  # Of layers that the user's settings recompute.
    group: Group | None = None  # The rows that its contexts compute in place of the inputs.


@dataclass(frozen=True)
class Plan:
    """What one micro-batch is to run."""

    passes: Sequence[Pass]
    token_pass: Callable[[], Pass]  # Over almost nothing, to complete the collectives of a pass that didn't fit.
    afterwards: Callable[[], None] | None = None  # Called on every rank, whether or not its passes fitted.
    readings: Sequence[Reading] = ()  # Of the rows' losses, which its passes add if they compute the loss themselves.


class PassRunner:
    """Runs a micro-batch in as many passes as its plan has, and notes a shortage of memory for the step to act on."""

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        planner: PiecePlanner,
        namer: RowNamer,
        recovers: bool,
        tick: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._ranks = ranks
        self._namer = namer
        self._tick = tick
        self.planner = planner
        self.recovers = recovers  # Or a shortage comes out as it would in stock.
        self.shortage: Shortage | None = None  # This rank's first in the step.
        self.is_idle = False  # Whether what is being computed adds nothing to the step: such a pass, or a trial.
        self.on_reading: Callable[[Reading], object] = ignore  # Is given the rows' losses of a regrouped pass.

    def plan(self, inputs: Batch, adjust: Callable[[Pass], Pass] = lambda planned: planned) -> Plan:
        """Collective under a sharded engine. The micro-batch whole, or in pieces if it is trimmed or too large."""

        def pass_over(piece: Piece) -> Pass:
            return adjust(Pass(piece.of(inputs), piece.label_share, piece.token_share))

        pieces = self.planner.plan(inputs)
        passes = list(map(pass_over, pieces)) or [adjust(Pass(inputs, is_whole=True))]
        if self._engine.is_sharded and self.planner.may_cut:
            missing = self._ranks.most(len(passes)) - len(passes)
            smallest = min(passes, key=lambda planned: planned.inputs["input_ids"].numel()) if pieces else passes[0]
            # Copies, because an override may take things out of its batch.
            passes = [replace(smallest, inputs=dict(smallest.inputs), is_idle=True) for _ in range(missing)] + passes
        return Plan(passes, token_pass=lambda: pass_over(two_tokens_of(inputs)))

    def run_whole(self, training_step: TrainingStep, inputs: Batch) -> torch.Tensor:
        """Like ``run`` with ``plan``. Most micro-batches need no plan, as they are one pass that no rank waits for."""
        if self.planner.may_cut or self.shortage or self._engine.begin_passes():
            return self.run(training_step, self.plan(inputs))
        try:
            loss = training_step(inputs, 1.0)
        except Exception as error:
            if not self._recovers_from(error):
                raise
            self._admit(Pass(inputs, is_whole=True), error)
        else:
            self._tick()
            return loss
        self._free_memory()
        return torch.zeros((), device=self._engine.trainer.args.device)

    def run(self, training_step: TrainingStep, plan: Plan) -> torch.Tensor:
        """Returns what the micro-batch adds to the step's loss. Only the last pass synchronises the gradient."""
        losses = self._losses(training_step, plan) if plan.passes else []
        for reading in plan.readings:
            self.on_reading(reading)
        if plan.afterwards:
            plan.afterwards()
        if len(losses) == 1:
            return losses[0]
        return sum(losses, torch.zeros((), device=self._engine.trainer.args.device))

    def _losses(self, training_step: TrainingStep, plan: Plan) -> list[torch.Tensor]:
        """The loss of each pass, or none at all if the step is going to be redone."""
        others_wait = self._engine.begin_passes()
        if self.shortage and not others_wait:
            return []
        gathers = Gathers(self._engine.adapter)

        def run(planned: Pass, is_last: bool) -> torch.Tensor:
            with contextlib.ExitStack() as stack:
                if planned.is_idle:
                    stack.enter_context(assigned(self, "is_idle", True))
                    stack.enter_context(self._engine.adapter.attach(Hook.BACKWARD, _without_gradient))
                if planned.is_idle or others_wait or not planned.is_whole:  # Or nobody could tell it from stock's.
                    its_gathers = Gathers(self._engine.adapter) if planned.is_idle else gathers
                    stack.enter_context(its_gathers.piece(planned.token_share, is_last))
                    stack.enter_context(self._engine.running_pass(is_last))
                for context in planned.contexts:
                    stack.enter_context(context())
                return training_step(planned.inputs, planned.label_share)

        losses = []
        try:
            for number, planned in enumerate(plan.passes, 1):
                loss = run(planned, is_last=number == len(plan.passes))
                if not planned.is_idle:
                    losses.append(loss)
                self._tick()
            return losses
        except Exception as error:
            if not self._recovers_from(error):
                raise
            self._admit(planned, error)
        self._free_memory()
        gathers.restart()
        self._engine.finish_failed_pass(lambda: run(plan.token_pass(), is_last=True))
        return []

    def _recovers_from(self, error: Exception) -> bool:
        return self.recovers and is_out_of_memory(error)

    def _free_memory(self) -> None:
        """Call it outside the error's handler, so that the failed pass's activations can go."""
        self._engine.adapter.forget_offloaded()
        release_memory()

    def _admit(self, failed: Pass, error: BaseException) -> None:
        """Note the shortage, or raise if the step can't be redone in this process."""
        step = self._engine.trainer.state.global_step + 1
        if failed.is_whole and not failed.keeps_activations and (why := self.planner.why_not_cut(failed.inputs)):
            raise cannot_be_cut(why, step, self._ranks.rank) from error
        shortage = self._described(failed)
        if self._engine.why_not(Feature.REDO):
            raise left_for_the_relaunch(shortage, step, self._ranks.rank, self._engine.trainer.args) from error
        self.shortage = self.shortage or shortage

    def _described(self, failed: Pass) -> Shortage:
        adapter = self._engine.adapter
        if failed.group is None:
            batch = failed.inputs
            rows = self._namer.in_batch(batch)
            size = batch["input_ids"].numel()
            return Shortage(count_sequences(batch), size, adapter.opening_words(batch), rows, failed.keeps_activations)
        ids = [row.ids.tolist() for row in failed.group.rows]
        opening = adapter.decoded(ids[0][:32])
        rows = self._namer.among(ids)
        return Shortage(len(ids), failed.group.size, opening, rows, failed.keeps_activations, was_regrouped=True)


def _without_gradient(backward: Original, loss: torch.Tensor, **options: object) -> object:
    return backward(loss * 0, **options)
