"""A row that can't be read, tokenized or collated, and how many of those a run may leave out."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_NAMED = 5
_LONGEST_REASON = 300
_LONGEST_OPENING = 120


class BadRow(NamedTuple):
    """A row that failed: its index in the user's dataset, if it has one, and its error."""

    number: int | None
    reason: str
    opening: str = ""  # Names a row without a number.

    @classmethod
    def of(cls, number: int | None, error: BaseException, row: object = "") -> "BadRow":
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:_LONGEST_REASON]}"
        return cls(number, reason, str(row)[:_LONGEST_OPENING] if number is None else "")

    def __str__(self) -> str:
        name = f"the row {self.opening}" if self.number is None else f"row {self.number}"
        return f"{name} ({self.reason})"


def allowance(rows: int) -> int:
    """How many of so many rows may be bad: the loader's 1%."""
    return rows // 100


def described(bad: Sequence[BadRow]) -> str:
    more = f" and {len(bad) - MOST_NAMED:,} more" if len(bad) > MOST_NAMED else ""
    return f"{', '.join(map(str, bad[:MOST_NAMED]))}{more}."
