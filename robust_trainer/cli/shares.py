"""Works out how often a mixture trains on each row of its sources, from their ``fraction`` and ``repeat``."""

import math

import numpy

from ..errors import ConfigError


def _number(written: object) -> float:
    try:
        return float(str(written))
    except ValueError:
        return math.nan


def repeat_of(entry: dict) -> float:
    written = entry.get("repeat")
    repeat = 1.0 if written is None else _number(written)
    if not 1 <= repeat < math.inf:
        raise ConfigError(
            f"repeat={written} of {entry['path']} is not valid. Give 1 or more; fraction takes fewer rows."
        )
    return repeat


def sizes_of(entries: list[dict], lengths: list[int]) -> list[int]:
    """How many rows each source gives: with fractions, the largest mixture that uses no row more than it may."""
    available = [round(length * repeat_of(entry)) for entry, length in zip(entries, lengths, strict=True)]
    given = [entry.get("fraction") for entry in entries]
    if all(share is None for share in given):
        return available
    shares = [share for share in map(_number, given) if 0 <= share < math.inf]
    if len(shares) < len(given) or not any(shares):
        raise ConfigError("fraction needs a number on every entry of datasets.")
    total = min(rows / share for rows, share in zip(available, shares, strict=True) if share)
    return [round(total * share) for share in shares]


def copies_of(length: int, size: int, seed: tuple[int, int] | None) -> numpy.ndarray:
    """For each row, how often it is among ``size`` rows. Those that get one more are a sample, or else the first."""
    rounds, rest = divmod(size, max(length, 1))
    copies = numpy.full(length, rounds)
    if seed is None:
        copies[:rest] += 1
    elif rest:
        # NumPy promises that only its raw bits stay the same in later releases, and a resume needs the same rows.
        draws = numpy.random.PCG64(seed).random_raw(length)
        copies[numpy.argsort(draws, kind="stable")[:rest]] += 1
    return copies
