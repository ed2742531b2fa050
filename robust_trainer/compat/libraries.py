"""Tells the code of the libraries that models are built from apart from a script's own."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

_TRAINING = ("torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "timm", "robust_trainer")
_KERNELS = ("kernels", "liger_kernel", "flash_attn", "xformers", "apex", "triton", "fla", "mamba_ssm", "causal_conv1d")
_QUANTIZERS = ("bitsandbytes", "torchao", "hqq", "awq", "gptqmodel", "auto_gptq", "compressed_tensors", "optimum")
_DECORATORS = ("builtins", "functools", "contextlib", "typing_extensions")
_LIBRARIES = frozenset([*_TRAINING, *_KERNELS, *_QUANTIZERS, *_DECORATORS])


def library_packages() -> frozenset[str]:
    return _LIBRARIES | _hub_kernels()


def is_from_libraries(function: object) -> bool:
    """Whether a callable is a library's, with all that it wraps. ``functools.wraps`` disguises nothing here."""
    libraries = library_packages()
    seen = {id(function): function}
    waiting = [function]
    while waiting:
        current = waiting.pop()
        if _package_of(current) not in libraries:
            return False
        unseen = {id(inner): inner for inner in _wrapped_by(current) if id(inner) not in seen}
        seen |= unseen
        waiting += unseen.values()
    return True


def _hub_kernels() -> set[str]:
    """The packages that ``kernels`` has fetched, whose names are made up as they are loaded."""
    loaded: Any = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return {kernel.module.__name__.partition(".")[0] for kernel in loaded}


def _package_of(function: object) -> str:
    home = function.__globals__.get("__name__") if inspect.isfunction(function) else type(function).__module__
    return (home or "").partition(".")[0]


def _wrapped_by(function: object) -> Iterator[object]:
    if inspect.ismethod(function):
        yield function.__func__
        return
    if isinstance(function, functools.partial):
        yield function.func
        yield from filter(_is_routine, [*function.args, *function.keywords.values()])
    attributes = getattr(function, "__dict__", {})
    yield from (attributes[name] for name in ("__wrapped__", "hook") if callable(attributes.get(name)))
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            if _is_routine(cell.cell_contents):
                yield cell.cell_contents


def _is_routine(value: object) -> bool:
    return inspect.isfunction(value) or inspect.ismethod(value) or isinstance(value, functools.partial)
