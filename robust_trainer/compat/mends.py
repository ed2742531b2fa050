"""What can be put right in a row before it is collated, and in the labels of a batch afterwards."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..errors import DataError
from .completions import IGNORED
from .preparation import MASK_COLUMNS, Row

TURN_MASK = "turn_mask"  # A column of ours, which is 0 for the tokens of an answer with weight 0.
# Columns of ours, with the sequences of a conversation but its last, joined. One that max_length has emptied stays.
# The tokens and the mask are bytes, since some releases of trl cut every list to max_length.
EARLIER_IDS = "earlier_ids"
EARLIER_MASK = "earlier_mask"
EARLIER_LENGTHS = "earlier_lengths"
EARLIER_COLUMNS = (EARLIER_IDS, EARLIER_MASK, EARLIER_LENGTHS)
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", TURN_MASK, *MASK_COLUMNS)
_TAKEN = np.iinfo(np.int64).min  # Stands for a token that an earlier row has claimed.


def kept_part(limit: int | None, keeps_end: bool) -> slice:
    """The part of a row that is left when it is cut."""
    return slice(-limit, None) if keeps_end and limit else slice(limit)


def cut(row: Row, kept: slice) -> Row:
    return {name: value[kept] if name in _BY_TOKEN else value for name, value in row.items()}


def expanded(row: Row) -> list[Row]:
    """A row for each sequence of a conversation, in their order."""
    if not isinstance(row, Mapping) or EARLIER_LENGTHS not in row:
        return [row]
    last = {name: value for name, value in row.items() if name not in EARLIER_COLUMNS}
    if row[EARLIER_LENGTHS] is None or not len(row[EARLIER_LENGTHS]):
        return [last]
    ends = np.cumsum(np.asarray(row[EARLIER_LENGTHS], int))
    columns = (_unpacked(row[EARLIER_IDS], np.int32, ends), _unpacked(row[EARLIER_MASK], np.int8, ends))
    return [*(_with_tokens(last, ids, mask) for ids, mask in zip(*columns, strict=True) if len(ids)), last]


def _unpacked(joined: bytes, kind: type, ends: np.ndarray) -> list[np.ndarray]:
    whole = bytes(joined).ljust(ends[-1] * np.dtype(kind).itemsize, b"\0")  # NumPy's format drops the last zeros.
    return np.split(np.frombuffer(whole, kind).astype(np.int64), ends[:-1])


def count_sequences(row: Mapping[str, Any]) -> int:
    earlier = row.get(EARLIER_LENGTHS)
    return 1 if earlier is None else 1 + int(np.count_nonzero(earlier))


def _with_tokens(row: Row, ids: np.ndarray, mask: np.ndarray) -> Row:
    columns = {"input_ids": ids, "labels": np.where(mask, ids, IGNORED), "attention_mask": np.ones_like(ids)}
    columns |= {"assistant_masks": mask, "completion_mask": mask}
    as_in_row: Any = torch.tensor if torch.is_tensor(row["input_ids"]) else np.ndarray.tolist
    return {**row, **{name: as_in_row(values) for name, values in columns.items() if name in row}}


def sequence_lengths(row: Row) -> list[int]:
    """The lengths of the rows that packing has joined in this one, or else its own."""
    return [int(length) for length in row.get("seq_lengths", [len(row["input_ids"])])]


def with_one_bos(row: Row, bos: int) -> Row:
    """The row without any BOS that stands directly before another at the start of a sequence."""
    ids = np.asarray(row["input_ids"])
    kept: list[int] = []
    lengths = []
    start = 0
    for length in sequence_lengths(row):
        end = start + length
        while start + 1 < end and (ids[start : start + 2] == bos).all():
            start += 1
        kept.extend(range(start, end))
        lengths.append(end - start)
        start = end
    if len(kept) == len(ids):
        return row
    mended = {name: _picked(value, kept) if name in _BY_TOKEN else value for name, value in row.items()}
    return {**mended, "seq_lengths": lengths} if "seq_lengths" in row else mended


def _picked(values: Any, places: list[int]) -> Any:
    return [values[place] for place in places] if isinstance(values, list) else values[places]


def label_eos(batch: Any, rows: list[Row], eos: int) -> None:
    """Gives its label back to each EOS that was masked as padding. One that ends a masked prompt stays masked."""
    ids = batch["input_ids"]
    labels = batch["labels"]
    has_mask = getattr(batch.get("attention_mask"), "shape", None) == ids.shape
    is_real = batch["attention_mask"] != 0 if has_mask else _spread(batch, rows, {}, elsewhere=False)
    is_lost = (ids == eos) & is_real & (labels.roll(1, -1) >= 0)
    is_lost[:, 0] = False
    if getattr(batch.get("position_ids"), "shape", None) == ids.shape:
        is_lost &= batch["position_ids"] != 0  # The token before it is another row's.
    batch["labels"] = labels.masked_fill(is_lost, eos)


def allowed_by(batch: Any, rows: list[Row], masks: Mapping[str, int]) -> torch.Tensor:
    """Where in the batch the rows' own masks allow a label."""
    if not any(name in row for row in rows for name in masks):
        return torch.ones_like(batch["labels"], dtype=torch.bool)
    return _spread(batch, rows, masks, elsewhere=True)


def lay_masks(batch: Any, rows: list[Row], masks: Mapping[str, int]) -> None:
    batch["labels"] = batch["labels"].masked_fill(~allowed_by(batch, rows, masks), IGNORED)


def _spread(batch: Any, rows: list[Row], masks: Mapping[str, int], elsewhere: bool) -> torch.Tensor:
    """Which of the rows' tokens no mask leaves out, in the shape of the batch.

    The rows are found by their tokens, since a collator may pad on either side, cut, join or reorder them.
    """
    shape = batch["input_ids"].shape
    unclaimed = batch["input_ids"].cpu().numpy().astype(np.int64).flatten()
    allowed = np.full(len(unclaimed), elsewhere)
    for row in rows:
        place, kept = _find(np.asarray(row["input_ids"]), unclaimed, shape[-1])
        unclaimed[place] = _TAKEN
        allowed[place] = True
        for name in masks.keys() & row.keys():
            if np.shape(row[name]) == np.shape(row["input_ids"]):
                allowed[place] &= np.asarray(row[name])[kept] != masks[name]
    return torch.from_numpy(allowed).view(shape).to(batch["input_ids"].device)


def _find(ids: np.ndarray, tokens: np.ndarray, width: int) -> tuple[slice, slice]:
    """Where a row is among a batch's tokens, and which part of it is there."""
    if not len(ids):
        return slice(0), slice(0)
    for kept in (slice(width), slice(-width, None)):
        part = ids[kept]
        for start in np.flatnonzero(tokens == part[0]):
            if np.array_equal(tokens[start : start + len(part)], part):
                return slice(start, start + len(part)), kept
    raise DataError(
        "The collator has changed a row's tokens, so its labels can't be lined up with the row's own masks. Have the "
        "collator keep the masks, and mask only the padding."
    )
