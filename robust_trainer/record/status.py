"""Reads and writes ``_robust/status.json``, which says where a run stands."""

import contextlib
import errno
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import psutil
from typing_extensions import Unpack

from ..errors import RobustTrainerError
from ..formats import FORMAT_VERSION, STATUS_FILE, Failure, Status
from ..storage.files import strict_json, write_json
from .messages import logger
from .secrets import masked, masked_command, masked_values

HEARTBEAT_SECONDS = 5.0
_PRESUMED_DEAD_SECONDS = 60.0
_SECTOR_BYTES = 512


def read_status(run_dir: Path) -> Status | None:
    """The status, or None if there is none. A run that died without a word has the state ``killed``."""
    return parse_status((run_dir / STATUS_FILE).read_bytes, run_dir / STATUS_FILE)


def parse_status(read: Callable[[], bytes], path: object) -> Status | None:
    remedy = "The next launch writes it anew; the checkpoints don't depend on it."
    try:
        status: Status = json.loads(read())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise RobustTrainerError(f"{path} can't be read: {error}. {remedy}") from None
    if not isinstance(status, dict) or not isinstance(status.get("format_version"), int):
        raise RobustTrainerError(f"{path} is not a status file. {remedy}")
    if status["format_version"] > FORMAT_VERSION:
        raise RobustTrainerError(f"{path} has format version {status['format_version']}. Upgrade robust_trainer.")
    numbers = all(isinstance(status.get(key), int | float) for key in ("step", "heartbeat", "attempt", "pid"))
    if not numbers or not isinstance(status.get("state"), str):
        raise RobustTrainerError(f"{path} lacks some of its fields. {remedy}")
    if status["state"] == "running" and not _alive(status):
        status["state"] = "killed"
    if isinstance(status.get("command"), list):
        status["command"] = masked_command([str(word) for word in status["command"]])
    return _without_secrets(status)  # An earlier release may have stored some.


def _without_secrets(status: Status) -> Status:
    free_text = {key: value for key, value in status.items() if key in ("error", "guards", "mirror", "shortage")}
    return cast(Status, {**status, **masked_values(free_text)})


def _alive(status: Status) -> bool:
    if status.get("host") == socket.gethostname() and not psutil.pid_exists(int(status["pid"])):
        return False
    return time.time() - status["heartbeat"] < _PRESUMED_DEAD_SECONDS


def describe_error(error: BaseException, rank: int) -> Failure:
    # Masked first, since a cut could part a secret from the name that gives it away.
    message = masked(str(error))
    trace = masked("".join(traceback.format_exception(error)))
    failure = Failure(type=type(error).__name__, message=message[:10_000], traceback=trace[-50_000:], rank=rank)
    return {**failure, "shortage": shortage} if (shortage := vars(error).get("_shortage")) else failure


def _overwrite(path: Path, status: Status, disk_full: bool) -> None:
    """Writes the status in place, when there is no room for a draft.

    The blocks that the file already has can still be written.
    """
    versions = [strict_json({**version, "disk_full": disk_full}).encode() for version in _ever_shorter(status)]
    with path.open("r+b", buffering=0) as file:
        room = file.seek(0, os.SEEK_END)
        with contextlib.suppress(OSError):  # Spaces find out how far it can grow, and leave it valid meanwhile.
            while room < len(versions[0]) and (added := file.write(b" " * (_SECTOR_BYTES - room % _SECTOR_BYTES))):
                room += added
        if fitting := [version for version in versions if len(version) <= room]:
            file.seek(0)
            file.write(fitting[0].ljust(room))


def _ever_shorter(status: Status) -> Iterator[Status]:
    yield status
    if error := status.get("error"):
        for head, tail in ((1000, 2000), (500, 500), (300, 0)):
            trace = error["traceback"][-tail:] if tail else ""
            status = {**status, "error": {**error, "message": error["message"][:head], "traceback": trace}}
            yield status
    for spare in ("guards", "versions", "known_flags", "command"):
        status = cast(Status, {key: value for key, value in status.items() if key != spare})
        yield status


class StatusFile:
    """Writes a run's status, for the training thread and the background ones. Only a folder's owner writes."""

    def __init__(self, run_dir: Path, writes: bool) -> None:
        self._path = run_dir / STATUS_FILE
        self._writes = writes
        self._lock = threading.RLock()
        self._complained = False
        try:
            self.previous: Status = read_status(run_dir) or {}
        except RobustTrainerError as error:
            logger.warning(str(error))
            self.previous = {}
        self.fields: Status = {
            "format_version": FORMAT_VERSION,
            "state": "running",
            "started": time.time(),
            "heartbeat": 0.0,
            "attempt": self.previous.get("attempt", 0) + 1,
            "stopped_early": False,
            "signal": None,
            "error": None,
            "command": masked_command(sys.orig_argv),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            # These stay as the last attempt left them until this one has begun to train.
            "step": self.previous.get("step", 0),
            "max_steps": self.previous.get("max_steps"),
            "last_checkpoint": self.previous.get("last_checkpoint"),
            "best_checkpoint": self.previous.get("best_checkpoint"),
            "run": self.previous.get("run"),
            "loss": self.previous.get("loss"),
            "shortage": (self.previous.get("error") or {}).get("shortage") or self.previous.get("shortage"),
        }

    def write(self, **changes: Unpack[Status]) -> None:
        with self._lock:
            self.fields.update({**_without_secrets(changes), "heartbeat": time.time()})
            try:
                if self._writes:
                    write_json(self._path, self.fields)
            except OSError as error:
                with contextlib.suppress(OSError):
                    _overwrite(self._path, self.fields, error.errno in (errno.ENOSPC, errno.EDQUOT))
                if not self._complained:
                    logger.warning(f"{self._path} can't be written ({error}). Training goes on; free some disk space.")
                self._complained = True

    def beat(self) -> None:
        if time.time() - self.fields["heartbeat"] >= HEARTBEAT_SECONDS:
            self.write()
