"""The number and the source of each row of a prepared dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from .origins import Origin


@dataclass
class RowTable:
    """What is known of a dataset's rows, by their places in it. Packed sequences are found by their digests."""

    numbers: np.ndarray | None = None  # In the dataset that the user gave.
    codes: np.ndarray | None = None  # Into ``names``.
    names: list[str | None] = field(default_factory=list)
    has_other_sources: bool = False  # Whether a source column holds something else than a few names.
    places: Mapping[int, int] | None = None
    tokens_at: Callable[[int], list[int]] | None = None

    def number(self, place: int | None) -> int | None:
        is_known = place is not None and self.numbers is not None and place < len(self.numbers)
        return int(self.numbers[place]) if is_known else None  # type: ignore[index]

    def rows_by_source(self) -> dict[str, int]:
        counts = [] if self.codes is None else np.bincount(self.codes, minlength=len(self.names)).tolist()
        return {name: count for name, count in zip(self.names, counts, strict=False) if name and count}

    def source(self, origin: Origin) -> str | None:
        if self.has_other_sources:
            return None
        if origin.place is None or self.codes is None or origin.place >= len(self.codes):
            return origin.source
        return self.names[self.codes[origin.place]]
