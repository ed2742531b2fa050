"""Which row each sequence of a batch was made of."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...compat import mends
from ...compat.adapter import Batch
from ...formats import SOURCE_COLUMN
from .sequences import Tokens, digest_of, spans_in, token_columns

_NOT_IN_A_KEY = re.compile(r"[^\w .\-/]")  # MLflow refuses these.
_LONGEST_NAME = 100
_MOST_WORDS = 4


class Origin(NamedTuple):
    """A row's index in the loader's dataset, and its own ``source``, as far as it has those."""

    place: int | None = None
    source: str | None = None


class Collated:
    """A batch and its rows, of which only the tokens are kept. Matching them up can wait until a row is asked for."""

    def __init__(self, rows: list[Any], batch: Batch) -> None:
        self._owners: list[tuple[int | None, str | None, Any]] = []  # Each sequence's place, source and row's tokens.
        self.has_sources = False
        columns = token_columns(batch)
        if not (columns and columns["input_ids"].is_cpu):
            return
        del columns["labels"]  # They don't say where a sequence is.
        self._tokens = Tokens.of(columns)
        for row in rows:
            if not isinstance(row, Mapping) or "seq_lengths" in row:
                self._owners = []
                self.has_sources = False
                return
            source = source_name(row[SOURCE_COLUMN]) if SOURCE_COLUMN in row else None
            self.has_sources |= source is not None
            self._owners += [(getattr(row, "place", None), source, row.get("input_ids"))] * mends.count_sequences(row)

    def origins(self) -> list[tuple[int, Origin]]:
        """The digest of each sequence in the batch, and the row that it was made of."""
        owners = self._owners
        if not owners:
            return []
        columns = self._tokens.arrays()
        all_ids = columns["input_ids"].ravel()
        sequences = [all_ids[span] for span in spans_in(columns)]
        # One joined row may end in padding, which looks like further sequences.
        if len(sequences) < len(owners) or (len(sequences) > len(owners) and len(columns["input_ids"]) > 1):
            return []
        origins = [Origin(place, source) for place, source, _ in owners]
        stored = [ids for _, _, ids in owners]
        by_digest = {}
        # The collator may have sorted them.
        if any(ids is not None and len(ids) != len(made) for ids, made in zip(stored, sequences, strict=False)):
            by_digest = {digest_of(ids): origin for ids, origin in zip(stored, origins, strict=True) if ids is not None}
        digests = map(digest_of, sequences)
        return [(digest, by_digest.get(digest, origin)) for digest, origin in zip(digests, origins, strict=False)]


def source_name(value: object) -> str | None:
    """A value of the ``source`` column, as every tracker takes it in a key.

    None for one that is no name. In data for translation that column has the text, which must stay on the machine.
    """
    is_name = isinstance(value, str | int) and len(str(value)) <= _LONGEST_NAME
    if not is_name or not 0 < len(str(value).split()) <= _MOST_WORDS:
        return None
    return _NOT_IN_A_KEY.sub("_", str(value)).replace("..", "_").strip("/") or "_"
