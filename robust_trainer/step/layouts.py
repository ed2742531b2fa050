"""The ways in which sequences are laid out in a batch: joined into one row, or padded on either side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..compat.adapter import Batch
from .pieces import BOUNDS, IGNORED, is_joined
from .trial import LAYOUT_KEYS, sequences, sequences_by_row


@dataclass(frozen=True)
class Layout:
    """How a run's collator lays out its rows, as far as one of its batches shows."""

    keys: frozenset[str]  # Those of the batch that describe the layout.
    is_joined: bool = False
    is_padded: bool = False
    pads_left: bool = False
    pad_id: int = 0

    @classmethod
    def of(cls, batch: Batch, may_join: bool) -> "Layout":
        """``may_join`` says that the run joins sequences, even if this batch has only one in each row."""
        keys = frozenset(name for name in LAYOUT_KEYS if batch.get(name) is not None)
        if any(len(in_row) > 1 for in_row in sequences_by_row(batch)) or (may_join and is_joined(batch)):
            return cls(keys, is_joined=True)
        if "attention_mask" not in keys or not (is_padding := batch["attention_mask"] == 0).any():
            return cls(keys)
        pad_id = int(batch["input_ids"][is_padding][0])
        return cls(keys, is_padded=True, pads_left=bool(is_padding[:, 0].any()), pad_id=pad_id)

    def padded_on_the_right(self) -> "Layout":
        return replace(self, keys=frozenset(["attention_mask"]), is_joined=False, is_padded=True, pads_left=False)

    def batch_of(self, rows: Sequence[torch.Tensor]) -> tuple[dict[str, object], list[torch.Tensor]]:
        """These rows of tokens in this layout, and the places of each among all positions of the batch."""
        device = rows[0].device
        width = sum(map(len, rows)) if self.is_joined else max(map(len, rows))
        shape = (1 if self.is_joined else len(rows), width)
        ids = torch.full(shape, self.pad_id, device=device)
        mask, positions, numbers = (torch.zeros_like(ids) for _ in range(3))
        places = []
        for number, row in enumerate(rows):
            if self.is_joined:
                start = sum(map(len, rows[:number]))
            else:
                start = number * width + (width - len(row) if self.pads_left else 0)
            steps = torch.arange(len(row), device=device)
            places.append(start + steps)
            for column, values in ((ids, row), (mask, 1), (positions, steps), (numbers, number)):
                column.view(-1)[places[-1]] = values
        bounds = torch.tensor([0, *map(len, rows)], device=device).cumsum(0).int()
        longest = max(map(len, rows))
        described = {"attention_mask": mask, "position_ids": positions, "seq_idx": numbers.int()}
        described_too = dict(zip(BOUNDS, (bounds, bounds, longest, longest), strict=True))
        kept = {name: value for name, value in (described | described_too).items() if name in self.keys}
        return {"input_ids": ids, **kept}, places


def is_text(batch: Batch) -> bool:
    """Whether it has tokens and labels in rows, under no mask but one of the same shape."""
    if not isinstance(batch, Mapping) or getattr(batch.get("input_ids"), "ndim", 0) != 2:
        return False
    described = [batch[name] for name in ("attention_mask", "position_ids") if batch.get(name) is not None]
    return all(
        getattr(column, "shape", None) == batch["input_ids"].shape for column in [batch.get("labels"), *described]
    )


def why_not_repadded(batch: Batch) -> str | None:
    """Why ``as_padded_rows`` would lose something of this batch."""
    for name, value in batch.items():
        is_by_token = getattr(value, "shape", None) == batch["input_ids"].shape
        if not (name in LAYOUT_KEYS or is_by_token or value is None or isinstance(value, bool)):
            return f"the batch holds {name}, which can't be dealt out to its rows"
    return None


def as_padded_rows(batch: Batch, pad_id: int) -> Batch:
    """The same sequences, one a row and padded on the right. Those without a label, such as padding, are left out."""
    rows = sequences(batch)
    labelled = torch.stack([(row["labels"][:, 1:] != IGNORED).any() for row in rows]).tolist()
    rows = [row for row, has_labels in zip(rows, labelled, strict=True) if has_labels] or rows[:1]

    def column(parts: list[torch.Tensor], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([part[0] for part in parts], True, filler)

    fillers = {"input_ids": pad_id, "labels": IGNORED, "shift_labels": IGNORED}
    padded = {name: column([row[name] for row in rows], fillers.get(name, 0)) for name in rows[0]}
    padded["attention_mask"] = column([torch.ones_like(row["input_ids"]) for row in rows], 0)
    flags = {name: value for name, value in batch.items() if isinstance(value, bool)}
    return padded | flags
