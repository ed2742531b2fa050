"""Syncs, hashes and commits a written checkpoint, off the training thread and shared between the ranks."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypedDict

from torch.distributed.checkpoint.api import CheckpointException

from ..formats import MANIFEST_FILE, FileEntry, Manifest
from ..ranks import Ranks
from ..storage.base import Storage
from ..storage.files import checksum, size_of, sizes, sync
from . import manifest


class _Cancelled(Exception):
    """The other ranks can no longer be reached."""


class _Note(TypedDict, total=False):
    """What a rank posts after each stage."""

    failure: str
    sizes: dict[str, int]
    sums: dict[str, FileEntry]


class CommitThread(threading.Thread):
    """Hashes a checkpoint's files and writes its full manifest, while training goes on.

    It runs on every rank, and talks through the rank store, because collectives belong to the training thread.
    ``prepare`` and ``conclude`` run on owners only.
    """

    def __init__(
        self,
        storage: Storage,
        ranks: Ranks,
        progress: Callable[[], None],
        checkpoint: str,
        content: Manifest,
        number: int,
        prepare: Callable[[], None],
        conclude: Callable[[bool], None],
    ) -> None:
        super().__init__(name="robust_trainer.commit", daemon=True)
        self._storage = storage
        self._ranks = ranks
        self._progress = progress
        self.path = storage.path / checkpoint
        self._content = content
        self._number = number
        self._prepare = prepare
        self._conclude = conclude
        self.cancelled = threading.Event()
        self.failure: str | None = None
        self.error: BaseException | None = None

    def run(self) -> None:
        ranks = self._ranks
        stale = f"commit/{self._number - 2}/"  # Every rank has joined that commit, or this one couldn't have begun.
        ranks.store.erase(stale, [f"{stale}{stage}/{ranks.rank}" for stage in ("plan", "sums", "done")])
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

    def _post(self, stage: str, work: Callable[[], _Note]) -> None:
        try:
            outcome = work()
        except _Cancelled:
            raise
        except (Exception, CheckpointException) as error:
            self.error = self.error or error
            outcome = {"failure": f"{type(error).__name__}: {error}"}
        self._ranks.store.post(f"commit/{self._number}/{stage}/{self._ranks.rank}", outcome)

    def _await(self, stage: str, rank: int) -> _Note:
        pause = 0.002
        while (note := self._ranks.store.read(f"commit/{self._number}/{stage}/{rank}")) is None:
            if self.cancelled.wait(pause := min(pause * 1.5, 0.25)) or self._ranks.store.is_lost:
                raise _Cancelled
        return note

    def _plan(self) -> _Note:
        self._prepare()
        return {"sizes": {name: size for name, size in sizes(self.path, size_of).items() if name != MANIFEST_FILE}}

    def _hash(self, name: str) -> FileEntry:
        sync(self.path / name)
        return checksum(self.path / name, self._progress)

    def _hash_share(self) -> _Note:
        ranks = self._ranks
        sizes = self._await("plan", ranks.owner).get("sizes", {})
        share = manifest.share_out(sizes, len(ranks.disk_peers))[ranks.disk_peers.index(ranks.rank)]
        sums = {}
        for name in share:  # A network filesystem may not show a file here yet, or not whole. The owner then hashes it.
            with contextlib.suppress(FileNotFoundError):
                sums[name] = self._hash(name)
        return {"sums": {name: entry for name, entry in sums.items() if entry["size"] == sizes[name]}}

    def _commit(self) -> _Note:
        notes = [self._await("plan", self._ranks.rank), *(self._await("sums", peer) for peer in self._ranks.disk_peers)]
        if failed := next((note for note in notes if "failure" in note), None):
            return failed
        sums = {name: value for note in notes[1:] for name, value in note["sums"].items()}
        written = (manifest.read_if_sound(self.path) or {}).get("files", {})
        # A file that appeared after the save and is gone again was a neighbour's.
        names = [name for name in notes[0]["sizes"] if name in written or (self.path / name).exists()]
        files = {name: sums.get(name) or self._hash(name) for name in names}
        self._storage.commit(self.path.name, manifest.with_digest({**self._content, "files": files}))
        return {}
