"""Tells the user's code from that of the libraries."""

import sys
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {
    *("PIL", "accelerate", "datasets", "fsspec", "huggingface_hub", "numpy", "pandas", "peft", "pyarrow"),
    *("robust_trainer", "tokenizers", "torch", "transformers", "trl"),
}


def is_users(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _LIBRARIES


def overrides(instance: Any, *names: str) -> list[Any]:
    """The user's own versions of these methods."""
    found = [vars(kind).get(name) for kind in type(instance).__mro__ if is_users(kind.__module__) for name in names]
    patched = [vars(instance).get(name) for name in names]
    return [one for one in found if one] + [one for one in patched if one and is_users(getattr(one, "__module__", ""))]
