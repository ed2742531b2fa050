"""Handles the counts that trl gathers inside ``compute_loss``, when a batch runs in other passes than stock's."""

import contextlib
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import torch
from trl import SFTTrainer

from . import versions
from .adapter import Batch, TrainerAdapter
from .attacher import assigned
from .hooks import Hook, Original

# Later releases gather the entropy's sum. Earlier ones gather each rank's mean over its real tokens.
_FLOATS_ARE_SUMS = "entropy_sum" in SFTTrainer.compute_loss.__code__.co_varnames
# trl 0.15.0 gathers the logits themselves, so every rank's pass must have the same shape.
GATHERS_LOGITS = "compute_token_accuracy" in SFTTrainer.compute_loss.__code__.co_names


def counts_off_device(inputs: Batch) -> bool:
    """Whether trl would gather a count of these tokens that is not on the accelerator's device, which fails."""
    return bool(versions.COUNT_WITHOUT_DEVICE) and "attention_mask" not in inputs and "position_ids" in inputs


@contextlib.contextmanager
def counted_on_device(
    adapter: TrainerAdapter, model: torch.nn.Module, inputs: Batch, device: torch.device
) -> Iterator[None]:
    """Steer trl 0.16 to its padded path, which counts on the device, with a mask that the model never sees."""

    def add_mask(*_: object) -> None:
        inputs["attention_mask"] = torch.ones(inputs["position_ids"].size(1), dtype=torch.long, device=device)

    with adapter.register(Hook.AFTER_FORWARD, add_mask, model):
        try:
            yield
        finally:
            inputs.pop("attention_mask", None)


class Tally(IntEnum):
    """The sums over a micro-batch that trl's metrics are made of."""

    LABELS = 0
    CORRECT = 1
    LABEL_ENTROPY = 2
    TOKENS = 3
    TOKEN_ENTROPY = 4


def _gathered(adapter: TrainerAdapter, tally: torch.Tensor) -> torch.Tensor:
    """Collective. The tallies by rank, column and micro-batch.

    As in trl, an epoch's last step may leave out ranks that only repeat rows.
    """
    return adapter.trainer.accelerator.gather_for_metrics(tally.T[None].contiguous()).cpu().double()


def _metrics(sums: torch.Tensor, of_all_tokens: bool) -> list[dict[str, float]]:
    entropy, count = (Tally.TOKEN_ENTROPY, Tally.TOKENS) if of_all_tokens else (Tally.LABEL_ENTROPY, Tally.LABELS)
    pooled = sums.sum(0, keepdim=True)
    parts = pooled if _FLOATS_ARE_SUMS else sums
    entropies = (parts[:, entropy] / parts[:, count].clamp(min=1)).mean(0).tolist()
    accuracies = (pooled[0, Tally.CORRECT] / pooled[0, Tally.LABELS].clamp(min=1)).tolist()
    return [
        {"entropy": mean_entropy, "mean_token_accuracy": accuracy}
        for mean_entropy, accuracy in zip(entropies, accuracies, strict=True)
    ]


def logged_metrics(adapter: TrainerAdapter, tally: torch.Tensor, of_all_tokens: bool) -> list[dict[str, float]]:
    """Collective. What trl would log for each micro-batch."""
    return _metrics(_gathered(adapter, tally), of_all_tokens)


def log_tally(adapter: TrainerAdapter, tally: torch.Tensor, of_all_tokens: bool) -> None:
    """Collective. Adds the tally to trl's running metrics, on a release that keeps any."""
    if adapter.collects_metrics:
        sums = _gathered(adapter, tally)
        adapter.add_metrics(_metrics(sums, of_all_tokens), int(sums[:, Tally.TOKENS].sum()))


class Gathers:
    """Makes all the passes over one micro-batch gather like a single pass over the whole of it.

    The other ranks see the same collectives however this rank cuts or retries its batch, so ranks need not agree
    on their pieces, and the logged metrics are those of the whole batch.
    """

    def __init__(self, adapter: TrainerAdapter, mode: str = "train") -> None:
        self._adapter = adapter
        self._mode = mode
        self._answers: list[object] = []
        self._counted: list[Any] = []
        self._passing = False
        self._totals: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def label_count_shared(self, whole: Batch, share: float) -> Iterator[None]:
        """Gives a piece its share of an evaluation batch's label count, which transformers 4.57 counts and gathers."""

        def count(call: Original, _piece: Batch, device: torch.device) -> object:
            if not self._counted:
                with assigned(self, "_passing", True):
                    self._counted.append(call([whole], device))
            return self._counted[0] if self._counted[0] is None or share in (0, 1) else self._counted[0] * share

        with self._adapter.attach(Hook.LABEL_COUNT, count):
            yield

    def restart(self) -> None:
        """Forget the pieces so far. What the other ranks already answered is not asked again."""
        self._totals.clear()

    @contextlib.contextmanager
    def piece(self, token_share: float, last: bool) -> Iterator[None]:
        position = -1
        before = self._adapter.running_metrics(self._mode) if not last or self._mode != "train" else None

        def gather(call: Original, value: Any) -> object:
            nonlocal position
            if self._passing:
                return call(value)
            position += 1
            if position < len(self._answers):
                return self._answers[position]
            if torch.is_tensor(value) and value.dim() == 0 and (not last or position in self._totals):
                is_mean = value.is_floating_point() and not _FLOATS_ARE_SUMS
                value = (value.detach() * token_share if is_mean else value.detach()) + self._totals.get(position, 0)
                self._totals[position] = value
            if not last:
                return torch.atleast_1d(value) if torch.is_tensor(value) else value
            self._answers.append(call(value))
            return self._answers[-1]

        counts = False
        try:
            with self._adapter.attach(Hook.GATHER, gather):
                yield
            counts = last
        finally:
            if before is not None and not counts:
                self._adapter.restore_running_metrics(before, self._mode)
