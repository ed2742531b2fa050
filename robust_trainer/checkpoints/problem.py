"""Describes what is wrong with a checkpoint, in a form that both code and people can read."""

from collections.abc import Sequence
from typing import NamedTuple

_LISTED = 3


class Problem(NamedTuple):
    """One fault of a checkpoint. ``str()`` gives the sentence that users see."""

    file: str | None  # Relative to the checkpoint. None if the fault is in no single file.
    text: str  # The rest of the sentence, as in "is missing".

    def __str__(self) -> str:
        return self.text if self.file is None else f"{self.file} {self.text}"


def listed(problems: Sequence[Problem]) -> str:
    """Join the first few problems for a message."""
    return "; ".join(map(str, problems[:_LISTED]))
