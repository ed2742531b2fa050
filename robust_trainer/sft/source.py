"""The datasets as the user passed them, and the way back to their rows from those that trl made of them."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
from transformers import Trainer, TrainingArguments

from ..compat.adapter import row_order
from ..compat.preparation import Preparation
from ..preflight import child
from .digests import digest, stored_digests, stores_tokens
from .sample import size

if TYPE_CHECKING:
    from ..compat.tool_calls import CallCare
    from .served.sequences import Sequencer

_MOST_SECONDS = 5.0


@dataclass
class Source:
    """What ``SFTTrainer``'s constructor was given. ``settings`` stands in for a config that lacks trl's fields."""

    dataset: Any = None
    formatting_func: Callable[..., str | list[str]] | None = None
    settings: TrainingArguments | None = None
    evaluation: Any = None
    numbers: np.ndarray | None = None  # Each row's index in what was given, if rows have been left out of that.
    left_out: list[tuple[str, list[int | None]]] = field(default_factory=list)  # A message, and those rows' indices.
    care: "CallCare | None" = None  # What mends the conversations for the chat template.
    sequencer: "Sequencer | None" = None  # What tokenizes them, if they are trained as they are served.


def origins(given: Any, preparation: Preparation) -> np.ndarray | None:
    """For each prepared row, its index in ``given``. trl's filters and shuffles leave the table as it was."""
    prepared = preparation.dataset
    if preparation.packs or (count := size(prepared)) is None:
        return None
    if given is None or prepared is given:
        return np.arange(count)
    if not (isinstance(given, datasets.Dataset) and isinstance(prepared, datasets.Dataset)):
        return None
    stored = prepared.data.num_rows
    places = np.arange(prepared.data.num_rows)[row_order(prepared)]
    if stored == given.data.num_rows and prepared.data.table.equals(given.data.table):  # Nothing was mapped.
        back = np.full(stored, -1)
        back[row_order(given)] = np.arange(len(given))
        return back[places] if (back[places] >= 0).all() else None
    return places if stored == len(given) else None


class RowFinder:
    """Finds the dataset's rows by their tokens. The index is built at the first fault, so a healthy run has none."""

    def __init__(self, source: Source, prepared: object) -> None:
        self._source = source
        self._prepared = prepared
        self._indexed: object = None
        self._digests: np.ndarray | None = None

    def indices(self, trainer: Trainer, rows: list[list[list[int]]]) -> list[int] | None:
        """Each row comes in every spelling that the dataset may have. Its copies are found with it."""
        preparation = Preparation(trainer, self._source.settings)
        # A dataset that was assigned later is the one that the user passed.
        places = origins(self._source.dataset if preparation.dataset is self._prepared else None, preparation)
        if places is None:
            return None
        if preparation.dataset is self._prepared and self._source.numbers is not None:
            places = self._source.numbers[places]
        if self._indexed is not preparation.dataset:
            self._digests = _digests_of(preparation.dataset, preparation.limit)
            self._indexed = preparation.dataset
        if self._digests is None:
            return None
        wanted = [np.array([digest(ids, preparation.limit) for ids in row], np.uint64) for row in rows]
        hits = np.flatnonzero(np.isin(self._digests, np.concatenate(wanted)))
        are_all_found = all(np.isin(row, self._digests[hits]).any() for row in wanted)
        return sorted(set(places[hits].tolist())) if are_all_found else None


def _digests_of(dataset: Any, limit: int | None) -> np.ndarray | None:
    if stores_tokens(dataset):
        return stored_digests(dataset, limit)

    def read() -> np.ndarray:
        found: list[int] = []
        deadline = time.monotonic() + _MOST_SECONDS
        while len(found) < len(dataset) and time.monotonic() < deadline:
            found.append(digest(dataset[len(found)]["input_ids"], limit))
        return np.array(found, np.uint64)

    with contextlib.suppress(Exception):  # The rows' text stands in.
        return child.run(read)
    return None
