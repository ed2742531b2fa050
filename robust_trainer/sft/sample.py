"""Rows drawn from the data, and the batches that the real collator makes of them."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from transformers import Trainer

from ..compat.adapter import TrainerAdapter, row_order
from ..compat.mixtures import as_alone
from ..compat.preparation import ROWS, Preparation, stream_sources
from ..preflight.result import CannotJudge
from ..step.rows.bad import allowance

# Long rows, images or a slow collator end the sample early.
_MOST_VALUES = 1_000_000
_MOST_SECONDS = 1.0
_MOST_SCANNED = 250_000_000


@dataclass
class Sample:
    """Some rows as the model would get them. A packed or padding-free row is split into the sequences that it holds."""

    sequences: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # ids, and which are trained on
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    ids: set[int] = field(default_factory=set)  # with the padding
    keys: set[str] = field(default_factory=set)
    rows: int = 0
    joined: bool = False
    left_padded: bool = False
    has_other_labels: bool = False  # than the tokens in their places, as when the collator shifts them

    @property
    def is_text(self) -> bool:
        return self.keys <= {"input_ids", "labels", "attention_mask", "token_type_ids"}

    def add(self, batch: Any, pad_id: int | None) -> None:
        if "input_ids" not in batch:
            raise CannotJudge("the collator returns no input_ids.")
        ids = _array(batch["input_ids"])
        labels, mask, positions = (_array(batch.get(name)) for name in ("labels", "attention_mask", "position_ids"))
        self.keys.update(batch.keys())
        self.ids.update(np.unique(ids).tolist())
        if ids.ndim != 2 or labels.shape != ids.shape:
            return
        self.shapes.append(ids.shape)
        self.has_other_labels |= bool(((labels >= 0) & (labels != ids)).any())
        real = mask != 0 if mask.shape == ids.shape else np.ones(ids.shape, dtype=bool)
        self.left_padded |= not real[:, 0].all()
        for row, keep in enumerate(real):
            starts = np.flatnonzero(positions[row, keep] == 0)[1:] if positions.shape == ids.shape else np.arange(0)
            before = len(self.sequences)
            trained = labels[row] != -100
            trained[0] = False  # nothing predicts the first token
            for part in zip(np.split(ids[row, keep], starts), np.split(trained[keep], starts), strict=True):
                if mask.shape == ids.shape or part[1].any() or (part[0] != pad_id).any():
                    self.sequences.append(part)
            self.joined |= len(self.sequences) > before + 1


def _array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if torch.is_tensor(value) else np.asarray(value)


def size(dataset: Any) -> int | None:
    sized = hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset)
    return len(dataset) if sized and not isinstance(dataset, datasets.IterableDataset) else None


def is_stored_table(dataset: Any) -> bool:
    """Whether reading it runs no code of the user's."""
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def as_python(dataset: Any) -> Any:
    return dataset.with_format(None) if is_stored_table(dataset) else dataset


def pick(population: Sequence[int] | np.ndarray, count: int = ROWS) -> list[int]:
    return [int(population[i]) for i in random.Random(0).sample(range(len(population)), min(count, len(population)))]


def draw(dataset: Any, indices: Iterable[int] | None = None, count: int = ROWS) -> Iterator[Any]:
    """Random rows, or the first rows of a stream. Only for the child."""
    if (total := size(dataset)) is not None:
        chosen = pick(range(total), count) if indices is None else indices
        return (as_alone(dataset[index]) for index in chosen)
    # A generator may draw on a queue or a server, which no fork protects. Tables and files can be read twice.
    modules = [getattr(source, "__module__", None) or "" for source in stream_sources(dataset)]
    if not all(module.startswith("datasets.") and "generator" not in module for module in modules):
        raise CannotJudge("reading this stream could use up rows.")
    return itertools.islice(dataset, count)


def collate(trainer: Trainer, preparation: Preparation, pad_id: int | None, indices: list[int] | None = None) -> Sample:
    sample = Sample()
    values = 0
    dataset, collator = TrainerAdapter(trainer).without_unused_columns(preparation.dataset)
    deadline = None
    for group, batch in _batches(dataset, collator, indices, preparation):
        if sample.rows and len(group) < preparation.batch_size and trainer.args.dataloader_drop_last:
            break
        sample.add(batch, pad_id)
        sample.rows += len(group)
        values += sum(value.numel() for value in batch.values() if torch.is_tensor(value))
        deadline = deadline or time.monotonic() + _MOST_SECONDS * preparation.sample_rows / ROWS
        if values > _MOST_VALUES * preparation.sample_rows / ROWS or time.monotonic() > deadline:
            break
    return sample


def _batches(
    dataset: Any, collator: Callable, indices: list[int] | None, preparation: Preparation
) -> Iterator[tuple[list[Any], Any]]:
    """Groups of rows, each with its batch. A group with a bad row is passed over while a run would leave that out."""
    total = size(dataset)
    if total is None:
        rows = draw(dataset, None, preparation.sample_rows)
        while group := list(itertools.islice(rows, preparation.batch_size)):
            yield group, collator(group)
        return
    places = pick(range(total), preparation.sample_rows) if indices is None else indices
    starts = range(0, len(places), preparation.batch_size)
    failures = 0
    for start in starts:
        try:
            group = [dataset[place] for place in places[start : start + preparation.batch_size]]
            batch = collator(group)
        except Exception:
            failures += 1
            if failures > min(allowance(total), len(starts) // 2):
                raise
        else:
            yield group, batch


def scan(dataset: Any, column: str, test: Callable[..., np.ndarray]) -> tuple[np.ndarray, bool]:
    """The rows in which ``test`` holds for a stored value, and whether the whole column was read."""
    if not isinstance(dataset, datasets.Dataset) or column not in dataset.column_names:
        return np.arange(0), False
    hits = np.zeros(dataset.data.num_rows, dtype=bool)
    start = 0
    scanned = 0
    for chunk in dataset.data.column(column).chunks:
        for offset in range(0, len(chunk), 10_000):
            if scanned > _MOST_SCANNED:
                break
            part = chunk.slice(offset, 10_000)
            values = part.flatten().to_numpy(zero_copy_only=False)
            if (found := test(values)).any():
                ends = np.cumsum(lengths(part))
                hits[start + np.searchsorted(ends, np.flatnonzero(found), side="right")] = True
            start = start + len(part)
            scanned = scanned + len(values)
    return np.flatnonzero(hits[row_order(dataset)]), start == len(hits)


def lengths(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy()
