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
                    "them, or use a chat template that takes them."
                ) from error
    return refused
