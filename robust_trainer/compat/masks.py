"""Makes transformers' language-modelling collator keep the labels and masks that trl or the user gave to rows."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from transformers import DataCollatorForLanguageModeling, Trainer

from .preparation import MASK_COLUMNS, Preparation, Row, evaluation_sets


class MaskKeepingCollator:
    """Wraps a language-modelling collator, and applies each row's labels and masks to the batch that it makes.

    That collator can't pad such columns, and where the rows are of one length it overwrites them.
    """

    def __init__(self, collator: DataCollatorForLanguageModeling, masks: Mapping[str, int]) -> None:
        vars(self).update(collator=collator, masks=masks)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "collator" not in vars(self):  # Copying and pickling ask before it is there.
            raise AttributeError(name)
        return getattr(self.collator, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.collator, name, value)

    def __call__(self, rows: list[Row], *args: object, **kwargs: object) -> Any:
        is_subclass = type(self.collator) is not DataCollatorForLanguageModeling
        if not isinstance(rows[0], Mapping):
            return self.collator(rows, *args, **kwargs)
        if is_subclass:  # It may read those columns, and it has its own idea of the labels.
            with contextlib.suppress(ValueError):
                return self.collator(rows, *args, **kwargs)
        batch = self.collator([paddable(row) for row in rows], *args, **kwargs)
        if is_subclass:
            return batch
        for row, labels in zip(rows, batch["labels"], strict=True):
            width = len(row["input_ids"])
            own = labels[len(labels) - width :] if self.tokenizer.padding_side == "left" else labels[:width]
            for name in self.masks.keys() & row.keys():
                if (mask := torch.as_tensor(row[name])).shape == own.shape:
                    own[mask == self.masks[name]] = -100
        return batch


def paddable(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    kept = {name: value for name, value in row.items() if name not in (*MASK_COLUMNS, "seq_lengths")}
    if "attention_mask" in kept:  # trl 1.x truncates the tokens but not the mask
        kept["attention_mask"] = kept["attention_mask"][: len(kept["input_ids"])]
    return kept


def keep_masks(trainer: Trainer, preparation: Preparation) -> None:
    """Wraps the trainer's collator in a ``MaskKeepingCollator``, unless the rows are known to have no such column."""
    collator = trainer.data_collator
    if not isinstance(collator, DataCollatorForLanguageModeling) or collator.mlm or collator.return_tensors != "pt":
        return
    if type(collator).__module__.startswith(("trl.", "robust_trainer.")):
        return
    datasets = [trainer.train_dataset, *evaluation_sets(trainer.eval_dataset).values()]
    columns = [getattr(dataset, "column_names", None) or MASK_COLUMNS for dataset in datasets if dataset is not None]
    if any(name in names for names in columns for name in MASK_COLUMNS):
        unwanted = ["completion_mask"] if preparation.trains_prompts else []
        trainer.data_collator = MaskKeepingCollator(
            collator, {name: masked for name, masked in MASK_COLUMNS.items() if name not in unwanted}
        )
