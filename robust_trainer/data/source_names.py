"""Gives each source of a mixture a short name that no other has, and that trackers take in a metric's name."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from .files import CODECS, FORMATS

_MOST_CHARACTERS = 40


def source_names(paths: Sequence[str], details: Sequence[Sequence[str]] | None = None) -> list[str]:
    """Each is the file's name without its endings. Equal names get their ``details``, their folders, or a number."""
    candidates = [_candidates(path, details[place] if details else ()) for place, path in enumerate(paths)]
    names = [shortest for shortest, *_ in candidates]
    for depth in range(1, max(map(len, candidates))):
        for name, count in Counter(names).items():
            rivals = [place for place, other in enumerate(names) if other == name]
            longer = {place: candidates[place][min(depth, len(candidates[place]) - 1)] for place in rivals}
            if count > 1 and len(set(longer.values())) > 1:
                names = [longer.get(place, other) for place, other in enumerate(names)]
    return _numbered(names)


def _candidates(path: str, details: Sequence[str]) -> list[str]:
    """The names that a source may have, from the shortest."""
    *folders, last = [_word(part) for part in _without_endings(PurePath(path)).parts if _word(part)] or ["data"]
    detailed = "-".join([last, *filter(None, map(_word, details))])
    return [last, detailed, *(f"{folder}-{last}" for folder in reversed(folders))]


def _without_endings(path: PurePath) -> PurePath:
    for endings in (CODECS, FORMATS):
        if path.suffix.lower() in endings:
            path = path.with_suffix("")
    return path


def _word(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text)[:_MOST_CHARACTERS].strip("-_.")


def _numbered(names: list[str]) -> list[str]:
    unique: list[str] = []
    for name in names:
        numbered = (f"{name}-{number}" for number in range(2, 2 * len(names) + 2))
        free = (other for other in numbered if other not in unique and other not in names)
        unique.append(next(free) if name in unique else name)
    return unique
