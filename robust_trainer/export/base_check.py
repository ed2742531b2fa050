"""Compares an adapter's rebuilt base with the one that the run recorded."""

from collections.abc import Collection
from typing import Any

import torch

from ..checkpoints.base_model import decomposes_the_base, is_same_after_a_merge
from ..checkpoints.settings import base_digest
from ..checkpoints.weights import sample_of
from ..formats import Settings
from .base import plain

ROUNDINGS = (torch.float32, torch.bfloat16, torch.float16)
_DECOMPOSITION_ERROR = 1e-3


def roundings_by_values(model: Any, values: Settings, stored: Collection[str]) -> set[torch.dtype]:
    """The dtypes that make this base the recorded one, if it is rounded to them. ``stored`` weights replace its own."""
    held = {plain(name): weight for name, weight in model.named_parameters(remove_duplicate=False) if _is_bases(name)}
    replaced = set(map(plain, stored))
    is_decomposed = decomposes_the_base(model.peft_config["default"])
    found = set(ROUNDINGS)
    for name, recorded in values.items():
        weight = held.get(plain(name)) if _is_bases(name) and plain(name) not in replaced else None
        if type(weight) is torch.nn.Parameter and None not in recorded:
            is_inexact = is_decomposed and "base_layer" in name.split(".")
            found = {dtype for dtype in found if _agrees(weight, recorded, dtype, is_inexact)}
    return found


def _is_bases(name: str) -> bool:
    return "default" not in name.split(".")


def _agrees(weight: torch.Tensor, recorded: list[float], rounding: torch.dtype, is_inexact: bool) -> bool:
    """``is_inexact`` is for a weight that PiSSA or its like has changed, which no two machines do to the bit."""
    found = torch.tensor(sample_of(weight)).to(rounding).float()
    expected = torch.tensor(recorded).to(weight.dtype).float()
    if found.shape != expected.shape:
        return False
    if is_inexact and len(found):
        share = max(_DECOMPOSITION_ERROR, 4 * torch.finfo(weight.dtype).eps)
        return torch.allclose(found, expected, rtol=0, atol=share * expected.abs().max().item())
    return is_same_after_a_merge(found, expected)


def roundings_by_digest(model: Any, digest: str) -> set[torch.dtype]:
    """The same for an earlier release's manifest, which has only a digest. Extra weights were trained, or frozen."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    bases = [weight for name, weight in model.named_parameters() if not weight.requires_grad or _is_bases(name)]
    return {dtype for held in (frozen, bases) for dtype in ROUNDINGS if base_digest(held, dtype) == digest}
