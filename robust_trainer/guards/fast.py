"""The guard behind ``fast_steps``: stock's update from fewer positions, computed once each."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch

from .. import randomness
from ..compat import recomputation, versions
from ..compat.adapter import Batch
from ..compat.attacher import assigned
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import any_handles, overrides
from ..engines import Feature
from ..formats import Part, RandomState
from ..session import Session
from ..step.fast import census, check, memory_model
from ..step.fast.choice import Choice, Chooser
from ..step.fast.compact import Compactor
from ..step.fast.compact_call import Doubt
from ..step.fast.hook_watch import HookWatch
from ..step.fast.planner import RegroupedStep, StepPlanner, costs_of
from ..step.fast.untried import UntriedOperations
from ..step.fast.work import Work, of_compacted, of_regrouped, of_trimming
from ..step.own_state import OwnState, code_of_loss
from ..step.passes import Context, Pass, Plan
from ..step.pieces import updates_in_backward
from ..step.runner import TAKE_BACK
from ..task import OWN_LOSS
from .base import Guard
from .dealing import Dealing
from .loss_scaling import LossScaling

_IGNORES_COUNT = "the model's loss ignores num_items_in_batch"
_REENTRANT = (
    "this loss may use what layers hand out on the side, which has no gradient in reentrant checkpointing "
    "(set use_reentrant to False in gradient_checkpointing_kwargs)"
)
_GIVEN_UP = {Doubt.READS_PADDING: "computes the padding", Doubt.PREFIXES_DIFFER: "shares no prefixes"}


class _Objection(IntEnum):
    """What speaks against the passes that a rank has in mind. The ranks go by the highest."""

    NONE = 0
    NOT_REGROUPED = 1
    SAME_BATCH_TWICE = 2
    WEIGHED_BATCHES = 3
    USER_SEES_EACH = 4
    CODE_CHANGED = 5


class _StepStart(NamedTuple):
    """What a step began with, which is needed to take it back if its passes prove unsound."""

    random_state: RandomState
    work: Work


class FastSteps(Guard):
    """Decides which speed-ups this run gets, anew whenever its code changes, and plans its steps with them.

    A step that can't be regrouped goes the way of ``trim_padding``, compacted, with its activations kept if they fit.
    """

    name = "fast_steps"
    is_restless = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._budget = memory_model.Budget()
        self._work = Work()
        self._is_tried = False
        self._needs: memory_model.BytesPerPosition | None = None  # None if it does nothing at all.
        self._chooser: Chooser | None = None  # Likewise.
        self._chosen_for: object = None  # The code and the settings of the last choice.
        self._watch = HookWatch()
        self._compactor = Compactor(self.adapter, self._notice)
        self._untried = UntriedOperations(self.adapter, self._compactor)
        self._is_watching = False  # Whether the choice rests on the script's hooks only looking.
        self._step_start: _StepStart | None = None
        self._scripts_state = contextlib.ExitStack()  # Closing it sets that back to the step's start.
        self._planner: StepPlanner | None = None  # None if it regroups nothing.
        self._window: list[Batch] = []  # The step's micro-batches, if they may be mixed.
        self._step: RegroupedStep | None = None

    def inactive_reason(self) -> str | None:
        return None if self.session.task.knows_loss else f"off, because {OWN_LOSS}"

    def state_dict(self) -> Part:
        budget = {"room": self._budget.planned_bytes, "kept_failed": self._budget.kept_failed}
        refuted = sorted(doubt.name for doubt in self._compactor.refuted)
        return {**budget, "work": tuple(self._work), "acting_hooks": sorted(self._watch.acted), "refuted": refuted}

    def load_state_dict(self, saved: Part) -> None:
        if saved:
            self._budget.planned_bytes = saved["room"]
            self._budget.kept_failed = saved["kept_failed"]
            self._work = Work(*saved["work"])
            self._watch.acted = set(saved.get("acting_hooks", ()))
            self._compactor.refuted = {Doubt[name] for name in saved.get("refuted", ())}

    def hooks(self) -> dict[Hook, Handler]:
        return {} if versions.STEPS_SPAN_EPOCHS else {Hook.WINDOW: self._note_window}

    def _note_window(self, fetch: Original, /, *args: object, **kwargs: object) -> object:
        batches, count = fetch(*args, **kwargs)
        self._window = list(batches)
        return batches, count

    def on_micro_batch(self) -> None:
        if not self.session.runner.window and (self._compacts or not self._is_tried):
            self._scripts_state = self._snapshot_of_script()

    def _snapshot_of_script(self) -> contextlib.ExitStack:
        functions = [*code_of_loss(self.trainer), *overrides(self.trainer, "training_step")]
        return OwnState(self.trainer, functions).snapshot()

    def _notice(self, what: str, why: str | None) -> None:
        if why:
            self.events.once("fast_steps", f"fast_steps {what}, because {why}.", key=what)

    def plan(self, inputs: Batch, count: torch.Tensor | None) -> Plan:
        """Collective. The passes that this micro-batch is to run."""
        if not self._is_tried:
            self._is_tried = True
            self._measure(inputs)
        if self._chooser is not None and self._slot_of(inputs) in (0, None):
            self._step = self._plan_step(self._chooser, inputs, count)
        if self._untried.begin_micro_batch() and self._chooser is not None and self._compactor.skips_padding:
            self._try_again(self._chooser, inputs, is_counted=count is not None)
        if (self._is_watching or self._compacts) and self._step_start is None:
            self._step_start = _StepStart(randomness.capture(), self._work)
        if (step := self._step) is None:
            self.session.passes.planner.shares_prefixes = self._compactor.shares_prefixes
            plan = self.session.passes.plan(inputs, self._sped_up)
            if self._compacts and not plan.passes[-1].is_whole:
                pieces = [planned.inputs for planned in plan.passes]
                self._work = self._work.plus(of_trimming(inputs, pieces, costs_of(self.adapter)))
            return self._watched(plan)
        self.session.runner.is_regrouped = True
        is_last = self._slot_of(inputs) in (len(self._window) - 1, None)
        if is_last and self._planner:
            self._step = None
            work = of_regrouped(self._window_of(inputs), step, self._planner.costs, bool(self._budget.checkpointed))
            self._work = self._work.plus(work)
        return self._watched(step.plan_for(inputs, is_last))

    @property
    def _compacts(self) -> bool:
        return self._compactor.skips_padding or self._compactor.shares_prefixes

    def _slot_of(self, inputs: Batch) -> int | None:
        return next((slot for slot, batch in enumerate(self._window) if _ids(batch) is _ids(inputs)), None)

    def _window_of(self, inputs: Batch) -> list[Batch]:
        return [inputs] if self._slot_of(inputs) is None else self._window

    def _plan_step(self, chooser: Chooser, inputs: Batch, count: torch.Tensor | None) -> RegroupedStep | None:
        """Collective, and only once unless something is in the way. A callback may have acted on one rank alone."""
        if not self.trainer.model.training:
            self.trainer.model.train()  # As upstream is about to. It may swap kernels, which are code too.
        objection = self._objection_to_window() if self._code() == self._chosen_for else _Objection.CODE_CHANGED
        while True:
            window = self._window_of(inputs)
            groups = self._planner.groups_of(window, count) if self._planner and not objection else []
            objection = _Objection(self.session.ranks.most(int(objection or not groups)))
            if objection <= _Objection.NOT_REGROUPED:
                return self._planner.plan(groups, window, count) if self._planner and not objection else None
            if objection is _Objection.CODE_CHANGED:
                self._choose_speedups(chooser, is_counted=count is not None)
            else:
                self._window = []
            if objection is _Objection.USER_SEES_EACH:
                self._notice(
                    "regroups each micro-batch by itself", "your training_step or on_substep_end sees each one"
                )
            objection = self._objection_to_window()

    def _objection_to_window(self) -> _Objection:
        if len(self._window) <= 1:
            return _Objection.NONE
        callbacks = self.trainer.callback_handler.callbacks
        is_seen = any_handles(callbacks, "on_substep_end")
        if is_seen or overrides(self.trainer, "training_step"):
            return _Objection.USER_SEES_EACH
        if (dealing := self.session.guard(Dealing)) and dealing.weighs_batches():
            return _Objection.WEIGHED_BATCHES
        has_twins = len({id(_ids(batch)) for batch in self._window}) < len(self._window)
        return _Objection.SAME_BATCH_TWICE if has_twins else _Objection.NONE

    def _code(self) -> object:
        """All that the choice of speed-ups rests on."""
        return census.take(self.trainer), self._known_reason(), self._watch.acting(), self.trainer.loss_is_token_mean

    def _known_reason(self) -> str | None:
        """What speaks against regrouping without a trial."""
        session = self.session
        if why := session.task.why_not_own_loss(self.trainer) or session.passes.planner.why_not_trimmed():
            return why
        scaling = session.guard(LossScaling)
        return _IGNORES_COUNT if scaling and scaling.inflation else None

    def _measure(self, inputs: Batch) -> None:
        """Collective. Before the first pass of an attempt."""
        session = self.session
        if why := session.ranks.first(self._why_nothing(inputs)):
            self._notice("does nothing", why)
            return
        rows = check.probe_rows(inputs["input_ids"])
        needs = None
        try:
            needs = memory_model.measure(session.engine, rows)
        except Exception as error:
            why = f"the model's forward fails when it is given only input_ids ({type(error).__name__})"
        why = session.ranks.first(why)
        if why or needs is None:
            self._notice("does nothing", why)
            return
        self._needs = needs
        self._note_free_memory()
        self._chooser = Chooser(
            session.engine, session.ranks, self._watch, self._compactor, self._untried, rows, inputs
        )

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

    def _choose_speedups(self, chooser: Chooser, is_counted: bool) -> None:
        """Collective. Regrouping if the code and the trial allow it, and else trimming if that is harmless."""
        session = self.session
        pieces = session.passes.planner
        budget = self._budget
        budget.checkpointed = recomputation.checkpointed(self.trainer.model)
        code = census.take(self.trainer)
        with self._on_trial():
            choice = chooser.choose(code, self._known_reason(), is_counted)
        self._chosen_for = self._code()
        pieces.trims = session.options.trim_padding or choice.trims
        self._compactor.allowed = set(Doubt) - choice.against_compaction.keys()
        self._is_watching = (choice.trims or self._compacts) and bool(self._watch.hooks)
        self._planner = None
        trial = choice.trial
        why = choice.why_not_regrouped
        if trial and trial.per_count is None and session.ranks.most(is_counted and self._would_inflate_a_mean()):
            why = _IGNORES_COUNT
        if why or trial is None or self._needs is None:
            self._announce_without_regrouping(choice, why)
            may_use_side_outputs = code.foreign() or session.task.why_not_summed(self.trainer)
            if may_use_side_outputs and any(map(recomputation.may_be_reentrant, budget.checkpointed)):
                budget.checkpointed = []
                self._notice("keeps no activations", _REENTRANT)
            return
        self._planner = StepPlanner(
            session.engine, session.ranks, pieces, trial, self._compactor, self._needs, budget, self._notice
        )
        if choice.against_compaction:
            self._notice("shares no prefixes", trial.why_not_shared)
        pieces.announce_dropout("fast_steps")

    @contextlib.contextmanager
    def _on_trial(self) -> Iterator[None]:
        layers = recomputation.checkpointed(self.trainer.model)  # A reentrant recomputation allows no trial.
        with memory_model.keeping_activations(layers), assigned(self.session.passes, "is_idle", True):
            yield

    def _try_again(self, chooser: Chooser, inputs: Batch, is_counted: bool) -> None:
        """Collective. For a loss that has taken a new turn."""
        risked = self._compactor.allowed - self._compactor.refuted
        with self._on_trial():
            objections = chooser.objections_at(inputs, is_counted)
        for doubt in sorted(risked & objections.keys(), key=lambda doubt: doubt.name):
            self._notice_taken_back(doubt, objections[doubt])

    def _notice_taken_back(self, doubt: Doubt, why: str) -> None:
        step = self.trainer.state.global_step + 1
        self._notice(f"takes step {step} back, and from there on {_GIVEN_UP[doubt]}", why)

    def _announce_without_regrouping(self, choice: Choice, why: str | None) -> None:
        against = choice.against_compaction
        if len(against) == len(Doubt):
            reasons = dict.fromkeys([why, *against.values()])
            self._notice("neither regroups nor compacts rows", ", and ".join(filter(None, reasons)))
            return
        self.events.once("fast_steps", f"fast_steps compacts each micro-batch by itself, because {why}.", logging.INFO)
        for doubt, its_reason in against.items():
            self._notice(_GIVEN_UP[doubt], its_reason)
        self.session.passes.planner.announce_dropout("fast_steps")

    def _would_inflate_a_mean(self) -> bool:
        """Whether a loss that ignores the step's count needs the cure of ``inflated_loss``, in stock's path."""
        scaling = self.session.guard(LossScaling)
        factor = self.trainer.args.gradient_accumulation_steps * self.adapter.counted_ranks
        return factor > 1 and scaling is not None and scaling.trusts_the_model()

    def _watched(self, plan: Plan) -> Plan:
        """Has the script's hooks watched in the passes that aren't stock's."""
        if not self._is_watching:
            return plan
        passes = [
            planned if planned.is_whole and not self._compacts else _within(planned, self._watch.watching)
            for planned in plan.passes
        ]
        return replace(plan, passes=passes)

    def _sped_up(self, planned: Pass) -> Pass:
        """A pass through the trainer's own loss."""
        planned = self._keeping_what_fits(planned)
        if self._compactor.skips_padding:
            planned = _within(planned, self._untried.watching)
        return _within(planned, self._compactor.compacting) if self._compacts else planned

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
        return replace(_within(planned, keeping), keeps_activations=True)

    def flags(self) -> dict[str, bool | torch.Tensor]:
        is_known_on_host = self._watch.is_step_spoiled or self._untried.are_found
        return {TAKE_BACK: self._compactor.is_in_doubt(*Doubt) | is_known_on_host}

    def before_redo(self, seconds_lost: float) -> None:
        ranks = self.session.ranks
        proven = {doubt: doubt.value for doubt in Doubt if ranks.most(bool(self._compactor.is_in_doubt(doubt)))}
        is_untried, beyond_trial = self._untried.before_redo(ranks)
        if beyond_trial:
            proven.setdefault(Doubt.READS_PADDING, f"no trial reaches {beyond_trial}, which might read the padding")
        self._compactor.refuted.update(proven)
        self._compactor.forget_passes()
        if proven or is_untried:
            self._scripts_state.close()
            self._scripts_state = self._snapshot_of_script()
        for doubt, why in proven.items():
            self._notice_taken_back(doubt, why)
        if (ranks.most(self._watch.is_step_spoiled) or proven or is_untried) and self._step_start:
            randomness.restore(self._step_start.random_state)
            self._work = self._step_start.work
        self._watch.is_step_spoiled = False
        if (shortage := self.session.passes.shortage) and shortage.was_kept:
            self._budget.kept_failed = min(self._budget.kept_failed, shortage.positions)
            self._budget.recomputes_all = True

    def on_step_end(self) -> None:
        self._budget.recomputes_all = False
        self._step_start = None
        self._untried.end_step()
        if not self._is_tried and not self.inactive_reason():
            self._notice("does nothing", "your training_step doesn't call super().training_step")
        if calls := self._compactor.calls:
            costs = costs_of(self.adapter)
            for (rows, width), distinct in calls:
                self._work = self._work.plus(of_compacted(rows, width, distinct, costs))
        self._compactor.forget_passes()

    def on_train_end(self) -> None:
        if self._work.positions:
            self._work.report(self.events)


def _within(planned: Pass, context: Context) -> Pass:
    return replace(planned, contexts=[*planned.contexts, context])


def _ids(batch: Batch) -> object:
    return batch.get("input_ids") if isinstance(batch, Mapping) else batch
