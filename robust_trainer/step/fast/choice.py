"""Decides how far a run's passes may differ from stock's, from whose code they run and from trials of it."""

from dataclasses import dataclass, field, replace

import torch

from ...compat.adapter import Batch
from ...engines import Engine
from ...engines.tensors import is_compiled, unwrapped
from ...ranks import Ranks
from . import check
from .census import Census, Code
from .check import TrialResult
from .compact import Compactor
from .compact_call import Doubt
from .compact_trial import CompactTrial, small_batch
from .hook_watch import HookWatch
from .position_wise import outermost_within
from .regroup import Row
from .training_mode import Habits, habits_of, with_dropout
from .untried import UntriedOperations

_NOISE = "the model adds noise in training, which other passes would draw differently"
_BRIEFING = "the adapter acts on each row by that row's own tokens"
_TWINS = "your loss may compare two copies of a row, which dropout must tell apart"


@dataclass
class Choice:
    """The speed-ups of a run, which are the same on every rank. It has a ``trial`` if its rows may be regrouped."""

    why_not_regrouped: str | None
    trims: bool = False
    trial: TrialResult | None = None
    against_compaction: dict[Doubt, str] = field(default_factory=dict)  # Why each doubt remains, if it does.


def _stocks_passes(why_not_regrouped: str | None, why: str) -> Choice:
    return Choice(why_not_regrouped or why, against_compaction=dict.fromkeys(Doubt, why))


class Chooser:
    """Makes that choice on a few rows of a real batch, whenever the code has changed.

    No trial proves a script's own code harmless, as that may act on a rare row or from a later step on. So it sees
    stock's shapes, unless it is a hook that can be watched.
    """

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        watch: HookWatch,
        compactor: Compactor,
        untried: UntriedOperations,
        rows: list[Row],
        inputs: Batch,
    ) -> None:
        self._engine = engine
        self._ranks = ranks
        self._watch = watch
        self._rows = rows
        self._untried = untried
        self._pad_id = getattr(engine.adapter.text_config, "pad_token_id", None) or 0
        self._compactor = compactor
        self._compaction_tried_for: object = None
        self._objections: dict[Doubt, str] = {}  # Of that trial.
        self._batch = small_batch(inputs, self._pad_id)

    def choose(self, census: Census, known_reason: str | None, is_counted: bool) -> Choice:
        """Collective. ``known_reason`` speaks against regrouping, and ``is_counted`` is as in ``try_speedups``."""
        ranks = self._ranks
        trainer = self._engine.trainer
        foreign = census.foreign()
        unwatched = ranks.first(self._watch_what_can_be(foreign))
        why = ranks.first(known_reason) or unwatched
        if acting := self._acting():
            return _stocks_passes(why, acting)
        may_trim = not unwatched or trainer.loss_is_token_mean
        why_not_compacted = ranks.first(self._why_not_compacted(foreign))
        if why_not_compacted and not may_trim:
            return _stocks_passes(why, why_not_compacted)
        with self._watch.watching(shown_in_eval=[trainer.model, unwrapped(trainer.model)]):
            habits = self._habits()
            if habits.draws_noise:
                return _stocks_passes(why, _NOISE)
            if habits.briefs_layers:
                why = why or _BRIEFING
                why_not_compacted = _BRIEFING
            choice = self._tried(why, is_counted) if may_trim else Choice(why)
            code = (foreign, census.modules)
            against = self._against_compaction(code, why_not_compacted, bool(unwatched), is_counted)
        acting = self._acting()
        return _stocks_passes(why, acting) if acting else replace(choice, against_compaction=against)

    def objections_at(self, inputs: Batch, is_counted: bool) -> dict[Doubt, str]:
        """Collective. Tries compaction again, on rows of this micro-batch."""
        if getattr(inputs.get("input_ids"), "ndim", 0) == 2:
            self._batch = small_batch(inputs, self._pad_id)
        trainer = self._engine.trainer
        with self._watch.watching(shown_in_eval=[trainer.model, unwrapped(trainer.model)]):
            return self._try_compaction(is_counted)

    def _try_compaction(self, is_counted: bool) -> dict[Doubt, str]:
        trial = CompactTrial(self._engine, self._ranks, self._compactor, self._batch, is_counted)
        self._objections = trial.objections()
        self._untried.tried |= trial.tried
        self._compactor.refuted.update(self._objections)  # A resume's trial has other rows, and must not allow more.
        return self._objections

    def _why_no_step_is_taken_back(self) -> str | None:
        if self._engine.updates_in_backward:
            return "this engine can't take a step back"
        return "the model is compiled" if is_compiled(self._engine.trainer.model_wrapped) else None

    def _watch_what_can_be(self, foreign: list[Code]) -> str | None:
        """Hands the script's hooks to the watch, and names what else is the script's."""
        # A step in which a hook has acted is taken back. A compiled model would take the watch into its graph.
        can_watch = not self._why_no_step_is_taken_back()
        self._watch.hooks = [code for code in foreign if can_watch and code.hooked is not None]
        others = [code for code in foreign if not can_watch or code.hooked is None]
        return f"{others[0]} is your own code, which other passes could bypass or mislead" if others else None

    def _why_not_compacted(self, foreign: list[Code]) -> str | None:
        if own := [code for code in foreign if code.is_in_model]:
            return f"{own[0]} is your own code, which may treat equal tokens differently"
        if any(hasattr(module, "checkpoint_fn") for module in self._engine.trainer.model.modules()):
            return "FSDP's activation checkpointing recomputes layers out of our sight"
        return self._why_no_step_is_taken_back()

    def _acting(self) -> str | None:
        hook = self._ranks.first(self._watch.acting())
        return hook and f"{hook} changes the pass, or needs stock's arguments"

    def _habits(self) -> Habits:
        """Collective. Those that the model shows on any rank."""
        engine = self._engine
        habits = habits_of(engine, torch.from_numpy(self._rows[-1].ids)[None].to(engine.trainer.args.device))
        return Habits(bool(self._ranks.most(habits.draws_noise)), bool(self._ranks.most(habits.briefs_layers)))

    def _tried(self, why: str | None, is_counted: bool) -> Choice:
        engine = self._engine
        ranks = self._ranks
        if not why:
            trial = check.try_speedups(engine, ranks, self._rows, is_counted)
            if not (why := trial.why_not_regrouped):
                return Choice(None, trims=True, trial=trial)
            if ranks.most(trial.loss_differs) and not engine.trainer.loss_is_token_mean:
                return Choice(why)
        return Choice(why, trims=check.ignores_padding(engine, ranks, self._rows))

    def _against_compaction(
        self, code: object, known_reason: str | None, is_own_loss: bool, is_counted: bool
    ) -> dict[Doubt, str]:
        if known_reason:
            return dict.fromkeys(Doubt, known_reason)
        model = self._engine.trainer.model
        # A loss that generates has transformers add a hook in every step, which is no reason to call it for a trial.
        if self._ranks.most(code != self._compaction_tried_for):
            self._compaction_tried_for = code
            self._try_compaction(is_counted)
        against = dict(self._objections)
        within = {part for module in outermost_within(model) for part in module.modules()}
        dropping = set(with_dropout(model))
        if self._ranks.most(bool(dropping - within)):
            against.setdefault(Doubt.PREFIXES_DIFFER, Doubt.PREFIXES_DIFFER.value)
        if self._ranks.most(is_own_loss and bool(dropping)):
            against.setdefault(Doubt.PREFIXES_DIFFER, _TWINS)
        return against
