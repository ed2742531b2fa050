"""What Python asks of torch: moves, new tensors, and reads. Here devices are kept apart, and waits are counted."""

import collections
import sys
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from tests.stand_in import cards
from tests.stand_in.kernels import drawing_on
from tests.stand_in.places import HOST, place_of, put, tensors_in

waits = collections.Counter()

_NOT_CALLERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent) + "/")
_DESCRIPTIONS = {"__get__", "size", "dim", "numel", "stride", "data_ptr", "untyped_storage", "is_floating_point"}
_READS_OF_VALUES = {"item", "tolist", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
_READS_OF_VALUES |= {"__format__", "__contains__"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_MAY_MIX = {"__set__", "set_", "backward", "grad", "_has_compatible_shallow_copy_type"}
_TAKE_NO_HOST_SCALARS = ("stack", "cat", "_fused")


def note_wait(kind):
    """Counts a wait against the nearest line that is neither torch's nor the stand-in's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    file = "/".join(Path(frame.f_code.co_filename).parts[-3:])
    waits[kind, f"{file}:{frame.f_lineno}"] += 1


def _note_transfer(source, target):
    if source.type == "cuda" and target == HOST:
        note_wait("read")
    elif source == HOST and target.type == "cuda":
        note_wait("upload")


def _copied_to(tensor, place):
    with _disable_current_modes():
        return put(tensor.clone(), place)


def _move(tensor, target, dtype=None, non_blocking=False, copy=False):
    source = place_of(tensor)
    if "meta" in (source.type, target.type):
        return tensor.to(target if target.type == "meta" else HOST, dtype, copy=copy)
    if source == target:
        return tensor.to(HOST, dtype, copy=copy)
    if not non_blocking:
        _note_transfer(source, target)
    with _disable_current_modes():  # Or the copy would be marked as its source is.
        moved = put(tensor.to(HOST, dtype, copy=True), target)
    if moved.grad_fn is not None:
        moved.grad_fn.register_hook(lambda gradients, _: (_copied_to(gradients[0], source),))
    return moved


def _spelled_out(args, kwargs):
    """A bare number is a device only in a build of torch that has an accelerator."""
    if args and type(args[0]) is int:
        args = (cards.named(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": cards.named(kwargs["device"])}
    return args, kwargs


def _describe_device(function, *args, **kwargs):
    if args and type(args[0]) is int and function is torch.device:
        return torch.device("cuda", args[0])
    args, kwargs = _spelled_out(args, kwargs)
    return function(*args, **kwargs)


def _to(function, tensor, *args, copy=False, **kwargs):
    if args and torch.is_tensor(args[0]):
        args = (place_of(args[0]), args[0].dtype, *args[1:])
    args, kwargs = _spelled_out(args, kwargs)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    target = place_of(tensor) if device is None else cards.named(device)
    return _move(tensor, target, dtype, non_blocking, copy)


def _cuda(function, tensor, device=None, non_blocking=False):
    return _move(tensor, cards.named(device or 0), non_blocking=non_blocking)


def _copy_into(function, target, source, non_blocking=False):
    if torch.is_tensor(source) and not non_blocking:
        _note_transfer(place_of(source), place_of(target))
    return function(target, source)


def _to_numpy(function, tensor, *args, **kwargs):
    if kwargs.get("force"):
        tensor = _move(tensor, HOST)
    if place_of(tensor).type == "cuda":
        raise TypeError(f"can't convert {place_of(tensor)} device type tensor to numpy. Use Tensor.cpu() first.")
    return function(tensor, *args, **kwargs)


def _index(function, tensor, index, *value):
    """Indices may come from the host, but not from another device."""
    place = place_of(tensor)
    parts = index if isinstance(index, tuple) else (index,)
    indices = tensors_in(parts)
    # A scalar is read, and so is a mask, for the size of the result.
    is_read = any(place_of(one).type == "cuda" and (one.dtype is torch.bool or one.dim() == 0) for one in indices)
    is_from_host = any(place_of(one) == HOST and one.dim() for one in indices) or list in map(type, parts)
    _refuse_a_mix("indexing", {place} | {place_of(one) for one in indices if one.dim() and place_of(one) != HOST})
    if is_read:
        note_wait("read")
    elif is_from_host and place.type == "cuda":
        note_wait("upload")
    if value and torch.is_tensor(value[0]) and place_of(value[0]) != place:
        if value[0].dim() and any(one.dim() for one in indices):  # Assigning to a mere slice is a copy.
            _refuse_a_mix("index_put", {place, place_of(value[0])})
        value = (_move(value[0], place, non_blocking=value[0].dim() == 0 and place != HOST),)
    return function(tensor, index, *value)


def _from_data(function, data, *args, device=None, **kwargs):
    """``torch.tensor`` and its like, which copy from the host."""
    if torch.is_tensor(data):
        made = function(data, *args, **kwargs)
        return made if device is None else _move(made, cards.named(device))
    target = HOST if device is None else cards.named(device)
    if target.type != "cuda":
        return function(data, *args, device=device, **kwargs)
    note_wait("upload")
    made = function(data, *args, device=HOST, **kwargs)
    with _disable_current_modes():  # as_tensor shares an array's memory, and a device can't.
        return put(made.detach().clone().requires_grad_(made.requires_grad), target)


def _new_tensor(function, like, data, dtype=None, device=None, **kwargs):
    device = place_of(like) if device is None else device
    return _from_data(torch.tensor, data, dtype=dtype or like.dtype, device=device, **kwargs)


def _multiply(function, *args, out_dtype=None, **kwargs):
    if out_dtype is not None:  # Only CUDA's kernels take it.
        args = [one.to(out_dtype) for one in args]
    return _any_other(function, *args, **kwargs)


def _refuse_a_mix(name, places):
    if len(places) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(map(str, places))}")


def _places_that_count(name, operands):
    """A scalar on the host may join most operations, but can't take their result."""
    is_in_place = name.endswith("_") and not name.startswith("_") or name in ("__iadd__", "__imul__")
    places = {place_of(operands[0])} if is_in_place and operands else set()
    for operand in operands:
        place = place_of(operand)
        if place != HOST or operand.dim() or name.startswith(_TAKE_NO_HOST_SCALARS):
            places.add(place)
    return places


def _make_on(target, function, args, kwargs):
    """A call with ``device=``, whose result is there wherever its operands are."""
    kwargs = {**kwargs, "device": HOST}
    with _disable_current_modes():
        if target == HOST:
            return function(*args, **kwargs)
        if not function.__name__.startswith(("rand", "normal")):
            return put(function(*args, **kwargs), target)
        with drawing_on(target):
            return put(function(*args, **kwargs), target)


def _any_other(function, *args, **kwargs):
    name = getattr(function, "__name__", "")
    places = _places_that_count(name, tensors_in([*args, *kwargs.values()]))
    if name not in _MAY_MIX:
        _refuse_a_mix(name, places)
    if (name in _READS_OF_VALUES or name in _SHAPED_BY_VALUES) and any(place.type == "cuda" for place in places):
        note_wait("read")
    if kwargs.get("device") is None or cards.named(kwargs["device"]).type == "meta":
        return function(*args, **kwargs)
    return _make_on(cards.named(kwargs["device"]), function, args, kwargs)


_HANDLERS = {
    "device": _describe_device,
    "_parse_to": _describe_device,
    "to": _to,
    "type_as": _to,
    "cpu": lambda function, tensor: _move(tensor, HOST),
    "cuda": _cuda,
    "pin_memory": lambda function, tensor, *_: tensor.clone(),
    "copy_": _copy_into,
    "numpy": _to_numpy,
    "__array__": _to_numpy,
    "__getitem__": _index,
    "__setitem__": _index,
    "tensor": _from_data,
    "as_tensor": _from_data,
    "asarray": _from_data,
    "new_tensor": _new_tensor,
    "mm": _multiply,
    "bmm": _multiply,
    "addmm": _multiply,
}


class Calls(TorchFunctionMode):
    """Hands each call of torch's to its handler."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name in _DESCRIPTIONS:
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        return _HANDLERS.get(name, _any_other)(function, *args, **kwargs)
