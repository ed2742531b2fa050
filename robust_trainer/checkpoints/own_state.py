"""Copies, compares and checks the states of a team's own objects, which ``register_state`` takes."""

import copy
import io
from collections import OrderedDict
from typing import Any

import torch


def why_not_loadable(state: object) -> str | None:
    try:
        torch.save(state, buffer := io.BytesIO())
        buffer.seek(0)
        torch.load(buffer, "cpu", weights_only=True)
    except Exception as error:  # Pickling fails in as many ways as there are objects.
        return str(error).rpartition("WeightsUnpickler error:")[2].strip().split(" was not")[0][:200]
    return None


def copied(value: Any) -> Any:
    """Copy a state. ``deepcopy`` would refuse a tensor that is part of a graph."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, copied(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    try:
        return copy.deepcopy(value)
    except TypeError:  # It can't be pickled either, which the next save reports.
        return value


def is_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(is_equal, one, other))
    if isinstance(one, torch.Tensor):
        is_alike = (one.device, one.dtype, one.shape) == (other.device, other.dtype, other.shape)
        return is_alike and (torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True))
    return repr(one) == repr(other)
