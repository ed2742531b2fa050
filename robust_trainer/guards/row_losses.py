"""The guard that logs the training loss of each source, and ranks the rows by theirs."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import datasets
import torch

from ..compat import fused_head
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import Call
from ..formats import ELISION, WORST_ROWS_EVENT, Part
from ..phase import Phase
from ..session import Session
from ..step.rows import by_source
from ..step.rows.label_losses import ForwardWatch, Reading
from ..step.rows.ledger import Entry, Ledger
from ..step.rows.notes import BATCHES_AT_ONCE
from ..step.rows.origins import Origin
from ..step.rows.ranking import Ranked, Ranking
from ..step.runner import Skip, StepStats
from .base import Boundary, Guard
from .checkpoints import Checkpoints
from .watched_rows import WatchedRows

_OPENING = 150  # Characters of a row that are shown. Its answer is at the end.
_ENDING = 450
_NO_LOSSES = "No loss is logged for each source, as the model's output shows no loss or logits for each label."


def watched_loss(
    session: Session, compute_loss: Original, call: Call, device: torch.device, keep: Callable[[Reading], None]
) -> object:
    """Computes a loss as it would be, and hands ``keep`` the reading of its rows' losses if the pass shows them."""
    model = call.get("model")
    inputs = call.get("inputs")
    # A hook inside a compiled call would have it compiled again.
    is_open = isinstance(model, torch.nn.Module) and not getattr(model, "_compiled_call_impl", None)
    if not (is_open and hasattr(inputs, "keys")) or session.adapter.splits_model:
        return call.to(compute_loss)
    with ForwardWatch(model, fused_head.chunked_backbone(session.trainer), inputs) as watch:
        result = call.to(compute_loss)
    loss = result[0] if isinstance(result, tuple) else result
    # trl's offloader gives each saved tensor back only once.
    if reading := watch.reading(
        None if getattr(session.trainer.args, "activation_offloading", False) else loss, device
    ):
        keep(reading)
    return result


class RowLosses(Guard):
    """Takes each row's loss from the step's own forward passes. It logs ``loss/SOURCE``, and records the worst rows."""

    name = "steps"
    part = "row_losses"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._device = self.trainer.args.device
        self._readings: list[Reading] = []  # Of this step's passes.
        self._ledger = Ledger()
        self._backlog: list[Entry] = []  # The steps that the ledger has yet to take in.
        self._passes_in_backlog = 0
        self._any_rank_has_sources = False
        self._has_too_many_sources = False
        self._logged: set[str] = set()

    @functools.cached_property
    def _rows(self) -> WatchedRows:
        rows = self.session.guard(WatchedRows)
        assert rows is not None
        return rows

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.COMPUTE_LOSS: self._watched} if self.session.task.knows_loss else {}

    def state_dict(self) -> Part:
        ledger = self._settled()
        return {"has_sources": self._any_rank_has_sources, "sums": ledger.sums, **ledger.ranking.state()}

    def load_state_dict(self, saved: Part) -> None:
        ledger = self._settled()
        ledger.ranking = Ranking.from_state(saved)
        ledger.sums = saved.get("sums", {})
        self._any_rank_has_sources = saved.get("has_sources", False)  # For a log that comes before the next step.

    def _settled(self) -> Ledger:
        """The ledger, with every step so far."""
        backlog = self._backlog
        self._backlog = []
        self._passes_in_backlog = 0
        for entry in backlog:
            shows_losses = self._ledger.take_in(entry)
            if entry.counts_for_sources and not shows_losses and self.session.ranks.size == 1:
                self.events.once("source_losses", _NO_LOSSES, logging.INFO)
        return self._ledger

    def on_train_begin(self) -> None:
        self._readings.clear()
        self.session.passes.on_reading = self._readings.append
        if self._rows.table.has_other_sources:
            self.events.once("source_losses", by_source.TOO_MANY, logging.INFO)

    def _watched(self, compute_loss: Original, /, *args: object, **kwargs: object) -> object:
        session = self.session
        if session.phase is not Phase.MICRO_BATCH or session.passes.is_idle or not self.trainer.model.training:
            return compute_loss(*args, **kwargs)
        return watched_loss(
            session, compute_loss, Call("compute_loss", args, kwargs), self._device, self._readings.append
        )

    def before_redo(self, seconds_lost: float) -> None:
        self._readings.clear()

    def flags(self) -> dict[str, bool]:
        rows = self._rows
        return {"sources": bool(rows.table.names) or rows.notes.has_sources}

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        self._any_rank_has_sources = bool(stats.flags["sources"])
        counts_for_sources = (
            self._any_rank_has_sources and not self._has_too_many_sources and not skip and stats.has_labels
        )
        passes = tuple(self._readings)
        self._readings.clear()
        self._backlog.append(Entry(stats.step, passes, self._rows.notes, self._rows.table, counts_for_sources))
        self._passes_in_backlog += max(len(passes), 1)
        if self._passes_in_backlog >= BATCHES_AT_ONCE:
            self._settled()

    def on_log(self, logs: dict[str, float], is_final: bool) -> None:
        if is_final or self._has_too_many_sources or not self._any_rank_has_sources:
            return
        if checkpoints := self.session.guard(Checkpoints):
            checkpoints.fill_point()  # After a failure in this boundary, a resume logs these sums again.
        means = by_source.means(self.session.ranks.gather(self._settled().sums), "loss")
        self._ledger.sums = {}
        self._logged.update(means)
        if len(self._logged) > by_source.MOST_SOURCES:
            self._has_too_many_sources = True
            self.events.once("source_losses", by_source.TOO_MANY, logging.INFO)
        else:
            logs.update(means)

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        if not (boundary.ends_epoch and self.session.task.knows_loss):
            return
        ranking = self._settled().ranking
        if isinstance(self.trainer.train_dataset, torch.utils.data.IterableDataset | datasets.IterableDataset):
            ranking.close_epoch_alone()  # The ranks' shares of a stream may end in different steps.
        else:
            self._ledger.ranking = Ranking.merged(self.session.ranks.gather(ranking))

    def before_exit(self, interrupted: bool) -> None:
        if not self.session.task.knows_loss:
            return
        ranks = self.session.ranks
        worst = Ranking.merged(ranks.gather(self._settled().ranking)).worst()
        if not worst:
            return
        of_ranks = ranks.gather([self._text_of(row) for row in worst])
        details: dict[str, Any] = {
            "numbers": [row.key if row.key >= 0 else None for row in worst],
            "losses": [row.loss for row in worst],
            "steps": [row.step for row in worst],
            "sources": [self._rows.table.source(Origin(row.place)) for row in worst],
            "texts": [max(texts, key=len) for texts in zip(*of_ranks, strict=True)],
        }
        message = f"The {len(worst)} rows with the highest loss when they were last trained on."
        self.events.keep(WORST_ROWS_EVENT, message, logging.INFO, details)

    def _text_of(self, row: Ranked) -> str:
        tokens_at = self._rows.table.tokens_at
        tokens = self._ledger.tokens
        ids = tokens[row.key].tolist() if row.key in tokens else []
        if tokens_at and row.place is not None and not ids:
            with contextlib.suppress(IndexError):  # The data has changed since.
                ids = tokens_at(row.place)
        text = self.adapter.decoded(ids)
        return text if len(text) <= _OPENING + _ENDING else f"{text[:_OPENING]}{ELISION}{text[-_ENDING:]}"
