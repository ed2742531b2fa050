"""Tells a data file's format from its name, and unpacks its bytes."""

import lzma
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa

from .packed import unpacked
from .rows import BadFile

# In the order that datasets prefers them, where a folder has as many files of one as of another.
FORMATS = {
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    ".txt": "text",
}
COLUMNAR = ("Parquet", "Arrow")
CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4", ".xz": "xz"}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. End its name with .gz, once for data that was packed once",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. End its name with .zst",
    b"\xfd7zXZ": "compressed with xz. End its name with .xz",
    b"PAR1": "Parquet. End its name with .parquet",
    b"ARROW1": "Arrow. End its name with .arrow",
}
_CHUNK_BYTES = 1 << 21


def format_of(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in CODECS else path
    return FORMATS.get(inner.suffix.lower())


@dataclass
class DataFile:
    """One file of a dataset, and how to read it.

    Its readers leave here what they found on the way, and how many bytes of the disk they have passed.
    """

    path: Path
    given_encoding: str | None
    text_column: str | None = None  # The only column to read, if the user has named one.
    chosen_columns: Sequence[str] = ()  # The user has said which to keep, and so means to drop the others.
    encoding: str | None = None  # Once it is found. ASCII needs none.
    position: int = 0
    warnings: set[str] = field(default_factory=set)
    notes: set[str] = field(default_factory=set)
    format: str | None = field(init=False)
    codec: str | None = field(init=False)

    def __post_init__(self) -> None:
        self.format = format_of(self.path)
        self.codec = CODECS.get(self.path.suffix.lower())

    @property
    def watches_columns(self) -> bool:
        return not (self.text_column or self.chosen_columns)

    @property
    def reads_images(self) -> bool:
        return self.watches_columns or "images" in self.chosen_columns

    def check(self) -> None:
        if self.path.is_symlink() and not self.path.exists():
            raise BadFile(f"it is a link to {self.path.readlink()}, which isn't there. Fetch that, or remove the link.")
        if not self.format:
            raise BadFile(f"its format is unknown. Convert it to one of {', '.join(FORMATS)}, and name it so.")
        if self.codec and self.format in COLUMNAR:
            raise BadFile(f"{self.format} is read in place, and has its own compression. Unpack it.")
        if self.codec and not self.path.stat().st_size:
            raise BadFile("it has no bytes, so it was cut short. Copy it again.")
        with self.path.open("rb") as file:
            if file.read(32).startswith(b"version https://git-lfs"):
                raise BadFile("it is a Git LFS pointer, not the data. Run `git lfs pull`.")

    def chunks(self) -> Iterator[bytes]:
        """Unpacked a piece at a time, so that the limits on a row stop a small file that unpacks to a huge one."""
        with self.path.open("rb") as packed:
            for index, chunk in enumerate(self._unpacked(packed)):
                for magic, what in _NOT_TEXT.items():
                    if index == 0 and chunk.startswith(magic):
                        raise BadFile(f"it is {what}.")
                self.position = packed.tell()
                yield chunk

    def _unpacked(self, packed: IO[bytes]) -> Iterator[bytes]:
        if not self.codec:
            yield from iter(partial(packed.read, _CHUNK_BYTES), b"")
            return
        try:
            yield from unpacked(packed, self.codec, _CHUNK_BYTES)
        except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
            remedy = f"Copy it again, or take {self.path.suffix} off its name if it isn't packed"
            raise BadFile(f"it can't be unpacked as {self.codec} ({error}). {remedy}.") from None
