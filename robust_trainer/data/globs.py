"""Expands a pattern of paths, in which a name that exists stands for itself whatever characters it has."""

import glob
import os
from pathlib import Path


def has_wildcards(name: str) -> bool:
    return glob.escape(name) != name


def is_glob(name: str) -> bool:
    return has_wildcards(name) and not os.path.lexists(name)


def expand(pattern: Path) -> set[Path]:
    """The files and folders that match an absolute pattern, dead links included."""
    found = {Path(pattern.anchor)}
    for part in pattern.parts[1:]:
        found = {match for folder in found for match in _matches(folder, part)}
    return found


def _matches(folder: Path, part: str) -> list[Path]:
    if os.path.lexists(folder / part):
        return [folder / part]
    start = glob.escape(str(folder))
    names = glob.glob(os.path.join(start, part), recursive=True)
    with_plain_brackets = os.path.join(start, part.replace("[", "[[]"))
    return [Path(name) for name in names or glob.glob(with_plain_brackets)]
