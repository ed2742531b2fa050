"""Short digests of single rows, which tell another row from the same one that was cut or closed in another way."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import xxhash

_SLACK = 3  # Tokens by which two stacks may differ in how they end one text.
_ENDING = 16  # Tokens.


class RowDigest(NamedTuple):
    """What is kept of one row. ``beginnings`` has a digest for each of ``_prefix_lengths``."""

    length: int
    masks: str
    ending: str
    beginnings: dict[int, str]

    @classmethod
    def parse(cls, text: str) -> "RowDigest":
        length, masks, ending, *beginnings = text.split()
        return cls(int(length), masks, ending, dict(zip(_prefix_lengths(int(length)), beginnings, strict=True)))


def _short(values: object) -> str:
    """Four digits tell rows apart well enough for a count, and are too few to work the text out from."""
    return xxhash.xxh3_64_hexdigest(str(values).encode())[:4]


def _prefix_lengths(length: int) -> list[int]:
    """The powers of two, and the last few lengths short of the whole."""
    powers = {1 << power for power in range(length.bit_length())}
    return sorted(powers | set(range(max(length - 1 - _SLACK, 1), length)))


def describe(tokens: Sequence[object], masks: object, markers: Collection[int]) -> str:
    """One row's digests, as a manifest holds them. ``markers``, such as BOS and EOS, don't count at its ends."""
    is_content = [not (isinstance(token, int) and token in markers) for token in tokens]
    places = [place for place, counts in enumerate(is_content) if counts]
    content = tokens[places[0] : places[-1] + 1] if places else []
    beginnings = [_short(content[:length]) for length in _prefix_lengths(len(content))]
    return " ".join([str(len(content)), f"{len(tokens)}:{_short(masks)}", _short(content[-_ENDING:]), *beginnings])


def count_others(was: Sequence[str], now: Sequence[str], compares_masks: bool) -> int:
    """How many rows of a sample are others than those that stood in their places."""
    old_rows = [RowDigest.parse(text) for text in was]
    new_rows = [RowDigest.parse(text) for text in now]
    # Only a row that is as long as any in its sample can have been cut.
    limit = min(max(row.length for row in rows) for rows in (old_rows, new_rows))
    pairs = zip(old_rows, new_rows, strict=True)
    return sum(not _is_same(old, new, limit) or (compares_masks and _masks_differ(old, new)) for old, new in pairs)


def _is_same(old: RowDigest, new: RowDigest, limit: int) -> bool:
    shorter = min(old.length, new.length)
    may_be_cut = shorter >= limit - _SLACK
    if abs(old.length - new.length) > _SLACK and not may_be_cut:
        return False
    if old.ending == new.ending:  # It was cut at the front, or its template begins with today's date.
        return True
    shared = [length for length in old.beginnings.keys() & new.beginnings.keys() if length < max(shorter, 2)]
    return bool(shared) and old.beginnings[max(shared)] == new.beginnings[max(shared)]


def _masks_differ(old: RowDigest, new: RowDigest) -> bool:
    """Masks can be compared only if they are equally long."""
    return old.masks.partition(":")[0] == new.masks.partition(":")[0] and old.masks != new.masks
