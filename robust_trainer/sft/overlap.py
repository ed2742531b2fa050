"""The count of evaluation rows that are also trained on, made by hashing all rows of both sets."""

from typing import Any

import datasets
import numpy as np
import xxhash
from transformers import EarlyStoppingCallback

from ..compat.mixtures import PLAIN_PAIR
from ..compat.preparation import consults_best_metric, evaluation_sets
from ..preflight.result import CannotJudge, PreflightResult
from .conversations import TEXT_COLUMNS
from .digests import digest, stored_digests, stores_tokens
from .examined import Examined
from .sample import size


class Overlap:
    """Compares evaluation sets with the training set: by their tokens, or as given where packing has joined them."""

    def __init__(self, training: Examined) -> None:
        self._training = training
        self._trained: dict[tuple[str, ...], np.ndarray] = {}  # The training rows' digests, by the columns read.

    def check(self, result: PreflightResult, evaluation: Examined) -> None:
        columns = self._raw_columns(evaluation)
        is_packed = evaluation.preparation.packs or self._training.preparation.packs
        if evaluation.preparation.in_collator or (is_packed and not columns):
            raise CannotJudge("its rows can't be compared with the training rows.")
        held_out = _digests(evaluation, columns)
        if columns not in self._trained:
            self._trained[columns] = _digests(self._training, columns)
        if both := int(np.isin(held_out, self._trained[columns]).sum()):
            message = (
                f"{both:,} of {len(held_out):,} rows are also trained on, so its metrics flatter the model. Remove "
                "duplicates before you split, and repeat rows only afterwards."
            )
            # A set under such a name is there to watch the training rows.
            is_intended = "train" in (evaluation.preparation.evaluation_set or "")
            # A slice of the training set is no accident, and a few duplicates are natural.
            is_severe = len(held_out) / 4 < both < len(held_out) and _steers_the_run(evaluation)
            result.add("overlap", message, certain=is_severe, intended=is_intended)

    def _raw_columns(self, evaluation: Examined) -> tuple[str, ...]:
        """The columns of the given rows to compare, or none if the prepared tokens can be compared."""
        sets = (evaluation, self._training)
        is_raw = any(
            data.preparation.packs or data.preparation.in_collator or data.preparation.skipped for data in sets
        )
        if not is_raw or not all(isinstance(data.source.dataset, datasets.Dataset) for data in sets):
            return ()
        shared = {*evaluation.source.dataset.column_names} & {*self._training.source.dataset.column_names}
        if self._training.source.formatting_func is not None:  # It may read any.
            return tuple(sorted(shared))
        return tuple(
            sorted(shared & {*TEXT_COLUMNS, *PLAIN_PAIR, evaluation.preparation.text_field, "input_ids"} or shared)
        )


def _steers_the_run(evaluation: Examined) -> bool:
    """Whether this set's metric chooses the best model, or stops the run."""
    trainer = evaluation.trainer
    metric = trainer.args.metric_for_best_model
    stops_early = any(isinstance(callback, EarlyStoppingCallback) for callback in trainer.callback_handler.callbacks)
    if metric is None or not (stops_early or consults_best_metric(trainer)):
        return False
    names = [name for name in evaluation_sets(trainer.eval_dataset) if metric.removeprefix("eval_").startswith(name)]
    return evaluation.preparation.evaluation_set == max(names, key=len, default=None)


def _digests(data: Examined, columns: tuple[str, ...]) -> np.ndarray:
    dataset: Any = data.source.dataset if columns else data.preparation.dataset
    limit = data.preparation.limit
    if size(dataset) is None:
        raise CannotJudge("a stream can't be read whole.")
    if columns:
        batches = dataset.select_columns(list(columns)).with_format("arrow").iter(1000)
        rows = (row for batch in batches for row in zip(*(batch[name].to_pylist() for name in columns), strict=True))
        return np.fromiter((xxhash.xxh3_64_intdigest(repr(row).encode()) for row in rows), np.uint64)
    if stores_tokens(dataset):
        return stored_digests(dataset, limit)
    if not isinstance(dataset, list):
        raise CannotJudge("your code makes its rows, and reading all of them could take long.")
    return np.array([digest(row["input_ids"], limit) for row in dataset], np.uint64)
