"""The checkpoints of one ``output_dir``: whose they are, and the moves that keep each one whole or absent."""

import re
import shutil
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..record.files import OWN_FOLDER, rename
from . import manifest

_NAME = re.compile(r"checkpoint-([0-9]+)")


def step_of(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


@dataclass
class Lineage:
    """One run, over all of its attempts."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    generation: int = 1  # Orders the runs of a folder, without trusting clocks.
    ignores: list[str] = field(default_factory=list)  # Checkpoints that were there before it.
    parent: str | None = None  # The checkpoint elsewhere that it began from.

    @classmethod
    def parse(cls, saved: Any) -> "Lineage | None":
        try:
            return cls(str(saved["id"]), int(saved["generation"]), list(saved["ignores"]), saved["parent"])
        except (KeyError, TypeError, ValueError):
            return None

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def wrote(self, checkpoint: Path) -> bool:
        content = manifest.read_if_sound(checkpoint)
        return content is not None and content["run"].get("id") == self.id


class RunFolder:
    """Only the folder's owner rank calls the methods that change it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._own = path / OWN_FOLDER
        self.staging = self._own / "staging"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if step_of(path.name) is not None and path.is_dir()]
        return sorted(found, key=lambda path: step_of(path.name) or 0)

    def newest_lineage(self, from_status: Any) -> Lineage | None:
        manifests = filter(None, map(manifest.read_if_sound, reversed(self.checkpoints())))
        known = filter(None, map(Lineage.parse, [from_status, *(content["run"] for content in manifests)]))
        return max(known, key=lambda lineage: lineage.generation, default=None)

    def _marker(self, name: str) -> Path:
        return self._own / "pending" / name

    def _replaced(self, name: str) -> Path:
        return self._own / "replaced" / name

    def is_pending(self, name: str) -> bool:
        return self._marker(name).exists()

    def _mark_pending(self, name: str) -> None:
        self._marker(name).parent.mkdir(parents=True, exist_ok=True)
        self._marker(name).touch()

    def begin(self, name: str, lineage: Lineage) -> Path | None:
        """Clear the way for a save. Returns where another run's checkpoint of that name went, if there was one."""
        target, moved_to = self.path / name, None
        if target.exists():
            if lineage.wrote(target):
                rename(target, self._replaced(name))  # Kept until its replacement is committed.
            else:
                moved_to = self.set_aside(target, "earlier")
        if name in lineage.ignores:
            lineage.ignores.remove(name)
        shutil.rmtree(self.staging, ignore_errors=True)
        self._mark_pending(name)
        return moved_to

    def land(self, name: str) -> None:
        """Give the staged folder its final name, joining what an override already put there."""
        staged, target = self.staging / name, self.path / name
        if target.exists():
            for file in manifest.sizes(target):
                rename(target / file, staged / file)
            shutil.rmtree(target)
        rename(staged, target)

    def committed(self, name: str) -> None:
        self._marker(name).unlink(missing_ok=True)
        shutil.rmtree(self._replaced(name), ignore_errors=True)

    def abandon(self, name: str) -> None:
        """Remove what a failed save wrote, and put back what it was to replace."""
        shutil.rmtree(self.staging, ignore_errors=True)
        if self.is_pending(name):
            shutil.rmtree(self.path / name, ignore_errors=True)
            if not (self.path / name).exists():
                self._marker(name).unlink()
        if self._replaced(name).exists() and not (self.path / name).exists():
            rename(self._replaced(name), self.path / name)

    def recover(self) -> list[tuple[str, Path]]:
        """Finish or undo what a kill cut off. Returns the uncommitted checkpoints, and where each went."""
        moved = []
        shutil.rmtree(self.staging, ignore_errors=True)
        shutil.rmtree(self._own / "trash", ignore_errors=True)
        for name in {path.name for kind in ("pending", "replaced") for path in self._own.glob(f"{kind}/checkpoint-*")}:
            if manifest.read_if_sound(self.path / name):
                self.committed(name)
                continue
            if (self.path / name).exists():
                # Only the latest is kept: these are ours, and frequent kills would fill the disk.
                shutil.rmtree(self._own / "unfinished", ignore_errors=True)
                moved.append((name, self.set_aside(self.path / name, "unfinished")))
            self.abandon(name)
        return moved

    def set_aside(self, checkpoint: Path, place: str = "quarantine") -> Path:
        target, copies = self._own / place / checkpoint.name, 1
        while target.exists():
            copies += 1
            target = target.with_name(f"{checkpoint.name}.{copies}")
        rename(checkpoint, target)
        return target

    def rotate(self, lineage: Lineage, limit: int | None, best: set[str | None]) -> None:
        """Keep ``limit`` of this run's checkpoints, and in any case its newest and its best."""
        if not limit or limit < 0:
            return
        own = [path for path in self.checkpoints() if lineage.wrote(path)]
        spare = [path for path in own[:-1] if path.name not in best]
        for path in spare[: max(len(own) - limit, 0)]:
            trash = self._own / "trash" / path.name
            try:  # First out of sight, so that a kill leaves no half-deleted checkpoint.
                trash.parent.mkdir(exist_ok=True)
                path.rename(trash)
            except OSError:
                self._mark_pending(path.name)
                (path / manifest.MANIFEST_FILE).unlink()
                self.abandon(path.name)
            shutil.rmtree(trash, ignore_errors=True)
