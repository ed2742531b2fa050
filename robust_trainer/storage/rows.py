"""Appends to, reads and cuts files of JSON rows, on filesystems with and without append and truncate."""

import contextlib
import json
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .files import UNSUPPORTED, replacing, strict_json

_ALWAYS_REWRITTEN_BYTES = 1 << 20
_GROWTH = 64  # A larger file is rewritten once it has grown by this part, so that all rewrites take linear time.
_rewriting = threading.Lock()  # Two threads that rewrite one file would each lose the other's row.


class RowWriter:
    """Appends JSON rows to one file. No handle stays open, so nothing can close the file on a later writer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._waiting = b""

    @property
    def size(self) -> int:
        """With the rows that wait for a rewrite."""
        return _size(self.path) + len(self._waiting)

    def append(self, row: Mapping[str, object]) -> None:
        """Where the file can't be appended to and is large, the row may wait for ``flush``."""
        line = strict_json(row).encode() + b"\n"
        if not self._waiting and _appended(self.path, line):
            return
        self._waiting += line
        if (size := _size(self.path)) < _ALWAYS_REWRITTEN_BYTES or len(self._waiting) * _GROWTH > size:
            self.flush()

    def flush(self) -> None:
        lines = self._waiting
        self._waiting = b""
        if lines:
            _add(self.path, lines)


def append_row(path: Path, row: Mapping[str, object]) -> None:
    _add(path, strict_json(row).encode() + b"\n")


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _line_break(file: BinaryIO) -> bytes:
    """A torn last line must not swallow the next row."""
    if not file.seek(0, os.SEEK_END):
        return b""
    file.seek(-1, os.SEEK_END)
    return b"" if file.read(1) == b"\n" else b"\n"


def _appended(path: Path, lines: bytes) -> bool:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("a+b") as file:
            file.write(_line_break(file) + lines)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def _add(path: Path, lines: bytes) -> None:
    if _appended(path, lines):
        return
    with _rewriting, replacing(path) as draft, draft.open("wb") as target:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as source:
            shutil.copyfileobj(source, target)
            target.write(_line_break(source))
        target.write(lines)


def read_rows(path: Path, offset: int = 0) -> Iterator[dict[str, Any]]:
    """The objects of a JSON Lines file, without its torn lines. A missing file has none."""
    if not path.is_file():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        file.seek(offset)
        for line in file:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict):
                yield row


def cut(path: Path, size: int, keep_in: Path | None) -> None:
    """Shorten a file of rows, adding what is cut off to ``keep_in``."""
    if keep_in is not None:
        with path.open("rb") as source:
            source.seek(size)
            _add(keep_in, source.read())
    try:
        os.truncate(path, size)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        with replacing(path) as draft, path.open("rb") as source:
            draft.write_bytes(source.read(size))
