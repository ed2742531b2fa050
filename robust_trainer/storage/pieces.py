"""Stores a file that is too large for one object as several, ``NAME.piece-0001`` and on, and reads either kind.

S3 takes 10,000 parts for one object, and pyarrow's parts are fixed at 10 MiB.
"""

import posixpath
from collections.abc import Callable, Iterator
from typing import IO

import xxhash

from ..formats import FileEntry
from .remote import Remote

PIECE_BYTES = 100 * 10**9
_MARK = ".piece-"
_WRITE_BYTES = 1 << 20
_READ_BYTES = 16 << 20  # Each read may be a request of its own.

Progress = Callable[[int], object]


def _pieces(remote: Remote, name: str) -> list[str]:
    folder = posixpath.dirname(name)
    present = (posixpath.join(folder, entry) for entry in remote.listing(folder))
    return [entry for entry in present if entry.startswith(name + _MARK)]


def _stored_as(remote: Remote, name: str, size: int) -> list[str]:
    """The objects that hold a file of that size, in order."""
    return (size > PIECE_BYTES and _pieces(remote, name)) or [name]


def _chunks(source: IO[bytes], chunk_bytes: int, limit: int) -> Iterator[bytes]:
    while limit > 0 and (chunk := source.read(min(chunk_bytes, limit))):
        limit -= len(chunk)
        yield chunk


def send(remote: Remote, name: str, size: int, source: IO[bytes], progress: Progress) -> FileEntry:
    """Upload a file that should have that size. Returns the size and checksum that it has."""
    names = [name]
    if remote.is_object_store and size > PIECE_BYTES:
        names = [f"{name}{_MARK}{number:04}" for number, _ in enumerate(range(0, size, PIECE_BYTES), 1)]
    digest = xxhash.xxh3_128()
    sent = 0
    for piece in names:
        with remote.writing(piece) as target:
            for chunk in _chunks(source, _WRITE_BYTES, PIECE_BYTES if len(names) > 1 else size + PIECE_BYTES):
                target.write(chunk)
                digest.update(chunk)
                sent += len(chunk)
                progress(len(chunk))
    return FileEntry(size=sent, xxh3_128=digest.hexdigest())


def receive(remote: Remote, name: str, size: int, target: IO[bytes] | None, progress: Progress) -> FileEntry:
    """Read a file that should have that size, into the target if there is one. Returns its size and checksum."""
    digest = xxhash.xxh3_128()
    received = 0
    for piece in _stored_as(remote, name, size):
        with remote.reading(piece) as source:
            while chunk := source.read(_READ_BYTES):
                if target is not None:
                    target.write(chunk)
                digest.update(chunk)
                received += len(chunk)
                progress(len(chunk))
    return FileEntry(size=received, xxh3_128=digest.hexdigest())


def measure(remote: Remote, name: str, size: int) -> int:
    """The stored size of a file that should have that size."""
    return sum(map(remote.size, _stored_as(remote, name, size)))


def remove(remote: Remote, name: str, size: int) -> None:
    for piece in _stored_as(remote, name, size):
        remote.remove(piece)
