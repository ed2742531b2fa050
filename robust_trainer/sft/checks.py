"""Preflight's checks of the data: the raw rows, and the batches that the real collator makes of them."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from transformers import Trainer

from ..compat.overrides import overrides
from ..compat.preparation import evaluates, evaluation_sets
from ..findings import Policy
from ..preflight import child, fork_errors
from ..preflight.result import CannotJudge, EvaluationResult, PreflightResult
from . import batches, conversations, source_sizes, stop_tokens, text, tips, truncation
from .chat_preparation import ChatPreparation
from .examined import Examined
from .overlap import Overlap
from .sample import Sample, size
from .source import Source

# Each check comes with what it is called if it can't be made. They run in this order.
_OF_ROWS: list[tuple[str, Callable[[PreflightResult, Examined], None]]] = [
    ("truncation", truncation.check_rows),
    ("conversations", conversations.check_templates),
    ("row count", batches.check_row_count),
    ("sources", source_sizes.measure),
]
_IF_ANY_ROW_IS_LEFT: list[tuple[str, Callable[[PreflightResult, Examined], None]]] = [
    ("batches", batches.take_sample),
    ("token ids", batches.check_token_ids),
    ("attention", batches.check_attention),
]
_OF_THE_SAMPLE: list[tuple[str, Callable[[PreflightResult, Examined, Sample], None]]] = [
    ("labels", batches.check_labels),
    ("special tokens", batches.check_double_bos),
    ("answers", text.check_answers),
    ("masks", text.check_masks),
    ("truncation", truncation.check_sample),
]
_OF_THE_TRAINING_SAMPLE: list[tuple[str, Callable[[PreflightResult, Examined, Sample], None]]] = [
    ("end of turn", stop_tokens.check_trained),
    ("summary", batches.summarise),
    ("padding", tips.suggest_less_padding),
    ("speed", tips.suggest_fast_steps),
]


def check_data(source: Source, result: PreflightResult, trainer: Trainer, model: torch.nn.Module) -> None:
    """Examine the training set and each evaluation set, in a forked child if that can be had."""
    if trainer.train_dataset is None:
        raise CannotJudge("there is no train_dataset.")
    sets = _sets_of(trainer, model, source)
    if overrides(trainer, "get_train_dataloader", "_prepare_inputs"):
        result.blind_spot = "Your trainer builds its own batches, which preflight did not see."
    is_checked = False
    with result.checking("rows and batches"):
        with_user_code = [dataclasses.replace(data, may_run_user_code=True) for data in sets]
        check = functools.partial(_check_sets, result, *with_user_code)
        vars(result).update(vars(check() if result.is_confirming else _in_child(check, len(result.found))))
        is_checked = True
    if not is_checked:
        _check_sets(result, *sets)
    with result.checking("head"):
        stop_tokens.check_head(result, sets[0])
    result.blind_spot = None


def _in_child(check: Callable[[], PreflightResult], found_before: int) -> PreflightResult:
    checked = child.run(check)
    checked.from_child = checked.found[found_before:]
    if any(case.policy is not Policy.NOTE for case in checked.from_child):  # Tracing is slow, so only an alarm gets it.
        child.run(lambda: fork_errors.refused(check))
    return checked


def _sets_of(trainer: Trainer, model: torch.nn.Module, source: Source) -> list[Examined]:
    """The training set, then the evaluation sets. Their sizes are taken here, as that may need an open file."""
    pairs = [(source, ChatPreparation(trainer, source))]
    for name in evaluation_sets(trainer.eval_dataset):
        given = dataclasses.replace(source, dataset=evaluation_sets(source.evaluation).get(name), numbers=None)
        pairs.append((given, ChatPreparation(trainer, source, name)))
    return [
        Examined(trainer, model, given, preparation, size(given.dataset), size(preparation.dataset))
        for given, preparation in pairs
    ]


def _check_sets(result: PreflightResult, training: Examined, *evaluation: Examined) -> PreflightResult:
    _check_set(result, training)
    overlap = Overlap(training)
    is_evaluated = evaluates(training.trainer.args)
    for data in evaluation:
        data.training = training
        name = data.preparation.evaluation_set or ""
        of_set = EvaluationResult(blind_spot=result.blind_spot, set_name=name, is_evaluated=is_evaluated)
        _check_set(of_set, data)
        with of_set.checking("overlap"):
            overlap.check(of_set, data)
        result.found += of_set.found
    return result


def _check_set(result: PreflightResult, data: Examined) -> None:
    for what, check in _OF_ROWS + (_IF_ANY_ROW_IS_LEFT if data.kept_rows != 0 else []):
        with result.checking(what):
            check(result, data)
    if data.sample is None:
        return
    for what, check_sample in _OF_THE_SAMPLE + (_OF_THE_TRAINING_SAMPLE if data.is_trained_on else []):
        with result.checking(what):
            check_sample(result, data, data.sample)
