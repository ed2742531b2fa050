"""How single files are written so that a kill leaves them readable."""

import contextlib
import errno
import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from ..formats import MANIFEST_FILE

_CHUNK_BYTES = 4 << 20
_RENAME_PAUSES = (0.05, 0.2, 0.8, 2.0)
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV)


def strict_json(value: object, indent: int | None = None) -> str:
    """JSON that every parser reads: NaN and infinity become null."""
    return json.dumps(_finite(value), allow_nan=False, indent=indent, default=str)


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def append_row(path: Path, row: Mapping[str, object]) -> None:
    """Add one line. No handle stays open, so nothing can close the file on a later writer."""
    line = strict_json(row).encode() + b"\n"
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        if file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                line = b"\n" + line  # A torn last line must not swallow this row.
        file.write(line)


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


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the file's place in one step, so that no reader ever sees half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object, *, durable: bool = False) -> None:
    """``durable`` also waits for the disk."""
    with replacing(path) as draft:
        draft.write_text(strict_json(value, indent=1) + "\n", encoding="utf-8")
        if durable:
            sync(draft)
    if durable:
        sync(path.parent)


def cut(path: Path, size: int, keep_in: Path | None) -> None:
    """Shorten a file of rows, adding what is cut off to ``keep_in``."""
    if keep_in is not None:
        keep_in.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as source, keep_in.open("ab") as target:
            source.seek(size)
            target.write(b"\n" if target.tell() else b"")
            shutil.copyfileobj(source, target)
    os.truncate(path, size)


def checksum(path: Path, progress: Callable[[], object] = int) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(_CHUNK_BYTES, path.stat().st_size + 1)))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            progress()
    return digest.hexdigest()


def sizes(folder: Path) -> dict[str, int]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in found}


def rename(source: Path, target: Path) -> None:
    """``os.replace``, waiting out scanners that hold a handle, and copying on mounts that can't rename."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for pause in _RENAME_PAUSES:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            break
    if source.is_dir():
        shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
        (source / MANIFEST_FILE).unlink(missing_ok=True)  # First, or a kill leaves a part that passes for committed.
        shutil.rmtree(source)
    else:
        shutil.copyfile(source, target)
        source.unlink()


def sync(path: Path) -> None:
    """Wait until the file or folder is on disk, where the filesystem can say so."""
    if path.is_dir():
        with contextlib.suppress(OSError):  # Windows and many mounts can't open or sync a folder.
            _fsync(path, os.O_RDONLY)
        return
    try:
        _fsync(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
