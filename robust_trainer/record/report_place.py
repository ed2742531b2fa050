"""Keeps ``report.html`` out of pushes to the hub, since it quotes training rows and the command line.

Stock uploads all of ``output_dir`` but a fixed list of names, so the page waits in our own folder until the uploads
have ended. After a kill it stays there, until the next push ends or the page is written again. A marker tells
other processes, such as ``robust-trainer report``, that a push is under way.
"""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import psutil

from ..formats import OWN_FOLDER
from ..storage.files import rename

REPORT_FILE = "report.html"
_MARKER = "_pushing.json"  # Pushes skip names that start with an underscore.

_lock = threading.RLock()
_uploads: dict[Path, list[Future[object]]] = {}  # By the folder that they read.


def _waiting_place(run_dir: Path) -> Path:
    return run_dir / OWN_FOLDER / REPORT_FILE


def _is_being_pushed(run_dir: Path) -> bool:
    """Whether any process may be uploading the folder. Only of one on this machine can we tell that it was killed."""
    if run_dir.resolve() in _uploads:
        return True
    try:
        host, pid = json.loads((run_dir / _MARKER).read_bytes())
    except FileNotFoundError:
        return False
    except (OSError, ValueError):  # It is just being written.
        return True
    return bool(host != socket.gethostname() or (pid != os.getpid() and psutil.pid_exists(pid)))


def _move_out_of_sight(run_dir: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process may be as quick.
        if (run_dir / REPORT_FILE).is_file():
            rename(run_dir / REPORT_FILE, _waiting_place(run_dir))


def write_page(run_dir: Path, write: Callable[[Path], object]) -> Path:
    """Have a new page written where no push takes it along. Returns where it is."""
    with _lock:
        put_back_if_done(run_dir)
        if _is_being_pushed(run_dir):
            write(_waiting_place(run_dir))
            return _waiting_place(run_dir)
        write(run_dir / REPORT_FILE)
        if _is_being_pushed(run_dir):  # By another process, which has begun meanwhile.
            _move_out_of_sight(run_dir)
            return _waiting_place(run_dir)
        return run_dir / REPORT_FILE


@contextlib.contextmanager
def withheld(run_dir: Path) -> Iterator[list[object]]:
    """Held around a push. Yields a list for what the push returns, and waits on for any future in that."""
    run_dir = run_dir.resolve()
    this_call: Future[object] = Future()
    results: list[object] = []
    with _lock:
        run_dir.mkdir(parents=True, exist_ok=True)
        (run_dir / _MARKER).write_text(json.dumps([socket.gethostname(), os.getpid()]))
        _move_out_of_sight(run_dir)
        _uploads.setdefault(run_dir, []).append(this_call)
    try:
        yield results
    finally:
        futures = [result for result in results if isinstance(result, Future)]
        with _lock:
            _uploads[run_dir] += futures
        this_call.set_result(None)
        for future in (*futures, this_call):
            future.add_done_callback(lambda _: put_back_if_done(run_dir))


def put_back_if_done(run_dir: Path) -> None:
    """Return the page to its place, unless an upload may still read the folder."""
    run_dir = run_dir.resolve()
    with _lock:
        if run_dir not in _uploads or not all(upload.done() for upload in _uploads[run_dir]):
            return
        del _uploads[run_dir]
        (run_dir / _MARKER).unlink(missing_ok=True)
        if _waiting_place(run_dir).is_file() and not (run_dir / REPORT_FILE).exists():  # That would be a newer one.
            rename(_waiting_place(run_dir), run_dir / REPORT_FILE)
