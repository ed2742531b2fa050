"""``SFTTask``: what is particular to supervised fine-tuning."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping

import torch
from transformers import Trainer

from ..compat import constructor
from ..compat.adapter import Batch, TrainerAdapter
from ..compat.hooks import Hook
from ..compat.masks import MendingCollator, keep_masks
from ..compat.preparation import Preparation, evaluation_sets, masks_by_position, uses_flash_attention
from ..engines.tensors import uncompiled
from ..record.events import Events
from ..record.findings import Findings
from ..step.pieces import BOUNDS, IGNORED, is_joined
from ..step.rows.table import RowTable
from ..task import Task
from . import loss_rules
from .checks import check_data
from .cures import CURES
from .datasets_of_run import DatasetsOfRun
from .row_tables import table_of
from .source import RowFinder, Source

_ROW_WISE = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids", "completion_mask", "seq_idx"}


class SFTTask(Task):
    """Next-token prediction. The loss is a mean over label tokens, to which each row adds its own."""

    knows_loss = True
    token_columns = ("input_ids",)

    def __init__(self, given: constructor.ConstructorArgs) -> None:
        self._given = given
        self._source = Source(*given.source, given.settings, given.evaluation)
        self._finder = RowFinder(self._source, prepared=None)
        self.datasets = DatasetsOfRun(given, self._source)
        self.checks = [functools.partial(check_data, self._source)]
        self.cures = {name: functools.partial(cure, self._source) for name, cure in CURES.items()}

    @contextlib.contextmanager
    def constructing(self, adapter: TrainerAdapter) -> Iterator[None]:
        with adapter.attach(Hook.PREPARE_DATASET, self.datasets.note_call), constructor.adapted(adapter, self._given):
            yield
        del self._given  # It would keep the first model alive, and go into every pickle of the trainer.
        trainer = adapter.trainer
        self._finder = RowFinder(self._source, trainer.train_dataset)
        keep_masks(trainer, Preparation(trainer, self._source.settings))
        self.datasets.constructed(trainer)

    def begin(self, trainer: Trainer, findings: Findings, events: Events) -> None:
        constructed = trainer.train_dataset
        self.datasets.begin(trainer, findings, events)
        if trainer.train_dataset is not constructed:
            self._finder = RowFinder(self._source, trainer.train_dataset)

    def row_table(self, trainer: Trainer, dataset: object) -> RowTable:
        source = self._source
        if not self.datasets.has_made(dataset):  # It was assigned later, or given to evaluate().
            return table_of(trainer, Source(settings=source.settings), dataset)
        for name, prepared in evaluation_sets(trainer.eval_dataset).items():
            if prepared is dataset and dataset is not trainer.train_dataset:
                given = dataclasses.replace(source, dataset=evaluation_sets(source.evaluation).get(name), numbers=None)
                return table_of(trainer, given, dataset, name)
        return table_of(trainer, source, dataset)

    def given_dataset(self, trainer: Trainer) -> object:
        return self._source.dataset if self.datasets.has_made(trainer.train_dataset) else trainer.train_dataset

    def indices_of(self, trainer: Trainer, rows: list[list[list[int]]]) -> list[int] | None:
        collator = trainer.data_collator
        if isinstance(collator, MendingCollator) and (bos := collator.mending.single_bos) is not None:
            rows = [[*spellings, *([bos, *ids] for ids in spellings)] for spellings in rows]  # As they are stored.
        return self._finder.indices(trainer, rows)

    def count_labels(self, inputs: Batch) -> torch.Tensor | None:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, torch.Tensor):
            return None
        is_sequence = labels.dim() > 1 and labels.shape[-1] > 1
        predicted = labels[..., 1:] if is_sequence else labels
        return (predicted != IGNORED).sum()

    def has_other_rows_alone(self) -> bool:
        return self.datasets.has_other_rows_alone()

    def why_not_by_rows(self, trainer: Trainer, inputs: Batch) -> str | None:
        if not all(torch.is_tensor(inputs.get(name)) and inputs[name].dim() == 2 for name in ("input_ids", "labels")):
            return "the batch has no input_ids and labels to cut by"
        shape = inputs["input_ids"].shape
        joined = is_joined(inputs)
        if joined and (why := _why_not_by_sequences(trainer, inputs)):
            return why
        for name, value in inputs.items():
            if value is None or isinstance(value, bool) or (joined and name in BOUNDS):
                continue
            has_rows = torch.is_tensor(value) and value.shape[:1] == shape[:1]
            if not (has_rows and (value.shape == shape if name in _ROW_WISE else trainer.loss_is_token_mean)):
                return f"the batch holds {name}, which can't be cut by rows (as in multimodal batches)"
        return None

    def why_not_summed(self, trainer: Trainer) -> str | None:
        return loss_rules.why_not_summed(trainer)

    def why_not_own_loss(self, trainer: Trainer) -> str | None:
        return loss_rules.why_not_own_loss(trainer)

    def model_has_own_loss(self, trainer: Trainer) -> bool:
        return loss_rules.model_has_own_loss(trainer)


def _why_not_by_sequences(trainer: Trainer, inputs: Batch) -> str | None:
    if inputs["position_ids"].shape != inputs["labels"].shape:
        return "the batch's position_ids don't show where its sequences begin"
    if (inputs["labels"][:, 1:][inputs["position_ids"][:, 1:] == 0] != IGNORED).any():
        return "the first token of a packed sequence is predicted from the sequence before it"
    model = uncompiled(trainer.model)
    if not (uses_flash_attention(model) or masks_by_position(model)):
        return "this model lets packed sequences see each other, so cutting them apart would change the update"
    return None
