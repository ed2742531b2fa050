"""One compacted call of the model: gathers a module's arguments, and spreads its results back to stock's shape."""

from enum import Enum
from typing import NamedTuple

import numpy as np
import torch

from .distinct import Distinct
from .scoring import upload

_DISTORTION = -4.0


class Doubt(Enum):
    """What a pass can show to be wrong with compaction, and the words for that."""

    READS_PADDING = "the loss depends on what the model computes for the padding"
    PREFIXES_DIFFER = "rows that begin alike get different activations, as under dropout or bidirectional attention"


Evidence = dict[Doubt, list[torch.Tensor]]  # Truth values, which stay on their devices until the step is measured.


class _Indices(NamedTuple):
    """A ``Distinct`` on a device."""

    computed: torch.Tensor
    slots: torch.Tensor  # For each position, its stand-in's place among the computed ones.
    merged: torch.Tensor
    stand_ins: torch.Tensor  # Of the merged ones.


class CompactCall:
    """The positions of one call, which are kept for its recomputation.

    A tensor with a value for each position is either rows by width by features, or has all rows in one dimension.
    """

    def __init__(self, distinct: Distinct, tolerance: float, evidence: Evidence, distorts_padding: bool) -> None:
        computed = distinct.computed
        stand_ins = distinct.stand_ins.ravel()
        merged = distinct.merged
        self._on_host = [computed, np.searchsorted(computed, stand_ins), merged, stand_ins[merged]]
        self._on_devices: dict[torch.device, _Indices] = {}
        self._shape = distinct.stand_ins.shape
        self._padding = None if distinct.padding is None else int(np.searchsorted(computed, distinct.padding))
        self._tolerance = tolerance
        self._evidence = evidence
        self._distorts_padding = distorts_padding
        # The query, the key and the value are made from the same tensor, which is gathered once.
        self._latest: tuple[torch.Tensor, object, torch.Tensor] | None = None
        self.size = len(stand_ins)
        self.computed = len(computed)
        self.is_recomputing = False
        self.is_opened: dict[torch.nn.Module, bool] = {}  # Whether a module's parts are compacted instead of it.

    def _indices(self, device: torch.device) -> _Indices:
        if device not in self._on_devices:
            joined = upload(np.concatenate(self._on_host), device)
            self._on_devices[device] = _Indices(*joined.split(list(map(len, self._on_host))))
        return self._on_devices[device]

    def has_positions(self, tensor: torch.Tensor) -> bool:
        return tensor.shape[:-1] in (self._shape, (self.size,))

    def has_computed(self, tensor: torch.Tensor) -> bool:
        return tensor.shape[:-1] in ((1, self.computed), (self.computed,))

    def forget_latest(self) -> None:
        self._latest = None

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        state = (tensor.is_inference() or tensor._version, torch.is_grad_enabled())
        if self._latest and self._latest[0] is tensor and self._latest[1] == state:
            return self._latest[2]
        indices = self._indices(tensor.device)
        flat = tensor.flatten(0, -2)
        if len(indices.merged) and tensor.is_floating_point() and not self.is_recomputing:
            self._compare(flat.detach(), indices)
        gathered = flat.index_select(0, indices.computed)
        self._latest = (tensor, state, gathered[None] if tensor.dim() == 3 else gathered)
        return self._latest[2]

    def _compare(self, flat: torch.Tensor, indices: _Indices) -> None:
        kept = flat.index_select(0, indices.stand_ins)
        gaps = flat.index_select(0, indices.merged).sub_(kept).norm(dim=1)
        self._evidence[Doubt.PREFIXES_DIFFER].append((gaps > self._tolerance * kept.norm(dim=1)).any())

    def spread(self, tensor: torch.Tensor) -> torch.Tensor:
        flat = tensor.flatten(0, -2)
        if self._padding is not None and self._distorts_padding and tensor.is_floating_point():
            flat = flat.clone()
            flat[self._padding] *= _DISTORTION
        if self._padding is not None and flat.requires_grad:
            flat.register_hook(self._check_padding)
        # Unlike that of indexing, its backward pass adds in a fixed order on every device, so resumes stay exact.
        spread = torch.nn.functional.embedding(self._indices(flat.device).slots, flat)
        return spread.unflatten(0, self._shape) if tensor.dim() == 3 else spread

    def _check_padding(self, gradient: torch.Tensor | None) -> None:
        """A gradient that isn't finite is no evidence. It is for the guard of the steps."""
        if gradient is not None:
            self._evidence[Doubt.READS_PADDING].append(gradient[self._padding].abs().amax() > 0)
