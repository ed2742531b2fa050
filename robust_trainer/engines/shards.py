"""Reads the weights of an FSDP or ZeRO checkpoint in one process, through each engine's own tools.

Shards are pickles. Unless they are trusted, they may name only the classes that their engine writes.
"""

import contextlib
import functools
import inspect
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ..errors import ConfigError, RobustTrainerError
from .deepspeed import DeepSpeed

# A tensor is read when it is asked for, so that a whole model is never held.
LazyTensors = dict[str, Callable[[], torch.Tensor]]

_METADATA_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.(Metadata|MetadataIndex|StorageMeta|TensorProperties|"
    r"(Tensor|Bytes|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING)|filesystem\._StorageInfo)|"
    r"torch\.distributed\._shard\.sharded_tensor\.metadata\.(TensorProperties|MEM_FORMAT_ENCODING)|"
    r"torch\.(Size|serialization\._get_layout)|pathlib(\._local)?\.(Posix|Windows)Path|collections\.OrderedDict"
)
_FORCING = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
_TRUSTING = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "0", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}


def _refusal(path: Path, cause: str) -> RobustTrainerError:
    return RobustTrainerError(
        f"{path} is not unpickled, as that could run code: {cause}. If you trust it, pass --trust-remote-code."
    )


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles torch's own description of sharded tensors, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or _METADATA_CLASSES.fullmatch(f"{module}.{name}")) or "." in name:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Reads a folder of shards by metadata that was unpickled once, here, where torch would do so unchecked."""

    def __init__(self, folder: Path, is_trusted: bool) -> None:
        super().__init__(folder)
        unpickler = pickle.Unpickler if is_trusted else _MetadataUnpickler
        with (folder / ".metadata").open("rb") as file:
            try:
                self._metadata = unpickler(file).load()
            except pickle.UnpicklingError as error:
                raise _refusal(folder / ".metadata", str(error)) from None

    def read_metadata(self, *_: object, **__: object) -> dcp.Metadata:
        return self._metadata


@contextlib.contextmanager
def _weights_only(folder: Path, is_trusted: bool) -> Iterator[None]:
    """Restrict every ``torch.load``, or none if the folder is trusted, whatever the engine's tools ask for."""
    before = {name: os.environ.get(name) for name in _FORCING}
    os.environ.update(_TRUSTING if is_trusted else _FORCING)
    try:
        yield
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise _refusal(folder, f"it names {named[1]}" if named else "it holds more than tensors") from None
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def read_pickle(path: Path) -> LazyTensors:
    mapped: dict[str, Any] = {"mmap": True} if "mmap" in inspect.signature(torch.load).parameters else {}
    return {name: tensor.detach for name, tensor in torch.load(path, "cpu", weights_only=True, **mapped).items()}


def read_shards(checkpoint: Path, is_trusted: bool) -> LazyTensors:
    """The weights that FSDP or ZeRO wrote in a checkpoint. Empty if neither wrote there."""
    if (folder := checkpoint / "pytorch_model_fsdp_0").is_dir():
        reader = _Reader(folder, is_trusted)
        return {
            key.removeprefix("model."): functools.partial(_read_distributed, reader, key, entry)
            for key, entry in reader.read_metadata().state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
    if (file := checkpoint / "pytorch_model_fsdp.bin").is_file():
        return read_pickle(file)
    return read_zero(checkpoint, is_trusted)


def _read_distributed(reader: _Reader, key: str, entry: dcp.TensorStorageMetadata) -> torch.Tensor:
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
    with warnings.catch_warnings(), _weights_only(Path(reader.path), is_trusted=False):
        warnings.simplefilter("ignore")  # It is deprecated, but its successor takes no_dist only in some releases.
        try:
            dcp.load_state_dict(state, reader, no_dist=True)
        except dcp.CheckpointException as error:  # It is no Exception, and wraps each rank's own.
            raise next(cause for cause, _ in error.failures.values()) from None
    return state[key]


def read_zero(checkpoint: Path, is_trusted: bool) -> LazyTensors:
    """ZeRO's float32 master weights. Of an adapter's run, that is all that was trainable."""
    steps = {path.parent.name for path in checkpoint.glob("global_step*/*zero_pp_rank_*_optim_states.pt")}
    if not steps:
        return {}
    try:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as consolidate
    except ImportError:
        raise ConfigError(f"{checkpoint} has its weights in ZeRO shards. Install deepspeed to read them.") from None
    lazily = {"lazy_mode": True} if "lazy_mode" in inspect.signature(consolidate).parameters else {}
    latest = checkpoint / "latest"  # Each save_model() adds a folder of shards, and names it here.
    step = latest.read_text().strip() if len(steps) > 1 else steps.pop()
    with DeepSpeed.unpickling(), _weights_only(checkpoint / step, is_trusted):
        state = consolidate(str(checkpoint), step, **lazily)
    return {name: tensor.contiguous for name, tensor in state.items()}
