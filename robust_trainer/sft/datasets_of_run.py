"""What became of the datasets that a trainer was built with, and their return to an earlier release's rows."""

import logging
from collections.abc import Callable
from typing import Any

import datasets
from transformers import Trainer

from ..compat import formatting, mends
from ..compat.adapter import TrainerAdapter
from ..compat.answers_only import TRL_TAKES_MASKS, trls_template
from ..compat.attacher import assigned
from ..compat.constructor import ConstructorArgs
from ..compat.fields import read
from ..compat.hooks import Hook, Original
from ..compat.masks import mending_of, pass_columns
from ..compat.overrides import Call
from ..compat.preparation import Preparation, evaluation_sets
from ..compat.tool_calls import CallCare
from ..errors import ConfigError
from ..record.events import Events
from ..record.findings import Findings
from ..record.messages import logger
from ..step.rows.bad import described
from .preparer import MENDED, SERVED, Prepared, Preparer, request_of
from .served.rows import count_earlier
from .served.vision import ServedVisionCollator
from .source import Source


class DatasetsOfRun:
    """Has each dataset prepared, and keeps ``source`` true of what was done."""

    def __init__(self, given: ConstructorArgs, source: Source) -> None:
        self._preparer = Preparer(given)
        self._source = source
        self._serves = given.answers_only
        self._has_our_labels = (given.answers_only or given.labels_mixture) and not TRL_TAKES_MASKS
        self._cut_to = given.cut_to
        self._is_constructing = True
        self._calls: list[Call] = []  # The constructor's of _prepare_dataset: the training set's, then the others'.
        self._has_prepared = False  # Whether the training set has been.
        self._constructed: list[Any] = []  # What the trainer had of them when it was built.

    def note_call(self, prepare_dataset: Original, /, *args: object, **kwargs: object) -> object:
        """Stands outside a subclass's override while the trainer is built, so that the call can be made again."""
        self._calls.append(Call("_prepare_dataset", args, kwargs))
        return prepare_dataset(*args, **kwargs)

    def prepare(self, trainer: Trainer, stock: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        is_trained = self._is_constructing and not self._has_prepared and self._source.dataset is not None
        self._has_prepared = True
        rows, record = self._preparer.prepare(trainer, stock, request_of(stock, args, kwargs), is_trained)
        if record:
            self._note(record, is_trained)
        return rows

    def has_other_rows_alone(self) -> bool:
        return self._preparer.splits_for_several_ranks

    def _note(self, record: Prepared, is_trained: bool) -> None:
        source = self._source
        share = f"{len(record.refused):,} {'training' if is_trained else 'evaluation'} rows"
        message = f"{share} can't be tokenized, and are left out: {described(record.refused)} Mend or remove them."
        if not self._is_constructing:
            if record.refused:
                logger.warning(message)
            return
        if record.refused:
            source.left_out.append((message, [bad.number for bad in record.refused]))
        source.care = source.care or record.care
        source.sequencer = source.sequencer or record.sequencer
        if record.refused and source.dataset is record.request.dataset:
            source.dataset = record.rows
            source.numbers = record.numbers
        elif record.refused and source.evaluation is record.request.dataset:
            source.evaluation = record.rows
        elif record.refused and isinstance(source.evaluation, dict):
            given = record.request.dataset
            source.evaluation = {
                name: record.rows if rows is given else rows for name, rows in source.evaluation.items()
            }

    def constructed(self, trainer: Trainer) -> None:
        self._is_constructing = False
        self._constructed = _datasets_of(trainer)
        if self._has_our_labels:  # trl 0.17 would remove them as unused.
            TrainerAdapter(trainer).keep_columns(["labels"])
        self._expand_rows(trainer)
        self._choose_vision_collator(trainer)

    def _choose_vision_collator(self, trainer: Trainer) -> None:
        """Rows with images are tokenized in the collator. trl's was built without ``assistant_only_loss``."""
        adapter = TrainerAdapter(trainer)
        collator = getattr(trainer.data_collator, "stocks", trainer.data_collator)
        if not (self._serves and adapter.prepares_in_collator and type(collator).__module__.startswith("trl.")):
            return
        processor = trainer.processing_class
        self._source.sequencer = self._preparer.sequencer(processor, CallCare.of(trainer.train_dataset, processor))
        if self._source.sequencer:
            trainer.data_collator = ServedVisionCollator(collator, self._source.sequencer)
            adapter.keep_columns(["image", "tools", "chat_template_kwargs"])
        elif hasattr(collator, "assistant_only_loss"):
            collator.assistant_only_loss = trainer.args.assistant_only_loss
            collator.chat_template = trls_template(processor)
            trainer.data_collator = collator
        elif trainer.args.assistant_only_loss:
            raise ConfigError("This trl can't apply assistant_only_loss to images. Don't accept not_as_served.")
        else:
            trainer.data_collator = collator

    def has_made(self, dataset: object) -> bool:
        return any(dataset is constructed for constructed in self._constructed)

    def begin(self, trainer: Trainer, findings: Findings, events: Events) -> None:
        """Before a ``train()``. A run goes on with the rows that it began with."""
        cures = self._preparer.cures
        if withheld := [name for name in self._applied() if not findings.may_cure(name)]:
            self._preparer.cures = [name for name in cures if name not in withheld]
            self._prepare_again(trainer)
            self._choose_vision_collator(trainer)
        for name in self._applied():
            findings.keep_cure(name)
        self._expand_rows(trainer)  # The script may have replaced the collator.
        for message, numbers in self._source.left_out:
            events.report("row_left_out", message, rows=numbers)
        if self._source.sequencer and not read(self._source.settings, "assistant_only_loss"):
            message = "Some turns have weight 0, so only the answers without that are trained on, and no question."
            events.report("served", message, logging.INFO)
        if isinstance(rows := trainer.train_dataset, datasets.Dataset) and (earlier := count_earlier(rows)):
            message = (
                f"The chat template rewrites the history, so {rows.data.num_rows:,} conversations are trained as "
                f"{rows.data.num_rows + earlier:,} sequences. fast_steps=True computes their shared starts once."
            )
            events.report("served", message, logging.INFO)

    def _applied(self) -> list[str]:
        done = {SERVED: self._source.sequencer, MENDED: self._source.care}
        return [name for name, means in done.items() if means is not None]

    def _prepare_again(self, trainer: Trainer) -> None:
        """Where that can't be done, the resume finds that the rows have changed."""
        now = _datasets_of(trainer)
        is_untouched = list(map(id, now)) == list(map(id, self._constructed)) and len(now) == len(self._calls)
        if not is_untouched or (self._source.sequencer and not TRL_TAKES_MASKS):
            return
        self._source.sequencer = None
        self._source.care = None
        self._source.left_out = []
        self._has_prepared = False
        with assigned(self, "_is_constructing", True):
            made = [call.to(getattr(trainer, Hook.PREPARE_DATASET.attribute)) for call in self._calls]
        self._constructed = [formatting.cut(rows, self._cut_to) for rows in made]
        trainer.train_dataset, *evaluation = self._constructed
        if isinstance(trainer.eval_dataset, dict):
            trainer.eval_dataset = dict(zip(trainer.eval_dataset, evaluation, strict=True))
        elif evaluation:
            trainer.eval_dataset = evaluation[0]

    def _expand_rows(self, trainer: Trainer) -> None:
        """Has the collator get every sequence of a row."""
        columns = getattr(trainer.train_dataset, "column_names", None)
        is_served_stream = self._source.sequencer is not None and not columns
        if is_served_stream or mends.EARLIER_IDS in (columns or ()):
            mending = mending_of(trainer, Preparation(trainer, self._source.settings))
            pass_columns(trainer, mending, mends.EARLIER_COLUMNS)


def _datasets_of(trainer: Trainer) -> list[Any]:
    return [trainer.train_dataset, *evaluation_sets(trainer.eval_dataset).values()]
