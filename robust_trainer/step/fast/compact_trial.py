"""The trial of compaction, which shows that the run's own loss and its gradient stay as they are."""

import contextlib
import copy
import itertools
import math
from typing import Any

import torch
from transformers import BatchEncoding

from ...compat.adapter import Batch
from ...compat.attacher import assigned
from ...compat.hooks import Hook, ignore
from ...compat.overrides import installed_call
from ...engines import Engine
from ...ranks import Ranks
from ..isolation import weights_unwatched
from ..own_state import OwnState, code_of_loss
from ..pieces import BOUNDS, IGNORED
from ..trial import GradientSample, tolerance_of
from .compact import Compactor
from .compact_call import Doubt
from .training_mode import as_in_training

_WIDTHS = (24, 17, 21, 12)  # An even number of rows, since a loss may take them in pairs.
_SHARED = 6


def small_batch(inputs: Batch, pad_id: int) -> Batch:
    """A few short rows that begin alike, cut from a real batch with all of its columns, which the loss may need.

    Each has the start of the first row, the end of its own, where the labels are, and padding as the collator makes it.
    """
    count, width = inputs["input_ids"].shape
    mask = inputs.get("attention_mask")
    has_mask = getattr(mask, "shape", None) == (count, width)
    is_real = (mask != 0).cpu() if has_mask else torch.ones(count, width, dtype=torch.bool)
    is_real |= ~is_real.any()
    with_tokens = is_real.any(1).nonzero().flatten().tolist()
    rows = list(itertools.islice(itertools.cycle(with_tokens), len(_WIDTHS)))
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
            is_index = column.dtype in (torch.int32, torch.int64)  # On a GPU, one out of range would end the process.
            return column[rows].clamp(max=min(_WIDTHS) - 1) if is_index else column[rows]
        flat = column.flatten(0, 1)
        filler = flat[padding[-1:]] if len(padding) else torch.full_like(flat[:1], fillers.get(name, 0))
        return torch.cat([flat, filler])[places]

    batch: dict[str, Any] = {name: cut(name, one) for name, one in inputs.items() if name not in (*BOUNDS, "seq_idx")}
    ids = batch["input_ids"]
    batch["attention_mask"] = (places >= 0).to(ids.device, mask.dtype if has_mask else torch.int64)
    if "position_ids" in batch:
        batch["position_ids"] = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
    return BatchEncoding(batch) if isinstance(inputs, BatchEncoding) else batch


class CompactTrial:
    """Runs the trainer's own loss on a small batch: as stock does, with distorted padding, and with shared prefixes.

    ``is_counted`` says whether upstream passes the step's number of labels to the loss.
    """

    def __init__(self, engine: Engine, ranks: Ranks, compactor: Compactor, batch: Batch, is_counted: bool) -> None:
        self._engine = engine
        self._ranks = ranks
        self._compactor = compactor
        self._batch = batch
        self._is_counted = is_counted
        self._gradients = GradientSample(engine.trainer.model, tolerance_of(engine.adapter))
        self._state = OwnState(engine.trainer, code_of_loss(engine.trainer))

    def objections(self) -> dict[Doubt, str]:
        """Collective. Why each doubt remains, if it does."""
        if why := self._ranks.first(self._state.why_not_restored):
            return dict.fromkeys(Doubt, f"a trial of your loss might change {why}, which can't be set back")
        found = self._objections_now(list(Doubt))
        follows_a_schedule = self._ranks.most(bool(self._state.names & {"global_step", "epoch"}))
        if follows_a_schedule and Doubt.READS_PADDING not in found:  # A pass can't see a read that has no gradient.
            state = self._engine.trainer.state
            last_epoch = max(state.num_train_epochs - 0.5, 0)
            with assigned(state, "global_step", state.max_steps - 1), assigned(state, "epoch", last_epoch):
                found |= self._objections_now([Doubt.READS_PADDING])
        return found

    def _objections_now(self, doubts: list[Doubt]) -> dict[Doubt, str]:
        stocks = None
        why = None
        try:
            stocks = self._outcome(None)
        except Exception as error:
            why = f"the loss fails on a trial's four short rows ({type(error).__name__}: {str(error)[:200]})"
        if why := self._ranks.first(why):
            return dict.fromkeys(doubts, why)
        assert stocks is not None
        found = {doubt: self._ranks.first(self._objection(doubt, *stocks)) for doubt in doubts}
        return {doubt: why for doubt, why in found.items() if why}

    def _objection(self, doubt: Doubt, stocks_loss: float, stocks_gradient: torch.Tensor) -> str | None:
        compactor = self._compactor.for_a_trial_of(doubt)
        try:
            loss, gradient = self._outcome(compactor)
        except Exception as error:
            return f"a compacted trial failed ({type(error).__name__}: {str(error)[:200]})"
        if compactor.is_in_doubt(doubt):
            return doubt.value
        is_same_loss = math.isclose(loss, stocks_loss, rel_tol=self._gradients.tolerance / 4)
        if is_same_loss and self._gradients.agree(gradient, stocks_gradient):
            return None
        return doubt.value if doubt is Doubt.READS_PADDING else "a trial gave another loss or gradient than stock"

    def _outcome(self, compactor: Compactor | None) -> tuple[float, torch.Tensor]:
        """The loss and its sampled gradient."""
        trainer = self._engine.trainer
        adapter = self._engine.adapter
        with contextlib.ExitStack() as stack:
            model = stack.enter_context(as_in_training(self._engine, with_gradient=True))
            stack.enter_context(self._state.snapshot())
            stack.enter_context(adapter.attach(Hook.LOG, ignore))
            stack.enter_context(adapter.attach(Hook.BACKWARD, ignore))  # A loss may run that for a term of its own.
            if not self._engine.is_sharded:
                stack.enter_context(weights_unwatched(trainer.model))
            if compactor:
                stack.enter_context(compactor.compacting())
            copies = copy.deepcopy(self._batch)  # A loss may change its batch.
            count = torch.tensor(sum(_WIDTHS), device=trainer.args.device) if self._is_counted else None
            values = {"model": model, "inputs": adapter.prepared(copies), "num_items_in_batch": count}
            loss = installed_call(adapter.base, "compute_loss", values).to(trainer.compute_loss).mean()
            return float(loss.detach()), self._gradients.of(loss)
