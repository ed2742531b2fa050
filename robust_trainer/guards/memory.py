"""The guard that has a step redone in smaller pieces when it runs out of memory."""

import logging
import math

from accelerate.utils import release_memory

from .. import formats
from ..compat.hooks import Handler, Hook, Original
from ..engines import Feature
from ..engines.tensors import is_out_of_memory
from ..errors import agreed
from ..formats import Part
from ..session import Session
from ..step.runner import REDO
from ..step.shortage import Shortage, cannot_be_cut, single_row
from ..task import OWN_LOSS
from .base import Guard


class Memory(Guard):
    """Asks for a redo after a shortage, and sets the size of later pieces. ``trim_padding`` needs the pieces too."""

    name = "memory"
    serves = ("memory", "trim_padding")
    is_restless = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._lone_failures: set[tuple[int, int, Shortage]] = set()  # By step and rank.
        self._foreseen: formats.Shortage | None = None  # What ended an earlier attempt.

    def inactive_reason(self) -> str | None:
        if not self.session.task.knows_loss:
            return f"cutting batches, trim_padding and fast_steps are off, because {OWN_LOSS}"
        if self.trainer.args.auto_find_batch_size:
            return "auto_find_batch_size is on, so stock handles a shortage in training"
        return self.session.engine.why_not(Feature.PIECES) or self.session.task.why_not_summed(self.trainer)

    def on_start(self) -> None:
        session = self.session
        for option in ("trim_padding", "fast_steps"):
            if session.options.enabled(option) and not session.task.knows_loss:
                self.events.once(option, f"{option} does nothing, because {OWN_LOSS}. Leave it off.")
        self._foreseen = session.ranks.first(session.status.fields["shortage"] if session.passes.recovers else None)

    def on_micro_batch(self) -> None:
        if not (shortage := self._foreseen):
            self.leave(Guard.on_micro_batch)
        elif self.trainer.state.global_step + 1 >= shortage["step"]:
            self._foreseen = None
            self.session.passes.planner.note_failure(shortage["positions"])
            message = (
                f"An earlier attempt ran out of memory on {shortage['positions']} positions in step "
                f"{shortage['step']}. From here on batches are taken in pieces of a quarter of that, with the same "
                "update. A smaller per_device_train_batch_size with more accumulation avoids the detour."
            )
            rows = {"rows": shortage.get("rows", []), "texts": shortage.get("texts", [])}
            details = {"seconds": 0.0, "step": shortage["step"], **rows}
            self.events.record("out_of_memory", message, logging.WARNING, details)

    def on_train_end(self) -> None:
        if self.session.status.fields["shortage"] and not self._foreseen:
            self.session.status.write(shortage=None)

    def state_dict(self) -> Part:
        return {"failed_size": self.session.passes.planner.failed_size}

    def load_state_dict(self, saved: Part) -> None:
        self.session.passes.planner.failed_size = saved.get("failed_size", math.inf)

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.TRAINING_STEP: self._outside_overrides} if self.session.passes.recovers else {}

    def _outside_overrides(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        try:
            return training_step(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            why = "training_step is overridden, or the engine steps inside it"
            raise cannot_be_cut(why, self.trainer.state.global_step + 1, self.session.ranks.rank) from error

    def flags(self) -> dict[str, bool]:
        return {REDO: self.session.passes.shortage is not None}

    def before_redo(self, seconds_lost: float) -> None:
        passes = self.session.passes
        step = self.trainer.state.global_step + 1
        own = passes.shortage
        passes.shortage = None
        if own is not None and not own.was_kept:
            passes.planner.note_failure(own.positions)
        everyone = enumerate(self.session.ranks.gather(own))
        shortages = {rank: shortage for rank, shortage in everyone if shortage is not None}
        for rank, shortage in shortages.items():
            if (step, rank, shortage) in self._lone_failures:
                raise agreed(single_row(shortage, step, rank, self.trainer.args))
            if shortage.has_no_way_out:  # A lone row gets a second try, on an emptied cache.
                self._lone_failures.add((step, rank, shortage))
            self._report(shortage, step, rank, seconds_lost / len(shortages))
        release_memory()

    def _report(self, shortage: Shortage, step: int, rank: int, seconds: float) -> None:
        who = f"Rank {rank}" if self.session.ranks.size > 1 else "Training"
        outcome = (
            "in smaller pieces, with the same update, and so are later batches of that size. A smaller "
            "per_device_train_batch_size with more accumulation avoids the detour"
        )
        if shortage.was_kept:
            outcome = "with recomputation, and from now on fast_steps keeps the activations of half as many"
        message = (
            f"{who} ran out of memory on {shortage.rows} rows with {shortage.positions} positions in step {step}. "
            f"The step is redone {outcome}."
        )
        details = {"seconds": seconds, "step": step, **shortage.culprits.details()}
        self.events.record("out_of_memory", message, logging.WARNING, details)
