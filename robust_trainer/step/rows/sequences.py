"""The sequences of a batch on the host, and the digest by which each is known again."""

from collections.abc import Mapping

import numpy as np
import xxhash

Place = tuple[int, slice]  # A row of a batch, and the part of it that one sequence fills.


def digest_of(ids: object) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, np.int64).data) >> 1  # It has to fit an int64.


def places_in(batch: Mapping[str, np.ndarray]) -> list[Place]:
    """Where each sequence is, without its padding. Only a packed or padding-free row has several."""
    count, width = batch["input_ids"].shape
    starts = [0] * count
    ends = [width] * count
    if "attention_mask" in batch:
        is_real = batch["attention_mask"] != 0
        starts = is_real.argmax(1).tolist()
        ends = (width - is_real[:, ::-1].argmax(1)).tolist()
    places = []
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        bounds = [start, end]
        if "position_ids" in batch:
            bounds[1:1] = (np.flatnonzero(batch["position_ids"][row, start + 1 : end] == 0) + start + 1).tolist()
        places += [(row, slice(*pair)) for pair in zip(bounds, bounds[1:], strict=False)]
    return places


def token_columns(batch: object) -> dict[str, object]:
    """Those of a batch's columns that say what its sequences are. Nothing, unless it is rows of tokens with labels."""
    if not isinstance(batch, Mapping) or len(shape := getattr(batch.get("input_ids"), "shape", ())) != 2:
        return {}
    found = {"input_ids": batch["input_ids"]}
    for name in ("labels", "attention_mask", "position_ids"):
        if name in batch and getattr(batch[name], "shape", None) == shape:
            found[name] = batch[name]
    return found if "labels" in found else {}
