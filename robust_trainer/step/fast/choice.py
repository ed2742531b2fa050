"""Decides how far a run's passes may differ from stock's, from whose code they run and from trials of it."""

from dataclasses import dataclass

import torch

from ...engines import Engine
from ...engines.tensors import is_compiled, unwrapped
from ...ranks import Ranks
from . import check
from .census import Census
from .check import TrialResult
from .hook_watch import HookWatch
from .regroup import Row
from .training_mode import habits_of


@dataclass
class Choice:
    """The speed-ups of a run, which are the same on every rank. It has a ``trial`` if its rows may be regrouped."""

    why_not_regrouped: str | None
    trims: bool = False
    trial: TrialResult | None = None


class Chooser:
    """Makes that choice on a few real ``rows``, whenever the code has changed.

    No trial proves a script's own code harmless, as that may act on a rare row or from a later step on. So it gets
    stock's passes, unless it is a hook that can be watched.
    """

    def __init__(self, engine: Engine, ranks: Ranks, watch: HookWatch, rows: list[Row]) -> None:
        self._engine = engine
        self._ranks = ranks
        self._watch = watch
        self._rows = rows

    def choose(self, census: Census, known_reason: str | None, is_counted: bool) -> Choice:
        """Collective. ``known_reason`` speaks against regrouping, and ``is_counted`` is as in ``try_speedups``."""
        ranks = self._ranks
        trainer = self._engine.trainer
        unwatched = ranks.first(self._watch_what_can_be(census))
        why = ranks.first(known_reason) or unwatched
        if acting := self._acting():
            return Choice(why or acting)
        if unwatched and not trainer.loss_is_token_mean:
            return Choice(why)
        outer = [trainer.model, unwrapped(trainer.model)]
        with self._watch.watching(shown_in_eval=outer):
            choice = self._tried(why, is_counted)
        acting = self._acting()
        return Choice(why or acting) if acting else choice

    def _watch_what_can_be(self, census: Census) -> str | None:
        """Hands the script's hooks to the watch, and names what else is the script's."""
        engine = self._engine
        foreign = census.foreign()
        # A step in which a hook has acted is taken back. A compiled model would take the watch into its graph.
        can_watch = not (engine.updates_in_backward or is_compiled(engine.trainer.model_wrapped))
        self._watch.hooks = [code for code in foreign if can_watch and code.hooked is not None]
        others = [code for code in foreign if not can_watch or code.hooked is None]
        return f"{others[0]} is your own code, which other passes could bypass or mislead" if others else None

    def _acting(self) -> str | None:
        hook = self._ranks.first(self._watch.acting())
        return hook and f"{hook} changes the pass, or needs stock's arguments"

    def _tried(self, why: str | None, is_counted: bool) -> Choice:
        engine = self._engine
        ranks = self._ranks
        habits = habits_of(engine, torch.from_numpy(self._rows[-1].ids)[None].to(engine.trainer.args.device))
        if ranks.most(habits.draws_noise):
            return Choice(why or "the model adds noise in training, which other passes would draw differently")
        if ranks.most(habits.briefs_layers):
            why = why or "the adapter acts on each row by that row's own tokens"
        if not why:
            trial = check.try_speedups(engine, ranks, self._rows, is_counted)
            if not (why := trial.why_not_regrouped):
                return Choice(None, trims=True, trial=trial)
            if ranks.most(trial.loss_differs) and not engine.trainer.loss_is_token_mean:
                return Choice(why)
        return Choice(why, trims=check.ignores_padding(engine, ranks, self._rows))
