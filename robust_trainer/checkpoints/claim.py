"""Keeps a second live job out of a mirror, from before the first one reads it until after its last upload.

A store has no locks. So each job writes a claim of its own, and only then looks for others: of two that start together,
at least one sees the other. If both do, the claim whose name comes first wins.
"""

import contextlib
import os
import socket
import threading
import time
import uuid

from ..errors import CheckpointError
from ..formats import FORMAT_VERSION, OWN_FOLDER, STATUS_FILE, Status
from ..record.status import HEARTBEAT_SECONDS, parse_status
from ..storage.files import strict_json
from ..storage.remote import DRAFT_SUFFIX, Remote
from . import lock, mirrored_records
from .mirrored_records import RECORDS_EVERY_SECONDS

_FOLDER = f"{OWN_FOLDER}/claims"
_RELEASE_SECONDS = 2.0
_released: set[str] = set()  # By this process. An outage may have kept their files from being removed.


class Claim:
    """One job's hold on a mirror: a file in the form of a status, which a thread renews."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._name = f"{uuid.uuid4().hex}.json"
        self._is_granted = False
        self._is_displaced = False
        self._renewed = 0.0
        self._lock = threading.Lock()
        self._ended = threading.Event()
        self._keeper = threading.Thread(target=self._keep, name="robust_trainer.mirror", daemon=True)

    def take(self) -> None:
        """Get the mirror, or raise because a live job has it. Call ``release`` in either case."""
        self._write()
        self._keeper.start()
        for name in self._rivals():
            self._outlast(name)
        # A job of an earlier release makes no claim.
        if other := lock.live_job(self._others_status, lag=RECORDS_EVERY_SECONDS):
            raise self._refusal(other)
        self._is_granted = True

    def _rivals(self) -> list[str]:
        return [name for name in self._remote.listing(_FOLDER) if name.endswith(".json") and name != self._name]

    def _outlast(self, name: str) -> None:
        """Wait until that claim is withdrawn or falls silent, unless it goes before ours."""
        path = f"{_FOLDER}/{name}"
        while name not in _released and (other := lock.live_job(lambda: self._read(path), RECORDS_EVERY_SECONDS)):
            if other.get("is_granted") or name < self._name:
                raise self._refusal(other)
        self._remove(name)

    def _read(self, path: str) -> Status | None:
        # Not inside parse_status, where an outage would pass for a job that has ended.
        content = mirrored_records.read(self._remote, path)
        return parse_status(lambda: content, path) if content else None

    def _others_status(self) -> Status | None:
        """The mirror's status, unless it is this process's, whose earlier run may have failed to upload its last."""
        status = self._read(STATUS_FILE)
        return None if status and (status.get("host"), status["pid"]) == (socket.gethostname(), os.getpid()) else status

    def _refusal(self, other: Status) -> CheckpointError:
        return CheckpointError(
            f"Another live job is mirroring to {self._remote.url}{lock.whose(other)}. Stop it, or give this run a "
            "checkpoint_mirror of its own."
        )

    def _write(self) -> None:
        now = time.time()
        job = {"host": socket.gethostname(), "pid": os.getpid(), "heartbeat": now, "is_granted": self._is_granted}
        content = {"format_version": FORMAT_VERSION, "state": "running", "step": 0, "attempt": 0, **job}
        self._remote.replace(f"{_FOLDER}/{self._name}", strict_json(content).encode())
        self._renewed = now

    def _remove(self, name: str) -> None:
        for suffix in ("", DRAFT_SUFFIX):
            self._remote.remove(f"{_FOLDER}/{name}{suffix}")

    def _renew(self) -> None:
        with self._lock:
            if self._is_granted and not self._is_displaced and self._name not in self._remote.listing(_FOLDER):
                self._is_displaced = bool(self._rivals() or self._others_status())
            if not self._is_displaced:
                self._write()

    def _keep(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # The uploads report an outage.
                self._renew()
        with contextlib.suppress(Exception):  # Then it falls silent instead.
            self._remove(self._name)

    def confirm(self) -> None:
        """Raise if another job has taken over, as one may while this job is suspended or cut off from the store."""
        if time.time() - self._renewed > 2 * HEARTBEAT_SECONDS and not self._ended.is_set():
            self._renew()
        if self._is_displaced:
            raise CheckpointError("another job has taken it over while this one was silent; stop one of the two")

    def release(self) -> None:
        _released.add(self._name)
        self._ended.set()
        if self._keeper.is_alive():
            self._keeper.join(_RELEASE_SECONDS)
