"""Counts the evaluation rows that are also trained on, by hashing all rows of both sets."""

import functools
from typing import Any

import datasets
import numpy as np
import xxhash

from ..compat.preparation import Preparation
from ..preflight.findings import CannotJudge, Findings
from .digests import digest, stored_digests, stores_tokens
from .rows import TEXT_COLUMNS
from .sample import size


class Overlap:
    """Rows are compared by their tokens, or as they were given where packing has joined them."""

    def __init__(self, given: Any, how: Preparation, is_formatted: bool) -> None:
        self._given = given
        self._how = how
        self._is_formatted = is_formatted
        self._trained = functools.cache(lambda columns: _digests(given if columns else how.dataset, columns, how))

    def check(self, found: Findings, given: Any, how: Preparation) -> None:
        columns: tuple[str, ...] = ()
        is_raw = any(one.packs or one.in_collator or one.skipped for one in (how, self._how))
        if is_raw and isinstance(given, datasets.Dataset) and isinstance(self._given, datasets.Dataset):
            shared = {*given.column_names} & {*self._given.column_names}
            read = set() if self._is_formatted else shared & {*TEXT_COLUMNS, how.text_field, "input_ids"}
            columns = tuple(sorted(read or shared))  # A formatting_func may read any.
        if how.in_collator or (not columns and (how.packs or self._how.packs)):
            raise CannotJudge("its rows can't be compared with the training rows.")
        held = _digests(given if columns else how.dataset, columns, how)
        if both := int(np.isin(held, self._trained(columns)).sum()):
            message = (
                f"{both:,} of {len(held):,} rows are also trained on, so its metrics flatter the model. Remove "
                "duplicates before you split, and repeat rows only afterwards."
            )
            # A set under such a name is there to watch the training rows.
            found.add("overlap", "info" if "train" in (how.evaluation_set or "") else "warning", message)


def _digests(dataset: Any, columns: tuple[str, ...], how: Preparation) -> np.ndarray:
    if size(dataset) is None:
        raise CannotJudge("a stream can't be read whole.")
    if columns:
        batches = dataset.select_columns(list(columns)).with_format("arrow").iter(1000)
        rows = (row for batch in batches for row in zip(*(batch[name].to_pylist() for name in columns), strict=True))
        return np.fromiter((xxhash.xxh3_64_intdigest(repr(row).encode()) for row in rows), np.uint64)
    if stores_tokens(dataset):
        return stored_digests(dataset, how.limit)
    if not isinstance(dataset, list):
        raise CannotJudge("your code makes its rows, and reading all of them could take long.")
    return np.array([digest(row["input_ids"], how.limit) for row in dataset], np.uint64)
