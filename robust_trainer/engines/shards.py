"""Reads the weights of an FSDP or ZeRO checkpoint in one process, through each engine's own tools."""

import functools
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ..errors import ConfigError
from .deepspeed import DeepSpeed

# A tensor is read when it is asked for, so that a whole model is never held.
LazyTensors = dict[str, Callable[[], torch.Tensor]]


def read_pickle(path: Path) -> LazyTensors:
    mapped: dict[str, Any] = {"mmap": True} if "mmap" in inspect.signature(torch.load).parameters else {}
    return {name: tensor.detach for name, tensor in torch.load(path, "cpu", weights_only=True, **mapped).items()}


def read_shards(checkpoint: Path) -> LazyTensors:
    """The weights that FSDP or ZeRO wrote in a checkpoint. Empty if neither wrote there."""
    if (folder := checkpoint / "pytorch_model_fsdp_0").is_dir():
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        return {
            key.removeprefix("model."): functools.partial(_read_distributed, folder, key, entry)
            for key, entry in entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
    if (file := checkpoint / "pytorch_model_fsdp.bin").is_file():
        return read_pickle(file)
    return read_zero(checkpoint)


def _read_distributed(folder: Path, key: str, entry: dcp.TensorStorageMetadata) -> torch.Tensor:
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated, but its successor takes no_dist only in some releases.
        dcp.load_state_dict(state, dcp.FileSystemReader(folder), no_dist=True)
    return state[key]


def read_zero(checkpoint: Path) -> LazyTensors:
    """ZeRO's float32 master weights. Of an adapter's run, that is all that was trainable."""
    if not (shards := sorted(checkpoint.glob("global_step*/*zero_pp_rank_*_optim_states.pt"))):
        return {}
    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as consolidate
    except ImportError:
        raise ConfigError(f"{checkpoint} has its weights in ZeRO shards. Install deepspeed to read them.") from None
    lazily = {"lazy_mode": True} if "lazy_mode" in inspect.signature(consolidate).parameters else {}
    with DeepSpeed.unpickling():
        state = consolidate(str(checkpoint), shards[0].parent.name, **lazily)
    return {name: tensor.contiguous for name, tensor in state.items()}
