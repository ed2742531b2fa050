"""Reads a folder's weights, whoever wrote them, under the names that an unwrapped model has."""

import contextlib
import functools
import json
import re
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ..checkpoints.verify import tensor_sizes
from ..checkpoints.weights import EXTRA_WEIGHTS_FILE
from ..engines.shards import LazyTensors, read_pickle, read_shards, read_zero
from ..errors import ConfigError

MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_SHARD_BYTES = 16 << 20


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt") as file:  # Opened each time, so that the pages that were read are let go.
        return file.get_tensor(name)


def _read_file(path: Path) -> LazyTensors:
    if path.suffix == ".json":
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        return {name: read for shard in shards for name, read in _read_file(path.with_name(shard)).items()}
    if path.suffix == ".safetensors":
        return {name: functools.partial(_read_tensor, path, name) for name in tensor_sizes(path)}
    return read_pickle(path)


def first_file(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def read_model(folder: Path, is_trusted: bool = False) -> tuple[LazyTensors, bool]:
    """Returns a whole model's weights, and whether ``from_pretrained`` can read them where they are."""
    file = first_file(folder, MODEL_FILES)
    stored = _read_file(file) if file else read_shards(folder, is_trusted)
    tensors = {unwrapped(name): read for name, read in stored.items()}
    return tensors, bool(file) and tensors.keys() == stored.keys() and not (folder / "adapter_config.json").exists()


def read_adapter(folder: Path, adapter_folder: Path, is_trusted: bool = False) -> LazyTensors:
    """Returns an adapter's weights, with the trainable ones outside it."""
    file = first_file(adapter_folder, ADAPTER_FILES)
    tensors = _read_file(file) if file else {}
    if not tensors or not all(read().numel() for read in tensors.values()):  # ZeRO-3 may leave them empty.
        tensors = read_shards(folder, is_trusted)
    else:
        with contextlib.suppress(ConfigError, ValueError):  # Without deepspeed, or at stage 0, the file must do.
            tensors |= read_zero(folder, is_trusted)
    return {unwrapped(name): read for name, read in tensors.items()} | read_extras(folder)


def read_extras(checkpoint: Path) -> LazyTensors:
    """Returns the changed weights that a checkpoint holds beside its adapter."""
    file = checkpoint / EXTRA_WEIGHTS_FILE
    return {unwrapped(name): read for name, read in _read_file(file).items()} if file.is_file() else {}


def write_plain(tensors: LazyTensors, folder: Path, dtype: torch.dtype) -> None:
    """Writes the tensors as small shards that ``from_pretrained`` reads, holding one at a time."""
    places: dict[str, str] = {}
    held: dict[str, torch.Tensor] = {}
    for count, (name, read) in enumerate(tensors.items(), 1):
        tensor = read()
        is_matrix = tensor.is_floating_point() and tensor.dim() > 1  # Some of the rest stay in float32.
        held[name] = tensor.to(dtype if is_matrix else tensor.dtype, copy=True, memory_format=torch.contiguous_format)
        del tensor
        if count == len(tensors) or sum(kept.numel() * kept.element_size() for kept in held.values()) > _SHARD_BYTES:
            save_file(held, folder / f"{count}.safetensors", metadata={"format": "pt"})
            places |= dict.fromkeys(held, f"{count}.safetensors")
            held.clear()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
