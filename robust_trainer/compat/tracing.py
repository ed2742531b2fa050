"""Finds out whether a loss was divided by ``num_items_in_batch``, by following that tensor through the arithmetic.

A signature can't tell: an override may accept the count and ignore it. The values are untouched.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_DIVIDES_OR_ESCAPES = {
    "div", "div_", "divide", "true_divide", "truediv", "itruediv", "rtruediv", "rdiv", "idiv", "reciprocal", "pow",
    "item", "tolist", "numpy", "array", "int", "float", "index",
}  # fmt: skip
_ADDS = {"add", "add_", "iadd", "radd", "sub", "sub_", "isub", "rsub"}

_BASE = vars(torch.Tensor.__base__)["_base"].__get__  # torch.compile follows a view to the end of its chain of bases.

# Compiled code would trace into __torch_function__ without end. With this it steps out for those few operations.
_uncompiled: Any = torch.compiler.disable if hasattr(torch, "compiler") else lambda function: function


@dataclass
class Usage:
    """What was done with the count."""

    used: bool = False  # Something was divided by the count, or the count left as a Python number.
    mixed: bool = False  # A term that the count never touched was added to one that it did.


class _Traced(torch.Tensor):
    """The count and what derives from it. With a gradient, it is a loss that the count has scaled."""

    usage = Usage()

    @classmethod
    @_uncompiled
    def __torch_function__(cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*_for_autograd(args), **(kwargs or {}))
            given = [*args, *(kwargs or {}).values()]
            flat: list[Any] = []
            for argument in given:
                flat.extend(argument if isinstance(argument, list | tuple) else [argument])
            tensors = [item for item in flat if isinstance(item, torch.Tensor)]
            traced = [tensor for tensor in tensors if isinstance(tensor, _Traced)]
            if not traced or func == _BASE:
                return result
            usage = traced[0].usage
            from_count = any(not tensor.requires_grad for tensor in traced)
            name = getattr(func, "__name__", "")
            operation = name.strip("_") if name.startswith("__") else name
            is_cast = name in ("float", "int")
            usage.used |= from_count and operation in _DIVIDES_OR_ESCAPES and not is_cast
            if operation in _ADDS:
                usage.mixed |= any(tensor.requires_grad and not is_traced(tensor) for tensor in tensors)
            if type(result) is torch.Tensor and (result.requires_grad or from_count):
                return trace(result, usage)
            return result


def _for_autograd(args: Sequence[Any]) -> Sequence[Any]:
    """A graph must keep the plain count. Under a dispatch mode, a traced one would make the gradients traced too."""
    learns = [isinstance(argument, torch.Tensor) and argument.requires_grad for argument in args]
    if not any(learns):
        return args
    return [argument if is_learning else plain(argument) for argument, is_learning in zip(args, learns, strict=True)]


def trace(value: Any, usage: Usage) -> Any:
    if value is None:
        return None
    traced = torch.as_tensor(plain(value)).as_subclass(_Traced)
    traced.usage = usage
    return traced


def is_traced(value: object) -> bool:
    return isinstance(value, _Traced)


def plain(value: Any) -> Any:
    if not is_traced(value):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return value.as_subclass(torch.Tensor)
