"""Reads and writes a folder behind an fsspec URL. Credentials are the driver's business."""

import contextlib
import importlib.util
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar, cast
from urllib.parse import unquote

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper

from ..errors import ConfigError
from .patience import PatientFile, Unanswered, within

PATIENCE_SECONDS = 300.0  # For one call of the driver.
DRAFT_SUFFIX = ".tmp"
_Value = TypeVar("_Value")
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "abfs", "az")  # Making a folder there may make a bucket.
_CACHES = re.compile(r"^((simplecache|filecache|blockcache|cached)::)+")
_TIMEOUTS = {"connect_timeout": 5.0, "request_timeout": 30.0}
_ONE_REQUEST_BYTES = 5 << 20  # An object store takes that much wholly or not at all.
_PART_BYTES = 16 << 20
_READS = 3


def _arrow_s3(url: str) -> tuple[Any, str]:
    """pyarrow comes with ``datasets``, while s3fs would have to match the installed fsspec."""
    from pyarrow.fs import FileSystem, S3FileSystem

    found, root = FileSystem.from_uri(url)  # Only this reads the endpoint's variable, and finds the bucket's region.
    options = found.__reduce__()[1][0]
    # Writing in the background would queue up as much of a file as the network lags behind the disk.
    return ArrowFSWrapper(S3FileSystem(**{**options, **_TIMEOUTS, "background_writes": False})), root


def _driver(url: str, scheme: str) -> tuple[Any, str]:
    """The filesystem behind a URL, and the folder's path in it."""
    try:
        if scheme == "s3" and ("?" in url or importlib.util.find_spec("s3fs") is None):
            return _arrow_s3(url)
        plain = unquote(url) if scheme == "file" else url
        return fsspec.core.url_to_fs(plain, use_listings_cache=False, skip_instance_cache=True)
    except ImportError as error:
        raise ConfigError(f"The driver for {scheme}:// is not installed ({error}).") from None
    except ValueError as error:
        raise ConfigError(f"{url} is no URL of a folder ({error}). Give one like s3://bucket/run.") from None


class Remote:
    """The files of a folder behind a URL.

    Names are relative to the URL. A missing one raises ``FileNotFoundError``, a call that takes longer than
    ``patience`` seconds raises ``Unanswered``, and other errors are the driver's.
    """

    def __init__(self, url: str, patience: float = PATIENCE_SECONDS) -> None:
        self.url = url
        self.patience = patience
        uncached = _CACHES.sub("", url)  # A cache would hide what other machines write.
        self._scheme = uncached.partition("://")[0]
        self.is_object_store = self._scheme in _OBJECT_STORES
        self._files, root = self._call(_driver, uncached, self._scheme)
        self._root = root.rstrip("/")
        if not self._root:
            raise ConfigError(f"{url} names no folder. Give a URL like s3://bucket/run.")

    @property
    def is_local(self) -> bool:
        return bool(getattr(self._files, "local_file", False))

    def _call(self, method: Callable[..., _Value], *args: object, **options: object) -> _Value:
        return within(self.patience, lambda: method(*args, **options))

    def path(self, name: str) -> str:
        return posixpath.join(self._root, name).rstrip("/")

    def listing(self, folder: str) -> list[str]:
        try:
            entries = self._call(self._files.ls, self.path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(posixpath.basename(entry.rstrip("/")) for entry in entries)

    def size(self, name: str) -> int:
        return self._call(self._files.size, self.path(name))

    @contextlib.contextmanager
    def _opened(self, name: str, mode: str, **options: int) -> Iterator[IO[bytes]]:
        file = PatientFile(self._call(self._files.open, self.path(name), mode, **options), self.patience)
        try:
            yield cast(IO[bytes], file)
        except (Unanswered, KeyboardInterrupt):  # The file is still in use by the call that was left behind.
            raise
        except Exception:
            with contextlib.suppress(Exception):  # The first error is the cause.
                file.discard()
            raise
        file.close()

    def reading(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self._opened(name, "rb")

    def read(self, name: str, limit: int = -1) -> bytes | None:
        """A small file's content, or None if it is missing. It is read again if it was replaced in mid-read."""
        for _ in range(_READS - 1):
            try:
                return self._read_once(name, limit)
            except Unanswered:
                raise
            except OSError:  # Each driver has a word of its own for that.
                continue
        return self._read_once(name, limit)

    def _read_once(self, name: str, limit: int) -> bytes | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.reading(name) as file:
            return file.read(limit)
        return None

    def writing(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        if not self.is_object_store:
            self._call(self._files.makedirs, posixpath.dirname(self.path(name)), exist_ok=True)
        if self._scheme in ("s3", "s3a"):  # An old s3fs's own parts are too small for a file of pieces.PIECE_BYTES.
            return self._opened(name, "wb", block_size=_PART_BYTES)
        return self._opened(name, "wb")

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def replace(self, name: str, content: bytes) -> None:
        """Write a file so that a kill or an error leaves its old content or its new, where the driver can move one."""
        if self.is_object_store and len(content) < _ONE_REQUEST_BYTES:
            self.write(name, content)
            return
        draft = name + DRAFT_SUFFIX
        self.write(draft, content)
        if self.size(draft) != len(content):
            raise OSError(f"{draft} is not as it was uploaded")
        move = getattr(self._files, "mv_file", self._files.mv)  # Where a driver has both, its mv may copy.
        try:
            self._call(move, self.path(draft), self.path(name))
        except (NotImplementedError, FileExistsError):
            self.write(name, content)
            self.remove(draft)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call(self._files.rm_file, self.path(name))

    def remove_if_empty(self, folder: str) -> None:
        if not self.listing(folder):  # pyarrow's rmdir would take the contents along.
            with contextlib.suppress(OSError):
                self._call(self._files.rmdir, self.path(folder))
