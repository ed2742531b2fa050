"""Preflight's checks of the data: the raw rows, and the batches that the real collator makes of them."""

import dataclasses

import torch
from transformers import Trainer

from ..compat.overrides import overrides
from ..compat.preparation import Preparation
from ..preflight import child
from ..preflight.findings import CannotJudge, Findings, Note
from . import batches, rows
from .rows import Source
from .sample import collate, size

_MASKED = "Check the labels or masks in the data, the collator's response template, and that max_length leaves room."


def check_data(source: Source, found: Findings, trainer: Trainer, model: torch.nn.Module) -> None:
    first = len(found.notes)
    with found.checking("data"):
        _examine_data(found, trainer, model, source)
    if overrides(trainer, "get_train_dataloader", "_prepare_inputs"):
        found.notes[first:] = map(_doubted, found.notes[first:])


def _doubted(note: Note) -> Note:
    message = f"{note.message} Your trainer builds its own batches, which preflight did not see."
    return dataclasses.replace(note, level="warning", message=message) if note.level == "error" else note


def _examine_data(found: Findings, trainer: Trainer, model: torch.nn.Module, source: Source) -> None:
    if trainer.train_dataset is None:
        raise CannotJudge("there is no train_dataset.")
    how = Preparation(trainer, source.settings)
    read, kept = size(source.dataset), size(trainer.train_dataset)  # here, as a length may need an open file
    found.summary["rows_read"] = kept if source.dataset is None and not how.packs else read
    if read is not None and kept is not None and kept <= read and not how.packs:
        found.summary["rows_dropped"] = read - kept

    with found.checking("rows and batches"):
        child.run(found, lambda: _check_data(found, trainer, model, source, how, kept, in_child=True))
        return
    _check_data(found, trainer, model, source, how, kept, in_child=False)


def _check_data(
    found: Findings,
    trainer: Trainer,
    model: torch.nn.Module,
    source: Source,
    how: Preparation,
    kept: int | None,
    in_child: bool,
) -> None:
    """Outside the child, only stored columns are read."""
    read = found.summary["rows_read"]
    remedy = sample = None
    with found.checking("truncation"):
        remedy = None if how.in_collator else rows.check_truncation(found, trainer, source, how, in_child)
    if in_child:
        with found.checking("conversations"):
            rows.check_conversations(found, trainer, source, how)
    if kept == 0:
        cause = f"All {read:,} rows were dropped, so there is" if read else "The train dataset is empty, so there is"
        advice = (remedy or _MASKED) if read else "Check its path and its filters."
        found.add("no_labels", "error", f"{cause} no label to learn from. {advice}")
        return
    if found.summary["rows_dropped"] and not remedy and rows.drops_unlabelled(trainer.train_dataset):
        message = f"{found.summary['rows_dropped']:,} of {read:,} rows were dropped for having no label. {_MASKED}"
        found.add("rows_dropped", "warning", message)

    with found.checking("batches"):
        try:
            sample = collate(trainer, getattr(how.tokenizer, "pad_token_id", None)) if in_child else None
        except Exception as error:  # Streams and some collators meet the template only now.
            if not (failure := rows.template_failure(error)):
                raise
            found.add("template_fails", "error", failure)
    with found.checking("token ids"):
        batches.check_token_ids(found, sample, trainer, model)
    with found.checking("attention"):
        batches.check_attention(found, sample, trainer, model, how)
    if sample is None:
        return
    with found.checking("labels"):
        batches.check_labels(found, sample, trainer, how, remedy or _MASKED)
    with found.checking("special tokens"):
        batches.check_special_tokens(found, sample, model, how.tokenizer)
    with found.checking("summary"):
        batches.describe(found, sample, trainer, how)
        batches.suggest_less_padding(found, sample, trainer, model)
        if how.in_collator:
            rows.check_collator_truncation(found, sample, kept, how)
