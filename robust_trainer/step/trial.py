"""Tools for a trial: running the user's model on a few rows without a trace, and comparing what comes out."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from .. import randomness
from ..compat.adapter import Batch, TrainerAdapter
from ..engines import Engine
from ..engines.tensors import in_eval_mode, unwrapped
from .pieces import BOUNDS

LAYOUT_KEYS = ("attention_mask", "position_ids", "seq_idx", *BOUNDS)  # They say where in a batch its sequences are.
METRIC_MODES = ("train", "eval")  # Releases of trl differ in which they take a trial for.
EXACT = 1e-3  # The relative difference that rounding in float32 stays under.
_ROUGH = 0.1  # The same, in 16 bits or TF32.
_TF32_UNIT = 2.0**-10
_SAMPLED_PAIRS = 8
_LARGEST_SAMPLED = 1 << 25


@contextlib.contextmanager
def trial_mode(engine: Engine, with_gradient: bool) -> Iterator[torch.nn.Module]:
    """Gives the model to call, without dropout. Afterwards trl's metrics and the random state are as they were.

    A sharded model is called through its engine, and never with a gradient, since a backward pass would count there.
    """
    trainer = engine.trainer
    adapter = engine.adapter
    metrics = {mode: adapter.running_metrics(mode) for mode in METRIC_MODES}
    try:
        for mode in METRIC_MODES:
            adapter.restore_running_metrics({**metrics[mode], "lists": {}}, mode)
        with (
            randomness.preserved(),
            in_eval_mode(trainer.model_wrapped),
            torch.set_grad_enabled(with_gradient and not engine.is_sharded),
            trainer.compute_loss_context_manager(),
        ):
            yield trainer.model_wrapped if engine.is_sharded else unwrapped(trainer.model)
    finally:
        engine.forget_trial()
        for mode in METRIC_MODES:
            adapter.restore_running_metrics(metrics[mode], mode)


def sequences(batch: Batch) -> list[dict[str, torch.Tensor]]:
    """Each sequence of a batch of text as a batch of its own, without padding or packing."""
    return list(itertools.chain.from_iterable(sequences_by_row(batch)))


def sequences_by_row(batch: Batch) -> list[list[dict[str, torch.Tensor]]]:
    """The same, in one list for each row of the batch. Only a packed or padding-free row has several."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2:
        return []

    def has(name: str) -> bool:
        return getattr(batch.get(name), "shape", None) == ids.shape

    def places_in(row: int) -> list[torch.Tensor]:
        places = torch.arange(ids.shape[1], device=ids.device)
        if has("attention_mask"):
            places = places[batch["attention_mask"][row] != 0]
        if not has("position_ids"):
            return [places]
        starts = (batch["position_ids"][row][places] == 0).nonzero().flatten().tolist()
        return list(places.tensor_split([start for start in starts if start]))

    names = [name for name in batch if has(name) and name not in LAYOUT_KEYS]
    return [
        [{name: batch[name][row][places][None] for name in names} for places in places_in(row)]
        for row in range(len(ids))
    ]


def rounding_unit(adapter: TrainerAdapter) -> float:
    """The relative size of one rounding in the run's arithmetic."""
    matmul = torch.backends.cuda.matmul  # Once the newer switch has been set, reading the older one raises.
    is_tf32 = matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32
    return max(torch.finfo(adapter.compute_dtype).eps, _TF32_UNIT if is_tf32 else 0.0)


def tolerance_of(adapter: TrainerAdapter) -> float:
    """The relative difference that the run's precision may cause by rounding alone."""
    return EXACT if rounding_unit(adapter) < _TF32_UNIT else _ROUGH


class GradientSample:
    """Takes and compares gradients of a few trainable tensors from all over a model. No ``.grad`` is touched."""

    def __init__(self, model: torch.nn.Module, tolerance: float) -> None:
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        small = [weight for weight in trainable if weight.numel() <= _LARGEST_SAMPLED]
        # In pairs, as half of an adapter has no gradient at first.
        starts = np.linspace(0, max(len(small) - 2, 0), _SAMPLED_PAIRS).astype(int)
        self._tensors = list({weight: None for start in starts for weight in small[start : start + 2]})
        self.tolerance = tolerance

    def of(self, loss: torch.Tensor) -> torch.Tensor:
        """The sampled gradient as one vector. It is empty if the loss was computed without one."""
        if not (loss.requires_grad and self._tensors):
            return loss.new_zeros(0)
        parts = torch.autograd.grad(loss, self._tensors, allow_unused=True)
        # An expert that no token chose has a gradient of zero, whether or not it was called.
        pairs = zip(parts, self._tensors, strict=True)
        filled = [torch.zeros_like(weight) if part is None else part for part, weight in pairs]
        return torch.cat([part.to_dense().flatten().to(loss) for part in filled])

    def agree(self, ours: torch.Tensor, reference: torch.Tensor) -> bool:
        return ours.shape == reference.shape and bool((ours - reference).norm() <= self.tolerance * reference.norm())
