"""Keeps a second live job out of an ``output_dir`` or a mirror."""

import contextlib
import errno
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import RobustTrainerError
from ..formats import OWN_FOLDER, Status
from ..record.status import HEARTBEAT_SECONDS, read_status
from ..storage.files import UNSUPPORTED

_SILENT_SECONDS = 3 * HEARTBEAT_SECONDS
_held_here: set[Path] = set()  # A POSIX lock doesn't stop its own process.


def _open(path: Path) -> int | None:
    """Open the lock file. Returns None on a bucket that opens files only to replace them."""
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        path.write_bytes(b"")  # Raises if the folder is simply not ours to write to.
        return None


def _try_lock(descriptor: int) -> bool | None:
    """Take a POSIX lock, as forked loader workers would keep an flock alive. Returns None where there are no locks."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _running(read: Callable[[], Status | None]) -> Status:
    with contextlib.suppress(RobustTrainerError):
        status = read()
        if status and status["state"] == "running":
            return status
    return {}


def live_job(read: Callable[[], Status | None], lag: float = 0) -> Status:
    """Watch for the next beat: a job that was killed a moment ago must not block its own restart."""
    last = _running(read).get("heartbeat", 0)
    silence = _SILENT_SECONDS + lag
    deadline = time.time() + min(silence, last + silence - time.time())
    while time.time() < deadline:
        time.sleep(0.2)
        if (status := _running(read)).get("heartbeat") != last:
            return status
    return {}


def whose(status: Status) -> str:
    return f" (process {status['pid']} on {status.get('host')})" if status else ""


def _refusal(run_dir: Path, holder: str) -> str:
    return (
        f"Another live job is training in {run_dir}{holder}. Stop it, or choose another output_dir. "
        "If the nodes of one job share this folder, turn save_on_each_node off."
    )


@contextlib.contextmanager
def exclusive(run_dir: Path) -> Iterator[str | None]:
    """Yields None once the folder is ours, or else why it isn't."""
    path = (run_dir / OWN_FOLDER / "lock").resolve()
    if path in _held_here:
        yield _refusal(run_dir, " (in this process)")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = _open(path)
    _held_here.add(path)
    try:
        is_taken = descriptor is not None and _try_lock(descriptor) is False
        # A granted lock proves little: other hosts may not see theirs, and a job that reads this file loses its own.
        read = functools.partial(read_status, run_dir)
        other = _running(read) if is_taken else live_job(read)
        yield _refusal(run_dir, whose(other)) if is_taken or other else None
    finally:
        _held_here.discard(path)
        if descriptor is not None:
            os.close(descriptor)
