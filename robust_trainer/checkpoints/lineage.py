"""Whose the checkpoints of one ``output_dir`` are."""

import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..storage.base import Storage
from . import manifest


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

    @classmethod
    def newest_in(cls, storage: Storage, from_status: object) -> "Lineage | None":
        manifests = filter(None, (manifest.read_if_sound(storage.path / name) for name in reversed(storage.names())))
        known = filter(None, map(cls.parse, [from_status, *(content["run"] for content in manifests)]))
        return max(known, key=lambda lineage: lineage.generation, default=None)

    def as_json(self) -> dict[str, object]:
        return asdict(self)

    def wrote(self, checkpoint: Path) -> bool:
        content = manifest.read_if_sound(checkpoint)
        return content is not None and content["run"].get("id") == self.id

    def rotate(self, storage: Storage, limit: int | None, best: set[str | None]) -> None:
        """Keep ``limit`` of this run's checkpoints, and in any case its newest and its best."""
        if limit and limit > 0:
            own = [name for name in storage.names() if self.wrote(storage.path / name)]
            for name in [name for name in own[:-1] if name not in best][: max(len(own) - limit, 0)]:
                storage.remove(name)
