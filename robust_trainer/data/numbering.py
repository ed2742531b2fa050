"""Finds the shard that is missing from a numbered set."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from ..record.messages import logger
from .globs import has_wildcards
from .rows import BadFile

_NUMBER = re.compile(r"(?<!\d)(\d{1,6})(?:[-_. ]?of[-_. ]?(\d{1,6}))?(?![^\W_])", re.IGNORECASE)
_SHARD_WORD = re.compile(r"(part|shard|chunk|split|batch|train|data)[-_. =]?$", re.IGNORECASE)
_YEAR = r"(19|20)\d\d"
_IN_A_DATE = re.compile(rf"(?<!\d){_YEAR}([-_./]\d\d?)?[-_./]$")


@dataclass
class _Series:
    """The files whose paths are the same up to a number."""

    before: str
    total: int | None  # As in 00001-of-00003.
    matches: dict[int, re.Match[str]] = field(default_factory=dict)

    def expected(self) -> range:
        first = min(self.matches)
        last = max(self.matches)
        if self.total:
            return range(1, self.total + 1) if first and last == self.total else range(self.total)
        is_dense = 2 * len(self.matches) > last - first + 1
        is_padded = self.matches[first][1].startswith("00")
        is_dated = _IN_A_DATE.search(self.before) or re.fullmatch(rf"{_YEAR}(\d\d)?", str(first))
        if is_dated or len(self.matches) == 1 or not (is_dense or is_padded):
            return range(0)
        return range(min(first, 1) if self.is_of_shards() and is_padded else first, last)

    def is_of_shards(self) -> bool:
        """Whether a gap means loss. Documents may have been weeded out, and Spark writes no empty part."""
        is_by_spark = os.path.exists(os.path.join(os.path.dirname(self.before), "_SUCCESS"))
        return bool(self.total or (_SHARD_WORD.search(self.before) and not is_by_spark))

    def missing(self, pattern: Path) -> Iterator[Path]:
        """The absent files, but for those that the pattern leaves out."""
        sibling = self.matches[min(self.matches)]
        after = sibling.string[sibling.end(1) :]
        for number in self.expected():
            if number not in self.matches:
                path = Path(f"{self.before}{number:0{len(sibling[1])}}{after}")
                if not os.path.lexists(path) and not _leaves_out(pattern, path, Path(sibling.string)):
                    yield path


def check_numbering(files: list[Path], pattern: Path) -> None:
    """``pattern`` is the glob or the folder that gave the files."""
    for series in _series_in(files):
        if absent := next(series.missing(pattern), None):
            if series.is_of_shards():
                raise BadFile(
                    f"the shard {absent} is missing. Copy it; or to do without it, name the others by a glob that "
                    "can't match it, such as part-[02].jsonl."
                )
            logger.warning(f"{pattern}: the files' numbers have a gap, at {absent}. Check that none is missing.")
            return


def _series_in(files: Iterable[Path]) -> list[_Series]:
    """The series in the files' names, and in the folders that they don't all share. Those of shards come first."""
    names = list(map(str, files))
    start = len(os.path.commonpath(map(os.path.dirname, names))) if names else 0
    found: dict[tuple[str, int | None], dict[int, re.Match[str]]] = defaultdict(dict)
    for name in names:
        for match in _NUMBER.finditer(name, start):
            total = int(match[2]) if match[2] else None
            found[name[: match.start()], total][int(match[1])] = match
    series = [_Series(before, total, matches) for (before, total), matches in found.items()]
    return sorted(series, key=lambda one: not one.is_of_shards())


def _leaves_out(pattern: Path, absent: Path, sibling: Path) -> bool:
    return any(
        fnmatch(present, part) and not fnmatch(missing, part)
        for part in filter(has_wildcards, pattern.parts)
        for present, missing in zip(sibling.parts, absent.parts, strict=True)
    )
