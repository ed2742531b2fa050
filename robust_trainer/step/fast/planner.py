"""Plans the passes of a whole step from all of its rows, and gives each pass its loss."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...compat.adapter import Batch, TrainerAdapter
from ...compat.hooks import Hook
from ...compat.token_counts import Tally, log_tally
from ...engines import Engine
from ...ranks import Ranks
from ..passes import Context, Pass, Plan
from ..pieces import IGNORED, PiecePlanner, pass_cost, width_multiple
from ..rows.label_losses import Reading, of_rows
from .check import TrialResult
from .compact import Compactor
from .memory_model import Budget, BytesPerPosition, keeping_activations
from .regroup import Costs, Group, Row, regroup
from .scoring import Scorer, distinct_in, rows_of, upload

_WORTH_JOINING = 64  # In a pass that is this many times its own fixed cost, more rows would save next to nothing.


def costs_of(adapter: TrainerAdapter) -> Costs:
    """The cost model of this run. A layer has about twelve times its width squared in weights."""
    config = adapter.text_config
    reach = min(adapter.attention_reach, getattr(config, "max_position_embeddings", None) or math.inf)
    attention = 3 * getattr(config, "hidden_size", 1024)  # Less than those weights suggest: its backward pass is dear.
    trainer = adapter.trainer
    masked = 1.0 if trainer.args.device.type == "cpu" else 2.0  # Unmasked, a GPU's kernel skips half of the square.
    return Costs(pass_cost(trainer), attention, largest_tree=reach, masked=masked, multiple=width_multiple(trainer))


@dataclass(frozen=True)
class Planned:
    """One pass of a regrouped step. An idle one has no labels, and is there for its collectives."""

    group: Group
    keeps_activations: bool
    is_idle: bool = False


def _idle(rows: Sequence[Row], keeps_activations: bool) -> Planned:
    row = Row(np.resize(rows[0].ids, 2), np.full(2, IGNORED))
    return Planned(Group([row], 2), keeps_activations, is_idle=True)


class RegroupedStep:
    """The passes of one step, handed out to its micro-batches. As a rule the last micro-batch runs them all."""

    def __init__(
        self,
        engine: Engine,
        scorer: Scorer,
        compactor: Compactor,
        budget: Budget,
        planned: list[Planned],
        weights: torch.Tensor,
    ) -> None:
        self._engine = engine
        self._scorer = scorer
        self._compactor = compactor
        self._checkpointed = budget.checkpointed
        self.planned = planned
        self._handed_out = 0
        self._readings: list[Reading] = []  # Of the latest micro-batch's passes.
        self._weights = weights  # What a label counts for in the loss, by micro-batch.
        self._tally = weights.new_zeros(len(weights), len(Tally))

    def plan_for(self, inputs: Batch, is_last: bool) -> Plan:
        # DeepSpeed counts the micro-batches by their backward passes, so there each runs at least one.
        end = len(self.planned) if is_last else self._handed_out + int(self._engine.updates_in_backward)
        self._readings = []
        passes = [self._pass(planned, inputs) for planned in self.planned[self._handed_out : end]]
        self._handed_out = end
        return Plan(
            passes,
            token_pass=lambda: self._pass(_idle(self.planned[0].group.rows, keeps_activations=False), inputs),
            afterwards=self._log_metrics if is_last else None,
            readings=self._readings,
        )

    def _pass(self, planned: Planned, inputs: Batch) -> Pass:
        """Upstream is handed the micro-batch, but gets the loss of the group's rows."""

        def compute_loss(_stock: object, model: torch.nn.Module, *_args: object, **_kwargs: object) -> torch.Tensor:
            scores = self._scorer(model, planned.group, len(self._weights))
            if not planned.is_idle:
                self._tally += scores.tally.to(self._tally.device)
                self._readings.append(of_rows(planned.group.rows, scores.losses, self._weights.device))
            weights = self._weights.to(scores.losses.device)[scores.slots]
            return (scores.losses * weights).sum().to(self._weights.device)

        kept_layers = self._checkpointed if planned.keeps_activations else []
        contexts: list[Context] = [
            functools.partial(self._engine.adapter.attach, Hook.COMPUTE_LOSS, compute_loss),
            functools.partial(keeping_activations, kept_layers),
        ]
        if planned.group.distinct:
            contexts.append(functools.partial(self._compactor.compacting, distinct_in(planned.group)))
        return Pass(inputs, contexts=contexts, keeps_activations=bool(kept_layers), group=planned.group)

    def _log_metrics(self) -> None:
        log_tally(self._engine.adapter, self._tally, self._scorer.tallies_all)


