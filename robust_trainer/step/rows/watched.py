"""Stand-ins for a loader's dataset and collator, which note where each row goes and leave out one that fails.

A healthy batch is read and collated by exactly the calls that stock makes. An error that no single row causes, or that
every row causes, is not a row's fault, and comes out unchanged.
"""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...compat import mends
from ...compat.adapter import Batch
from ...compat.completions import IGNORED
from ...engines.tensors import is_out_of_memory
from ...record.messages import logger
from .bad import BadRow
from .notes import Notes
from .origins import Collated
from .table import RowTable

_FILLERS = 8  # Rows that are tried for a batch of which no row is left.


class Tolerance(Enum):
    """What is done about a batch with a bad row."""

    NONE = auto()  # The row is named, and its error raised.
    TRAINING = auto()  # It is left out. If no row is left, another without labels fills in.
    EVALUATION = auto()  # The same, but the filler keeps its labels, since a mean over none would spoil the metric.


class _Placed(dict):
    """A row that knows its index. Any other collator can take it for the plain one."""

    place: int


@dataclass
class _Unread:
    """Stands for a row that could not be read."""

    place: int
    error: Exception


class _StandIn:
    """Passes for the object that it wraps, as callbacks and workers may read and set its attributes."""

    _inner: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._inner, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._inner)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _rebuilt, (type(self), dict(vars(self)))


def _rebuilt(kind: Any, attributes: dict[str, object]) -> object:
    stand_in = object.__new__(kind)
    vars(stand_in).update(attributes)
    return stand_in


