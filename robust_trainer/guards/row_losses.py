"""The guard that logs the training loss of each source, and ranks the rows by theirs."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import numpy as np
import torch

from ..compat import fused_head
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import Call
from ..formats import ELISION, WORST_ROWS_EVENT, Part
from ..phase import Phase
from ..session import Session
from ..step.rows import by_source
from ..step.rows.label_losses import ForwardWatch, Reading, Scored
from ..step.rows.notes import Notes, Origin
from ..step.rows.ranking import Ranked, Ranking
from ..step.rows.sequences import digest_of
from ..step.rows.table import RowTable
from ..step.runner import Skip, StepStats
from .base import Boundary, Guard
from .watched_rows import WatchedRows

_OPENING = 150  # Characters of a row that are shown. Its answer is at the end.
_ENDING = 450
_MOST_TEXTS = 2000


def watched_loss(session: Session, compute_loss: Original, call: Call, keep: Callable[[Reading], None]) -> object:
    """Computes a loss as it would be, and hands ``keep`` the reading of its rows' losses if the pass shows them."""
    model: Any = call.values.get("model")
    inputs = call.values.get("inputs")
    # A hook inside a compiled call would have it compiled again.
    is_open = isinstance(model, torch.nn.Module) and not getattr(model, "_compiled_call_impl", None)
    if not (is_open and hasattr(inputs, "keys")) or session.adapter.splits_model:
        return call.to(compute_loss)
    args = session.trainer.args
    watch = ForwardWatch(inputs, needs_gradient=torch.is_grad_enabled())
    with watch.watching(model, fused_head.chunked_backbone(session.trainer)):
        result = call.to(compute_loss)
    loss = result[0] if isinstance(result, tuple) else result
    # trl's offloader gives each saved tensor back only once.
    if reading := watch.reading(None if getattr(args, "activation_offloading", False) else loss, args.device):
        keep(reading)
    return result


def with_origins(readings: list[Reading], notes: Notes, table: RowTable) -> Iterator[tuple[Scored, int, Origin]]:
    """Each sequence that has a label, its digest, and its row."""
    for scored in (scored for reading in readings for scored in reading()):
        digest = digest_of(scored.ids)
        origin = notes.take_origin(digest) if table.places is None else Origin(table.places.get(digest))
        if scored.labels:
            yield scored, digest, origin


class RowLosses(Guard):
    """Takes each row's loss from the step's own forward passes. It logs ``loss/SOURCE``, and records the worst rows."""

    name = "steps"
    part = "row_losses"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._readings: list[Reading] = []  # Of this step's passes.
        self._sums: by_source.Sums = {}  # Since the last log.
        self._any_rank_has_sources = False
        self._has_too_many_sources = False
        self._logged: set[str] = set()
        self._ranking = Ranking()
        self._tokens: dict[int, np.ndarray] = {}  # Of ranked rows that no table stores. They stay out of checkpoints.

    @property
    def _rows(self) -> WatchedRows:
        rows = self.session.guard(WatchedRows)
        assert rows is not None
        return rows

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.COMPUTE_LOSS: self._watched} if self.session.task.knows_loss else {}

    def state_dict(self) -> Part:
        if self._ranking.is_empty():
            return {}
        return {"sums": self._sums, **self._ranking.state()}

    def load_state_dict(self, saved: Part) -> None:
        self._sums = saved.get("sums", {})
        self._any_rank_has_sources = False
        self._ranking = Ranking.from_state(saved)

    def on_train_begin(self) -> None:
        self._readings.clear()
        self.session.passes.on_reading = self._readings.append
        if self._rows.table.has_other_sources:
            self.events.once("source_losses", by_source.TOO_MANY, logging.INFO)

    def _watched(self, compute_loss: Original, /, *args: object, **kwargs: object) -> object:
        session = self.session
        if session.phase is not Phase.MICRO_BATCH or session.passes.is_idle or not self.trainer.model.training:
            return compute_loss(*args, **kwargs)
        return watched_loss(session, compute_loss, Call("compute_loss", args, kwargs), self._readings.append)

    def before_redo(self, seconds_lost: float) -> None:
        self._readings.clear()

    def flags(self) -> dict[str, bool]:
        rows = self._rows
        return {"sources": bool(rows.table.names) or rows.notes.has_sources}

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        table = self._rows.table
        sequences = list(with_origins(self._readings, self._rows.notes, table))
        self._readings.clear()
        self._any_rank_has_sources = bool(stats.flags["sources"])
        self._rank(sequences, stats.step)
        if not self._any_rank_has_sources or self._has_too_many_sources or skip:
            return
        named = [(name, scored[1:]) for scored, _, origin in sequences if (name := table.source(origin))]
        self._sums = by_source.added(self._sums, named)
        if stats.labels and not sequences and self.session.ranks.size == 1:
            message = "No loss is logged for each source, as the model's output shows no loss or logits for each label."
            self.events.once("source_losses", message, logging.INFO)

    def _rank(self, sequences: list[tuple[Scored, int, Origin]], step: int) -> None:
        """A conversation that is several sequences counts as one row, and is shown by the worst of them."""
        table = self._rows.table
        rows: dict[int, tuple[float, int, Origin]] = {}
        for scored, digest, origin in sorted(sequences, key=lambda sequence: sequence[0].loss / sequence[0].labels):
            number = table.number(origin.place)
            key = -digest if number is None else number
            if table.tokens_at is None or origin.place is None or key in rows:
                self._tokens[key] = scored.ids.copy()
            loss, labels, _ = rows.get(key, (0.0, 0, origin))
            rows[key] = (loss + scored.loss, labels + scored.labels, origin)
        for key, (loss, labels, origin) in rows.items():
            if math.isfinite(loss):
                self._ranking.add(Ranked(loss / labels, step, key, origin.place))
        if len(self._tokens) > _MOST_TEXTS:
            self._tokens = {key: ids for key, ids in self._tokens.items() if self._ranking.has(key)}

    def on_log(self, logs: dict[str, float], is_final: bool) -> None:
        if is_final or self._has_too_many_sources or not self._any_rank_has_sources:
            return
        means = by_source.means(self.session.ranks.gather(self._sums), "loss")
        self._sums = {}
        self._logged.update(means)
        if len(self._logged) > by_source.MOST_SOURCES:
            self._has_too_many_sources = True
            self.events.once("source_losses", by_source.TOO_MANY, logging.INFO)
        else:
            logs.update(means)

    def before_log_save_evaluate(self, boundary: Boundary) -> None:
        if not (boundary.ends_epoch and self.session.task.knows_loss):
            return
        if isinstance(self.trainer.train_dataset, torch.utils.data.IterableDataset | datasets.IterableDataset):
            self._ranking.close_epoch_alone()  # The ranks' shares of a stream may end in different steps.
        else:
            self._ranking = Ranking.merged(self.session.ranks.gather(self._ranking))

    def before_exit(self, interrupted: bool) -> None:
        if not self.session.task.knows_loss:
            return
        ranks = self.session.ranks
        worst = Ranking.merged(ranks.gather(self._ranking)).worst()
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
        ids = self._tokens[row.key].tolist() if row.key in self._tokens else []
        if tokens_at and row.place is not None and not ids:
            with contextlib.suppress(IndexError):  # The data has changed since.
                ids = tokens_at(row.place)
        text = self.adapter.decoded(ids)
        return text if len(text) <= _OPENING + _ENDING else f"{text[:_OPENING]}{ELISION}{text[-_ENDING:]}"
