"""Reads and writes a folder behind an fsspec URL. Credentials are the driver's business."""

import contextlib
import importlib.util
import posixpath
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper

from ..errors import ConfigError

_WITHOUT_FOLDERS = ("s3", "s3a", "gs", "gcs", "abfs", "az")  # Making one there may make a bucket.
_TIMEOUTS = {"connect_timeout": 5.0, "request_timeout": 30.0}


def _arrow_s3(url: str) -> tuple[Any, str]:
    """pyarrow comes with ``datasets``, while s3fs would have to match the installed fsspec."""
    from pyarrow.fs import FileSystem, S3FileSystem

    found, root = FileSystem.from_uri(url)  # Only this reads the endpoint's variable, and finds the bucket's region.
    options = found.__reduce__()[1][0]
    # Writing in the background would queue up as much of a file as the network lags behind the disk.
    return ArrowFSWrapper(S3FileSystem(**{**options, **_TIMEOUTS, "background_writes": False})), root


class Remote:
    """The files of a folder behind a URL.

    Names are relative to the URL. A missing one raises ``FileNotFoundError``, and other errors are the driver's.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        scheme = url.partition("://")[0]
        self._has_folders = scheme not in _WITHOUT_FOLDERS
        try:
            if scheme == "s3" and ("?" in url or importlib.util.find_spec("s3fs") is None):
                self._files, self._root = _arrow_s3(url)
            else:
                self._files, self._root = fsspec.core.url_to_fs(
                    unquote(url) if scheme == "file" else url, use_listings_cache=False, skip_instance_cache=True
                )
        except ImportError as error:
            raise ConfigError(f"The driver for {scheme}:// is not installed ({error}).") from None
        except ValueError as error:
            raise ConfigError(f"{url} is no URL of a folder ({error}). Give one like s3://bucket/run.") from None
        self._root = self._root.rstrip("/")
        if not self._root:
            raise ConfigError(f"{url} names no folder. Give a URL like s3://bucket/run.")

    def path(self, name: str) -> str:
        return posixpath.join(self._root, name).rstrip("/")

    def listing(self, folder: str) -> list[str]:
        try:
            return sorted(
                posixpath.basename(entry.rstrip("/")) for entry in self._files.ls(self.path(folder), detail=False)
            )
        except FileNotFoundError:
            return []

    def size(self, name: str) -> int:
        return self._files.size(self.path(name))

    def reading(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self._files.open(self.path(name), "rb")

    def read(self, name: str, limit: int = -1) -> bytes | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.reading(name) as file:
            return file.read(limit) if limit > 0 else file.read()
        return None

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        if self._has_folders:
            self._files.makedirs(posixpath.dirname(self.path(name)), exist_ok=True)
        with self._files.open(self.path(name), "wb") as file:
            yield file

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self.path(name))

    def remove_if_empty(self, folder: str) -> None:
        if not self.listing(folder):  # pyarrow's rmdir would take the contents along.
            with contextlib.suppress(OSError):
                self._files.rmdir(self.path(folder))
