"""The guards that follow each row through a loader, and leave out one that can't be read or collated."""

import contextlib
import math
from collections.abc import Mapping

import datasets
import numpy as np

from .. import randomness
from ..compat.adapter import Batch, row_order
from ..compat.hooks import Handler, Hook, Original
from ..compat.mends import EARLIER_COLUMNS, EARLIER_IDS
from ..findings import is_accepted
from ..formats import Part
from ..session import Session
from ..step.rows.bad import MOST_NAMED, BadRow, allowance, described
from ..step.rows.notes import Notes
from ..step.rows.table import RowTable
from ..step.rows.watched import Tolerance, WatchedCollator, watch
from ..step.runner import Skip, StepStats
from .base import Guard

BAD_ROWS = "bad_rows"


def watched_loader(
    session: Session, build: Original, dataset: object, tolerance: Tolerance
) -> tuple[Batch, WatchedCollator | None, RowTable]:
    """Has the trainer build its loader of a dataset, and steps in before accelerate takes that apart."""
    of_dataset = session.task.row_table(session.trainer, dataset)
    found: list[tuple[WatchedCollator | None, RowTable]] = []

    def step_in(loader: object) -> None:
        table = of_dataset if _has_same_rows(getattr(loader, "dataset", None), dataset) else RowTable()
        found.append((watch(loader, table, tolerance), table))

    def prepare(stock: Original, plain: object, /, *args: object, **kwargs: object) -> object:
        step_in(plain)
        return stock(plain, *args, **kwargs)

    with session.adapter.attach(Hook.PREPARE_LOADER, prepare):
        loader = build()
    if not found:
        step_in(loader)
    return loader, *found[-1]


def _has_same_rows(loaded: object, dataset: object) -> bool:
    """A loader of the user's may be built on other rows, or on another order of them."""
    if not (isinstance(loaded, datasets.Dataset) and isinstance(dataset, datasets.Dataset)):
        return getattr(loaded, "_inner", loaded) is dataset
    shared = [name for name in loaded.column_names if name in dataset.column_names][:1]
    has_same_table = all(loaded.data.column(name).equals(dataset.data.column(name)) for name in shared)
    return has_same_table and np.array_equal(
        *(np.arange(rows.data.num_rows)[row_order(rows)] for rows in (loaded, dataset))
    )


def allowance_of(session: Session, rows: int) -> float:
    return math.inf if is_accepted(BAD_ROWS, session.options.accept_findings) else allowance(rows)


class WatchedRows(Guard):
    """Watches the training loader. It names each row that was left out, and stops the run once they are over 1%."""

    name = "steps"
    part = "bad_rows"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.table = RowTable()
        self.notes = Notes(has_workers=False)
        self._has_begun = False
        self._new: list[BadRow] = []
        self._numbers: tuple[int, ...] = ()  # Of the rows that this run has left out.
        self._unnumbered = 0
        self._repeats = 0  # How many of those a resume may meet again, as it reads a stream up to its place.
        self._collator: WatchedCollator | None = None

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.LOADER: self._loader, Hook.TRAINING_LOOP: self._loop} if self.session.task.knows_loss else {}

    def state_dict(self) -> Part:
        return {"numbers": self._numbers, "unnumbered": self._unnumbered} if self._count else {}

    def load_state_dict(self, saved: Part) -> None:
        self._numbers = tuple(saved.get("numbers", ()))
        self._unnumbered = saved.get("unnumbered", 0)

    def on_resume(self, parts: Mapping[str, Part]) -> None:
        """After a stop for bad rows, only those count that have not been mended."""
        self._repeats = self._unnumbered
        if self._count <= allowance_of(self.session, self._rows):
            return
        self._repeats = 0
        self._unnumbered = 0
        collator = self._collator
        with randomness.preserved():
            self._numbers = tuple(filter(collator.still_fails_on, self._numbers)) if collator is not None else ()
        self._judge(f"They include the rows {', '.join(map(str, self._numbers[:MOST_NAMED]))}.")
        self.findings.enforce(self.session.ranks)

    @property
    def _count(self) -> int:
        return len(self._numbers) + self._unnumbered

    @property
    def _rows(self) -> int:
        """Those of the dataset, or those that the run takes of a stream."""
        args = self.trainer.args
        with contextlib.suppress(TypeError):
            return len(self.trainer.train_dataset)
        return args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size

    def _loop(self, training_loop: Original, /, *args: object, **kwargs: object) -> object:
        self._has_begun = False  # auto_find_batch_size begins more than once.
        return training_loop(*args, **kwargs)

    def on_train_begin(self) -> None:
        self._has_begun = True

    def _loader(self, get_train_dataloader: Original) -> object:
        if self._has_begun:  # A callback's own.
            return get_train_dataloader()
        tolerance = Tolerance.TRAINING if allowance_of(self.session, self._rows) else Tolerance.NONE
        dataset = self.trainer.train_dataset
        loader, self._collator, self.table = watched_loader(self.session, get_train_dataloader, dataset, tolerance)
        self.notes = self.notes if self._collator is None else self._collator.notes
        stored = getattr(self.trainer.train_dataset, "column_names", None) or ()
        loaded = getattr(getattr(loader, "dataset", None), "column_names", None) or stored
        if EARLIER_IDS in stored and EARLIER_IDS not in loaded:
            message = (
                f"Your loader drops the columns {', '.join(EARLIER_COLUMNS)}, so only the last answer of a "
                "conversation would be trained on. Keep them."
            )
            self.findings.add("not_as_served", message)
            self.findings.enforce(self.session.ranks)
        return loader

    def flags(self) -> dict[str, bool]:
        self.notes.collect()
        self._new += [row for row in self.notes.take_bad() if row.number not in self._numbers]
        return {BAD_ROWS: bool(self._new)}

    def before_update(self, stats: StepStats, skip: Skip | None) -> None:
        if not stats.flags[BAD_ROWS]:
            return
        bad = list(dict.fromkeys(row for theirs in self.session.ranks.gather(self._new) for row in theirs))
        self._new = []
        numbers = [row.number for row in bad if row.number is not None]
        repeats = min(self._repeats, len(bad) - len(numbers))
        self._repeats -= repeats
        if repeats == len(bad):
            return
        self._numbers = (*self._numbers, *numbers)
        self._unnumbered += len(bad) - len(numbers) - repeats
        message = f"Left out of training, as it can't be read or collated: {described(bad)} Mend or remove it."
        self.events.report("row_left_out", message, rows=numbers)
        self._judge(f"The latest: {described(bad)}")

    def _judge(self, which: str) -> None:
        if self._count > allowance_of(self.session, self._rows):
            share = f"{self._count:,} of {self._rows:,} rows can't be read or collated, which is over 1%."
            self.findings.add("bad_rows", f"{share} {which} Mend them, and resume.")
