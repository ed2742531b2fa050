"""Finds the rows that can't be tokenized, so that the others are trained on."""

from collections.abc import Callable

import datasets

from ..compat.chats import Row
from ..errors import DataError
from ..step.rows.bad import BadRow, allowance, described


def refused_rows(dataset: datasets.Dataset, read: Callable[[Row], object]) -> list[BadRow]:
    """The rows on which ``read`` fails. Raises as soon as they are too many."""
    refused = []
    for number in range(len(dataset)):
        try:
            read(dataset[number])
        except MemoryError:
            raise
        except Exception as error:
            refused.append(BadRow.of(number, error))
            if len(refused) > allowance(len(dataset)):
                raise DataError(
                    f"Over 1% of the {len(dataset):,} rows can't be tokenized: {described(refused)} Mend or remove "
                    "them. For conversations, another chat template may take them."
                ) from error
    return refused


def rows_without_text(dataset: object, text_field: str) -> list[BadRow]:
    """The rows of plain texts, or of prompts and completions, with a null in place of one."""
    if not isinstance(dataset, datasets.Dataset) or dataset.format["type"] == "custom":
        return []
    names = [name for name in (text_field, "prompt", "completion", "input_ids") if name in dataset.column_names]
    is_plain = names in ([text_field], ["prompt", "completion"])
    if not (is_plain and any(dataset.data.column(name).null_count for name in names)):
        return []

    def read(row: Row) -> None:
        if missing := [name for name in names if row[name] is None]:
            raise DataError(f"Its {missing[0]} is null.")

    return refused_rows(dataset.select_columns(names).with_format(None), read)
