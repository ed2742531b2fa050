"""Loads data files as a dataset: converts them once, caches the result by content, and reports on every load."""

import contextlib
import io
import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import xxhash
from filelock import FileLock

from ..errors import DataError
from ..formats import FORMAT_VERSION, OWN_FOLDER
from ..record.messages import logger
from ..storage.files import digest_of, replacing, write_json
from ..storage.rows import read_rows
from .cache import cache_folder, key_of
from .convert import Summary, convert_files, digests, first_shape, folders_of, rows_of
from .files import COLUMNAR, DataFile
from .globs import is_glob
from .images import IMAGE_COLUMNS, check_images_are_trained_on, with_images
from .meaning import MEDIA
from .rows import MAX_BAD_PERCENT, BadFile, BadRow, blamed_on, column_name, printable, to_json
from .shapes import VOTING_ROWS, NoRows, NoShape, NotText, convert, find_shape, named_fields
from .shards import find_files, find_splits, shards_of
from .source_names import source_names

if TYPE_CHECKING:
    import datasets

PathLike = str | os.PathLike[str]

# Tokens and media, which the trainer reads and no shape keeps.
_BEYOND_TEXT = {"input_ids", "labels", "file_name", *MEDIA}
# Given as dataset_text_field, these mean the conversation or the pair that they belong to, as they do in trl.
_PARTS_OF_A_SHAPE = ("messages", "conversations", "prompt", "completion")


def load_sft_dataset(
    path: PathLike | Sequence[PathLike], *, output_dir: PathLike | None = None, encoding: str | None = None
) -> "datasets.Dataset":
    """Read a file, or a folder or glob of shards, into a dataset that the trainer takes as it is.

    Files may be JSONL, JSON, CSV, TSV or text, packed or not, or Parquet or Arrow.
    Rows may be text, messages, prompt/completion, Alpaca or ShareGPT. A list of paths is a mixture, of any shapes,
    with a ``source`` column. Bad rows are set aside in ``output_dir/_robust/``, or without ``output_dir`` in
    ``_robust/`` beside the file. ``encoding`` is for a file whose encoding can't be detected.

    Raises ``DataError`` if the file is unreadable or ambiguous, if rows would be lost, or if over 1% are bad.
    """
    if isinstance(path, str | os.PathLike):
        return load_split(path, "train", output_dir, encoding)
    if not (isinstance(path, list | tuple) and path and all(isinstance(one, str | os.PathLike) for one in path)):
        raise DataError(f"path is {str(path)[:80]}. Give a file, a folder or a glob, or a list of those.")
    from .mixture import mix

    names = source_names([os.path.abspath(os.path.expanduser(one)) for one in path])
    sources = {name: load_split(one, "train", output_dir, encoding) for name, one in zip(names, path, strict=True)}
    logger.info(f"Mixing {', '.join(f'{len(rows):,} rows of {name}' for name, rows in sources.items())}.")
    return mix(sources)


def load_split(
    path: PathLike,
    split: str,
    output_dir: PathLike | None,
    encoding: str | None,
    text_field: str | None = None,
    chosen_columns: Sequence[str] = (),
) -> "datasets.Dataset":
    """``load_sft_dataset`` for the command, which may name a folder's split, the column of text, or those to keep."""
    source = Path(os.path.abspath(os.path.expanduser(path)))
    with blamed_on(source):
        files = _checked(find_files(source, split), encoding, chosen_columns)
        named = _with_text_column(source, files, column_name(text_field)) if text_field else None
        rows = _load(source, split, named or files, output_dir)
    return rows.rename_column("text", text_field) if named and text_field != "text" else rows


def _with_text_column(source: Path, files: list[DataFile], column: str) -> list[DataFile] | None:
    """The files, set to read only that column. None for conversations or pairs that have no such column of text."""
    named = [DataFile(file.path, file.given_encoding, column) for file in files]
    shape = first_shape(files)
    if shape is None or shape.name == "text":
        return named
    if column in _PARTS_OF_A_SHAPE and column in shape.reads:
        return None
    if first_shape(named) is None:
        logger.warning(
            f"{source} has no column {column!r}, so it is read as {shape}. Mend or unset dataset_text_field."
        )
        return None
    return named


def load_folder(
    path: str, split: str, output_dir: str, encoding: str | None, **options: object
) -> "datasets.Dataset | None":
    """Loads one split of a folder with the loader's checks.

    Returns None if the folder lacks the split, or holds more than the shapes can: then it is for the datasets
    library.
    """
    source = Path(os.path.abspath(path))
    with blamed_on(source):
        files = _checked(check_folder(path, split, **options), encoding)
        return _load(source, split, files, output_dir) if _fit_a_shape(files) else None


def check_folder(path: str, split: str, **options: object) -> list[Path]:
    """Raises ``DataError`` if a folder's split lacks a shard. Returns its files, or none if they can't be told."""
    source = Path(os.path.abspath(path))
    if (source / f"{source.name}.py").is_file():  # A loading script.
        return []
    with blamed_on(source):
        try:
            splits = find_splits(source, **options)
        except BadFile:
            return []
        files = shards_of(source, splits, split, **options) if split in splits else []
    for file in files:
        if not file.exists():
            raise DataError(f"{file} is not there, or is a link to nothing. Fetch it, or remove the link.")
    return files


