"""The guard behind ``fast_steps``: stock's update from fewer positions, computed once each."""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch

from ..compat import versions
from ..compat.adapter import Batch
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import handles, overrides
from ..engines import Feature
from ..formats import Part
from ..session import Session
from ..step.fast import check, memory_model
from ..step.fast.planner import RegroupedStep, StepPlanner
from ..step.fast.regroup import Costs, Row
from ..step.passes import Pass, Plan
from ..step.pieces import updates_in_backward
from .base import Guard


class _Work(NamedTuple):
    """The positions of the regrouped steps so far, and their cost by the cost model."""

    stocks_positions: int = 0
    positions: int = 0
    stocks_cost: float = 0.0
    cost: float = 0.0


class _Objection(IntEnum):
    """What speaks against mixing a step's micro-batches. The ranks go by the highest."""

    NONE = 0
    SAME_BATCH_TWICE = 1
    USER_SEES_EACH = 2


class FastSteps(Guard):
    """Decides by a trial which speed-ups this run gets, and plans its steps with them.

    A step that can't be regrouped goes the way of ``trim_padding``, with its activations kept if they fit.
    """

    name = "fast_steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._budget = memory_model.Budget()
        self._work = _Work()
        self._is_tried = False
        self._needs: memory_model.BytesPerPosition | None = None  # None if it does nothing at all.
        self._planner: StepPlanner | None = None  # None if it regroups nothing.
        self._window: list[Batch] = []  # The step's micro-batches, if they may be mixed.
        self._step: RegroupedStep | None = None

    def state_dict(self) -> Part:
        return {"room": self._budget.planned_bytes, "kept_failed": self._budget.kept_failed, "work": tuple(self._work)}

    def load_state_dict(self, saved: Part) -> None:
        if saved:
            self._budget.planned_bytes = saved["room"]
            self._budget.kept_failed = saved["kept_failed"]
            self._work = _Work(*saved["work"])

    def hooks(self) -> dict[Hook, Handler]:
        return {} if versions.STEPS_SPAN_EPOCHS else {Hook.WINDOW: self._note_window}

    def _note_window(self, fetch: Original, /, *args: object, **kwargs: object) -> object:
        batches, count = fetch(*args, **kwargs)
        # A callback may be on one rank only, and the ranks' collectives go by the window.
        objection = self.session.ranks.most(self._objection(batches)) if len(batches) > 1 else _Objection.NONE
        if objection == _Objection.USER_SEES_EACH:
            self._notice("regroups each micro-batch by itself", "your training_step or on_substep_end sees each one")
        self._window = [] if objection else list(batches)
        return batches, count

    def _objection(self, batches: list[Batch]) -> int:
        callbacks = self.trainer.callback_handler.callbacks
        if any(handles(callback, "on_substep_end") for callback in callbacks) or overrides(
            self.trainer, "training_step"
        ):
            return _Objection.USER_SEES_EACH.value
        has_twins = len({id(_ids(batch)) for batch in batches}) < len(batches)
        return (_Objection.SAME_BATCH_TWICE if has_twins else _Objection.NONE).value

    def _notice(self, what: str, why: str | None) -> None:
        if why:
            self.events.once("fast_steps", f"fast_steps {what}, because {why}.", key=what)

    def plan(self, inputs: Batch, count: torch.Tensor | None) -> Plan:
        """Collective. The passes that this micro-batch is to run."""
        if not self._is_tried:
            self._is_tried = True
            self._try(inputs, count)
        slots = [slot for slot, batch in enumerate(self._window) if _ids(batch) is _ids(inputs)]
        window = self._window if slots else [inputs]
        slot = slots[0] if slots else 0
        if slot == 0 and self._planner is not None:
            self._step = self._planner.plan(window, count)
            if self._step is not None:
                self._count_work(window, self._step, self._planner.costs)
        if (step := self._step) is None:
            return self.session.passes.plan(inputs, self._keeping_what_fits)
        self.session.runner.is_regrouped = True
        is_last = slot == len(window) - 1
        if is_last:
            self._step = None
        return step.plan_for(inputs, is_last)

    def _try(self, inputs: Batch, count: torch.Tensor | None) -> None:
        """Collective. Before the first pass of an attempt."""
        ranks = self.session.ranks
        self._budget.checkpointed = memory_model.checkpointed(self.trainer.model)
        if why := ranks.first(self._why_nothing(inputs)):
            self._notice("does nothing", why)
            return
        rows = check.probe_rows(inputs["input_ids"])
        needs = None
        try:
            needs = memory_model.measure(self.session.engine, rows)
        except Exception as error:
            why = f"the model can't be run on text alone ({type(error).__name__})"
        why = ranks.first(why)
        if why or needs is None:
            self._notice("does nothing", why)
            return
        self._needs = needs
        self._note_free_memory()
        self._choose_speedups(rows, needs, is_counted=count is not None)

    def _why_nothing(self, inputs: Batch) -> str | None:
        is_decoder = not getattr(self.adapter.text_config, "is_encoder_decoder", True)
        if why := self.session.engine.why_not(Feature.PIECES):
            return why
        if not is_decoder or getattr(_ids(inputs), "ndim", 0) != 2:
            return "the batches are not a decoder's text"
        if updates_in_backward(self.trainer):
            return "this optimizer updates during the backward pass"
        return "auto_find_batch_size handles shortages" if self.trainer.args.auto_find_batch_size else None

    def _note_free_memory(self) -> None:
        budget = self._budget
        budget.free_bytes = memory_model.free_bytes(self.session.engine)
        if budget.free_bytes < budget.planned_bytes / 2:
            if budget.planned_bytes < math.inf:
                self._notice("plans other passes than before, which round differently", "far less memory is free")
            budget.planned_bytes = budget.free_bytes

    def _choose_speedups(self, rows: list[Row], needs: memory_model.BytesPerPosition, is_counted: bool) -> None:
        """Collective. Regrouping if the trial allows it, and else trimming if that is harmless."""
        session = self.session
        pieces = session.passes.planner
        loss_may_differ = session.task.model_has_own_loss(self.trainer)
        trial = None
        if not (why := session.task.why_not_own_loss(self.trainer) or pieces.why_not_trimmed()):
            trial = check.try_speedups(session.engine, session.ranks, rows, is_counted)
            why = trial.why_not_regrouped
            loss_may_differ = trial.loss_differs
        may_cut = not session.ranks.most(loss_may_differ) or self.trainer.loss_is_token_mean
        pieces.trims |= not why or (may_cut and check.ignores_padding(session.engine, session.ranks, rows))
        if why or trial is None:
            self._notice("neither regroups rows nor shares prefixes", why)
            return
        self._planner = StepPlanner(session.engine, session.ranks, pieces, trial, needs, self._budget, self._notice)
        self._notice("shares no prefixes", trial.why_not_shared)
        pieces.announce_dropout("fast_steps")

    def _keeping_what_fits(self, planned: Pass) -> Pass:
        """Has a pass through the user's own loss keep its activations, if they fit and a shortage could be survived."""
        session = self.session
        pieces = session.passes.planner
        layers = self._budget.checkpointed
        if self._needs is None or not layers or session.engine.is_sharded:
            return planned
        can_recover = session.ranks.size == 1 or not pieces.why_not_cut(planned.inputs)
        if not can_recover or session.task.why_not_by_rows(self.trainer, planned.inputs):
            return planned
        ids = planned.inputs["input_ids"]
        if not self._budget.keeps(self._needs, ids.numel(), ids.shape[1], pieces.failed_size):
            return planned
        keeping = functools.partial(memory_model.keeping_activations, layers)
        return replace(planned, contexts=[*planned.contexts, keeping], keeps_activations=True)

    def before_redo(self, seconds_lost: float) -> None:
        if (shortage := self.session.passes.shortage) and shortage.was_kept:
            self._budget.kept_failed = min(self._budget.kept_failed, shortage.positions)
            self._budget.recomputes_all = True

    def on_step_end(self) -> None:
        self._budget.recomputes_all = False

    def _count_work(self, window: list[Batch], step: RegroupedStep, costs: Costs) -> None:
        as_stock = replace(costs, kept=0 if self._budget.checkpointed else math.inf)
        stocks_ids = [batch["input_ids"] for batch in window]
        groups = [(planned.group, costs if planned.keeps_activations else as_stock) for planned in step.planned]
        self._work = _Work(
            self._work.stocks_positions + sum(ids.numel() for ids in stocks_ids),
            self._work.positions + sum(group.size for group, _ in groups),
            self._work.stocks_cost + sum(as_stock.of(ids.numel(), ids.shape[1]) for ids in stocks_ids),
            self._work.cost + sum(its_costs.of(group.size, group.span) for group, its_costs in groups),
        )

    def on_train_end(self) -> None:
        work = self._work
        if work.positions:
            gain = work.stocks_cost / work.cost
            message = (
                f"fast_steps computed {work.positions:,} positions where stock computes {work.stocks_positions:,}. "
                f"By its cost model, those passes were {gain:.1f}x as fast."
            )
            details = {"positions": work.positions, "stock_positions": work.stocks_positions, "gain": gain}
            self.events.record("speed", message, logging.INFO, details)


def _ids(batch: Batch) -> object:
    return batch.get("input_ids") if isinstance(batch, Mapping) else batch
