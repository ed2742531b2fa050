"""Judges the unread files beside a dataset's shards: metadata, copies, or rows that would be lost."""

import contextlib
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from ..record.messages import logger
from .convert import first_shape, rows_of
from .files import CODECS, FORMATS, DataFile, format_of
from .rows import BadFile
from .shapes import VOTING_ROWS

_ENDINGS_OF_DATA = {*FORMATS, *CODECS, ".zip", ".tar", ".7z", ".xlsx", ".xls"}
_COMPARED_COPIES = 3


def check_unread(source: Path, read: list[Path], unread: list[Path], of_the_split: Iterable[Path] = ()) -> None:
    """``of_the_split`` are the unread files that belong with those read, whatever their names."""
    by_stem = {_stem(path): path for path in read}
    families = set(map(_family, read))
    claimed = set(of_the_split)
    copies = [path for path in unread if format_of(path) and _stem(path) in by_stem]
    is_copy = all(_count(path) == _count(by_stem[_stem(path)]) for path in copies[:_COMPARED_COPIES])
    others = [path for path in unread if _stem(path) not in by_stem]
    shape = first_shape([DataFile(path, None) for path in read]) if unread else None
    doubtful = []
    for path in others + ([] if is_copy else copies):
        is_kin = _family(path) in families
        if not format_of(path) or not path.exists():
            if is_kin and _ENDINGS_OF_DATA.intersection(map(str.lower, path.suffixes)):
                raise BadFile(f"{path} is named like a shard, and can't be read. Fetch, unpack or remove it.")
            continue
        if format_of(path) == "text" != format_of(read[0]) and not is_kin:  # Any note has the shape of text.
            continue
        own_shape = first_shape([DataFile(path, None)])
        if own_shape and shape and own_shape.name == shape.name and (is_kin or path in claimed):
            raise BadFile(
                f"{path} has rows like those of {read[0].name}, and would be left out for its name or its format. "
                "Name the files to read by a glob, which may match several formats."
            )
        if own_shape or is_kin:
            doubtful.append(path)
    if doubtful:
        logger.warning(
            f"{source}: {len(doubtful):,} files are not read, such as {doubtful[0].name}: they belong to no "
            "split, or have another format than the rest. To read them, name the files by a glob."
        )


def _stem(path: Path) -> str:
    """The name without its endings, and without the number of an only shard."""
    return re.sub(r"-0+-of-0*1\b|(\.[a-z][a-z0-9]*)+$", "", path.name.lower())


def _family(path: Path) -> str:
    """The word that the name starts with."""
    return re.split(r"[\W\d_]", path.name.lower())[0]


def _count(path: Path) -> int | None:
    """The number of rows, as far as it is cheap to count them."""
    with contextlib.suppress(BadFile, UnicodeError, OSError):
        return sum(1 for _ in islice(rows_of(DataFile(path, None)), 10 * VOTING_ROWS))
    return None
