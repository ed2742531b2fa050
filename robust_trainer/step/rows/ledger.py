"""What the rows' losses add up to: a ranking of the rows, and a sum for each source."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from . import by_source
from .label_losses import Reading, Scored
from .notes import Notes
from .origins import Origin
from .ranking import Ranked, Ranking
from .sequences import digest_of
from .table import RowTable

_MOST_TEXTS = 2000

Traced = tuple[Scored, int, Origin]  # A sequence, its digest, and its row.


def with_origins(passes: Iterable[Reading], notes: Notes, table: RowTable) -> list[Traced]:
    """Each sequence that has a label. The notes give each origin only once."""
    found = []
    for reading in passes:
        for scored in reading():
            digest = digest_of(scored.ids)
            origin = notes.take_origin(digest) if table.places is None else Origin(table.places.get(digest))
            if scored.labels:
                found.append((scored, digest, origin))
    return found


class Entry(NamedTuple):
    """One step's passes, which have yet to be gone through."""

    step: int
    passes: Sequence[Reading]
    notes: Notes
    table: RowTable
    counts_for_sources: bool


class Ledger:
    """The totals of the steps that it has taken in."""

    def __init__(self) -> None:
        self.ranking = Ranking()
        self.sums: by_source.Sums = {}  # Since the last log.
        self.tokens: dict[int, np.ndarray] = {}  # Of ranked rows that no table stores. They stay out of checkpoints.

    def take_in(self, entry: Entry) -> bool:
        """Returns whether the step showed the loss of any row."""
        sequences = with_origins(entry.passes, entry.notes, entry.table)
        self._rank(sequences, entry.step, entry.table)
        if entry.counts_for_sources:
            sources = [(entry.table.source(origin), scored[1:]) for scored, _, origin in sequences]
            self.sums = by_source.added(self.sums, [(name, sums) for name, sums in sources if name])
        if len(self.tokens) > _MOST_TEXTS:
            self.tokens = {key: ids for key, ids in self.tokens.items() if self.ranking.has(key)}
        return bool(sequences)

    def _rank(self, sequences: list[Traced], step: int, table: RowTable) -> None:
        """A conversation that is several sequences counts as one row, and is shown by the worst of them."""
        rows: dict[int, tuple[float, int, Origin]] = {}
        for scored, digest, origin in sorted(sequences, key=lambda traced: traced[0].loss / traced[0].labels):
            number = table.number(origin.place)
            key = -digest if number is None else number
            if table.tokens_at is None or origin.place is None or key in rows:
                self.tokens[key] = scored.ids.copy()
            loss, labels, _ = rows.get(key, (0.0, 0, origin))
            rows[key] = (loss + scored.loss, labels + scored.labels, origin)
        for key, (loss, labels, origin) in rows.items():
            if math.isfinite(loss):
                self.ranking.add(Ranked(loss / labels, step, key, origin.place))
