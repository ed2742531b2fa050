"""Tells which run each checkpoint of an ``output_dir`` belongs to, and rotates a run's checkpoints."""

import json
import uuid
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..formats import Manifest
from ..storage.base import Storage, step_of
from . import manifest
from .verify import STATE_FILE


def _runs(storage: Storage) -> dict[str, dict[str, object] | None]:
    names = [*storage.names(), *storage.names_set_aside("earlier")]
    return {name: (manifest.read_if_sound(storage.path / name) or {}).get("run") for name in names}


def _step(name: str) -> int:
    """The step of a checkpoint, which may have been set aside as ``checkpoint-4.2``."""
    return step_of(Path(name).stem) or 0


def _best_step(checkpoint: Path) -> int | None:
    """The step that was the best of its run when this checkpoint was saved."""
    try:
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
        return step_of(Path(state.get("best_model_checkpoint") or "").name) or state.get("best_global_step")
    except (OSError, ValueError, AttributeError, TypeError):
        return None


def _unsurpassed(storage: Storage, earlier: dict[str, "Lineage"], own_step: int) -> set[str]:
    """The newest and the best checkpoint of each earlier run that no later run has got as far as."""
    spared = set()
    for run in {run.id: run for run in earlier.values()}.values():
        names = [name for name, its_run in earlier.items() if its_run.id == run.id]
        newest = max(names, key=_step)
        later_steps = [_step(name) for name, other in earlier.items() if other.generation > run.generation]
        if _step(newest) > max([own_step, *later_steps]):
            steps = (_step(newest), _best_step(storage.path / newest))
            spared |= {name for name in names if _step(name) in steps}
    return spared


def beyond_limit(contents: Mapping[str, Manifest | None], limit: int, protected: Container[str | None]) -> list[str]:
    """Which of a run's checkpoints rotation removes. They are given by name, oldest first, and the newest stays."""
    regular = [name for name, content in contents.items() if not manifest.is_only_to_resume(content)]
    surplus = [name for name in regular[:-1] if name not in protected][: max(len(regular) - limit, 0)]
    # Those that were saved only to resume from get the places that are left.
    extra = [name for name in list(contents)[:-1] if name not in regular and name not in protected]
    return surplus + extra[: max(len(contents) - len(surplus) - limit, 0)]


@dataclass
class Lineage:
    """One run, over all of its attempts."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    generation: int = 1  # Orders the runs of a folder, without trusting clocks.
    ignores: list[str] = field(default_factory=list)  # Checkpoints that were there before it.
    parent: str | None = None  # The checkpoint elsewhere that it began from.
    spares: list[int] = field(default_factory=list)  # Generations that rotation keeps, besides the last run's.
    origin: str | None = None  # The id of the checkpoint that it branched from.
    trackers: dict[str, str] = field(default_factory=dict)  # Where each tracker keeps this run.
    rollbacks: list[int] = field(default_factory=list)  # The step that each one went back to.

    @classmethod
    def parse(cls, saved: Any) -> "Lineage | None":
        try:
            return cls(
                id=str(saved["id"]),
                generation=int(saved["generation"]),
                ignores=list(saved["ignores"]),
                parent=saved["parent"],
                spares=list(saved.get("spares", ())),
                origin=saved.get("origin"),
                trackers=dict(saved.get("trackers", {})),
                rollbacks=[int(step) for step in saved.get("rollbacks", ())],
            )
        except (AttributeError, KeyError, TypeError, ValueError):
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

    def gave_up(self, content: Manifest | None) -> bool:
        """Whether this run saved that checkpoint, and afterwards rolled back to an earlier one."""
        then = Lineage.parse(content["run"]) if content else None
        if content is None or then is None or then.id != self.id:
            return False
        return any(step < content["step"] for step in self.rollbacks[len(then.rollbacks) :])

    def branch(self, storage: Storage, ignores: list[str]) -> None:
        """Go on as a new run, beside checkpoints that it no longer follows from. The user's last run stays the last."""
        others = [run.generation for run in map(Lineage.parse, _runs(storage).values()) if run and run.id != self.id]
        self.spares = sorted({*self.spares, *sorted(others)[-1:]})
        self.id = uuid.uuid4().hex
        self.generation += 1
        self.ignores = [*self.ignores, *ignores]

    def rotate(self, storage: Storage, limit: int | None, best: set[str | None], pinned: set[str]) -> list[str]:
        """Keep ``limit`` of this run's checkpoints, in any case its newest and its best, and the last run's.

        Still earlier runs keep their newest and their best, until a later run has got as far. ``pinned`` ones stay for
        now, beyond the limit. Returns those of earlier runs that were removed.
        """
        if not limit or limit < 0:
            return []
        runs = _runs(storage)
        own = [name for name in storage.names() if self._owns(storage.path / name, runs[name])]
        old = {name: run for name in runs if name not in own and (run := Lineage.parse(runs[name]))}
        latest = max((run.generation for run in old.values()), default=0)
        kept = {latest, *self.spares}
        superseded = [name for name, run in old.items() if run.generation not in kept and run.id != self.id]
        surplus = beyond_limit({name: manifest.read_if_sound(storage.path / name) for name in own}, limit, best)
        spared = best | _unsurpassed(storage, old, max(map(_step, own), default=0)) if superseded else best
        superseded = [
            name for name in superseded if name not in spared and str((storage.path / name).resolve()) != self.parent
        ]
        for name in [*surplus, *superseded]:
            if name not in pinned:
                storage.remove(name)
        return [name for name in superseded if name not in pinned]

    def _owns(self, checkpoint: Path, run: dict[str, object] | None) -> bool:
        """A run that began with stock owns stock's checkpoints, which have nothing of ours in them."""
        if run is not None:
            return run.get("id") == self.id
        is_stocks = (checkpoint / "trainer_state.json").is_file() and not any(checkpoint.glob("robust_*"))
        return is_stocks and checkpoint.name not in self.ignores
