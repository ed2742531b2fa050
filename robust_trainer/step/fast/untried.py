"""Finds the steps in which a script's loss did something that no trial has seen it do, while padding was left out.

A pass can't show a read of the padding that has no gradient. So such a step is taken back, and in its redo the trial
is repeated just before the micro-batch in question, with the script's state as it is there.
"""

import contextlib
from collections.abc import Iterator

from ...compat.adapter import TrainerAdapter
from ...ranks import Ranks
from .compact import Compactor
from .loss_watch import LossWatch, Operation


class UntriedOperations:
    """Keeps those of one step. The trial adds to ``tried``."""

    def __init__(self, adapter: TrainerAdapter, compactor: Compactor) -> None:
        self._adapter = adapter
        self._compactor = compactor
        self._micro_batch = 0  # Its number in the step, from 1.
        self._trials_due: set[int] = set()  # Before these micro-batches, on every rank.
        self._found: dict[Operation, int] = {}  # With the micro-batch in which each came first.
        self.tried: set[Operation] = set()

    @property
    def are_found(self) -> bool:
        return bool(self._found)

    def begin_micro_batch(self) -> bool:
        """Returns whether a trial is due before it."""
        self._micro_batch += 1
        return self._micro_batch in self._trials_due

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Held over a pass."""
        watch = LossWatch(self._adapter)
        padded_before = self._compactor.padded_calls
        with watch.watching():
            yield
        if self._compactor.padded_calls > padded_before:
            for operation in watch.operations - self.tried:
                self._found.setdefault(operation, self._micro_batch)

    def before_redo(self, ranks: Ranks) -> tuple[bool, str | None]:
        """Collective. Whether any rank has found one, and if the trial was repeated in vain, where one is."""
        found = [pair for theirs in ranks.gather(self._found) for pair in theirs.items()]
        self._found = {}
        self._micro_batch = 0
        if found and self._trials_due:
            file, line = min((operation.file, operation.line) for operation, _ in found)
            self._trials_due = set()
            return True, f"line {line} of {file}"
        self._trials_due |= {number for _, number in found}
        return bool(found), None

    def end_step(self) -> None:
        self._micro_batch = 0
        self._trials_due = set()
