"""Preflight's checks of the data: the raw rows, and the batches that the real collator makes of them."""

import dataclasses

import torch
from transformers import Trainer

from ..compat.overrides import overrides
from ..compat.preparation import Preparation, evaluates, evaluation_sets
from ..preflight import child
from ..preflight.findings import CannotJudge, Findings, Note
from . import batches, rows, stop_tokens, text
from .overlap import Overlap
from .sample import collate, size
from .source import Source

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
    sets = [(source, Preparation(trainer, source.settings))]
    for name in evaluation_sets(trainer.eval_dataset):
        given = dataclasses.replace(source, dataset=evaluation_sets(source.evaluation).get(name))
        sets.append((given, Preparation(trainer, source.settings, name)))
    sizes = [(size(given.dataset), size(how.dataset)) for given, how in sets]  # here, as that may need an open file

    def check_all(in_child: bool) -> Findings:
        with found.checking("data"):
            _check_data(found, trainer, model, *sets[0], *sizes[0], in_child)
        overlap = Overlap(source.dataset, sets[0][1], source.formatting_func is not None)
        for (given, how), counts in zip(sets[1:], sizes[1:], strict=True):
            own = Findings()
            with own.checking("data"):
                _check_data(own, trainer, model, given, how, *counts, in_child)
            with own.checking("overlap"):
                overlap.check(own, given.dataset, how)
            found.notes += [_of_evaluation(note, trainer, how) for note in own.notes]
        return found

    is_checked = False
    with found.checking("rows and batches"):
        vars(found).update(vars(child.run(lambda: check_all(in_child=True))))
        is_checked = True
    if not is_checked:
        check_all(in_child=False)
    with found.checking("head"):
        stop_tokens.check_head(found, model, sets[0][1])


def _of_evaluation(note: Note, trainer: Trainer, how: Preparation) -> Note:
    """Only what would end the run at its first evaluation is refused."""
    would_fail = note.name in ("token_ids", "template_fails") and evaluates(trainer.args)
    level = "warning" if note.level == "error" and not would_fail else note.level
    named = f" {how.evaluation_set!r}" if how.evaluation_set else ""
    return Note(f"eval_{note.name}", level, f"In the evaluation set{named}: {note.message}")


def _check_data(
    found: Findings,
    trainer: Trainer,
    model: torch.nn.Module,
    source: Source,
    how: Preparation,
    read: int | None,
    kept: int | None,
    in_child: bool,
) -> None:
    """Outside the child, only stored columns are read."""
    found.summary["rows_read"] = kept if source.dataset is None and not how.packs else read
    if read is not None and kept is not None and kept <= read and not how.packs:
        found.summary["rows_dropped"] = read - kept
    remedy = None
    sample = None
    with found.checking("truncation"):
        remedy = None if how.in_collator else rows.check_truncation(found, source, how, in_child)
    if in_child:
        with found.checking("conversations"):
            rows.check_conversations(found, trainer, source, how)
    if kept == 0:
        cause = f"All {read:,} rows were dropped, so there is" if read else "The dataset is empty, so there is"
        advice = (remedy or _MASKED) if read else "Check its path and its filters."
        found.add("no_labels", "error", f"{cause} no label to learn from. {advice}")
        return
    if found.summary["rows_dropped"] and not remedy and rows.drops_unlabelled(how.dataset):
        message = f"{found.summary['rows_dropped']:,} of {read:,} rows were dropped for having no label. {_MASKED}"
        found.add("rows_dropped", "warning", message)

    with found.checking("batches"):
        try:
            sample = collate(trainer, how, getattr(how.tokenizer, "pad_token_id", None)) if in_child else None
        except Exception as error:  # Streams and some collators meet the template only now.
            if not (failure := rows.template_failure(error)):
                raise
            found.add("template_fails", "error", failure)
    with found.checking("token ids"):
        batches.check_token_ids(found, sample, trainer, model, how)
    with found.checking("attention"):
        batches.check_attention(found, sample, trainer, model, how)
    if sample is None:
        return
    with found.checking("labels"):
        batches.check_labels(found, sample, trainer, how, remedy or _MASKED)
    with found.checking("special tokens"):
        batches.check_double_bos(found, sample, how.tokenizer)
    with found.checking("answers"):
        if not {"answers_dropped", "unknown_roles"} & {note.name for note in found.notes}:
            text.check_answers(found, sample, source, how)
    with found.checking("masks"):
        text.check_masks(found, sample, source, how)
    if how.evaluation_set is None:
        with found.checking("end of turn"):
            found.turn_ends = stop_tokens.turn_ends(sample, how)
            batches.check_learns_to_stop(found, sample, model, how.tokenizer)
    with found.checking("summary"):
        if how.evaluation_set is None:
            batches.describe(found, sample, trainer, how)
            batches.suggest_less_padding(found, sample, trainer, model)
            batches.suggest_fast_steps(found, sample, trainer, model)
        if how.in_collator:
            rows.check_collator_truncation(found, sample, kept, how)