def _fit_a_shape(files: list[DataFile]) -> bool:
    for file in files:
        with blamed_on(file.path), contextlib.suppress(NoRows):
            try:
                shape = find_shape(rows_of(file), [])
                # The datasets library decodes the images of a table, but would leave paths as text.
                takes_images = shape.chat and file.format not in COLUMNAR
                beyond = _BEYOND_TEXT.difference(IMAGE_COLUMNS if takes_images else ())
                for row in islice(rows_of(file), VOTING_ROWS):
                    try:
                        if beyond.intersection(fields := named_fields(row)):
                            return False
                        example = convert(fields, shape)
                        if takes_images:
                            with_images(example, fields, shape, file.path.parent)
                    except BadRow as problem:
                        if isinstance(problem, NotText):
                            return False
            except NoShape:
                return False
            return True
    return False


def _checked(paths: list[Path], encoding: str | None, chosen_columns: Sequence[str] = ()) -> list[DataFile]:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except LookupError:
        raise BadFile(f"encoding={encoding!r} is unknown. Use one of Python's names, such as 'cp1252'.") from None
    files = [DataFile(path, encoding, chosen_columns=chosen_columns) for path in paths]
    for file in files:
        with blamed_on(file.path):
            file.check()
    return files


def _load(source: Path, split: str, files: list[DataFile], output_dir: PathLike | None) -> "datasets.Dataset":
    from .storage import open_rows

    if not files:
        raise BadFile("it has no rows. Export it again.")
    entry, summary = _converted(files)
    if summary.image_folders not in ([], folders_of(files)):  # A copy of the file, whose paths lead elsewhere.
        entry, summary = _converted(files, xxhash.xxh32_hexdigest(json.dumps(folders_of(files)).encode()))
    if summary.image_folders:
        check_images_are_trained_on()
    beside = next(folder for folder in source.parents if not is_glob(str(folder))) if source.name else source
    # The digest keeps a/train.csv and b/train.csv apart, and the splits of one folder.
    digest = xxhash.xxh32_hexdigest(os.fsencode(source / split if source.is_dir() else source))
    name = re.sub(r"[*?]", "_", f"rejected_{source.name[:40]}_{digest}.jsonl")
    folders = (beside if output_dir is None else Path(output_dir).expanduser(), entry.parent)
    _report(source, files, [folder / OWN_FOLDER / name for folder in folders], entry, summary)
    rows = open_rows(entry / "rows.arrow", summary.unused, summary.as_json, summary.digests[0][:16])
    return _as_its_run_began(rows, output_dir) if summary.as_json and output_dir is not None else rows


def _as_its_run_began(rows: "datasets.Dataset", output_dir: PathLike) -> "datasets.Dataset":
    """The trainer would see to that too, but only after a script has shuffled or split the rows."""
    from ..compat.older_runs import began_before_0_3
    from ..compat.split_answers import has_loaders_weights, split_by_answer

    run = SimpleNamespace(output_dir=Path(output_dir).expanduser(), resume_from_checkpoint=None)
    return split_by_answer(rows) if has_loaders_weights(rows) and began_before_0_3(run) else rows


def _converted(files: list[DataFile], suffix: str = "") -> tuple[Path, Summary]:
    """The files' entry in the cache, which is made if it isn't there."""
    key = _cache_key(files)
    entry = cache_folder() / f"{key}{suffix}"
    with FileLock(f"{entry}.lock"):  # One rank converts; the others wait and reuse its work.
        if not (summary := _cached(entry)):
            summary = convert_files(files, entry)
            if _cache_key(files) != key:
                raise BadFile("it changed while it was being read. Load it again once it is complete.")
            write_json(entry / "summary.json", asdict(summary))
    return entry, summary


def _cache_key(files: list[DataFile]) -> str:
    """A digest of the files and of how they are read."""
    contents = [(digest_of(file.path), file.format, file.codec) for file in files]
    settings = [(file.given_encoding, file.text_column, file.watches_columns, file.reads_images) for file in files]
    return key_of([contents, settings])


def _cached(entry: Path) -> Summary | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary = Summary(**json.loads((entry / "summary.json").read_bytes()))
        if summary.digests == digests(entry):
            return summary
    return None


def _report(source: Path, files: list[DataFile], places: list[Path], entry: Path, summary: Summary) -> None:
    good = summary.good
    bad = summary.bad
    for file, warnings in zip(files, summary.warnings, strict=True):
        for warning in warnings:
            logger.warning(f"{file.path}: {warning}")
    if bad:
        first = next(read_rows(entry / "rejected.jsonl"))
        found = f"{bad:,} of {good + bad:,} rows are bad ({bad / (good + bad):.2%})"
        shard = files[first["shard"]].path
        where = f"line {first['line']}" if shard == source else f"line {first['line']} of {shard}"
        details = f"The first is on {where}: {first['reason']}. All are in {_set_aside(files, entry, places)}"
        if bad * 100 > (good + bad) * MAX_BAD_PERCENT:
            raise DataError(f"{source}: {found}, over the limit of {MAX_BAD_PERCENT}%. {details}; mend or remove them.")
        logger.warning(f"{source}: {found} and were set aside. {details}; mend them to train on them.")
    else:
        for place in places:
            with contextlib.suppress(OSError):
                place.unlink()  # The file has been mended since.
    shards = f" of {len(files):,} files" if len(files) > 1 else ""
    logger.info(" ".join([f"{source}: read {good:,} rows{shards} as {summary.shape}.", *summary.notes]))


def _set_aside(files: list[DataFile], entry: Path, places: list[Path]) -> Path:
    """Writes the bad rows to the first place that takes them."""
    place, *others = places
    try:
        with replacing(place) as draft, draft.open("w", encoding="utf-8") as file:
            for row in read_rows(entry / "rejected.jsonl"):
                shard = printable(str(files[row.pop("shard")].path))
                file.write(to_json({"format_version": FORMAT_VERSION, "file": shard, **row}) + "\n")
    except OSError:
        if not others:
            raise
        return _set_aside(files, entry, others)
    return place
