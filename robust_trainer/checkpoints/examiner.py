"""Verifies a checkpoint on all ranks together, so that they reach one verdict."""

import logging
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer

from ..ranks import Ranks
from ..record.events import Events
from . import sharing, verify, weights
from .problem import Problem
from .verify import Verdict


class Examiner:
    """Gives every rank the same verdict on a checkpoint. It calls ``tick`` while a long read is advancing."""

    def __init__(self, trainer: Trainer, ranks: Ranks, events: Events, tick: Callable[[], None]) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._events = events
        self._tick = tick

    def examine(self, path: Path) -> Verdict:
        """Collective. The ranks on one disk share the reading, and a problem on any disk is a problem for all."""
        ranks = self._ranks
        found = self._examine_share(path)
        everyone = ranks.gather((found.verdict, found.problems, found.manifest and found.manifest["id"]))
        if failed := [verdict for verdict, problems, _ in everyone if problems]:
            distinct = dict.fromkeys(problem for _, problems, _ in everyone for problem in problems)
            return Verdict(failed[0], list(distinct))
        if len({identity for *_, identity in everyone}) > 1:
            return Verdict("damaged", [Problem(None, "the nodes hold different saves under this name")])
        return found

    def _examine_share(self, path: Path) -> Verdict:
        """Collective. This rank's own verdict, in which harmless edits are reported and don't count."""
        ranks = self._ranks
        sharing.await_files(ranks, path, self._tick)
        found = verify.examine(path, (ranks.disk_peers.index(ranks.rank), len(ranks.disk_peers)), self._tick)
        if found.verdict == "plausible" and ranks.is_owner:
            problem = weights.first_non_finite_in(path, self._trainer.model)
            found = Verdict("damaged", [problem]) if problem else found
        edited = [problem for problem in found.problems if found.manifest and verify.is_harmless(path, problem.file)]
        if edited:
            found.problems = [problem for problem in found.problems if problem not in edited]
            message = f"In {path.name}, {edited[0]}. The trainer takes nothing from that file, so it is no obstacle."
            self._events.once("edited", message, logging.INFO, this_rank=True)
        return found
