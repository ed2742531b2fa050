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


def lay_out(group: Group, dtype: torch.dtype) -> tuple[dict[str, torch.Tensor], list[np.ndarray]]:
    """The model's inputs, and for each row the places of its tokens among all positions."""
    if not group.is_tree:  # No token looks at the padding after it, so the kernel needs no mask.
        ids = np.stack([np.pad(row.ids, (0, group.span - len(row.ids)), "edge") for row in group.rows])
        places = [number * group.span + np.arange(len(row.ids)) for number, row in enumerate(group.rows)]
        return {"input_ids": torch.from_numpy(ids)}, places
    ids, depths = np.zeros((2, 1, group.size), np.int64)
    sees = np.eye(group.size, dtype=bool)
    places = []
    used = 0
    for number, row in enumerate(group.rows):
        shared = shared_length(group.rows[number - 1], row) if number else 0
        own = slice(used, used := used + len(row.ids) - shared)
        levels = np.arange(shared, len(row.ids))
        places.append(np.concatenate([places[-1][:shared] if number else levels[:0], np.arange(own.start, own.stop)]))
        ids[0, own] = row.ids[shared:]
        depths[0, own] = levels
        sees[own, places[-1]] = np.arange(len(row.ids)) <= levels[:, None]
    mask = torch.zeros(sees.shape, dtype=dtype).masked_fill_(~torch.from_numpy(sees), torch.finfo(dtype).min)
    inputs = {"input_ids": torch.from_numpy(ids), "position_ids": torch.from_numpy(depths)}
    return {**inputs, "attention_mask": mask[None, None]}, places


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

    def __call__(self, model: torch.nn.Module, group: Group, slot_count: int) -> Scores:
        inputs, places = lay_out(group, self.dtype)
        pairs = list(zip(group.rows, places, strict=True))
        labelled = [(row, place, np.flatnonzero(row.labels[1:] != IGNORED)) for row, place in pairs]
        sources, of_label = np.unique(np.concatenate([place[at] for _, place, at in labelled]), return_inverse=True)
        others = np.setdiff1d(np.concatenate(places), sources) if self.tallies_all else sources[:0]
        logits = self._logits(model, inputs, torch.from_numpy(sources), torch.from_numpy(others))

        def moved(*parts: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(parts).astype(np.int64)).to(logits[0].device)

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
        self, model: torch.nn.Module, inputs: dict[str, torch.Tensor], sources: torch.Tensor, others: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Narrowed inside the model, so that whatever it does to its logits is still done."""
        trainer = self.adapter.trainer
        is_narrowed = False

        def narrowed(forward: Original, hidden: torch.Tensor) -> torch.Tensor:
            nonlocal is_narrowed
            is_narrowed = True
            flat = hidden.flatten(0, 1)
            logits = forward(flat[sources.to(flat.device)][None])
            with torch.no_grad():
                rest = [forward(flat[others.to(flat.device)][None])] if self.tallies_all else []
            return torch.cat([logits, *rest], 1) if rest else logits

        head = cast(Any, unwrapped(trainer.model)).get_output_embeddings()
        with self.adapter.attach(Hook.HEAD, narrowed, head) if self.narrows_head else contextlib.nullcontext():
            logits = model(
                **{name: one.to(trainer.args.device) for name, one in inputs.items()}, use_cache=False
            ).logits
        flat = logits.flatten(0, 1)
        if not is_narrowed:
            return flat[sources.to(flat.device)], flat.detach()[others.to(flat.device)]
        return flat[: len(sources)] if len(others) else flat, flat.detach()[len(sources) :]


def _entropy(chances: torch.Tensor) -> torch.Tensor:
    return torch.cat([-(part.exp() * part).sum(-1) for part in chances.split(_ROWS_AT_ONCE)])
