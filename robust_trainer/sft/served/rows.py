"""Stores the sequences of conversations as the rows of a dataset."""

from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc

from ...compat.answers_only import TRL_TAKES_MASKS, TURN_COLUMNS
from ...compat.chats import Row
from ...compat.completions import IGNORED
from ...compat.mends import EARLIER_COLUMNS, EARLIER_IDS, EARLIER_LENGTHS, EARLIER_MASK
from ...compat.peeking import columns_of
from .sequences import Sequencer, Tokens

_ROWS_AT_ONCE = 128
_READ_COLUMNS = (*TURN_COLUMNS, "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class ServedRows:
    """Tokenizes a dataset of conversations. A row holds its last sequence as trl would, and the others beside it."""

    sequencer: Sequencer
    kept: slice  # The part of a sequence that max_length leaves.
    release: str  # Of this package, so that another doesn't find these rows in the cache.

    def of(self, dataset: Any, keeps_rows: bool, workers: int | None) -> Any:
        """Without ``keeps_rows``, each sequence is a row."""
        options = {"num_proc": workers, "desc": "Tokenizing answers"} if isinstance(dataset, datasets.Dataset) else {}
        if keeps_rows and TRL_TAKES_MASKS:  # trl leaves the columns as they are, too.
            return _without_idle_columns(dataset.map(self._rows, batched=True, batch_size=_ROWS_AT_ONCE, **options))
        read = [name for name in columns_of(dataset) if name in _READ_COLUMNS]
        function = self._rows if keeps_rows else self._sequences_as_rows
        mapped = dataset.map(function, batched=True, batch_size=_ROWS_AT_ONCE, remove_columns=read, **options)
        return _without_idle_columns(mapped)

    def _sequences(self, batch: Row) -> list[list[Tokens]]:
        columns = {name: batch[name] for name in _READ_COLUMNS if name in batch}
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        return self.sequencer.sequences(map(self.sequencer.chat, rows))

    def _cut(self, tokens: Tokens) -> Tokens:
        """A sequence that is left without a label becomes empty."""
        cut = Tokens(tokens.ids[self.kept], tokens.mask[self.kept])
        return cut if any(cut.mask) else Tokens()

    def _rows(self, batch: Row) -> Row:
        lasts = []
        earlier: Row = {name: [] for name in EARLIER_COLUMNS}
        for sequences in self._sequences(batch):
            cut = [self._cut(tokens) for tokens in sequences]
            # trl drops a row whose own tokens have no label.
            last = max((place for place, tokens in enumerate(cut) if tokens.ids), default=0)
            lasts.append(sequences[last])
            del cut[last]
            earlier[EARLIER_IDS].append(np.array([token for tokens in cut for token in tokens.ids], np.int32).tobytes())
            earlier[EARLIER_MASK].append(bytes(mark for tokens in cut for mark in tokens.mask))
            earlier[EARLIER_LENGTHS].append(np.array([len(tokens.ids) for tokens in cut], np.int32))
        return self._columns(lasts) | earlier

    def _sequences_as_rows(self, batch: Row) -> Row:
        of_rows = self._sequences(batch)
        places = [place for place, sequences in enumerate(of_rows) for _ in sequences]
        others = {name: [batch[name][place] for place in places] for name in batch if name not in _READ_COLUMNS}
        return others | self._columns([tokens for sequences in of_rows for tokens in sequences])

    def _columns(self, sequences: list[Tokens]) -> Row:
        if TRL_TAKES_MASKS:  # It goes on to label, cut and pack them.
            return {"input_ids": [item.ids for item in sequences], "assistant_masks": [item.mask for item in sequences]}
        ids = [tokens.ids[self.kept] for tokens in sequences]
        labels = [np.where(tokens.mask, tokens.ids, IGNORED)[self.kept].tolist() for tokens in sequences]
        return {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids], "labels": labels}


def count_earlier(dataset: datasets.Dataset) -> int:
    """How many sequences the stored rows have beside their last."""
    if EARLIER_LENGTHS not in dataset.column_names:
        return 0
    return pc.sum(pc.list_value_length(dataset.data.column(EARLIER_LENGTHS))).as_py() or 0


def _without_idle_columns(dataset: Any) -> Any:
    """Where every conversation is one sequence, the rows are exactly trl's."""
    if isinstance(dataset, datasets.Dataset) and EARLIER_LENGTHS in dataset.column_names and not count_earlier(dataset):
        return dataset.remove_columns(list(EARLIER_COLUMNS))
    return dataset
