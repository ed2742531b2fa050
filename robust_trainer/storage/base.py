"""The interface that saving, resuming and rotating need from the place where checkpoints live."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

_NAME = re.compile(r"checkpoint-([0-9]+)")


def step_of(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


class Storage(Protocol):
    """Keeps each checkpoint of one ``output_dir`` whole or absent. Only the folder's owner rank changes it.

    A save is ``begin``, ``publish``, ``commit`` and ``conclude``; ``abandon`` undoes it at any point.
    """

    path: Path
    staging: Path  # Where stock is to write its checkpoint-N.

    def names(self) -> list[str]:
        """The checkpoints, oldest first."""

    def names_set_aside(self, place: str) -> list[str]:
        """Relative to ``path``."""

    def is_staged(self, folder: Path) -> bool:
        """Whether that is where stock writes a checkpoint."""

    def begin(self, name: str) -> None:
        """Mark a save as pending. A checkpoint of that name is kept until its replacement is concluded."""

    def publish(self, name: str) -> None:
        """Make what was staged visible as ``path / name``, with its first manifest."""

    def commit(self, name: str, manifest: Mapping[str, object]) -> None:
        """Replace that with the full manifest, last and durably."""

    def conclude(self, name: str) -> None:
        """Every node has committed, so the save is no longer pending."""

    def abandon(self, name: str) -> None:
        """Remove what a failed save wrote, and put back what it was to replace."""

    def is_pending(self, name: str) -> bool: ...

    def recover(self, completeness: Callable[[Path], int]) -> list[tuple[str, Path]]:
        """Finish or undo what a kill cut off. Returns the checkpoints that were set aside, and where each went.

        A save stands if its ``completeness`` is above 0, and no less than that of the one that it replaces.
        """

    def set_aside(self, name: str, place: str = "quarantine") -> Path: ...

    def remove(self, name: str) -> None:
        """Takes the names of those set aside too."""
