"""Syncs, hashes and commits a written checkpoint, off the training thread and shared between the ranks."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..ranks import Ranks
from ..record.files import sync
from . import manifest


class _Cancelled(Exception):
    pass


class Seal(threading.Thread):
    """Runs on every rank, and talks over the board, because collectives belong to the training thread.

    ``prepare`` and ``conclude`` run on owners only.
    """

    def __init__(
        self,
        path: Path,
        content: manifest.Manifest,
        ranks: Ranks,
        number: int,
        prepare: Callable[[], None],
        conclude: Callable[[bool], None],
        progress: Callable[[], object],
    ) -> None:
        super().__init__(name="robust_trainer.seal", daemon=True)
        self.path = path
        self._content = content
        self._ranks = ranks
        self._number = number
        self._prepare = prepare
        self._conclude = conclude
        self._progress = progress
        self.cancelled = threading.Event()
        self.failure: str | None = None
        self.error: Exception | None = None

    def run(self) -> None:
        ranks = self._ranks
        stale = f"seal/{self._number - 2}/"  # Every rank has joined that seal, or this one couldn't have begun.
        ranks.board.erase(stale, [f"{stale}{stage}/{ranks.rank}" for stage in ("plan", "sums", "done")])
        try:
            if ranks.is_owner:
                self._post("plan", self._plan)
            self._post("sums", self._hash_share)
            if ranks.is_owner:
                self._post("done", self._commit)
            outcomes = [self._await("done", owner) for owner in ranks.owners]
            self.failure = next((outcome["failure"] for outcome in outcomes if "failure" in outcome), None)
            if ranks.is_owner:
                self._conclude(self.failure is None)
        except _Cancelled:
            self.failure = "the other ranks could no longer be reached"
        except Exception as error:
            self.error = error

    def _post(self, stage: str, work: Callable[[], dict[str, Any]]) -> None:
        try:
            outcome = work()
        except _Cancelled:
            raise
        except Exception as error:
            self.error = self.error or error
            outcome = {"failure": f"{type(error).__name__}: {error}"}
        self._ranks.board.post(f"seal/{self._number}/{stage}/{self._ranks.rank}", outcome)

    def _await(self, stage: str, rank: int) -> dict[str, Any]:
        pause = 0.002
        while (note := self._ranks.board.read(f"seal/{self._number}/{stage}/{rank}")) is None:
            if self.cancelled.wait(pause := min(pause * 1.5, 0.25)) or self._ranks.board.is_lost:
                raise _Cancelled
        return note

    def _plan(self) -> dict[str, Any]:
        self._prepare()
        sizes = manifest.sizes(self.path)
        sizes.pop(manifest.MANIFEST_FILE, None)
        return {"sizes": sizes}

    def _hash(self, name: str) -> str:
        sync(self.path / name)
        return manifest.checksum(self.path / name, self._progress)

    def _hash_share(self) -> dict[str, Any]:
        ranks = self._ranks
        sizes = self._await("plan", ranks.owner).get("sizes", {})
        share = manifest.share_out(sizes, len(ranks.mates))[ranks.mates.index(ranks.rank)]
        # A network filesystem may not show a file here yet. The owner then hashes it.
        seen = [name for name in share if (self.path / name).is_file()]
        return {"sums": {name: self._hash(name) for name in seen if (self.path / name).stat().st_size == sizes[name]}}

    def _commit(self) -> dict[str, Any]:
        notes = [self._await("plan", self._ranks.rank), *(self._await("sums", mate) for mate in self._ranks.mates)]
        if failed := next((note for note in notes if "failure" in note), None):
            return failed
        sums = {name: value for note in notes[1:] for name, value in note["sums"].items()}
        sizes = notes[0]["sizes"]
        files = {name: {"size": size, "xxh3_128": sums.get(name) or self._hash(name)} for name, size in sizes.items()}
        for folder in {(self.path / name).parent for name in files} | {self.path.parent}:
            sync(folder)
        manifest.write(self.path, {**self._content, "files": files})
        return {}
