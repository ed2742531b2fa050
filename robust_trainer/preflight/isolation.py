"""Runs the user's collator, dataset and functions on copies of their state, so that the run's own stays put."""

import contextlib
import copy
import dis
import enum
import io
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedTokenizerBase, Trainer

from .. import randomness
from .findings import CannotJudge

_LIBRARIES = sys.stdlib_module_names | {
    *("PIL", "accelerate", "datasets", "fsspec", "huggingface_hub", "numpy", "pandas", "peft", "pyarrow"),
    *("robust_trainer", "tokenizers", "torch", "transformers", "trl"),
}
_CODE = (type, types.FunctionType, types.ModuleType)
_STORES = (datasets.DatasetBuilder, datasets.table.Table, pa.Table)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SHARED = (*_CODE, *_STORES, *_LOCKS, PreTrainedTokenizerBase, torch.nn.Module)
# A longer container or a larger array holds data, not a generator or a counter, and its contents are shared.
_MOST_ITEMS, _MOST_BYTES = 1_000, 1 << 20
_MOST_OBJECTS = 1_000_000


def is_users(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _LIBRARIES


def overrides(instance: Any, *names: str) -> list[Any]:
    """The user's own versions of these methods."""
    found = [vars(kind).get(name) for kind in type(instance).__mro__ if is_users(kind.__module__) for name in names]
    patched = [vars(instance).get(name) for name in names]
    return [one for one in found if one] + [one for one in patched if one and is_users(getattr(one, "__module__", ""))]


@contextlib.contextmanager
def copies(*originals: Any) -> Iterator[tuple]:
    """Yields copies. Meanwhile the closures, globals and class attributes that their code uses hold copies too."""
    buffer = io.BytesIO()
    copier = _Copier(buffer)
    try:
        copier.dump(originals)
        for _, value in copier.variables:  # grows as the values lead to more code
            copier.dump(value)
        buffer.seek(0)
        reader = _Reader(buffer)
        reader.shared = copier.shared
        copied, values = reader.load(), [reader.load() for _ in copier.variables]
    except Exception as error:
        raise CannotJudge(f"trying the code would advance state that can't be copied ({error}).") from None
    with contextlib.ExitStack() as undo:
        undo.enter_context(randomness.preserved())
        # Ranks seed differently, and should still see the same sample.
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        for shared in copier.shared:
            if isinstance(shared, PreTrainedTokenizerBase):
                undo.enter_context(_settings_kept(shared))
        for (assign, original), value in zip(copier.variables, values, strict=True):
            undo.callback(assign, original)
            assign(value)
        yield copied


@contextlib.contextmanager
def _settings_kept(tokenizer: Any) -> Iterator[None]:
    """Each call leaves its truncation and padding in the backend, from where they are saved to tokenizer.json."""
    attributes = {name: copy.copy(value) if type(value) is dict else value for name, value in vars(tokenizer).items()}
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    truncation, padding = (backend.truncation, backend.padding) if backend else (None, None)
    try:
        yield
    finally:
        vars(tokenizer).update(attributes)
        if backend:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
            backend.enable_padding(**padding) if padding else backend.no_padding()


class _Copier(pickle.Pickler):
    """Unlike ``deepcopy``, a pickler shows every object that it meets. The bytes never leave this process."""

    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.shared: list[Any] = []
        self.variables: list[tuple[Callable[[Any], None], Any]] = []
        self._places: dict[int, int] = {}
        self._seen: set[tuple[int, str]] = set()
        self._objects = 0

    def persistent_id(self, found: Any) -> int | None:
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise ValueError("it is too large")
        if type(found) in (int, str, float):
            return None
        if id(found) not in self._places:
            if isinstance(found, Trainer):
                raise ValueError("it uses the trainer")
            long = type(found) in (list, dict, set) and len(found) > _MOST_ITEMS
            if not (long or _bytes(found) > _MOST_BYTES or isinstance(found, _SHARED)):
                return None
            self._places[id(found)] = len(self.shared)
            self.shared += [copy.copy(found), found] if long else [found]  # kept alive, so that its id stays its own
            if isinstance(found, type):
                self._follow_class(found)
            elif isinstance(found, types.FunctionType):
                self._follow_function(found)
        return self._places[id(found)]

    def _variable(self, owner: Any, name: str, value: Any) -> None:
        if (id(owner), name) not in self._seen:
            self._seen.add((id(owner), name))
            assign = partial(owner.__setitem__, name) if isinstance(owner, dict) else partial(setattr, owner, name)
            self.variables.append((assign, value))

    def _follow_class(self, kind: type) -> None:
        for owner in (owner for owner in kind.__mro__ if is_users(owner.__module__)):
            if "__del__" in vars(owner):
                raise ValueError(f"a copy of {owner.__name__} would run its __del__")
            for name, value in vars(owner).items():
                if hasattr(type(value), "__get__"):  # a method or a property
                    self.persistent_id(getattr(value, "__func__", None) or getattr(value, "fget", value))
                elif not name.startswith(("__", "_abc_")) and not issubclass(owner, enum.Enum):
                    self._variable(owner, name, value)

    def _follow_function(self, function: types.FunctionType) -> None:
        users = is_users(function.__globals__.get("__name__"))
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                if users or not isinstance(cell.cell_contents, Trainer):  # trl's tokenizing only reads it
                    self._variable(cell, "cell_contents", cell.cell_contents)
        if not users:
            return
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            self._variable(function, name, getattr(function, name))
        used = list(_instructions(function.__code__))
        scopes = [function.__globals__]
        for scope in scopes:  # grows by the user's modules, for ``helpers.generator``
            kinds = ("_GLOBAL",) if scope is function.__globals__ else ("_ATTR", "_METHOD")
            for name in sorted({one.argval for one in used if one.opname.endswith(kinds)} & scope.keys()):
                self._variable(scope, name, value := scope[name])
                if isinstance(value, types.ModuleType) and is_users(value.__name__):
                    scopes += [] if any(vars(value) is known for known in scopes) else [vars(value)]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _bytes(found: Any) -> int:
    if isinstance(found, torch.Tensor):
        return found.untyped_storage().nbytes()  # a view is pickled with all that it is a view of
    return found.nbytes if isinstance(found, np.ndarray) else 0


class _Reader(pickle.Unpickler):
    shared: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.shared[place]
