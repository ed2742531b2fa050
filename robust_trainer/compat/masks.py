"""The one wrapper around a trainer's collator: it unfolds conversations, keeps masks, and carries out cures."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DataCollatorForLanguageModeling, Trainer

from . import mends
from .adapter import TrainerAdapter
from .completions import IGNORED
from .preparation import MASK_COLUMNS, Preparation, Row, evaluation_sets


@dataclass
class Mending:
    """What a ``MendingCollator`` does. Each part is off until it is set."""

    own_masks: Mapping[str, int]  # The columns that mask tokens in this run, and the value that does so.
    keeps_end: bool  # Whether a row that is cut loses its start.
    hides_masks: bool = False  # transformers' collator can't pad such columns.
    lays_masks: bool = False
    cut_to: int | None = None
    single_bos: int | None = None
    padding_eos: int | None = None  # The EOS that the collator takes for padding.
    turn_mask: Callable[[Row], list[int]] | None = None
    added_columns: set[str] = field(default_factory=set)  # Stock would have removed these before the collator.


class MendingCollator:
    """Wraps a collator, and mends the rows that go in and the labels that come out. It holds no state of its own."""

    collator: Any
    mending: Mending

    def __init__(self, collator: Callable, mending: Mending) -> None:
        # A resume compares this name with the one in the checkpoint, which release 0.1 may have written.
        name = "MaskKeepingCollator" if mending.hides_masks else getattr(collator, "__name__", type(collator).__name__)
        vars(self).update(collator=collator, mending=mending, __name__=name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "collator" not in vars(self):  # Copying and pickling ask before it is there.
            raise AttributeError(name)
        return getattr(self.collator, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.collator, name, value)

    def __call__(self, rows: list[Row], *args: object, **kwargs: object) -> Any:
        rows = [self.mended(sequence) for row in rows for sequence in mends.expanded(row)]
        batch = self._collate([self._as_stock_gives_it(row) for row in rows], *args, **kwargs)
        has_labels = isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels")) and "input_ids" in batch
        if has_labels and batch["labels"].shape == batch["input_ids"].shape:
            self._mend_labels(batch, [row for row in rows if _has_tokens(row)])
        return batch

    def mended(self, row: Row) -> Row:
        """A row with the tokens that the collator will get."""
        mending = self.mending
        if not _has_tokens(row):
            return row
        if mending.turn_mask:
            row = {**row, mends.TURN_MASK: mending.turn_mask(row)}
        if mending.cut_to or mending.single_bos is not None or mending.added_columns:
            # trl cuts the tokens, but not the columns that it doesn't read.
            limit = min(mending.cut_to or len(row["input_ids"]), len(row["input_ids"]))
            row = mends.cut(row, mends.kept_part(limit, mending.keeps_end))
        return row if mending.single_bos is None else mends.with_one_bos(row, mending.single_bos)

    def _as_stock_gives_it(self, row: Row) -> Row:
        ours = {*self.mending.added_columns, mends.TURN_MASK}
        if not isinstance(row, Mapping) or ours.isdisjoint(row):
            return row
        return {name: value for name, value in row.items() if name not in ours}

    def _collate(self, rows: list[Row], *args: object, **kwargs: object) -> Any:
        if not self.mending.hides_masks:
            return self.collator(rows, *args, **kwargs)
        if type(self.collator) is not DataCollatorForLanguageModeling:  # A subclass may read those columns.
            with contextlib.suppress(ValueError):
                return self.collator(rows, *args, **kwargs)
        return self.collator([paddable(row) for row in rows], *args, **kwargs)

    def _mend_labels(self, batch: Any, rows: list[Row]) -> None:
        mending = self.mending
        if mending.padding_eos is not None:
            was_masked = batch["labels"] < 0
            mends.label_eos(batch, rows, mending.padding_eos)
            is_meant = was_masked & ~mends.allowed_by(batch, rows, mending.own_masks)
            batch["labels"] = batch["labels"].masked_fill(is_meant, IGNORED)
        if mending.lays_masks:
            mends.lay_masks(batch, rows, mending.own_masks)
        if mending.turn_mask:
            mends.lay_masks(batch, rows, {mends.TURN_MASK: 0})


def _has_tokens(row: object) -> bool:
    return isinstance(row, Mapping) and "input_ids" in row


def paddable(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    kept = {name: value for name, value in row.items() if name not in (*MASK_COLUMNS, "seq_lengths")}
    if "attention_mask" in kept:  # trl 1.x truncates the tokens but not the mask
        kept["attention_mask"] = kept["attention_mask"][: len(kept["input_ids"])]
    return kept


def as_collated(collator: object, row: Row) -> Row:
    """A row with the tokens that this collator will put in a batch, as far as we change them."""
    return collator.mended(row) if isinstance(collator, MendingCollator) else row


def mending_of(trainer: Trainer, preparation: Preparation) -> Mending:
    """What is mended in the trainer's batches, for the caller to add to. Wraps the collator the first time."""
    if not isinstance(trainer.data_collator, MendingCollator):
        mending = Mending(preparation.own_masks, preparation.keeps_end)
        trainer.data_collator = MendingCollator(trainer.data_collator, mending)
    return trainer.data_collator.mending


def pass_columns(trainer: Trainer, mending: Mending, names: Iterable[str]) -> None:
    """Lets these columns reach the wrapper, though stock removes them as unused."""
    if trainer.args.remove_unused_columns:
        added = TrainerAdapter(trainer).keep_columns(names)
        mending.added_columns.update(
            set(added) - set(mends.EARLIER_COLUMNS)
        )  # Those are gone once it has unfolded them.


def keep_masks(trainer: Trainer, preparation: Preparation) -> None:
    """Wraps transformers' language-modelling collator, unless the rows are known to have no column of masks.

    That collator can't pad such columns, and where the rows are of one length it overwrites them.
    """
    collator = trainer.data_collator
    if not isinstance(collator, DataCollatorForLanguageModeling) or collator.mlm or collator.return_tensors != "pt":
        return
    if type(collator).__module__.startswith(("trl.", "robust_trainer.")):
        return
    datasets = [trainer.train_dataset, *evaluation_sets(trainer.eval_dataset).values()]
    columns = [getattr(dataset, "column_names", None) or MASK_COLUMNS for dataset in datasets if dataset is not None]
    if any(name in names for names in columns for name in MASK_COLUMNS):
        # A subclass has its own idea of the labels. Preflight sees whether that loses a mask.
        is_plain = type(collator) is DataCollatorForLanguageModeling
        mending = Mending(preparation.own_masks, preparation.keeps_end, hides_masks=True, lays_masks=is_plain)
        trainer.data_collator = MendingCollator(collator, mending)
