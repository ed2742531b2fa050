"""Checkpoints on a filesystem, where a rename makes a save visible."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from ..formats import MANIFEST_FILE, OWN_FOLDER
from .base import Storage, step_of
from .files import rename, sizes, sync, write_json


class PosixStorage(Storage):
    """An empty file in ``_robust/pending/`` tells a save that was cut off from a checkpoint that was damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._own = path / OWN_FOLDER
        self._pending, self._replaced = self._own / "pending", self._own / "replaced"
        self.staging = self._own / "staging"

    def names(self) -> list[str]:
        found = [path.name for path in self.path.glob("checkpoint-*") if path.is_dir()]
        return sorted((name for name in found if step_of(name) is not None), key=lambda name: step_of(name) or 0)

    def names_set_aside(self, place: str) -> list[str]:
        return [f"{OWN_FOLDER}/{place}/{path.name}" for path in (self._own / place).glob("checkpoint-*")]

    def is_pending(self, name: str) -> bool:
        return (self._pending / name).exists()

    def _mark_pending(self, name: str) -> None:
        self._pending.mkdir(parents=True, exist_ok=True)
        (self._pending / name).touch()

    def begin(self, name: str) -> None:
        if (self.path / name).exists():
            rename(self.path / name, self._replaced / name)
        shutil.rmtree(self.staging, ignore_errors=True)
        self._mark_pending(name)

    def publish(self, name: str) -> None:
        staged, target = self.staging / name, self.path / name
        if target.exists():  # An override or an earlier save has put files there. As with stock, the later one wins.
            for file in sizes(target).keys() - sizes(staged).keys():
                rename(target / file, staged / file)
            shutil.rmtree(target)
        replaced = self._replaced / name  # It has to stay whole until this save is concluded.
        for file in sizes(replaced).keys() - sizes(staged).keys():
            if not file.startswith("robust_"):
                (staged / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(replaced / file, staged / file)
        rename(staged, target)

    def commit(self, name: str, manifest: Mapping[str, object]) -> None:
        for folder in {path.parent for path in (self.path / name).rglob("*")} | {self.path}:
            sync(folder)
        write_json(self.path / name / MANIFEST_FILE, manifest, durable=True)

    def conclude(self, name: str) -> None:
        (self._pending / name).unlink(missing_ok=True)
        shutil.rmtree(self._replaced / name, ignore_errors=True)

    def abandon(self, name: str) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        if self.is_pending(name):
            shutil.rmtree(self.path / name, ignore_errors=True)
            if not (self.path / name).exists():
                (self._pending / name).unlink()
        if (self._replaced / name).exists() and not (self.path / name).exists():
            rename(self._replaced / name, self.path / name)

    def recover(self, completeness: Callable[[Path], int]) -> list[tuple[str, Path]]:
        moved = []
        shutil.rmtree(self.staging, ignore_errors=True)
        shutil.rmtree(self._own / "trash", ignore_errors=True)
        for name in {path.name for place in (self._pending, self._replaced) for path in place.glob("checkpoint-*")}:
            if completeness(self.path / name) >= max(completeness(self._replaced / name), 1):
                self.conclude(name)
                continue
            if (self.path / name).exists():
                # Only the latest is kept: these are ours, and frequent kills would fill the disk.
                shutil.rmtree(self._own / "unfinished", ignore_errors=True)
                moved.append((name, self.set_aside(name, "unfinished")))
            self.abandon(name)
        return moved

    def set_aside(self, name: str, place: str = "quarantine") -> Path:
        target, copies = self._own / place / name, 1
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
            shutil.rmtree(self.path / name)
            (self._pending / name).unlink(missing_ok=True)
        shutil.rmtree(trash, ignore_errors=True)
