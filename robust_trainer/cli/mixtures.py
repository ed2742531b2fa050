"""Makes the rows of a ``datasets:`` block from its loaded sources, and says what it takes of each."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import datasets
import numpy

from ..compat.chats import Row
from ..compat.mixtures import whole_text
from ..data.mixture import mix
from ..data.source_names import source_names
from ..errors import ConfigError, DataError
from ..formats import SOURCE_COLUMN
from ..sft.sample import pick
from .settings import one_line
from .shares import copies_of, repeat_of, sizes_of

_COUNTED_ROWS = 200  # Of each source and each use, that are tokenized for the summary.


@dataclass
class Share:
    """What becomes of the rows of one source."""

    name: str
    rows: datasets.Dataset
    copies: numpy.ndarray  # How often each row is trained on in an epoch.
    is_held_out: numpy.ndarray


class Mixture:
    """The sources of a block, joined. ``seed`` is None for a run that began with the first rows of each."""

    def __init__(
        self, entries: list[dict], parts: list[datasets.Dataset], text_field: str | None, seed: int | None
    ) -> None:
        sizes = sizes_of(entries, [len(part) for part in parts])
        if not any(sizes):
            raise DataError("The mixture has no rows, because a source is empty. Mend its split, or remove it.")
        self._text_field = text_field or "text"
        self.shares = []
        for place, (name, part, size) in enumerate(zip(names_of(entries), parts, sizes, strict=True)):
            copies = copies_of(len(part), size, None if seed is None else (seed, place))
            self.shares.append(Share(name, part, copies, numpy.zeros(len(part), bool)))
        self.distinct = mix({share.name: _taken(share) for share in self.shares if share.copies.any()}, text_field)
        if seed is None:  # An old trl formats pairs in another way beside a further column.
            self.distinct = self.distinct.remove_columns(SOURCE_COLUMN)

    def training_rows(self, is_held: numpy.ndarray | None = None) -> datasets.Dataset:
        """The rows with their repeats. ``is_held`` marks those of ``distinct`` that are for evaluation instead."""
        copies = numpy.concatenate([share.copies[share.copies > 0] for share in self.shares])
        if is_held is not None:
            copies[is_held] = 0
            self._note_held_out(is_held)
        if (copies == 1).all():
            return self.distinct
        return self.distinct.select(numpy.repeat(numpy.arange(len(copies)), copies), keep_in_memory=True)

    def _note_held_out(self, is_held: numpy.ndarray) -> None:
        start = 0
        for share in self.shares:
            taken = numpy.flatnonzero(share.copies)
            share.is_held_out[taken] = is_held[start : start + len(taken)]
            share.copies[share.is_held_out] = 0
            start += len(taken)

    def summary(self, processor: Any) -> str:
        """Each source's rows and tokens, by what becomes of them."""
        count_tokens = functools.partial(_count_tokens, processor, self._text_field)
        lines = ["The mixture, with the tokens of its text before any row is cut"]
        for share in self.shares:
            uses = {"used": share.copies > 0, "held out": share.is_held_out}
            uses["left out"] = ~(uses["used"] | uses["held out"])
            shown = [name for name, has_use in uses.items() if name != "held out" or has_use.any()]
            amounts = [f"{name} {_amount(share.rows, numpy.flatnonzero(uses[name]), count_tokens)}" for name in shown]
            if share.copies.max(initial=0) > 1:
                amounts[0] += f", repeated to {share.copies.sum():,} rows"
            lines.append(f"  {share.name}: {'; '.join(amounts)}")
        return "\n".join(lines)


def _taken(share: Share) -> datasets.Dataset:
    return share.rows if share.copies.all() else share.rows.select(numpy.flatnonzero(share.copies), keep_in_memory=True)


def _count_tokens(processor: Any, text_field: str, row: Row) -> int:
    if "input_ids" in row:
        return len(row["input_ids"])
    tokenizer = getattr(processor, "tokenizer", processor)
    with contextlib.suppress(Exception):  # A template can raise anything. The trainer names the rows that it refuses.
        text = whole_text(processor, row, text_field, list if processor is tokenizer else _in_parts)
        return len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    return 0


def _in_parts(turns: list[Row]) -> list[Row]:
    """The template of a vision-language model reads only lists of parts."""
    return [
        {**turn, "content": [{"type": "text", "text": turn["content"]}]} if isinstance(turn["content"], str) else turn
        for turn in turns
    ]


def _amount(rows: datasets.Dataset, indices: numpy.ndarray, count_tokens: Callable[[Row], int]) -> str:
    counted = pick(indices, _COUNTED_ROWS)
    without_images = rows.remove_columns([name for name in ("image", "images") if name in rows.column_names])
    tokens = sum(count_tokens(without_images[index]) for index in counted)
    if len(counted) == len(indices):
        return f"{len(indices):,} rows ({tokens:,} tokens)"
    return f"{len(indices):,} rows (about {round(tokens * len(indices) / len(counted)):,} tokens)"


def names_of(entries: list[dict]) -> list[str]:
    """A builder such as ``json`` is known by its ``data_files``."""
    paths = [entry["data_files"] if isinstance(entry.get("data_files"), str) else entry["path"] for entry in entries]
    details = [[str(entry[key]) for key in ("name", "data_dir", "split") if entry.get(key)] for entry in entries]
    return source_names([str(path) for path in paths], details)


def joined_streams(entries: list[dict], parts: list[Any], adds_source: bool) -> datasets.IterableDataset:
    """One stream after another. They can't be counted or read ahead, so they must already fit together."""
    repeats = [repeat_of(entry) for entry in entries]
    if any(entry.get("fraction") is not None for entry in entries) or not all(map(float.is_integer, repeats)):
        raise ConfigError("A stream has no length, so it takes no fraction, and only a whole repeat. Unset streaming.")
    streams = [part.to_iterable_dataset() if isinstance(part, datasets.Dataset) else part for part in parts]
    if adds_source:
        streams = [_with_source(stream, name) for stream, name in zip(streams, names_of(entries), strict=True)]
    repeated = [stream for stream, repeat in zip(streams, repeats, strict=True) for _ in range(int(repeat))]
    try:
        return datasets.concatenate_datasets(repeated) if len(repeated) > 1 else repeated[0]
    except ValueError as error:
        raise DataError(f"The streams can't be joined ({one_line(error)}). Unset streaming.") from error


def _with_source(stream: datasets.IterableDataset, name: str) -> datasets.IterableDataset:
    features = stream.features and datasets.Features({**stream.features, SOURCE_COLUMN: datasets.Value("string")})
    return stream.map(functools.partial(_source_column, name), features=features)


def _source_column(name: str, row: Row) -> Row:
    return {SOURCE_COLUMN: name}
