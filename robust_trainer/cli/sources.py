"""Loads the ``sft`` command's training and evaluation rows from files, folders and the hub."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from ..compat.arguments import unknown
from ..compat.fields import FOREIGN
from ..compat.model_options import option
from ..data import check_folder, is_data_file, is_saved_dataset, load_folder, load_split
from ..errors import ConfigError, DataError
from ..formats import SOURCE_COLUMN
from ..record.messages import logger
from .mixtures import Mixture, joined_streams
from .outages import raise_if_outage
from .settings import one_line
from .split import rows_to_hold_out, with_every_source
from .split import split as split_rows

_PART_KEYS = ("path", "name", "data_dir", "data_files", "split", "columns", "fraction", "repeat")
# With any of these, the trainer needs no column of text.
_WITHOUT_TEXT = ({"messages"}, {"conversations"}, {"prompt", "completion"}, {"input_ids"})


def is_taken_for_a_pair(rows: Any) -> bool:
    """Whether trl would fail on these rows: where it masks prompts, it expects a completion beside any ``prompt``."""
    columns = getattr(rows, "column_names", None) or ()
    return "completion_only_loss" not in FOREIGN and "prompt" in columns and "completion" not in columns


def prompt_as_text(rows: Any) -> Any:
    """Rows whose whole text is in ``prompt``, with that column named ``text``. Others are returned as they are."""
    if not is_taken_for_a_pair(rows):
        return rows
    kept = [name for name in rows.column_names if name in ("prompt", SOURCE_COLUMN)]
    return rows.select_columns(kept).rename_column("prompt", "text")


def with_text_in_text(rows: Any, text_field: str | None) -> Any:
    """Rows that are only the text in that column, with it named ``text``. Others are returned as they are."""
    return rows.rename_column(text_field, "text") if getattr(rows, "column_names", None) == [text_field] else rows


def _rows_of_split(splits: dict[str, Any], split: str, path: str) -> Any:
    """A split of a saved dataset, which may be sliced or a sum, as ``load_dataset`` allows for other folders."""
    if split in splits:
        return splits[split]
    try:
        spans = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(splits[name]) for name in splits})
    except (AssertionError, ValueError):
        raise DataError(
            f"{path} has no split {split!r}, only {', '.join(splits)}. Name one, or give eval_file."
        ) from None
    spans = [span for span in spans if span.to > span.from_]
    if not spans:
        raise DataError(f"The slice {split!r} of {path} has no rows. Widen it.")
    return datasets.concatenate_datasets([splits[span.splitname].select(range(span.from_, span.to)) for span in spans])


def _columns_of(rows: Any) -> list[str]:
    """A stream may not know its columns, and some releases of datasets use up the row that is looked at."""
    return rows.column_names or list(next(iter(copy.deepcopy(rows)), {}))


def _require_one_shape(entries: list[dict], parts: list[Any], text_field: str | None) -> None:
    shapes = ({text_field or "text"}, *_WITHOUT_TEXT)
    known = [(entry["path"], _columns_of(part)) for entry, part in zip(entries, parts, strict=True)]
    fits = [[shape <= set(columns) for _, columns in known] for shape in shapes]
    if any(map(any, fits)) and not any(map(all, fits)):
        listed = "; ".join(f"{path} has {', '.join(columns)}" for path, columns in known)
        raise DataError(f"The streams have different shapes: {listed}. Give them one shape, or unset streaming.")


@dataclass
class DataOptions:
    """The options that name the data, in trl's spellings and in ours."""

    dataset_name: str | None = option(None, "A data file, a glob, a folder, or a dataset's name on the hub.")
    dataset_config: str | None = option(None, "The configuration of a dataset on the hub.")
    dataset_train_split: str = option("train", "The split to train on.")
    dataset_test_split: str = option("test", "The split to evaluate on, when evaluation is on.")
    dataset_streaming: bool = option(False, "Stream a folder or a dataset on the hub.")
    dataset_encoding: str | None = option(None, "The encoding of data files that are not UTF-8, such as cp1252.")
    eval_file: str | None = option(None, "A data file, a glob or a folder to evaluate on.")
    eval_fraction: float | None = option(None, "The share of the rows to hold out for evaluation.")
    datasets: list[dict] | None = option(None, f"In YAML: datasets to join, each with {', '.join(_PART_KEYS)}.")
    streaming: bool = option(False, "Another name for dataset_streaming.")
    test_split_size: float | None = option(None, "Another name for eval_fraction.")

    def __post_init__(self) -> None:
        self.mixture: Mixture | None = None  # Once a block of sources that aren't streams is loaded.
        self.streaming = self.streaming or self.dataset_streaming
        if self.eval_fraction is None:
            self.eval_fraction = self.test_split_size
        if not (self.dataset_name or self.datasets):
            raise ConfigError("There is no data to train on. Give --dataset_name a file, a folder or a hub name.")
        if self.dataset_name and self.datasets:
            logger.warning("dataset_name is ignored, because a datasets block is given too.")
        if self.eval_fraction is None:
            return
        if not 0 < self.eval_fraction < 1:
            raise ConfigError(f"eval_fraction={self.eval_fraction:g} is not valid. Give a share between 0 and 1.")
        if self.eval_file:
            raise ConfigError("eval_file and eval_fraction are both set. Give only one.")
        if self.streaming:
            raise ConfigError("eval_fraction can't split a stream. Give eval_file instead.")

    def load(
        self,
        output_dir: str,
        seed: int,
        evaluates: bool,
        text_field: str | None = None,
        by_groups: bool = True,
        mixes_as_0_2: bool = False,
    ) -> tuple[Any, Any]:
        """The rows to train on, and those to evaluate on, or None.

        With ``mixes_as_0_2`` a fraction takes the first rows, and no ``source`` column is added.
        """
        name = self.dataset_name or ""
        if text_field == "text":  # The default, which conversations pass over.
            text_field = None
        options: dict[str, Any] = {"text_field": text_field, "name": self.dataset_config}
        if self.datasets:
            train = self._joined(self.datasets, output_dir, text_field, None if mixes_as_0_2 else seed)
        else:
            train = self._source(name, output_dir, self.dataset_train_split, **options)
        if self.eval_fraction:
            is_held = rows_to_hold_out(train, self.eval_fraction, seed, text_field, by_groups)
            if self.mixture and not mixes_as_0_2:
                is_held = with_every_source(is_held, train, self.eval_fraction, seed, by_groups)
            train, held_out = split_rows(train, is_held)
            return self.mixture.training_rows(is_held) if self.mixture else train, held_out
        if self.mixture:
            train = self.mixture.training_rows()
        if self.eval_file:
            split = self.dataset_test_split
            return train, load_split(self.eval_file, split, output_dir, self.dataset_encoding, text_field)
        if evaluates and (self.datasets or is_data_file(name)):
            raise ConfigError("Evaluation is on, but there are no rows for it. Give eval_file or eval_fraction.")
        held_out = self._source(name, output_dir, self.dataset_test_split, **options) if evaluates else None
        return train, held_out

    def _source(
        self,
        path: str,
        output_dir: str,
        split: str,
        text_field: str | None,
        columns: Sequence[str] = (),
        **options: object,
    ) -> Any:
        """Loads one file, glob, folder or hub name. A folder whose columns the user has named is kept as written."""
        if is_data_file(path):
            if split != "train" or any(options.values()):
                raise ConfigError(f"{path} names files, with no splits or configurations. Leave those options unset.")
            if self.streaming:
                logger.info("%s is not streamed: a local file is mapped from disk.", path)
            return load_split(path, split, output_dir, self.dataset_encoding, text_field, columns)
        path = os.path.expanduser(path)
        if os.path.isdir(path) and not (self.streaming or text_field or columns):
            if (rows := load_folder(path, split, output_dir, self.dataset_encoding, **options)) is not None:
                return rows
            logger.info("%s is left to the datasets library, so its rows are not checked.", path)
        elif os.path.isdir(path):
            check_folder(path, split, **options)
        try:
            if not is_saved_dataset(Path(path)):
                return datasets.load_dataset(path, split=split, streaming=self.streaming, **options)
            saved = datasets.load_from_disk(path)
        except Exception as error:  # each builder and file system has errors of its own
            raise_if_outage(error)
            cause = one_line(error.__cause__ or error)
            remedy = "Check the name and the split; eval_file or eval_fraction can stand in for a test split"
            raise DataError(f"The split {split!r} of {path} can't be loaded ({cause}). {remedy}.") from error
        splits = saved if isinstance(saved, dict) else {"train": saved}
        return _rows_of_split(splits, split, path)

    def _joined(self, entries: list[dict], output_dir: str, text_field: str | None, seed: int | None) -> Any:
        """The block's rows, each once. Rows are repeated only after some have been held out."""
        parts = [self._part(entry, output_dir, text_field) for entry in entries]
        if not all(isinstance(part, datasets.Dataset) for part in parts):
            _require_one_shape(entries, parts, text_field)
            return joined_streams(entries, parts, adds_source=seed is not None)
        self.mixture = Mixture(entries, parts, text_field, seed)
        return self.mixture.distinct

    def _part(self, entry: object, output_dir: str, text_field: str | None) -> Any:
        if not isinstance(entry, dict):
            raise ConfigError(f"The entry {entry!r} of datasets is not a mapping. Write `- path: {entry}`.")
        for key in entry:
            if key not in _PART_KEYS:
                raise unknown(str(key), _PART_KEYS, "a key of a datasets entry")
        if not entry.get("path"):
            raise ConfigError("An entry of datasets has no path. Give it a file, a folder or a hub name.")
        options = {key: entry.get(key) for key in ("name", "data_dir", "data_files")}
        path = str(entry["path"])
        columns = entry.get("columns") or []
        if isinstance(columns, str):
            columns = [columns]
        own_field = text_field if not columns or text_field in columns else None
        part = self._source(path, output_dir, entry.get("split", "train"), own_field, columns, **options)
        is_only_text = is_data_file(path) and part.column_names == [own_field]  # The loader has dropped the others.
        if columns and not is_only_text:
            try:
                part = part.select_columns(columns)
            except ValueError as error:
                raise DataError(f"{path}: {one_line(error)}. Mend its columns.") from error
        present = set(part.column_names or ())  # A stream may not know its columns.
        if text_field and present and not any(needed <= present for needed in ({text_field}, *_WITHOUT_TEXT)):
            raise DataError(
                f"{path} gives no column {text_field!r}, only {part.column_names}. Mend its columns, or "
                "dataset_text_field."
            )
        return part
