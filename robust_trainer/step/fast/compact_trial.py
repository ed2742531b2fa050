"""The trial of compaction, which shows that the run's own loss and its gradient stay as they are."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from ...compat.adapter import Batch
from ...compat.hooks import Hook, ignore
from ...compat.overrides import installed_call
from ...engines import Engine
from ...ranks import Ranks
from ..own_state import OwnState
from ..pieces import BOUNDS, IGNORED
from ..trial import GradientSample, tolerance_of
from .compact import Compactor
from .compact_call import Doubt
from .training_mode import as_in_training

_WIDTHS = (24, 17, 21, 12)  # An even number of rows, since a loss may take them in pairs.
_SHARED = 6


def small_batch(inputs: Batch, pad_id: int) -> dict[str, Any]:
    """A few short rows that begin alike, cut from a real batch with all of its columns, which the loss may need.

    Each has the start of the first row, the end of its own, where the labels are, and padding as the collator makes it.
    """
    count, width = inputs["input_ids"].shape
    mask = inputs.get("attention_mask")
    has_mask = getattr(mask, "shape", None) == (count, width)
    is_real = (mask != 0).cpu() if has_mask else torch.ones(count, width, dtype=torch.bool)
    rows = [number % count for number in range(len(_WIDTHS))]
    real = [row * width + is_real[row].nonzero().flatten() for row in rows]
    start = real[0][torch.arange(_SHARED) % len(real[0])]
    ends = [its[torch.arange(_SHARED - wanted, 0) % len(its)] for its, wanted in zip(real, _WIDTHS, strict=True)]
    places = torch.nn.utils.rnn.pad_sequence([torch.cat([start, end]) for end in ends], True, -1)
    padding = (~is_real).flatten().nonzero().flatten()
    fillers = {"input_ids": pad_id, "labels": IGNORED, "shift_labels": IGNORED}

    def cut(name: str, column: Any) -> object:
        if isinstance(column, list | tuple) and len(column) == count:
            return [column[row] for row in rows]
        if not torch.is_tensor(column) or column.shape[:1] != (count,):
            return column
        if column.shape[:2] != (count, width):
            return column[rows]
        flat = column.flatten(0, 1)
        filler = flat[padding[-1:]] if len(padding) else torch.full_like(flat[:1], fillers.get(name, 0))
        return torch.cat([flat, filler])[places]

    batch: dict[str, Any] = {name: cut(name, one) for name, one in inputs.items() if name not in (*BOUNDS, "seq_idx")}
    ids = batch["input_ids"]
    batch["attention_mask"] = (places >= 0).to(ids.device, mask.dtype if has_mask else torch.int64)
    if "position_ids" in batch:
        batch["position_ids"] = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    return batch


class CompactTrial:
    """Runs the trainer's own loss on a small batch: as stock does, with distorted padding, and with shared prefixes."""

    def __init__(self, engine: Engine, ranks: Ranks, compactor: Compactor, batch: Mapping[str, Any]) -> None:
        self._engine = engine
        self._ranks = ranks
        self._compactor = compactor
        self._batch = batch
        self._gradients = GradientSample(engine.trainer.model, tolerance_of(engine.adapter))

    def objections(self, is_counted: bool) -> dict[Doubt, str]:
        """Collective. Why each doubt remains, if it does."""
        state = OwnState(self._engine.trainer)
        if why := self._ranks.first(state.why_not_restored):
            return dict.fromkeys(Doubt, f"a trial of your loss would move {why}, which can't be set back")
        stocks = None
        why = None
        try:
            stocks = self._outcome(state, is_counted, None)
        except Exception as error:
            why = f"the loss fails on a trial's four short rows ({type(error).__name__}: {str(error)[:200]})"
        if why := self._ranks.first(why):
            return dict.fromkeys(Doubt, why)
        assert stocks is not None
        found = {doubt: self._ranks.first(self._objection(state, is_counted, doubt, stocks)) for doubt in Doubt}
        return {doubt: why for doubt, why in found.items() if why}

    def _objection(
        self, state: OwnState, is_counted: bool, doubt: Doubt, stocks: tuple[float, torch.Tensor]
    ) -> str | None:
        stocks_loss, stocks_gradient = stocks
        compactor = self._compactor.for_a_trial_of(doubt)
        try:
            loss, gradient = self._outcome(state, is_counted, compactor)
        except Exception as error:
            return f"a compacted trial failed ({type(error).__name__}: {str(error)[:200]})"
        if compactor.is_in_doubt(doubt):
            return doubt.value
        is_same_loss = math.isclose(loss, stocks_loss, rel_tol=self._gradients.tolerance / 4)
        if is_same_loss and self._gradients.agree(gradient, stocks_gradient):
            return None
        return doubt.value if doubt is Doubt.READS_PADDING else "a trial gave another loss or gradient than stock"

    def _outcome(self, state: OwnState, is_counted: bool, compactor: Compactor | None) -> tuple[float, torch.Tensor]:
        """The loss and its sampled gradient."""
        trainer = self._engine.trainer
        adapter = self._engine.adapter
        with contextlib.ExitStack() as stack:
            model = stack.enter_context(as_in_training(self._engine, with_gradient=True))
            stack.enter_context(state.restored(self._engine.is_sharded))
            stack.enter_context(adapter.attach(Hook.LOG, ignore))
            if compactor:
                stack.enter_context(compactor.compacting())
            copies = {name: one.clone() if torch.is_tensor(one) else one for name, one in self._batch.items()}
            count = torch.tensor(sum(_WIDTHS), device=trainer.args.device) if is_counted else None
            values = {"model": model, "inputs": adapter.prepared(copies), "num_items_in_batch": count}
            loss = installed_call(adapter.base, "compute_loss", values).to(trainer.compute_loss).mean()
            return float(loss.detach()), self._gradients.of(loss)
