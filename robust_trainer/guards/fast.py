"""``fast_steps``: stock's update from fewer positions, computed once each."""

import contextlib
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from ..compat import versions
from ..compat.adapter import Batch
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import handles, overrides
from ..compat.token_counts import Tally, log_tally
from ..engines import Feature
from ..engines.tensors import is_out_of_memory
from ..formats import Part
from ..step import culprits, proof, room
from ..step.plan import IGNORED, costs_of, updates_in_backward, why_not_shared
from ..step.regroup import Costs, Group, Row, regroup
from ..step.scoring import rows_of
from .base import Guard
from .memory import Memory, Shortage

_WORTH_JOINING = 64  # In a pass that is this many times its own fixed cost, more rows would save next to nothing.


class FastSteps(Guard):
    """The window's passes all run in its last micro-batch. Where they can't, each goes the way of ``trim_padding``."""

    name = "fast_steps"
    serves = ("fast_steps",)
    _proof: proof.Proof | None = None
    _appetite: room.Appetite | None = None
    _is_tried = False
    _recomputes_all = False
    _room = math.inf
    _room_now = math.inf  # In bytes: what the plans are made for, and what this attempt found.
    _kept_failed = math.inf  # The fewest positions whose activations didn't fit after all.
    _work = (0, 0, 0.0, 0.0)  # Positions and their cost: stock's, and ours.

    def before_train(self) -> None:
        self._memory = cast(Memory, self.session.guard(Memory))
        self._fetched: list[Batch] = []
        self._groups: list[tuple[Group, bool]] | None = None  # Those still to run, and whether each is kept.

    def state_dict(self) -> Part:
        return {"room": self._room, "kept_failed": self._kept_failed, "work": self._work}

    def load_state_dict(self, saved: Part) -> None:
        if saved:
            self._room = saved["room"]
            self._kept_failed = saved["kept_failed"]
            self._work = saved["work"]

    def hooks(self) -> dict[Hook, Handler]:
        return {} if versions.STEPS_SPAN_EPOCHS else {Hook.WINDOW: self._note_window}

    def _note_window(self, fetch: Original, /, *args: object, **kwargs: object) -> object:
        batches, count = fetch(*args, **kwargs)
        callbacks = self.trainer.callback_handler.callbacks
        sees_each = any(handles(one, "on_substep_end") for one in callbacks) or overrides(self.trainer, "training_step")
        has_twins = len({id(_ids(batch)) for batch in batches}) < len(batches)
        # A callback may be on one rank only, and the ranks' collectives go by the window.
        objection = self.session.ranks.most(2 if sees_each else int(has_twins)) if len(batches) > 1 else 0
        if objection == 2:
            self._notice("regroups each micro-batch by itself", "your training_step or on_substep_end sees each one")
        self._fetched = [] if objection else list(batches)
        return batches, count

    def _notice(self, what: str, why: str | None) -> None:
        if why:
            self.events.once("fast_steps", f"fast_steps {what}, because {why}.", key=what)

    def _try(self, inputs: Batch, count: torch.Tensor | None) -> None:
        """Before the first pass of an attempt."""
        session = self.session
        trainer = self.trainer
        planner = self._memory.planner
        self._is_tried = True
        self._layers = room.checkpointed(trainer.model)
        is_text = getattr(_ids(inputs), "ndim", 0) == 2 and not getattr(
            self.adapter.text_config, "is_encoder_decoder", True
        )
        why = session.engine.why_not(Feature.PIECES) or (None if is_text else "the batches are not a decoder's text")
        why = why or ("this optimizer updates during the backward pass" if updates_in_backward(trainer) else None)
        why = why or ("auto_find_batch_size handles shortages" if trainer.args.auto_find_batch_size else None)
        if why := session.ranks.first(why):
            return self._notice("does nothing", why)
        rows = proof.probe_rows(inputs["input_ids"])
        try:
            self._appetite = room.measure(session, rows)
        except Exception as error:
            why = f"the model can't be run on text alone ({type(error).__name__})"
        if why := session.ranks.first(why):
            self._appetite = None
            return self._notice("does nothing", why)
        self._room_now = room.free_room(session)
        if self._room_now < self._room / 2 < math.inf:
            self._notice("plans other passes than before, which round differently", "far less memory is free")
        self._room = self._room_now if self._room_now < self._room / 2 else self._room
        is_doubtful = session.rules.model_has_own_loss(trainer)
        if not (why := session.rules.why_not_own_loss(trainer) or planner.why_not_trimmed()):
            found = proof.prove(session, rows, count is not None, why_not_shared(self.adapter))
            why = found.not_regrouped
            is_doubtful = found.loss_differs
        may_cut = not session.ranks.most(is_doubtful) or trainer.loss_is_token_mean
        planner.trims |= not why or (may_cut and proof.ignores_padding(session, rows))
        if why:
            return self._notice("neither regroups rows nor shares prefixes", why)
        self._proof = found
        self._notice("shares no prefixes", found.not_shared)
        planner.announce_dropout("fast_steps")

    def micro_batch(self, training_step: Original, inputs: Batch, count: torch.Tensor | None) -> torch.Tensor:
        """``training_step`` is upstream's, and takes the batch alone."""
        if not self._is_tried:
            self._try(inputs, count)
        slot = next((at for at, one in enumerate(self._fetched) if _ids(one) is _ids(inputs)), None)
        window, slot = ([inputs], 0) if slot is None else (self._fetched, slot)
        if slot == 0:
            self._plan(window, count)
        if self._groups is None:
            return self._memory.micro_batch(training_step, inputs, self._keeping_if_it_fits)
        self.session.runner.is_regrouped = True
        is_last = slot == len(window) - 1
        groups = self._groups
        # DeepSpeed counts the micro-batches by their backward passes.
        taken = len(groups) if is_last else int(self.session.engine.updates_in_backward)
        self._groups = None if is_last else groups[taken:]
        loss = self._run(training_step, inputs, groups[:taken]) if taken else None
        if is_last:
            log_tally(self.adapter, self._tally, cast(proof.Proof, self._proof).scorer.tallies_all)
        return torch.zeros((), device=self.trainer.args.device) if loss is None else loss

    def _kept(self, budget: float, span: int) -> float:
        """The most positions whose activations are kept."""
        fitting = cast(room.Appetite, self._appetite).positions_in(budget, span, keeps=True)
        return min(fitting, self._kept_failed / 2, self._memory.planner.failed_size / 4)

    def _keeps(self, size: int, span: int) -> bool:
        """Recomputing changes no bit, so it may follow the memory of the moment."""
        return not self._recomputes_all and size <= self._kept(min(self._room, self._room_now), span)

    def _keeping_if_it_fits(self, batch: Batch) -> contextlib.AbstractContextManager[None] | None:
        """For a pass through the user's own loss."""
        session = self.session
        if self._appetite is None or not self._layers or session.engine.is_sharded:
            return None
        can_recover = session.ranks.size == 1 or not self._memory.planner.why_not_cut(batch)
        if not can_recover or session.rules.why_not_by_rows(self.trainer, batch):
            return None
        keeps = self._keeps(batch["input_ids"].numel(), batch["input_ids"].shape[1])
        return room.keeping_activations(self._layers) if keeps else None

    def _plan(self, window: list[Batch], count: torch.Tensor | None) -> None:
        self._groups = None
        if (found := self._proof) is None:
            return
        ranks = self.session.ranks
        engine = self.session.engine
        parts = [rows_of(batch, slot) for slot, batch in enumerate(window)]
        if None in parts:
            self._notice("doesn't regroup some batches", "they are packed, padded on the left, or more than text")
        rows = [] if None in parts else [row for part in parts for row in part or ()]
        labels = np.bincount([row.slot for row in rows], [(row.labels[1:] != IGNORED).sum() for row in rows])
        is_usable = labels.any() and (found.per_count is None or count is not None)
        groups = self._regrouped(rows, window) if is_usable else []
        if ranks.most(not groups):  # The other way has other collectives.
            return
        keeps = [self._keeps(group.size, group.span) for group in groups]
        if engine.is_sharded:  # Every pass, and every recomputation, gathers weights.
            wanted = max(ranks.most(len(groups)), len(window) * engine.updates_in_backward)
            groups = [_idle(rows)] * (wanted - len(groups)) + groups
            keeps = [not ranks.most(not all(keeps))] * wanted
        weights = 1 / np.maximum(labels, 1) if found.per_count is None else np.full(len(window), found.per_count)
        self._weights = torch.tensor(weights, dtype=torch.float32, device=self.trainer.args.device)
        if found.per_count is not None:
            self._weights /= torch.as_tensor(count).to(self._weights.device)
        self._tally = self._weights.new_zeros(len(window), len(Tally))
        self._groups = list(zip(groups, keeps, strict=True))
        self._count_work(window, self._groups)

    def _regrouped(self, rows: list[Row], window: list[Batch]) -> list[Group]:
        appetite = cast(room.Appetite, self._appetite)
        failed = self._memory.planner.failed_size
        longest = self._costs.padded(max(len(row.ids) for row in rows))
        stocks = max(batch["input_ids"].numel() for batch in window)
        costs = self._costs
        fitting = appetite.positions_in(self._room, longest, keeps=not self._layers)
        if longest > fitting or longest >= failed:  # trl's own loss may hold fewer logits at once.
            self._notice("doesn't regroup some steps", "too little memory is free for their longest row")
            return []
        largest = min(fitting, max(stocks, _WORTH_JOINING * costs.a_pass), self._memory.planner.limit(math.inf))
        costs = replace(costs, kept=self._kept(self._room, longest) if self._layers else math.inf, largest=largest)
        may_share = not cast(proof.Proof, self._proof).not_shared
        if may_share and longest > self.adapter.attention_reach:
            self._notice("shares no prefixes among long rows", "a tree's mask would override the sliding window")
            may_share = False
        groups = regroup(rows, costs, may_share)
        fit = (one.size <= appetite.positions_in(self._room, one.span, keeps=not self._layers) for one in groups)
        return groups if all(fit) else regroup(rows, costs, may_share=False)  # A tree attends further than a row.

    @functools.cached_property
    def _costs(self) -> Costs:
        return costs_of(self.trainer)

    def _run(self, training_step: Original, inputs: Batch, groups: list[tuple[Group, bool]]) -> torch.Tensor:
        engine = self.session.engine
        total = torch.zeros((), device=self.trainer.args.device)

        def run(group: Group, keeps: bool, last: bool) -> torch.Tensor:
            with (
                self.adapter.attach(Hook.COMPUTE_LOSS, lambda _, model, *__, **___: self._loss(model, group)),
                room.keeping_activations(self._layers if keeps else []),
                engine.running_pass(last),
            ):
                return training_step(inputs)

        engine.begin_passes()
        try:
            for number, (group, keeps) in enumerate(groups, 1):
                total = total + run(group, keeps, number == len(groups))
                self.session.tick()
            return total
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            ids = [row.ids.tolist() for row in group.rows]
            rows = culprits.among(self.session, ids)
            opening = self.adapter.decoded(ids[0][:32])
            was_kept = keeps and bool(self._layers)
            self._memory.admit(Shortage(len(ids), group.size, opening, rows, was_kept, was_regrouped=True), error)
        return self._memory.leave_pass(lambda: run(_idle(group.rows), False, True))

    def _loss(self, model: torch.nn.Module, group: Group) -> torch.Tensor:
        scores = cast(proof.Proof, self._proof).scorer(model, group, len(self._weights))
        if not isinstance(group, _Idle):
            self._tally += scores.tally.to(self._tally.device)
        return (scores.losses * self._weights.to(scores.losses.device)[scores.slots]).sum().to(self._weights.device)

    def before_redo(self, seconds_lost: float) -> None:
        """Before the memory guard, which then forgets its shortage."""
        if (shortage := self._memory.shortage) and shortage.was_kept:
            self._kept_failed = min(self._kept_failed, shortage.positions)
            self._recomputes_all = True

    def on_step_end(self) -> None:
        self._recomputes_all = False

    def _count_work(self, window: list[Batch], groups: list[tuple[Group, bool]]) -> None:
        kept = self._costs
        recomputed = replace(self._costs, kept=0 if self._layers else math.inf)
        shapes = [(batch["input_ids"].numel(), batch["input_ids"].shape[1]) for batch in window]
        ours = sum((kept if keeps else recomputed).of(group.size, group.span) for group, keeps in groups)
        positions = sum(size for size, _ in shapes), sum(group.size for group, _ in groups)
        more = (*positions, sum(recomputed.of(*shape) for shape in shapes), ours)
        self._work = cast(tuple[int, int, float, float], tuple(map(sum, zip(self._work, more, strict=True))))

    def on_train_end(self) -> None:
        stocks, ours, stocks_cost, our_cost = self._work
        if ours:
            message = (
                f"fast_steps computed {ours:,} positions where stock computes {stocks:,}. By its cost model, those "
                f"passes were {stocks_cost / our_cost:.1f}x as fast."
            )
            details = {"positions": ours, "stock_positions": stocks, "gain": stocks_cost / our_cost}
            self.events.record("speed", message, logging.INFO, details)


class _Idle(Group):
    """A pass without labels, for the sake of its collectives."""


def _idle(rows: Sequence[Row]) -> Group:
    return _Idle([Row(np.resize(rows[0].ids, 2), np.full(2, IGNORED))], 2)


def _ids(batch: Batch) -> object:
    return batch.get("input_ids") if isinstance(batch, Mapping) else batch
