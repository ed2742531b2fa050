"""Writes, hashes, renames and removes files so that a kill leaves them readable."""

import contextlib
import errno
import json
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import xxhash

from ..formats import MANIFEST_FILE, UNFINISHED_FILE, FileEntry

_CHUNK_BYTES = 1 << 20
_RENAME_PAUSES = (0.05, 0.2, 0.8, 2.0)
UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EPERM)
# The markers and drafts of SageMaker, NFS, FUSE, rsync, rclone, file managers and editors, and ours.
_PASSING = re.compile(
    rf".*\.(sagemaker-upload(ing|ed)|partial|tmp|gstmp)|.*~|\.(?!metadata$).*|Thumbs\.db|{UNFINISHED_FILE}"
)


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
    """Replaces the file in one step. ``durable`` also waits for the disk."""
    with replacing(path) as draft:
        draft.write_text(strict_json(value, indent=1) + "\n", encoding="utf-8")
        if durable:
            sync(draft)
    if durable:
        sync(path.parent)


def checksum(path: Path, progress: Callable[[], object] = lambda: None) -> FileEntry:
    """Reads the file for its size and digest, calling ``progress`` after each chunk."""
    with path.open("rb", buffering=0) as file:
        digest = xxhash.xxh3_128()
        size = 0  # Of what was read, which a network filesystem's stat may not be.
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
            size += len(chunk)
            progress()
    return FileEntry(size=size, xxh3_128=digest.hexdigest())


def digest_of(path: Path) -> str:
    return checksum(path)["xxh3_128"] or ""


def size_of(path: Path) -> int:
    """A file's present size.

    Opening a file makes NFS ask the server, where ``stat`` may answer from when it was half written.
    """
    with path.open("rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_size


def sizes(folder: Path, measure: Callable[[Path], int] = os.path.getsize) -> dict[str, int]:
    """The size of each file in a folder, without those that other programs keep there for a while."""
    found = {}
    for name in files_in(folder):
        if not _is_passing(name):
            with contextlib.suppress(FileNotFoundError):
                found[name] = measure(folder / name)
    return found


def files_in(folder: Path) -> list[str]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _is_passing(name: str) -> bool:
    return bool(_PASSING.fullmatch(name.rpartition("/")[2]))


def rename(source: Path, target: Path) -> None:
    """``os.replace``, waiting out scanners that hold a handle, and copying on mounts that can't rename."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for pause in _RENAME_PAUSES:
        try:
            os.replace(source, target)
            return
        except OSError as error:
            if error.errno in (*UNSUPPORTED, errno.EMFILE):  # gcsfuse's word for a folder that it won't rename.
                break
            if error.errno != errno.EACCES:
                raise
            time.sleep(pause)
    if not source.is_dir():
        shutil.copyfile(source, target)
        source.unlink()
        return
    target.mkdir(exist_ok=True)
    # The manifest arrives last and leaves first, or a kill leaves a part that passes for committed.
    copy_files(source, target, sorted(files_in(source), key=lambda name: name == MANIFEST_FILE))
    (source / MANIFEST_FILE).unlink(missing_ok=True)
    remove_tree(source)


def copy_files(source: Path, target: Path, names: Iterable[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(source / name, target / name)
        except FileNotFoundError:
            if not _is_passing(name):
                raise


def remove_tree(folder: Path) -> None:
    """Removes a folder.

    On a bucket a folder goes with its last file, and anywhere a neighbour's may appear. Neither is an error.
    """
    shutil.rmtree(folder, ignore_errors=True)
    for name in sizes(folder):  # What is really in the way raises here.
        (folder / name).unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until the file or folder is on disk, where the filesystem can say so."""
    if path.is_dir():
        with contextlib.suppress(OSError):  # Windows and many mounts can't open or sync a folder.
            _fsync(path, os.O_RDONLY)
        return
    try:
        _fsync(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def _fsync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
