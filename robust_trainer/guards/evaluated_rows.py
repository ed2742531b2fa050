"""The guard that adds the loss of each source to an evaluation, and leaves out a row that can't be collated."""

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainingArguments
from transformers.trainer_utils import default_compute_objective

from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import Call
from ..compat.preparation import evaluation_sets
from ..errors import DataError
from ..session import Session
from ..step.rows import by_source
from ..step.rows.bad import BadRow, described
from ..step.rows.label_losses import Reading
from ..step.rows.ledger import with_origins
from ..step.rows.notes import Notes
from ..step.rows.table import RowTable
from ..step.rows.watched import Tolerance
from .base import Guard
from .row_losses import watched_loss
from .watched_rows import allowance_of, watched_loader

_READ_EVERY = 64  # Batches. Each reading waits for the device.


class EvaluatedRows(Guard):
    """Watches the loader of each ``evaluate()``, and adds ``eval_loss/SOURCE`` to its metrics."""

    name = "steps"
    lasting = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._watched: tuple[object, Notes, RowTable] | None = None  # The latest loader.

    def hooks(self) -> dict[Hook, Handler]:
        if not self.session.task.knows_loss:
            return {}
        return {Hook.EVALUATION: self._evaluate, Hook.EVALUATION_LOOP: self._loop}

    def _evaluate(self, evaluate: Original, /, *args: object, **kwargs: object) -> object:
        with self.adapter.attach(Hook.EVALUATION_LOADER, self._loader):
            return evaluate(*args, **kwargs)

    def _loader(self, get_eval_dataloader: Original, /, *args: Any, **kwargs: Any) -> object:
        trainer = self.trainer
        given = args[0] if args else kwargs.get("eval_dataset")
        dataset = trainer.eval_dataset if given is None else given
        dataset = evaluation_sets(trainer.eval_dataset).get(dataset) if isinstance(dataset, str) else dataset
        # The user's metrics may pair predictions with the dataset's rows.
        tolerates = trainer.compute_metrics is None and self._allowance(dataset) > 0
        build = functools.partial(get_eval_dataloader, *args, **kwargs)
        tolerance = Tolerance.EVALUATION if tolerates else Tolerance.NONE
        loader, collator, table = watched_loader(self.session, build, dataset, tolerance)
        self._watched = None if collator is None else (loader, collator.notes, table)
        return loader

    def _allowance(self, dataset: Any) -> float:
        with contextlib.suppress(TypeError):
            return allowance_of(self.session, len(dataset))
        return 0

    def _loop(self, evaluation_loop: Original, dataloader: Any, /, *args: object, **kwargs: object) -> object:
        watched = self._watched
        self._watched = None
        if watched is None or watched[0] is not dataloader:
            return evaluation_loop(dataloader, *args, **kwargs)
        _, notes, table = watched
        tally = _Tally(notes, table, self.trainer.args)
        with self.adapter.attach(Hook.COMPUTE_LOSS, functools.partial(self._compute_loss, tally)):
            output = evaluation_loop(dataloader, *args, **kwargs)
        tally.read()
        of_ranks = gather_object([(tally.rows, notes.take_bad())])
        self._judge([row for _, bad in of_ranks for row in bad], getattr(dataloader, "dataset", None))
        # A row that was repeated to fill the ranks' last batches counts once.
        rows = {key: row for theirs, _ in of_ranks for key, row in theirs.items()}
        means = by_source.means([by_source.added({}, rows.values())], f"{kwargs.get('metric_key_prefix', 'eval')}_loss")
        trainer = self.trainer
        is_summed_up = trainer.hp_search_backend is not None and trainer.compute_objective is default_compute_objective
        if len(means) > by_source.MOST_SOURCES:
            self.events.once("source_losses", by_source.TOO_MANY, logging.INFO)
        elif output.metrics is not None and not is_summed_up:
            output.metrics.update({name: mean for name, mean in means.items() if name not in output.metrics})
        return output

    def _compute_loss(self, tally: "_Tally", compute_loss: Original, /, *args: object, **kwargs: object) -> object:
        if not tally.has_sources():
            return compute_loss(*args, **kwargs)
        return watched_loss(self.session, compute_loss, Call("compute_loss", args, kwargs), tally.device, tally.add)

    def _judge(self, bad: list[BadRow], dataset: Any) -> None:
        bad = list(dict.fromkeys(bad))
        if len(bad) > self._allowance(dataset):
            raise DataError(f"Over 1% of the evaluation rows can't be read or collated: {described(bad)} Mend them.")
        if bad:
            message = f"Left out of evaluation, as it can't be read or collated: {described(bad)} Mend or remove it."
            self.events.once("row_left_out", message)


class _Tally:
    """What this rank has seen of one evaluation: each sequence's source, summed loss and number of labels."""

    def __init__(self, notes: Notes, table: RowTable, args: TrainingArguments) -> None:
        self._notes = notes
        self._table = table
        self.device = args.device
        self._rank = args.process_index
        self._readings: list[Reading] = []
        self.rows: dict[object, tuple[str, Sequence[float]]] = {}

    def has_sources(self) -> bool:
        self._notes.collect()
        return self._notes.has_sources or bool(self._table.names)

    def add(self, reading: Reading) -> None:
        self._readings.append(reading)
        if len(self._readings) == _READ_EVERY:
            self.read()

    def read(self) -> None:
        if self._readings:
            torch.zeros((), device=self.device).item()  # The copies that were begun before this have then arrived.
        self._notes.collect()
        for scored, digest, origin in with_origins(self._readings, self._notes, self._table):
            if name := self._table.source(origin):
                key = f"{self._rank}: {len(self.rows)}" if origin.place is None else (origin.place, digest)
                self.rows[key] = (name, scored[1:])
        self._readings = []
