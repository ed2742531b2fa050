"""The forward pass over a group of rows, which gives each label's loss and what trl logs of it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from ...compat.adapter import Batch, TrainerAdapter
from ...compat.hooks import Hook, Original
from ...compat.token_counts import Tally
from ...engines.tensors import unwrapped
from ..pieces import IGNORED
from .distinct import Distinct, find_distinct
from .regroup import Group, Row, shared_length

_COLUMNS = {"input_ids", "labels", "attention_mask", "position_ids"}
_ROWS_AT_ONCE = 64


def rows_of(batch: Batch, slot: int) -> list[Row] | None:
    """The rows of a micro-batch, or None unless it is plain text that is padded on the right."""
    if not isinstance(batch, Mapping) or not {"input_ids", "labels", "attention_mask"} <= batch.keys() <= _COLUMNS:
        return None
    if len({getattr(one, "shape", None) for one in batch.values()}) > 1 or getattr(batch["labels"], "ndim", 0) != 2:
        return None
    mask = batch["attention_mask"]
    columns = {**batch, "attention_mask": torch.where((mask == 0) | (mask == 1), mask, 2)}  # Weights are no padding.
    stacked = torch.stack([column.to(mask.device, torch.int64) for column in columns.values()])
    on_host = dict(zip(columns, stacked.cpu().numpy(), strict=True))  # One wait for the device.
    ids, labels, mask = (on_host[name] for name in ("input_ids", "labels", "attention_mask"))
    places = np.arange(ids.shape[1])
    real = places < (widths := (mask != 0).sum(1))[:, None]
    is_numbered = "position_ids" not in batch or (on_host["position_ids"] == places)[real].all()
    if (mask != real).any() or (labels[~real] != IGNORED).any() or not is_numbered or not widths.all():
        return None
    return [Row(ids[row, :width], labels[row, :width], slot) for row, width in enumerate(widths)]


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy that the host doesn't wait for."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def _rectangle(group: Group) -> tuple[np.ndarray, np.ndarray]:
    """The group's padded tokens, and which of them are real."""
    ids = np.stack([np.pad(row.ids, (0, group.span - len(row.ids)), "edge") for row in group.rows])
    return ids, np.arange(group.span) < np.array([[len(row.ids)] for row in group.rows])


def distinct_in(group: Group) -> Distinct:
    ids, is_real = _rectangle(group)
    return find_distinct(ids, is_real, np.indices(ids.shape)[1], skips_padding=True, shares_prefixes=True)


def lay_out(
    group: Group, dtype: torch.dtype, device: torch.device, masks_padding: bool = False
) -> tuple[dict[str, torch.Tensor], list[np.ndarray]]:
    """The model's inputs, and for each row the places among all positions at which its tokens are computed."""
    if group.is_tree:
        return _lay_out_tree(group, dtype, device)
    ids, is_real = _rectangle(group)
    stand_ins = distinct_in(group).stand_ins if group.distinct else np.arange(group.size).reshape(ids.shape)
    inputs = {"input_ids": upload(ids, device)}
    if masks_padding:  # No token looks at the padding after it, so as a rule the kernel needs no mask.
        inputs["attention_mask"] = upload(is_real.astype(np.int64), device)
    return inputs, [its[: len(row.ids)] for its, row in zip(stand_ins, group.rows, strict=True)]


def _lay_out_tree(
    group: Group, dtype: torch.dtype, device: torch.device
) -> tuple[dict[str, torch.Tensor], list[np.ndarray]]:
    """The tokens come depth first, so each is seen by those from its own place to the end of its branch."""
    ids, depths = np.zeros((2, group.size), np.int64)
    branch_ends = np.arange(1, group.size + 1)
    places: list[np.ndarray] = []
    used = 0
    for number, row in enumerate(group.rows):
        shared = shared_length(group.rows[number - 1], row) if number else 0
        own = np.arange(used, used := used + len(row.ids) - shared)
        places.append(np.concatenate([places[-1][:shared], own]) if number else own)
        ids[own] = row.ids[shared:]
        depths[own] = np.arange(shared, len(row.ids))
        branch_ends[places[-1]] = used
    input_ids, position_ids, ends = upload(np.stack([ids, depths, branch_ends]), device)
    place = torch.arange(group.size, device=device)
    is_hidden = (place[:, None] < place) | (place[:, None] >= ends)
    mask = torch.zeros(is_hidden.shape, dtype=dtype, device=device).masked_fill_(is_hidden, torch.finfo(dtype).min)
    return {
        "input_ids": input_ids[None],
        "position_ids": position_ids[None],
        "attention_mask": mask[None, None],
    }, places


