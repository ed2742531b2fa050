"""A row that can't be read, tokenized or collated, and how many of those a run may leave out."""

from collections.abc import Sequence
from typing import NamedTuple

_MOST_NAMED = 5
_LONGEST_REASON = 300


class BadRow(NamedTuple):
    """A row that failed: its index in the user's dataset, if it has one, and its error."""

    number: int | None
    reason: str

    @classmethod
    def of(cls, number: int | None, error: BaseException) -> "BadRow":
        return cls(number, f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_REASON]}")

    def __str__(self) -> str:
        return f"{'a row' if self.number is None else f'row {self.number}'} ({self.reason})"


def allowance(rows: int) -> int:
    """How many of so many rows may be bad: the loader's 1%."""
    return rows // 100


def described(bad: Sequence[BadRow]) -> str:
    more = f" and {len(bad) - _MOST_NAMED:,} more" if len(bad) > _MOST_NAMED else ""
    return f"{', '.join(map(str, bad[:_MOST_NAMED]))}{more}."
