"""Stochastic rounding from float32 to a 16-bit type, which on average loses nothing of a small change."""

import random

import torch

from ..engines.tensors import local

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # Of float32's mantissa.
_NOISE_BITS = 16


def is_narrow(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _DROPPED_BITS


class Dither:
    """The noise that rounds a run's updates, which depends on nothing but the step and the order of the calls.

    It is one fixed pattern of ``size`` numbers, shifted by a new random amount at each use. Both are drawn on the host,
    because two models of GPU draw other numbers from one seed, and replicas would then drift apart.
    """

    def __init__(self, size: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self._pattern = torch.randint(1 << _NOISE_BITS, (size,), generator=generator, dtype=torch.int32, device="cpu")
        self._pattern_on: dict[torch.device, torch.Tensor] = {}
        self._shifts = random.Random(0)

    def begin_step(self, step: int) -> None:
        self._shifts.seed(step)

    def round_into(self, target: torch.Tensor, exact: torch.Tensor) -> None:
        """Write ``exact`` into ``target``, each value to the neighbour above or below, the nearer the likelier."""
        target = local(target)
        exact = local(exact).to(target.device)
        if not is_narrow(target):
            target.copy_(exact)
            return
        parts = exact.float().reshape(-1).split(len(self._pattern))
        target.copy_(torch.cat([self._rounded(part, target.dtype) for part in parts]).view(target.shape))

    def _rounded(self, exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if exact.device not in self._pattern_on:
            self._pattern_on[exact.device] = self._pattern.to(exact.device)
        dropped = (1 << _DROPPED_BITS[dtype]) - 1
        noise = self._pattern_on[exact.device][: len(exact)] + self._shifts.getrandbits(_NOISE_BITS)
        # The noise carries into the bits that are kept as often as the dropped ones are large.
        bits = noise.bitwise_and_(dropped).add_(exact.view(torch.int32)).bitwise_and_(~dropped)
        # A carry could turn a NaN into a number.
        return torch.where(exact.isnan(), exact, bits.view(torch.float32)).to(dtype)