@dataclass
class Scores:
    """What one pass gives: each label's loss, in the order of the group's rows, and in ``slots`` its micro-batch."""

    losses: torch.Tensor
    slots: torch.Tensor
    tally: torch.Tensor  # A row for each micro-batch, with the columns of ``Tally``.


@dataclass(frozen=True)
class Scorer:
    """Runs the model on a group. Each position that predicts a label gets logits once, however many rows share it."""

    adapter: TrainerAdapter
    dtype: torch.dtype
    narrows_head: bool  # A hook on the head would have a compiled model compile again for every pass.
    tallies_all: bool  # Some trl releases log the entropy of every token, so those logits are needed too.
    masks_padding: bool  # Whether attention needs a mask to stay on a fused kernel.

    def __call__(self, model: torch.nn.Module, group: Group, slot_count: int) -> Scores:
        inputs, places = lay_out(group, self.dtype, self.adapter.trainer.args.device, self.masks_padding)
        pairs = list(zip(group.rows, places, strict=True))
        labelled = [(row, place, np.flatnonzero(row.labels[1:] != IGNORED)) for row, place in pairs]
        sources, of_label = np.unique(np.concatenate([place[at] for _, place, at in labelled]), return_inverse=True)
        others = np.setdiff1d(np.concatenate(places), sources) if self.tallies_all else sources[:0]
        logits = self._logits(model, inputs, sources, others)

        def moved(*parts: np.ndarray) -> torch.Tensor:
            return upload(np.concatenate(parts).astype(np.int64), logits[0].device)

        chances = logits[0].float().log_softmax(-1)
        at = moved(of_label)
        targets = moved(*(row.labels[some + 1] for row, _, some in labelled))
        slots = moved(*(np.full(len(some), row.slot) for row, _, some in labelled))
        with torch.no_grad():
            tally = chances.new_zeros(len(Tally), slot_count)
            entropy = _entropy(chances)
            tally[Tally.LABELS].index_add_(0, slots, chances.new_ones(len(slots)))
            tally[Tally.CORRECT].index_add_(0, slots, (logits[0].argmax(-1)[at] == targets).float())
            tally[Tally.LABEL_ENTROPY].index_add_(0, slots, entropy[at])
            owners = moved(*(np.full(len(row.ids), row.slot) for row in group.rows))
            tally[Tally.TOKENS].index_add_(0, owners, chances.new_ones(len(owners)))
            if self.tallies_all:
                by_place = chances.new_zeros(group.size)
                by_place[moved(sources, others)] = torch.cat([entropy, _entropy(logits[1].float().log_softmax(-1))])
                tally[Tally.TOKEN_ENTROPY].index_add_(0, owners, by_place[moved(*places)])
        return Scores(-chances[at, targets], slots, tally.T)

    def _logits(
        self, model: torch.nn.Module, inputs: dict[str, torch.Tensor], sources: np.ndarray, others: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Narrowed inside the model, so that whatever it does to its logits is still done."""
        trainer = self.adapter.trainer
        is_narrowed = False

        def narrowed(forward: Original, hidden: torch.Tensor) -> torch.Tensor:
            nonlocal is_narrowed
            is_narrowed = True
            flat = hidden.flatten(0, 1)
            logits = forward(flat[upload(sources, flat.device)][None])
            with torch.no_grad():
                rest = [forward(flat[upload(others, flat.device)][None])] if self.tallies_all else []
            return torch.cat([logits, *rest], 1) if rest else logits

        head = cast(Any, unwrapped(trainer.model)).get_output_embeddings()
        with (
            self.adapter.attach(Hook.MODULE_FORWARD, narrowed, head) if self.narrows_head else contextlib.nullcontext()
        ):
            logits = model(**inputs, use_cache=False).logits
        flat = logits.flatten(0, 1)
        if not is_narrowed:
            return flat[upload(sources, flat.device)], flat.detach()[upload(others, flat.device)]
        return flat[: len(sources)] if len(others) else flat, flat.detach()[len(sources) :]


def _entropy(chances: torch.Tensor) -> torch.Tensor:
    return torch.cat([-(part.exp() * part).sum(-1) for part in chances.split(_ROWS_AT_ONCE)])
