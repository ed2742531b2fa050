"""Tells which of a folder's checkpoints belong to its last run, and how far that run got."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from ..checkpoints import manifest, verify
from ..checkpoints.lineage import Lineage
from ..errors import RobustTrainerError
from ..formats import EVENTS_FILE, MANIFEST_FILE, STATUS_FILE, UNFINISHED_FILE, Manifest, Status
from ..record.status import read_status
from ..storage.base import step_of
from ..storage.rows import read_rows

_MOST_SECONDS_TO_WRITE = 60


def step_in(name: str) -> int | None:
    """The step of a checkpoint's folder. The mirror calls one ``checkpoint-4.2`` if its name was taken."""
    stem, dot, number = name.partition(".")
    return step_of(stem) if not dot or number.isdigit() else None


def is_checkpoint(folder: Path) -> bool:
    return step_in(folder.name) is not None or (folder / MANIFEST_FILE).exists()


@dataclasses.dataclass
class Checkpoint:
    """One checkpoint, with what it says of itself."""

    folder: Path
    step: int
    manifest: Manifest
    state: dict[str, Any]
    time: float

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        content = manifest.read_if_sound(folder) or {}
        state = {}
        modified = 0.0
        with contextlib.suppress(OSError, ValueError, TypeError):
            modified = max(path.stat().st_mtime for path in folder.iterdir() if _dates_a_save(path))
            state = dict(json.loads((folder / verify.STATE_FILE).read_bytes()))
        return cls(folder, step_in(folder.name) or 0, content, state, content.get("time", modified))

    def descends_from(self, earlier: "Checkpoint") -> bool:
        """Whether this one's log goes on from the other's."""
        log = earlier.state.get("log_history") or []
        return bool(earlier.state) and str(self.state.get("log_history", [])[: len(log)]) == str(log)  # NaN != NaN.

    def continues(self, earlier: "Checkpoint") -> bool:
        """Whether this is a later step of the same run, as far as stock's files show."""
        if self.state.get("max_steps") != earlier.state.get("max_steps"):
            return False
        if earlier.state.get("log_history"):
            return self.descends_from(earlier)
        return self.arguments() == earlier.arguments()

    def arguments(self) -> bytes | None:
        file = self.folder / "training_args.bin"
        return file.read_bytes() if file.is_file() else None


def _dates_a_save(path: Path) -> bool:
    return path.name == verify.STATE_FILE or path.suffix in (".safetensors", ".bin")


class History:
    """The last run in a folder. ``own`` are its checkpoints, oldest first, and ``present`` those of every run."""

    def __init__(self, run: Path) -> None:
        self.run = run
        self.status = _status(run)
        self.began = _last_fresh_start(run) or self.status.get("started", 0.0)
        self.present = _checkpoints_in(run)
        runs = [self.status.get("run"), *(one.manifest.get("run") for one in reversed(self.present))]
        self._lineage = max(filter(None, map(Lineage.parse, runs)), key=lambda one: one.generation, default=None)
        self.own = self._without_stocks_earlier_runs([one for one in self.present if self._belongs(one)])
        # Stock leaves our status as it is, when it trains on in the folder.
        last = self.own[-1] if self.own else None
        if last and not last.manifest and last.time > self.status.get("heartbeat", 0) and self.keeps_times:
            self.status = {}

    @property
    def keeps_times(self) -> bool:
        """Whether the files have the times at which they were written, as far as one can tell. A copy may not."""
        if not self.status:
            return True
        return abs((self.run / STATUS_FILE).stat().st_mtime - self.status["heartbeat"]) < _MOST_SECONDS_TO_WRITE

    def _wrote(self, checkpoint: Checkpoint) -> bool:
        return self._lineage is not None and checkpoint.manifest.get("run", {}).get("id") == self._lineage.id

    def _belongs(self, checkpoint: Checkpoint) -> bool:
        is_dated = bool(checkpoint.manifest) or bool(self.status and self.keeps_times)
        is_old = checkpoint.time < self.began or not is_dated
        if self.status and not self.status.get("last_checkpoint") and is_old:
            return False  # A run that keeps no checkpoints hands the folder back to the one before it.
        if self._lineage is None or self._wrote(checkpoint):
            return True
        if not checkpoint.manifest:
            return checkpoint.folder.name not in self._lineage.ignores or not is_old
        if checkpoint.manifest["id"] == self._lineage.origin:
            return True
        # A rollback goes on under a new id. The mirror keeps what it gave up, and runs from other machines.
        reached = max((one.step for one in self.present if self._wrote(one)), default=None)
        is_overtaken = reached is not None and checkpoint.step >= reached
        return not (checkpoint.folder.name in self._lineage.ignores or is_old or is_overtaken)

    def _without_stocks_earlier_runs(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Stock writes a new run among an earlier one's checkpoints, and leaves those of later steps."""
        latest = max(reversed(checkpoints), key=lambda one: one.time, default=None)
        if latest is None or latest.manifest or not latest.state or not self.keeps_times:
            return checkpoints
        return [one for one in checkpoints if one.step <= latest.step or not one.state or one.continues(latest)]

    @property
    def last_step(self) -> int | None:
        """The step of the run's last checkpoint, if the run has finished."""
        if self.status:
            is_finished = self.status["state"] == "finished"
            return step_in(self.status.get("last_checkpoint") or "") if is_finished else None
        planned = next((one.state.get("max_steps") for one in reversed(self.own) if one.state), None)
        return self.own[-1].step if planned and self.own[-1].step >= planned else None

    def best_step(self) -> int | None:
        return step_in(self._recorded_best().name)

    def _recorded_best(self) -> Path:
        """The status knows of an evaluation after the last save, unless stock trained on."""
        newest = self._newest_with_state()
        if newest is None:
            return Path()
        recorded = self.status.get("best_checkpoint") if self._wrote(newest) else None
        return Path(recorded or newest.state.get("best_model_checkpoint") or "")

    def _newest_with_state(self) -> Checkpoint | None:
        return next((one for one in reversed(self.own) if one.state), None)

    def best(self) -> Path | None:
        """The best checkpoint's folder, if the run has a best and that is still there."""
        recorded = self._recorded_best()
        newest = self._newest_with_state()
        if newest is None or not recorded.name:
            return None
        name = recorded.name  # The folder may have moved.
        # It may also be from before the checkpoint that the run began with, here or in another folder.
        parent = self._lineage and self._lineage.parent
        places = [self.run / name, Path(parent or recorded).with_name(name)]
        inherited = (place for place in places if newest.descends_from(Checkpoint.at(place)))
        return self.folder_of(step_in(name)) or next(inherited, None)

    def folder_of(self, step: int | None) -> Path | None:
        return next((one.folder for one in reversed(self.own) if one.step == step), None)


def _checkpoints_in(run: Path) -> list[Checkpoint]:
    folders = [path for path in run.glob("checkpoint-*") if path.is_dir() and step_in(path.name) is not None]
    whole = [path for path in folders if (path / MANIFEST_FILE).exists() or not (path / UNFINISHED_FILE).exists()]
    return sorted(map(Checkpoint.at, whole), key=lambda one: (one.step, one.time))


def _status(run: Path) -> Status:
    with contextlib.suppress(RobustTrainerError):  # The checkpoints don't depend on it.
        return read_status(run) or {}
    return {}


def _last_fresh_start(run: Path) -> float | None:
    starts = [row for row in read_rows(run / EVENTS_FILE) if row.get("kind") == "started" and row.get("fresh")]
    time = starts[-1].get("time") if starts else None
    return time if isinstance(time, float) else None
