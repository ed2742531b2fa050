"""Stores checkpoints on a filesystem, where a rename makes a save visible."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from ..formats import MANIFEST_FILE, OWN_FOLDER, UNFINISHED_FILE
from .base import Storage, step_of
from .files import copy_files, files_in, remove_tree, rename, sizes, sync, write_json


class PosixStorage(Storage):
    """Keeps checkpoints in a folder, writing each elsewhere and renaming it into place.

    An empty file in ``_robust/pending/`` tells a save that was cut off from a checkpoint that was damaged.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._own = path / OWN_FOLDER
        self._pending = self._own / "pending"
        self._replaced = self._own / "replaced"
        self.staging = self._own / "staging"

    def names(self) -> list[str]:
        found = [path.name for path in self.path.glob("checkpoint-*") if path.is_dir()]
        return sorted((name for name in found if step_of(name) is not None), key=lambda name: step_of(name) or 0)

    def names_set_aside(self, place: str) -> list[str]:
        return [f"{OWN_FOLDER}/{place}/{path.name}" for path in (self._own / place).glob("checkpoint-*")]

    def is_staged(self, folder: Path) -> bool:
        return folder.parent == self.staging and step_of(folder.name.removeprefix("tmp-")) is not None

    def is_pending(self, name: str) -> bool:
        return (self._pending / name).exists() or (self.path / name / UNFINISHED_FILE).exists()

    def _mark_pending(self, name: str) -> None:
        self._pending.mkdir(parents=True, exist_ok=True)
        (self._pending / name).write_bytes(b"")

    def begin(self, name: str) -> None:
        if (self.path / name).exists():
            rename(self.path / name, self._replaced / name)
        self._clear("staging")
        self._mark_pending(name)

    def publish(self, name: str) -> None:
        staged = self.staging / name
        target = self.path / name
        if target.exists():  # An override or an earlier save has put files there. As with stock, the later one wins.
            for file in set(files_in(target)) - set(files_in(staged)):
                with contextlib.suppress(FileNotFoundError):
                    rename(target / file, staged / file)
            remove_tree(target)
        self._carry_over(name)
        rename(staged, target)

    def _carry_over(self, name: str) -> None:
        """The user's files in the folder that is replaced. That has to stay whole until this save is concluded."""
        replaced = self._replaced / name
        staged = self.staging / name
        lacking = set(files_in(replaced)) - set(files_in(staged))
        copy_files(replaced, staged, [file for file in lacking if not file.startswith("robust_")])

    def _clear(self, place: str) -> None:
        """The folder itself stays, since other nodes may remember it."""
        for path in (self._own / place).glob("*"):
            remove_tree(path)

    def commit(self, name: str, manifest: Mapping[str, object]) -> None:
        for folder in {path.parent for path in (self.path / name).rglob("*")} | {self.path}:
            sync(folder)
        write_json(self.path / name / MANIFEST_FILE, manifest, durable=True)

    def conclude(self, name: str) -> None:
        (self._pending / name).unlink(missing_ok=True)
        remove_tree(self._replaced / name)

    def abandon(self, name: str) -> None:
        self._clear("staging")
        if self.is_pending(name):
            with contextlib.suppress(OSError):  # Then it stays pending, for the next launch to set aside.
                remove_tree(self.path / name)
                (self._pending / name).unlink(missing_ok=True)
        if (self._replaced / name).exists() and not sizes(self.path / name):
            remove_tree(self.path / name)
            rename(self._replaced / name, self.path / name)

    def recover(self, completeness: Callable[[Path], int]) -> list[tuple[str, Path]]:
        moved = []
        self._clear("staging")
        self._clear("trash")
        marked = {path.name for place in (self._pending, self._replaced) for path in place.glob("checkpoint-*")}
        for name in [name for name in marked if step_of(name) is not None]:
            if completeness(self.path / name) >= max(completeness(self._replaced / name), 1):
                self.conclude(name)
                continue
            if (self.path / name).exists():
                # Only the latest is kept: these are ours, and frequent kills would fill the disk.
                self._clear("unfinished")
                moved.append((name, self.set_aside(name, "unfinished")))
            self.abandon(name)
        return moved

    def set_aside(self, name: str, place: str = "quarantine") -> Path:
        target = self._own / place / name
        copies = 1
        while target.exists():
            copies += 1
            target = target.with_name(f"{name}.{copies}")
        rename(self.path / name, target)
        return target

    def remove(self, name: str) -> None:
        trash = self._own / "trash" / Path(name).name
        try:  # First out of sight, so that a kill leaves no half-deleted checkpoint.
            trash.parent.mkdir(exist_ok=True)
            (self.path / name).rename(trash)
        except OSError:
            if name == trash.name:
                self._mark_pending(name)
            (self.path / name / MANIFEST_FILE).unlink(missing_ok=True)
            remove_tree(self.path / name)
            (self._pending / name).unlink(missing_ok=True)
        remove_tree(trash)