class WatchedRows(_StandIn):
    """A dataset whose batches say which rows they hold."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_inner"] = dataset

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._inner)

    def __getitem__(self, key: Any) -> Any:
        return self._inner[key]

    def __getitems__(self, places: Sequence[int]) -> Any:
        try:
            rows = self._read(places)
        except Exception as error:
            rows = [] if is_out_of_memory(error) else [self.read_alone(place) for place in places]
            if not any(isinstance(row, _Unread) for row in rows):
                raise
            return rows
        if type(rows) is not list or len(rows) != len(places):  # It makes its own batches.
            return rows
        return list(map(_placed, rows, places))

    def _read(self, places: Sequence[int]) -> Any:
        read_all = getattr(self._inner, "__getitems__", None)
        return read_all(places) if read_all else [self._inner[place] for place in places]

    def read_alone(self, place: int) -> Any:
        try:
            return _placed(self._read([place])[0], place)
        except Exception as error:
            return _Unread(place, error)


def _placed(row: Any, place: Any) -> Any:
    if type(row) is not dict or not hasattr(place, "__index__"):
        return row
    placed = _Placed(row)
    placed.place = int(place)
    return placed


def _plain(rows: list[Any]) -> list[Any]:
    """Copies, since a collator may take things out of its rows before it fails.

    Conversations are unfolded here too, for a loader with a collator of its own.
    """
    copies = [dict(row) if type(row) in (dict, _Placed) else row for row in rows]
    return [sequence for row in copies for sequence in mends.expanded(row)]


class WatchedCollator(_StandIn):
    """Collates the rows that can be."""

    notes: Notes
    _rows: WatchedRows | None
    _numbers: RowTable
    _tolerance: Tolerance
    _spares: list[Any]  # A stream's latest sound row.

    def __init__(
        self,
        collate: Callable[..., Batch],
        rows: WatchedRows | None,
        notes: Notes,
        table: RowTable,
        tolerance: Tolerance,
    ) -> None:
        numbers = RowTable(table.numbers)  # The rest need not go to the workers.
        vars(self).update(_inner=collate, _rows=rows, notes=notes, _numbers=numbers, _tolerance=tolerance, _spares=[])

    def __call__(self, rows: Any, *args: object, **kwargs: object) -> Batch:
        if type(rows) is not list or args or kwargs:
            return self._inner(rows, *args, **kwargs)
        failure = next((row.error for row in rows if isinstance(row, _Unread)), None)
        if failure is None:
            try:
                batch = self._inner(_plain(rows))
            except Exception as error:
                failure = error
            else:
                self._spares[:] = rows[-1:]
                self.notes.write(Collated(rows, batch), [])
                return batch
        return self._without_bad_rows(rows, failure)

    def _without_bad_rows(self, rows: list[Any], failure: Exception) -> Batch:
        if is_out_of_memory(failure):
            raise failure
        errors = list(map(self._error_of, rows))
        sound = [row for row, error in zip(rows, errors, strict=True) if error is None]
        kept = sound or self._filler(rows[0])
        if len(sound) == len(rows) or not kept:
            raise failure
        numbers = [self._numbers.number(getattr(row, "place", None)) for row in rows]
        bad = [BadRow.of(number, error, row) for number, error, row in zip(numbers, errors, rows, strict=True) if error]
        batch = self._inner(_plain(kept))
        is_trained_on = self._tolerance is Tolerance.TRAINING
        can_go_on = self._tolerance is Tolerance.EVALUATION or (is_trained_on and (sound or _without_labels(batch)))
        if not (can_go_on and self.notes.write(Collated(sound, batch), bad)):
            _name(bad, failure)
            raise failure
        return batch

    def still_fails_on(self, number: int) -> bool:
        """Whether the row with that number in the user's dataset is there, and can't be read or collated."""
        numbers = self._numbers.numbers
        if self._rows is None or numbers is None:
            return False
        return any(self._error_of(self._rows.read_alone(int(place))) for place in (numbers == number).nonzero()[0])

    def _error_of(self, row: Any) -> Exception | None:
        if isinstance(row, _Unread):
            return row.error
        try:
            self._inner(_plain([row]))
        except Exception as error:
            return error
        return None

    def _filler(self, bad: Any) -> list[Any]:
        """A sound row, for the shape of a batch. A resume must find the same one."""
        place = getattr(bad, "place", None)
        if self._rows is None or place is None:
            candidates = iter(self._spares)
        else:
            stride = max(len(self._rows) // (_FILLERS + 1), 1)  # Bad rows often lie together.
            following = range(place + stride, place + stride * (_FILLERS + 1), stride)
            candidates = (self._rows.read_alone(other % len(self._rows)) for other in following)
        return next(([row] for row in candidates if self._error_of(row) is None), [])


def _without_labels(batch: Batch) -> bool:
    """Leaves a filler nothing to teach. False if it has no labels to take away."""
    if not (isinstance(batch, MutableMapping) and torch.is_tensor(batch.get("labels"))):
        return False
    for name in {"labels", "shift_labels"} & batch.keys():
        batch[name] = torch.full_like(batch[name], IGNORED)
    return True


def _name(bad: list[BadRow], error: Exception) -> None:
    message = f"{', '.join(map(str, bad))} can't be read or collated, and can't be left out here. Mend or remove it."
    logger.error(f"The dataset's {message}")
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), f"The dataset's {message}"]  # Shown from Python 3.11.


def watch(loader: object, table: RowTable, tolerance: Tolerance) -> WatchedCollator | None:
    """Puts the stand-ins into a loader that has not been started. None for one that makes no batches of rows."""
    if type(collate := getattr(loader, "collate_fn", None)) is WatchedCollator:
        return collate
    if type(loader) is not DataLoader or loader.batch_sampler is None:
        return None
    rows = None if isinstance(loader.dataset, IterableDataset) else WatchedRows(loader.dataset)
    notes = Notes(has_workers=loader.num_workers > 0)
    collator = WatchedCollator(loader.collate_fn, rows, notes, table, tolerance)
    # torch refuses to have a built loader's dataset assigned.
    vars(loader).update(collate_fn=collator, dataset=loader.dataset if rows is None else rows)
    return collator
