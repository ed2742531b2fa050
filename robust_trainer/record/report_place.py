"""Keeps ``report.html`` out of pushes to the hub, since it quotes training rows and the command line.

Stock uploads all of ``output_dir`` but a fixed list of names, so the page waits in our own folder until the uploads
have ended. After a kill it stays there, until the next push ends or the page is written again.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from ..formats import OWN_FOLDER
from ..storage.files import rename

REPORT_FILE = "report.html"

_lock = threading.RLock()
_uploads: dict[Path, list[Future[object]]] = {}  # By the folder that they read.


def _waiting_place(run_dir: Path) -> Path:
    return run_dir / OWN_FOLDER / REPORT_FILE


@contextlib.contextmanager
def place_to_write(run_dir: Path) -> Iterator[Path]:
    """Where a new page goes. No push of this process begins or ends while that is being written."""
    with _lock:
        put_back_if_done(run_dir)
        yield _waiting_place(run_dir) if run_dir.resolve() in _uploads else run_dir / REPORT_FILE


@contextlib.contextmanager
def withheld(run_dir: Path) -> Iterator[list[object]]:
    """Held around a push. Yields a list for what the push returns, and waits on for any future in that."""
    run_dir = run_dir.resolve()
    this_call: Future[object] = Future()
    results: list[object] = []
    with _lock:
        if (run_dir / REPORT_FILE).is_file():
            _waiting_place(run_dir).parent.mkdir(exist_ok=True)
            rename(run_dir / REPORT_FILE, _waiting_place(run_dir))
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
        if _waiting_place(run_dir).is_file() and not (run_dir / REPORT_FILE).exists():  # That would be a newer one.
            rename(_waiting_place(run_dir), run_dir / REPORT_FILE)
