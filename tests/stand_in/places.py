"""Where a tensor is said to be. The mark is on its storage, so that views and ``.data`` share it."""

import torch
from torch._C import _functorch

from tests.stand_in import cards

HOST = torch.device("cpu")
_true_device = torch.Tensor.__base__.device.__get__


def tensors_in(values):
    """The tensors among ``values``, and in the lists and tuples there."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _storage(tensor):
    """Its storage in the host's memory, or None if it is a meta or a sparse tensor."""
    while _functorch.is_functorch_wrapped_tensor(tensor):  # As inside vmap.
        tensor = _functorch.get_unwrapped(tensor)
    if tensor.is_meta or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage()


def place_of(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(_storage(tensor), "stand_in_place", None) or _true_device(tensor)


def put(result, place):
    """Marks every tensor in ``result`` as being at ``place``, and returns ``result``."""
    if place.type != "cuda":
        return result
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in([result]):
            storage = _storage(tensor)
            if storage is not None and not hasattr(storage, "stand_in_place"):
                cards.allocate(storage.nbytes())
                storage.stand_in_place = place
    return result


def saved_place(storage):
    """What ``torch.save`` notes of a storage."""
    place = getattr(storage, "stand_in_place", None)
    return None if place is None else str(place)


def load_to_place(storage, location):
    """Where ``torch.load`` puts a storage. None leaves the choice to torch."""
    if not location.startswith("cuda"):
        return None
    storage.stand_in_place = cards.named(location)
    return storage
