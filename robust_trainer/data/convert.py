"""Converts the files of one dataset, which must have one shape, into a cache entry."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from tqdm.auto import tqdm

from ..storage.files import digest_of, replacing
from .arrow_files import read_columnar
from .files import COLUMNAR, DataFile
from .images import IMAGE_COLUMNS
from .json_files import read_json
from .lines import read_text
from .meaning import ColumnWatch
from .rows import BadFile, Block, Row, blamed_on
from .shapes import NoRows, Shape, find_shape
from .sift import Sieve
from .tables import opens_with_a_header, read_table

_QUIET_SECONDS = 2
_GLANCE_ROWS = 10


@dataclass
class Summary:
    """The counts, warnings and digests of one conversion.

    It is cached with the rows, so that every load can report it.
    """

    shape: str
    as_json: bool
    good: int
    bad: int
    warnings: list[list[str]]  # For each file.
    notes: list[str]
    unused: list[str]
    digests: list[str]
    image_folders: list[str]  # Where the paths of images start. Empty if there is no image.


def folders_of(files: list[DataFile]) -> list[str]:
    return [str(file.path.parent) for file in files]


def digests(entry: Path) -> list[str]:
    return [digest_of(entry / name) for name in ("rows.arrow", "rejected.jsonl")]


def convert_files(files: list[DataFile], entry: Path) -> Summary:
    from .storage import NeedsJson

    shape, warnings = _common_shape(files)
    entry.mkdir(exist_ok=True)
    as_json = False
    while True:
        fresh = [
            replace(file, position=0, warnings={*file.warnings, *file_warnings})
            for file, file_warnings in zip(files, warnings, strict=True)
        ]
        try:
            return _write(fresh, entry, shape, as_json)
        except NeedsJson:
            as_json = True


def rows_of(file: DataFile) -> Iterator[Row]:
    for item in _read(file):
        if isinstance(item, Block):
            yield from item.rows()
        else:
            yield item


def first_shape(files: list[DataFile]) -> Shape | None:
    """The shape of the first file that has rows, or None. Faults are left for the conversion to report."""
    for file in files:
        try:
            return find_shape(rows_of(replace(file, warnings=set(), notes=set())), [], file.text_column)
        except NoRows:
            continue
        except (BadFile, UnicodeError, OSError, MemoryError):
            break
    return None


def _read(file: DataFile) -> Iterator[Row | Block]:
    if file.format in COLUMNAR:
        return read_columnar(file)
    if file.format == "JSON":
        return read_json(file)
    return read_table(file) if file.format == "CSV" or opens_with_a_header(file) else read_text(file)


def _common_shape(files: list[DataFile]) -> tuple[Shape, list[list[str]]]:
    """Returns the shape that all the files must have, and the warnings of each."""
    first: tuple[Shape, Path] | None = None
    warnings: list[list[str]] = [[] for _ in files]
    for file, file_warnings in zip(files, warnings, strict=True):
        with contextlib.suppress(BadFile, UnicodeError):  # A full vote in each of many small shards would be slow.
            if first and find_shape(islice(rows_of(file), _GLANCE_ROWS), [], file.text_column) == first[0]:
                continue
        with blamed_on(file.path):
            try:
                shape = find_shape(rows_of(file), file_warnings, file.text_column)
            except BadFile as problem:
                if isinstance(problem, NoRows) and (first or file is not files[-1]):
                    file.notes.add("Files without rows were skipped.")
                    continue
                reason = str(problem)
                if file.encoding not in (None, "utf-8"):
                    reason += f" It was read as {file.encoding}; if that is wrong, pass encoding=."
                raise BadFile(reason, problem.line) from None
            first = first or (shape, file.path)
            if shape != first[0]:
                raise BadFile(
                    f"its shape is {shape}, and that of {first[1]} is {first[0]}. Give all shards one shape, or load "
                    "them apart."
                )
    assert first
    return first[0], warnings


def _write(files: list[DataFile], entry: Path, shape: Shape, as_json: bool) -> Summary:
    import datasets

    from .storage import writing_rows

    sizes = [file.path.stat().st_size for file in files]
    hidden = not datasets.is_progress_bar_enabled()
    with (
        replacing(entry / "rows.arrow") as arrow,
        writing_rows(arrow, shape, as_json) as writer,
        (entry / "rejected.jsonl").open("w", encoding="utf-8") as rejected,
        tqdm(
            desc="Reading data", total=sum(sizes), unit="B", unit_scale=True, delay=_QUIET_SECONDS, disable=hidden
        ) as bar,
    ):
        watch = ColumnWatch(shape) if files[0].watches_columns else None
        sieve = Sieve(shape, writer, rejected, watch)
        done = 0
        for shard, (file, size) in enumerate(zip(files, sizes, strict=True)):
            with blamed_on(file.path), contextlib.suppress(NoRows):
                for item in _read(file):
                    sieve.take(item, file, shard)
                    if (passed := done + min(file.position, size)) > bar.n:
                        bar.update(passed - bar.n)
            done += size
        bar.update(done - bar.n)
        if watch:
            watch.finish()
    notes = {note for file in files for note in file.notes}
    has_images = as_json and "images" not in writer.unused
    if ignored := sieve.ignored.difference(IMAGE_COLUMNS if has_images else ()):
        notes.add(f"Columns not used: {', '.join(map(repr, sorted(ignored)))}.")
    warnings = [sorted(file.warnings) for file in files]
    return Summary(
        shape=shape.name,
        as_json=as_json,
        good=sieve.good,
        bad=sieve.bad,
        warnings=warnings,
        notes=sorted(notes),
        unused=sorted(writer.unused),
        digests=digests(entry),
        image_folders=folders_of(files) if has_images else [],
    )
