"""``_robust/status.json``: where a run stands."""

import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil
from typing_extensions import Unpack

from ..errors import RobustTrainerError
from ..formats import FORMAT_VERSION, STATUS_FILE, Failure, Status
from ..storage.files import write_json
from .messages import logger

HEARTBEAT_SECONDS = 5.0
_PRESUMED_DEAD_SECONDS = 60.0
_SECRET_OPTION = re.compile(r"--?[\w-]*(hub[_-]token|auth[_-]token|hf[_-]token|password|secret|api[_-]?key)|--token")


def read_status(run_dir: Path) -> Status | None:
    """The status, or None if there is none. A run that died without a word has the state ``killed``."""
    path = run_dir / STATUS_FILE
    remedy = "The next launch writes it anew; the checkpoints don't depend on it."
    try:
        status: Status = json.loads(path.read_bytes())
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
    return status


def _alive(status: Status) -> bool:
    if status.get("host") == socket.gethostname() and not psutil.pid_exists(int(status["pid"])):
        return False
    return time.time() - status["heartbeat"] < _PRESUMED_DEAD_SECONDS


def describe_error(error: BaseException, rank: int) -> Failure:
    trace = "".join(traceback.format_exception(error))
    return {"type": type(error).__name__, "message": str(error)[:10_000], "traceback": trace[-50_000:], "rank": rank}


def _command() -> list[str]:
    words = list(sys.orig_argv)
    for index, word in enumerate(words):
        name, equals, _ = word.partition("=")
        if _SECRET_OPTION.fullmatch(name):
            if equals:
                words[index] = f"{name}=***"
            elif index + 1 < len(words):
                words[index + 1] = "***"
    return words


class StatusFile:
    """Its writer, shared by the training thread and the background ones. Only a folder's owner writes."""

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
            "command": _command(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            # These stay as the last attempt left them until this one has begun to train.
            "step": self.previous.get("step", 0),
            "max_steps": self.previous.get("max_steps"),
            "last_checkpoint": self.previous.get("last_checkpoint"),
            "best_checkpoint": self.previous.get("best_checkpoint"),
            "run": self.previous.get("run"),
        }

    def write(self, **changes: Unpack[Status]) -> None:
        with self._lock:
            self.fields.update({**changes, "heartbeat": time.time()})
            try:
                if self._writes:
                    write_json(self._path, self.fields)
            except OSError as error:
                if not self._complained:
                    logger.warning(f"{self._path} can't be written ({error}). Training goes on; free some disk space.")
                self._complained = True

    def beat(self) -> None:
        if time.time() - self.fields["heartbeat"] >= HEARTBEAT_SECONDS:
            self.write()
