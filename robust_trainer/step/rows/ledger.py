"""What the rows' losses add up to: a ranking of the rows, and a sum for each source."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...formats import Part
from . import by_source
from .label_losses import Reading, Scored
from .notes import Notes
from .origins import Origin
from .ranking import Ranked, Ranking
from .sequences import digest_of
from .table import RowTable

_MOST_TEXTS = 2000


def with_origins(passes: Iterable[Reading], notes: Notes, table: RowTable) -> list[tuple[Scored, int, Origin]]:
    """Each sequence that has a label, its digest, and its row."""
    found = []
    for reading in passes:
        for scored in reading():
            digest = digest_of(scored.ids)
            origin = notes.take_origin(digest) if table.places is None else Origin(table.places.get(digest))
            if scored.labels:
                found.append((scored, digest, origin))
    return found


@dataclass
class Entry:
    """One step's passes, which have yet to be gone through."""

    step: int
    passes: Sequence[Reading]
    notes: Notes
    table: RowTable
    counts_for_sources: bool

    @functools.cached_property
    def sequences(self) -> list[tuple[Scored, int, Origin]]:
        """Kept, since the notes give each origin only once."""
        return with_origins(self.passes, self.notes, self.table)


class Ledger(NamedTuple):
    """The totals up to some step. It is never changed, so a resume point can hold it without a copy."""

    ranking: Ranking
    sums: by_source.Sums  # Since the last log.
    tokens: dict[int, np.ndarray]  # Of ranked rows that no table stores. They stay out of checkpoints.

    def after(self, entries: Sequence[Entry]) -> "Ledger":
        ranking = self.ranking.copy()
        tokens = dict(self.tokens)
        named = []
        for entry in entries:
            _rank(entry, ranking, tokens)
            if entry.counts_for_sources:
                sources = [(entry.table.source(origin), scored[1:]) for scored, _, origin in entry.sequences]
                named += [(name, loss_and_labels) for name, loss_and_labels in sources if name]
        if len(tokens) > _MOST_TEXTS:
            tokens = {key: ids for key, ids in tokens.items() if ranking.has(key)}
        return Ledger(ranking, by_source.added(self.sums, named), tokens)

    def state_after(self, entries: Sequence[Entry]) -> Part:
        ranking, sums, _ = self.after(entries)
        return {} if ranking.is_empty() else {"sums": sums, **ranking.state()}


def _rank(entry: Entry, ranking: Ranking, tokens: dict[int, np.ndarray]) -> None:
    """A conversation that is several sequences counts as one row, and is shown by the worst of them."""
    table = entry.table
    rows: dict[int, tuple[float, int, Origin]] = {}
    for scored, digest, origin in sorted(entry.sequences, key=lambda sequence: sequence[0].loss / sequence[0].labels):
        number = table.number(origin.place)
        key = -digest if number is None else number
        if table.tokens_at is None or origin.place is None or key in rows:
            tokens[key] = scored.ids.copy()
        loss, labels, _ = rows.get(key, (0.0, 0, origin))
        rows[key] = (loss + scored.loss, labels + scored.labels, origin)
    for key, (loss, labels, origin) in rows.items():
        if math.isfinite(loss):
            ranking.add(Ranked(loss / labels, entry.step, key, origin.place))
