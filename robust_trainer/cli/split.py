"""Holds out a share of the rows for evaluation, without parting equal rows or the answers of one conversation."""

import math
from collections.abc import Iterator

import datasets
import numpy
import xxhash

from ..compat.mixtures import PLAIN_PAIR, is_mixed
from ..errors import DataError
from ..formats import SOURCE_COLUMN

_TEXT_COLUMNS = ("messages", "conversations", "prompt", "completion", *PLAIN_PAIR, "text", "input_ids")
_CONTEXT_COLUMNS = ("image", "images", "audio", "video", "videos", "tools")


def split(rows: datasets.Dataset, is_held: numpy.ndarray) -> tuple[datasets.Dataset, datasets.Dataset]:
    """Parts the rows into those to train on and those held out.

    ``train_test_split`` would have every rank write the same index files beside the data.
    """
    train, held_out = (rows.select(numpy.flatnonzero(part), keep_in_memory=True) for part in (~is_held, is_held))
    return train, held_out


def rows_to_hold_out(
    rows: datasets.Dataset, fraction: float, seed: int, text_field: str | None, by_groups: bool
) -> numpy.ndarray:
    """For each row, whether it is held out."""
    wanted = math.ceil(fraction * len(rows))
    if wanted >= len(rows):
        raise DataError(f"eval_fraction leaves none of the {len(rows)} rows to train on. Lower it.")
    groups = _groups(rows, text_field) if by_groups else numpy.arange(len(rows))
    if len(set(groups)) == 1:  # No split could keep it whole.
        groups = numpy.arange(len(rows))
    order = numpy.random.default_rng(seed).permutation(len(rows))
    return numpy.isin(groups, _chosen(groups, order, wanted))


def with_every_source(
    is_held: numpy.ndarray, rows: datasets.Dataset, fraction: float, seed: int, by_groups: bool
) -> numpy.ndarray:
    """Adds its share for each source of a mixture that chance has left without an evaluation loss."""
    sources = numpy.array(list(rows[SOURCE_COLUMN]))
    unseen = [sources == name for name in sorted(set(sources) - set(sources[is_held]))]
    if not unseen:
        return is_held
    groups = _groups(rows, None) if by_groups else numpy.arange(len(rows))
    for is_its in unseen:
        wanted = int(fraction * is_its.sum())
        if wanted and len(set(groups[is_its])) > 1:
            order = numpy.random.default_rng(seed).permutation(numpy.flatnonzero(is_its))
            is_held = is_held | numpy.isin(groups, _chosen(groups, order, wanted))
    return is_held


def _chosen(groups: numpy.ndarray, order: numpy.ndarray, wanted: int) -> list[int]:
    """The first groups that fit in the wanted number of rows, or else the smallest."""
    sizes = numpy.bincount(groups)
    candidates = list(dict.fromkeys(groups[order].tolist()))
    chosen = []
    for group in candidates:
        if sizes[group] <= wanted:
            chosen.append(group)
            wanted -= sizes[group]
    return chosen or [min(candidates, key=lambda group: sizes[group])]


def _groups(rows: datasets.Dataset, text_field: str | None) -> numpy.ndarray:
    """For each row, the index of the shortest row that it repeats or continues. That may be its own."""
    beginnings = list(_beginnings(rows, text_field))
    first_with: dict[int, int] = {}
    for index, digests in enumerate(beginnings):
        first_with.setdefault(digests[-1], index)
    return numpy.array([next(first_with[one] for one in digests if one in first_with) for digests in beginnings])


def _beginnings(rows: datasets.Dataset, text_field: str | None) -> Iterator[list[int]]:
    """For each row, a digest of it up to each of its turns. Columns such as an id don't count."""
    present = rows.column_names
    has_own_field = text_field in present and not is_mixed(rows)
    texts = [text_field] if has_own_field else [name for name in _TEXT_COLUMNS if name in present]
    context = [name for name in _CONTEXT_COLUMNS if name in present] if texts else present
    stored = rows.with_format("arrow").iter(1000)  # No image is decoded.
    for batch, table in zip(rows.with_format(None, columns=texts or None).iter(1000), stored, strict=True):
        for at in range(len(table)):
            running = xxhash.xxh3_64(repr([table[name][at].as_py() for name in context]).encode())
            digests = []
            for part in (part for name in texts for part in _turns(batch[name][at])):
                running.update(repr(part).encode())
                digests.append(running.intdigest())
            yield digests or [running.intdigest()]


def _turns(value: object) -> list[object]:
    """A conversation's turns, without the nulls that Arrow fills in. Anything else is one part."""
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return [{name: item for name, item in sorted(turn.items()) if item is not None} for turn in value]
    return [] if value is None else [value]
