"""Finds the files that a folder or a glob stands for, and puts them in order."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..formats import OWN_FOLDER
from ..record.messages import logger
from .convert import first_shape
from .files import FORMATS, DataFile, format_of
from .globs import expand, has_wildcards, is_glob
from .numbering import check_numbering
from .rows import BadFile
from .unread import check_unread

_NOTES = re.compile(r"(readme|licen[cs]e|notice|requirements)\.txt", re.IGNORECASE)
_INDEXES = re.compile(r"(config|state|dataset_(infos?|dict))\.json", re.IGNORECASE)
_CARD = "README.md"


def is_data_file(name: str) -> bool:
    """Whether ``name`` means local files, present or not, rather than a folder or a dataset on the hub."""
    name = os.path.expanduser(name)
    if "://" in name or os.path.isdir(name):
        return False
    return bool(format_of(Path(name))) or os.path.isfile(name) or is_glob(name)


def is_saved_dataset(folder: Path) -> bool:
    """Whether ``save_to_disk`` wrote this folder."""
    return _listed(folder / "dataset_dict.json", "splits") is not None or _saved_files(folder) is not None


def find_files(source: Path, split: str) -> list[Path]:
    """``split`` is the one to take from a folder that has several."""
    if source.is_dir():
        splits = find_splits(source)
        if not splits:
            raise BadFile(f"the folder has no data files. End their names with one of {', '.join(FORMATS)}.")
        if len(splits) > 1 and split not in splits:
            raise BadFile(f"the folder has no split {split!r}, only {', '.join(splits)}. Name one's files by a glob.")
        if len(splits) > 1:
            logger.info(f"{source}: of the splits {', '.join(splits)}, {split} is read.")
        return shards_of(source, splits, split)
    if is_glob(str(source)):
        return _matching(source)
    if not source.is_file():
        raise BadFile("there is no such file.")
    return [source]


def _matching(pattern: Path) -> list[Path]:
    matches = _in_order(expand(pattern))
    if not (files := _data_files(matches)):
        raise BadFile(f"no data file matches. Check the pattern, and that the names end with {', '.join(FORMATS)}.")
    if skipped := [path.name for path in matches if _NOTES.fullmatch(path.name)]:
        logger.info(f"{pattern}: {', '.join(skipped)} is not taken for data.")
    check_numbering(files, pattern)
    check_unread(pattern, files, [path for path in matches if not format_of(path)])
    return files


def shards_of(folder: Path, splits: dict[str, list[Path]], split: str, **options: object) -> list[Path]:
    """The files of this split, or else of the only one. It raises if some of its rows would be left behind."""
    files = splits.get(split) or next(iter(splits.values()))
    if is_saved_dataset(folder) or options.get("data_files"):
        return files
    if _is_declared(folder, options):
        check_numbering(files, folder)
        return files
    shards = _of_one_format(files)
    check_numbering(shards, folder)
    placed = {path.resolve() for paths in splits.values() for path in paths}
    present = _in_order(expand(folder / "**"))
    is_data = set(_data_files(present))
    loose = [path for path in present if path.resolve() not in placed and (path in is_data or not format_of(path))]
    other_formats = _in_order(set(files) - set(shards))
    # Where a stray word in one name makes the only split, the other files are as likely to be meant.
    claimed = other_formats if split in splits else other_formats + loose
    check_unread(folder, shards, other_formats + loose, claimed)
    return shards


def find_splits(folder: Path, **options: object) -> dict[str, list[Path]]:
    """As the datasets library divides the folder. ``options`` are those of its ``load_dataset``."""
    if (names := _listed(folder / "dataset_dict.json", "splits")) is not None:
        return {name: _saved_files(folder / name) or [folder / name / "state.json"] for name in names}
    if (files := _saved_files(folder)) is not None:
        return {"train": files}
    present = _in_order(expand(folder / "**"))
    if not (_data_files(present) or _is_declared(folder, options)):
        return {}
    try:
        is_plain = not has_wildcards(str(folder)) and all(path.exists() for path in present)
        named = _divide(folder, options) if is_plain else _divide_a_likeness(folder, present, options)
    except Exception as error:  # Each builder has errors of its own.
        raise BadFile(f"the folder's splits can't be found ({error!r}). Name its files by a glob.") from None
    return {name: files for name, paths in named.items() if (files := _data_files(_in_order(paths)))}


def _is_declared(folder: Path, options: dict[str, object]) -> bool:
    """Whether the user or the dataset's card names the files."""
    card = folder / _CARD
    return any(options.values()) or (card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes())))


def _divide(folder: Path, options: dict[str, object]) -> dict[str, list[Path]]:
    import datasets

    if _is_declared(folder, options):
        named = datasets.load_dataset_builder(str(folder), **options).config.data_files or {}
        return {str(name): list(map(Path, paths)) for name, paths in named.items()}
    splits: dict[str, list[Path]] = {}
    for name, patterns in datasets.data_files.get_data_patterns(str(folder)).items():
        splits[str(name)] = []
        for pattern in patterns:
            with contextlib.suppress(FileNotFoundError):
                splits[str(name)] += map(Path, datasets.data_files.resolve_pattern(pattern, str(folder)))
    return splits


def _divide_a_likeness(folder: Path, present: list[Path], options: dict[str, object]) -> dict[str, list[Path]]:
    """Divides empty files of the same names. The library takes a folder's name for a pattern, and skips dead links."""
    with tempfile.TemporaryDirectory() as temporary:
        likeness = Path(temporary).resolve()
        for path in present:
            copy = likeness / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.touch()
        if (folder / _CARD).is_file():
            shutil.copyfile(folder / _CARD, likeness / _CARD)
        splits = _divide(likeness, options)
    return {name: [folder / path.relative_to(likeness) for path in paths] for name, paths in splits.items()}


def _listed(index: Path, key: str) -> list[Any] | None:
    """A list in one of ``save_to_disk``'s index files. None if there is no such index: rows may have its name."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), index.open("rb") as file:
        return list(json.loads(file.read(1 << 24))[key])
    return None


def _saved_files(folder: Path) -> list[Path] | None:
    files = _listed(folder / "state.json", "_data_files")
    return None if files is None else [folder / file["filename"] for file in files]


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """The files and dead links, in natural order: part-2 comes before part-10."""
    files = [path for path in set(paths) if not path.is_dir() and path.parent.name != OWN_FOLDER]
    return sorted(files, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(40), str(path)), path))


def _data_files(paths: list[Path]) -> list[Path]:
    return [path for path in paths if format_of(path) and not _NOTES.fullmatch(path.name) and not _is_index(path)]


def _is_index(path: Path) -> bool:
    return bool(_INDEXES.fullmatch(path.name)) and first_shape([DataFile(path, None)]) is None


def _of_one_format(files: list[Path]) -> list[Path]:
    counts = Counter(map(format_of, files))
    commonest = max(FORMATS.values(), key=counts.__getitem__)
    return [path for path in files if format_of(path) == commonest]
