"""Makes the ``RowTable`` of a dataset that trl has prepared."""

import functools
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import Trainer

from ..compat.adapter import row_order
from ..compat.preparation import Preparation, unpacked
from ..formats import SOURCE_COLUMN
from ..step.rows.by_source import MOST_SOURCES
from ..step.rows.origins import source_name
from ..step.rows.sequences import digest_of
from ..step.rows.table import RowTable
from .digests import stores_tokens
from .source import Source, origins

_FEW_SOURCES = 8  # More than these are not names if most rows have one of their own.


def table_of(trainer: Trainer, source: Source, prepared: Any, evaluation_set: str | None = None) -> RowTable:
    """``source.dataset`` is what ``prepared`` was made of, if that is known."""
    preparation = Preparation(trainer, source.settings, evaluation_set)
    preparation.dataset = prepared
    if "seq_lengths" in (getattr(prepared, "column_names", None) or ()) and _has_sources(source.dataset):
        return _of_packed(trainer, source, preparation)
    return _of_rows(source, preparation)


def _of_rows(source: Source, preparation: Preparation) -> RowTable:
    prepared = preparation.dataset
    places = origins(source.dataset, preparation)
    table = RowTable(places if places is None or source.numbers is None else source.numbers[places])
    if stores_tokens(prepared) and not preparation.packs:
        table.tokens_at = functools.partial(_tokens_at, prepared)
    if _has_sources(prepared):
        _add_sources(table, prepared, slice(None))
    elif _has_sources(source.dataset) and places is not None:  # An old trl removes the column.
        _add_sources(table, source.dataset, places)
    return table


def _of_packed(trainer: Trainer, source: Source, preparation: Preparation) -> RowTable:
    """Packing keeps nothing but the tokens, so the rows are prepared once more without it."""
    rows = unpacked(trainer, source.dataset, source.formatting_func)
    preparation.dataset = rows
    preparation.packs = False
    table = _of_rows(source, preparation)
    batches = rows.select_columns(["input_ids"]).with_format("numpy").iter(1000)
    digests = (digest_of(ids[: preparation.limit]) for batch in batches for ids in batch["input_ids"])
    table.places = {digest: place for place, digest in enumerate(digests)}
    return table


def _tokens_at(dataset: datasets.Dataset, place: int) -> list[int]:
    order = row_order(dataset)
    return dataset.data.column("input_ids")[place if isinstance(order, slice) else int(order[place])].as_py()


def _has_sources(dataset: object) -> bool:
    if not (isinstance(dataset, datasets.Dataset) and SOURCE_COLUMN in dataset.column_names):
        return False
    kind = dataset.data.column(SOURCE_COLUMN).type
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_integer(kind)


def _add_sources(table: RowTable, dataset: datasets.Dataset, places: np.ndarray | slice) -> None:
    column = dataset.data.column(SOURCE_COLUMN)
    values = pc.unique(column)
    labels = dict(enumerate(getattr(dataset.features[SOURCE_COLUMN], "names", ())))  # Those of a ClassLabel.
    given = [labels.get(value, value) for value in values[: MOST_SOURCES + 1].to_pylist()]
    are_names = all(source_name(value) for value in given if value not in (None, ""))
    if not are_names or len(given) > min(MOST_SOURCES, max(len(column) // 2, _FEW_SOURCES)):
        table.has_other_sources = True
        return
    table.names = list(map(source_name, given))
    table.codes = pc.index_in(column, values).to_numpy()[row_order(dataset)][places]
