"""Compares the trainable weights in a folder with the model's, by a few values of each."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from ..engines.tensors import plain_name
from .weights import WeightIndex, sample_of, saved_tensors


def differing(
    index: WeightIndex, state: Mapping[str, torch.Tensor], folder: Path
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each trainable weight of ``state`` that the folder has other values for: its name there, and those values.

    A weight that is saved under another name or in another shape can't be placed, and is passed over.
    """
    trainable = [name for name in state if plain_name(name) in index.trainable_names]
    by_saved_name = {index.name_in_a_save(plain_name(name)): name for name in trainable}
    for saved_name, saved in saved_tensors(folder):
        name = by_saved_name.get(saved_name)
        if name is not None and _is_comparable(state[name], saved) and not _are_alike(state[name], saved):
            yield name, saved


def _is_comparable(held: torch.Tensor, saved: torch.Tensor) -> bool:
    is_plain = type(held) in (torch.Tensor, torch.nn.Parameter) and not held.is_meta
    are_floats = all(tensor.is_floating_point() and tensor.element_size() > 1 for tensor in (held, saved))
    return is_plain and are_floats and held.shape == saved.shape


def _are_alike(held: torch.Tensor, saved: torch.Tensor) -> bool:
    """A save or a load may round the values, and transformers 5 stores some matrices in another order."""
    narrower = max(held.dtype, saved.dtype, key=lambda dtype: torch.finfo(dtype).eps)
    samples = [torch.tensor(sample_of(tensor), dtype=torch.float64).to(narrower) for tensor in (held, saved)]
    return torch.equal(*samples) or _sum_of_bits(held.to(narrower)) == _sum_of_bits(saved.to(narrower))


def _sum_of_bits(tensor: torch.Tensor) -> int:
    """A checksum that doesn't depend on the order of the values."""
    return int(tensor.detach().reshape(-1).contiguous().view(torch.int16).sum())