class StepPlanner:
    """Regroups the rows of each step, as far as the trial and the memory allow.

    ``notice`` is told what is left out, and why.
    """

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        pieces: PiecePlanner,
        trial: TrialResult,
        compactor: Compactor,
        needs: BytesPerPosition,
        budget: Budget,
        notice: Callable[[str, str], None],
    ) -> None:
        self._engine = engine
        self._ranks = ranks
        self._pieces = pieces
        self._trial = trial
        self._compactor = compactor
        self._needs = needs
        self._budget = budget
        self._notice = notice
        self.costs = costs_of(engine.adapter)

    def groups_of(self, window: list[Batch], count: torch.Tensor | None) -> list[Group]:
        """The rows of each pass, or nothing if this rank can't regroup this step."""
        rows = self._rows_of(window)
        has_labels = any((row.labels[1:] != IGNORED).any() for row in rows)
        is_usable = has_labels and (self._trial.per_count is None or count is not None)
        return self._regrouped(rows, window) if is_usable else []

    def plan(self, groups: list[Group], window: list[Batch], count: torch.Tensor | None) -> RegroupedStep:
        """Collective under a sharded engine. For a step that every rank can regroup."""
        rows = [row for group in groups for row in group.rows]
        labels = np.bincount([row.slot for row in rows], [(row.labels[1:] != IGNORED).sum() for row in rows])
        failed_size = self._pieces.failed_size
        planned = [
            Planned(group, self._budget.keeps(self._needs, group.size, group.span, failed_size)) for group in groups
        ]
        if self._engine.is_sharded:
            planned = self._same_on_every_rank(planned, len(window))
        weights = self._label_weights(labels, count)
        return RegroupedStep(self._engine, self._trial.scorer, self._compactor, self._budget, planned, weights)

    def _rows_of(self, window: list[Batch]) -> list[Row]:
        rows = []
        for slot, batch in enumerate(window):
            if (of_batch := rows_of(batch, slot)) is None:
                self._notice("doesn't regroup some batches", "they are packed, padded on the left, or more than text")
                return []
            rows += of_batch
        return rows

    def _regrouped(self, rows: list[Row], window: list[Batch]) -> list[Group]:
        budget = self._budget
        failed_size = self._pieces.failed_size
        longest = self.costs.padded(max(len(row.ids) for row in rows))
        fitting = self._fitting(longest)
        if longest > fitting or longest >= failed_size:  # trl's own loss may hold fewer logits at once.
            self._notice("doesn't regroup some steps", "too little memory is free for their longest row")
            return []
        worthwhile = max(*(batch["input_ids"].numel() for batch in window), _WORTH_JOINING * self.costs.a_pass)
        costs = replace(self.costs, largest=min(fitting, worthwhile, self._pieces.limit(math.inf)))
        if budget.checkpointed:
            costs = replace(costs, kept=budget.most_kept(self._needs, budget.planned_bytes, longest, failed_size))
        may_share = not self._trial.why_not_shared
        may_compact = self._compactor.shares_prefixes and self._compactor.skips_padding
        if may_share and longest > self._engine.adapter.attention_reach:
            may_share = False
            if not may_compact:
                self._notice("shares no prefixes among long rows", "a tree's mask would override the sliding window")
        groups = regroup(rows, costs, may_share, may_compact)
        if all(group.size <= self._fitting(group.span) for group in groups):
            return groups
        return regroup(rows, costs, False, may_compact)  # A tree attends further than a row.

    def _fitting(self, span: int) -> int:
        """The most positions in a pass that recomputes what stock recomputes."""
        return self._needs.positions_in(self._budget.planned_bytes, span, keeps=not self._budget.checkpointed)

    def _same_on_every_rank(self, planned: list[Planned], micro_batches: int) -> list[Planned]:
        """Collective. Under a sharded engine every pass, and every recomputation, gathers weights."""
        wanted = self._ranks.most(len(planned))
        if self._engine.updates_in_backward:
            wanted = max(wanted, micro_batches)
        keeps = not self._ranks.most(not all(item.keeps_activations for item in planned))
        idle = [_idle(planned[0].group.rows, keeps)] * (wanted - len(planned))
        return idle + [replace(item, keeps_activations=keeps) for item in planned]

    def _label_weights(self, labels: np.ndarray, count: torch.Tensor | None) -> torch.Tensor:
        """What a label of each micro-batch counts for in stock's loss."""
        device = self._engine.trainer.args.device
        if self._trial.per_count is None:
            return upload((1 / np.maximum(labels, 1)).astype(np.float32), device)
        weights = torch.full((len(labels),), self._trial.per_count, dtype=torch.float32, device=device)
        return weights.div_(torch.as_tensor(count).to(device))
