"""Finds the files that a folder or a glob stands for, and puts them in order."""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ..formats import OWN_FOLDER
from ..record.messages import logger
from .files import FORMATS, format_of
from .rows import BadFile

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|requirements)\.txt|(config|state|dataset_(infos?|dict))\.json", re.IGNORECASE
)


def is_glob(name: str) -> bool:
    return glob.escape(name) != name and not os.path.exists(name)


def is_data_file(name: str) -> bool:
    """Whether ``name`` means local files, present or not, rather than a folder or a dataset on the hub."""
    name = os.path.expanduser(name)
    if "://" in name or os.path.isdir(name):
        return False
    return bool(format_of(Path(name))) or os.path.isfile(name) or is_glob(name)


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
        return splits.get(split) or next(iter(splits.values()))
    if is_glob(str(source)):
        if files := _data_files(glob.glob(str(source), recursive=True)):
            return files
        raise BadFile(f"no data file matches. Check the pattern, and that the names end with {', '.join(FORMATS)}.")
    if not source.is_file():
        raise BadFile("there is no such file.")
    return [source]


def find_splits(folder: Path, **options: object) -> dict[str, list[Path]]:
    """As the datasets library divides the folder. ``options`` are those of its ``load_dataset``."""
    import datasets

    card = folder / "README.md"
    try:
        if (index := folder / "dataset_dict.json").is_file():
            return {name: find_splits(folder / name)["train"] for name in json.loads(index.read_bytes())["splits"]}
        if (index := folder / "state.json").is_file():
            return {"train": [folder / file["filename"] for file in json.loads(index.read_bytes())["_data_files"]]}
        if any(options.values()) or (card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes())):
            named = datasets.load_dataset_builder(str(folder), **options).config.data_files or {}
            return {str(name): files for name, paths in named.items() if (files := _data_files(paths))}
        if not (present := _data_files(glob.glob(f"{glob.escape(str(folder))}/**", recursive=True))):
            return {}
        patterns = datasets.data_files.get_data_patterns(str(folder))
        named = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder))
    except Exception as error:  # Each builder has errors of its own.
        raise BadFile(f"the folder's splits can't be found ({error!r}). Name its files by a glob.") from None
    splits = {str(name): _of_one_format(files) for name, paths in named.items() if (files := _data_files(paths))}
    taken = {path.resolve() for files in splits.values() for path in files}
    is_text = any(format_of(path) == "text" for path in taken)
    if left := [path for path in present if path.resolve() not in taken and (is_text or format_of(path) != "text")]:
        logger.warning(
            f"{folder}: {len(left):,} files are not read, such as {left[0].relative_to(folder)}: they belong to no "
            "split, or have another format than the rest. To read them, name the files by a glob."
        )
    return splits


def _data_files(names: Iterable[str]) -> list[Path]:
    """In natural order: part-2 comes before part-10."""
    files = [
        path
        for path in map(Path, names)
        if format_of(path) and path.is_file() and path.parent.name != OWN_FOLDER and not _NOT_DATA.fullmatch(path.name)
    ]
    return sorted(files, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(40), str(path)), path))


def _of_one_format(files: list[Path]) -> list[Path]:
    counts = Counter(map(format_of, files))
    commonest = max(FORMATS.values(), key=counts.__getitem__)
    return [path for path in files if format_of(path) == commonest]
