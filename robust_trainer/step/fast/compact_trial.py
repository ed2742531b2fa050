"""The trial of compaction, which shows that the run's own loss and its gradient stay as they are."""

import contextlib
import copy
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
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
from ..trial import GradientSample, rounding_unit, tolerance_of
from .compact import Compactor
from .compact_call import Doubt
from .loss_watch import LossWatch, Operation
from .training_mode import as_in_training

_WIDTHS = (24, 17, 21, 12)  # An even number of rows, since a loss may take them in pairs.
_SHARED = 6
_LEAST_TOLERANCE = 1e-5
_IN_STATISTICS = "what your loss logs or keeps depends on what the model computes for it (mask those statistics)"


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


class _Outcome(NamedTuple):
    """What one call of the loss gives. ``leftovers`` are the numbers that it logs, or keeps for its next call."""

    loss: float
    gradient: torch.Tensor
    leftovers: list[torch.Tensor]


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
        self.tried: set[Operation] = set()  # What the loss did in the run's present state.

    def objections(self) -> dict[Doubt, str]:
        """Collective. Why each doubt remains, if it does."""
        if why := self._ranks.first(self._state.why_not_restored):
            return dict.fromkeys(
                Doubt, f"a trial of your loss might change what it calls {why!r}, which can't be set back"
            )
        found = self._objections_now(list(Doubt))
        follows_a_schedule = self._ranks.most(bool(self._state.names & {"global_step", "epoch"}))
        if follows_a_schedule and Doubt.READS_PADDING not in found:  # A pass can't see a read that has no gradient.
            state = self._engine.trainer.state
            last_epoch = max(state.num_train_epochs - 0.5, 0)
            with (
                assigned(state, "global_step", state.max_steps - 1),
                assigned(state, "epoch", last_epoch),
                assigned(self, "tried", set()),  # What passes there may not pass at an earlier step.
            ):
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
        found = {doubt: self._objection(doubt, stocks) for doubt in doubts}
        return {doubt: why for doubt, why in found.items() if why}

    def _objection(self, doubt: Doubt, stocks: _Outcome) -> str | None:
        """Collective. Why the doubt remains on any rank, if it does."""
        compactor = self._compactor.for_a_trial_of(doubt)
        try:
            ours = self._outcome(compactor)
            why = self._difference(doubt, compactor, ours, stocks)
        except Exception as error:
            why = f"a compacted trial failed ({type(error).__name__}: {str(error)[:200]})"
        if why := self._ranks.first(why):
            return why
        if doubt is not Doubt.READS_PADDING or not self._ranks.most(self._leave_other_numbers(ours, stocks)):
            return None
        # Stock's kernels have other shapes, and round differently. These differ in nothing but the padding.
        undistorted = self._outcome(self._compactor.for_a_trial_of(doubt, distorts_padding=False))
        return _IN_STATISTICS if self._ranks.most(self._leave_other_numbers(ours, undistorted)) else None

    def _difference(self, doubt: Doubt, compactor: Compactor, ours: _Outcome, stocks: _Outcome) -> str | None:
        if compactor.is_in_doubt(doubt):
            return doubt.value
        is_same_loss = math.isclose(ours.loss, stocks.loss, rel_tol=self._gradients.tolerance / 4)
        if is_same_loss and self._gradients.agree(ours.gradient, stocks.gradient):
            return None
        return doubt.value if doubt is Doubt.READS_PADDING else "a trial gave another loss or gradient than stock"

    def _leave_other_numbers(self, one: _Outcome, other: _Outcome) -> bool:
        if [values.shape for values in one.leftovers] != [values.shape for values in other.leftovers]:
            return True
        tolerance = max(rounding_unit(self._engine.adapter), _LEAST_TOLERANCE)
        pairs = zip(one.leftovers, other.leftovers, strict=True)
        return any((ours - theirs).norm() > tolerance * theirs.norm() for ours, theirs in pairs)

    def _outcome(self, compactor: Compactor | None) -> _Outcome:
        trainer = self._engine.trainer
        adapter = self._engine.adapter
        watch = LossWatch(adapter, keeps_values=True)
        logged: list[object] = []

        def log(_: object, logs: dict[str, object], *_args: object, **_kwargs: object) -> None:
            logged.extend(filter(torch.is_tensor, logs.values()))

        with contextlib.ExitStack() as stack:
            model = stack.enter_context(as_in_training(self._engine, with_gradient=True))
            stack.enter_context(self._state.snapshot())
            stack.enter_context(adapter.attach(Hook.LOG, log))
            stack.enter_context(watch.watching())
            stack.enter_context(adapter.attach(Hook.BACKWARD, ignore))  # A loss may run that for a term of its own.
            if not self._engine.is_sharded:
                stack.enter_context(weights_unwatched(trainer.model))
            if compactor:
                stack.enter_context(compactor.compacting())
            copies = copy.deepcopy(self._batch)  # A loss may change its batch.
            count = torch.tensor(sum(_WIDTHS), device=trainer.args.device) if self._is_counted else None
            values = {"model": model, "inputs": adapter.prepared(copies), "num_items_in_batch": count}
            loss = installed_call(adapter.base, "compute_loss", values).to(trainer.compute_loss).mean()
            self.tried |= watch.operations
            kept = OwnState(trainer, code_of_loss(trainer)).arrays
            leftovers = [_as_numbers(values) for values in (*watch.values, *logged, *kept)]
            return _Outcome(float(loss.detach()), self._gradients.of(loss), leftovers)


def _as_numbers(values: Any) -> torch.Tensor:
    """A finite copy of a tensor or an array. One that holds no plain numbers gives none."""
    if isinstance(values, np.ndarray):
        return torch.tensor(np.nan_to_num(values.astype(float)) if values.dtype.kind in "biuf" else ())
    is_plain = type(values) in (torch.Tensor, torch.nn.Parameter) and values.layout is torch.strided
    if not is_plain or values.is_meta:
        return torch.zeros(0)
    return values.detach().to("cpu", torch.float64, copy=True).nan_to_num(0, 0, 0)
