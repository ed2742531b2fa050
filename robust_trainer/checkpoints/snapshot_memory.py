"""Copies any state that ``torch.save`` could write, with its tensors in host buffers that every save reuses."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PROTOCOL = 4


class _Pickler(pickle.Pickler):
    """Pickles a state, but puts in ``kept`` whatever ``stand_in`` answers for, and writes only its index."""

    def __init__(self, file: io.BytesIO, stand_in: Callable[[object], object | None]) -> None:
        super().__init__(file, _PROTOCOL)
        self._stand_in = stand_in
        self.kept: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if (stand_in := self._stand_in(value)) is None:
            return None
        self.kept.append(stand_in)
        return len(self.kept) - 1

    def reducer_override(self, value: object) -> Any:
        """Move a tensor that wraps others to the host as a whole, or it would claim a device that its parts left."""
        if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__") and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(_PROTOCOL)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Rebuilds what ``_Pickler`` wrote, around the objects that it kept."""

    def __init__(self, file: io.BytesIO, kept: list[object]) -> None:
        super().__init__(file)
        self._kept = kept

    def persistent_load(self, index: int) -> object:
        return self._kept[index]


class SnapshotMemory:
    """Makes deep copies by pickling, so that a copy holds all that a file would, whatever the containers are.

    Storages bypass the pickle, as they do in ``torch.save``. Each is copied once a save, so tied weights stay tied.
    """

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []
        self._copied: dict[tuple[torch.device, int, int], torch.Tensor] = {}
        self._sources: list[torch.Tensor] = []  # Held, or a temporary's address could pass to another storage.

    @property
    def is_allocated(self) -> bool:
        return bool(self._buffers)

    def end(self) -> None:
        """Let go of the originals. The copies stay valid until the next save overwrites them."""
        self._copied = {}
        self._sources = []

    def copy(self, state: object) -> Any:
        """Return a copy that shares nothing mutable with ``state``. Raises if that can't be pickled and rebuilt."""
        file = io.BytesIO()
        pickler = _Pickler(file, self._stand_in)
        pickler.dump(state)
        for device in {source.device for source in self._sources if source.is_cuda}:
            torch.cuda.synchronize(device)  # Rebuilding an object may read its tensors.
        file.seek(0)
        return _Unpickler(file, pickler.kept).load()

    def _stand_in(self, value: Any) -> object | None:
        if isinstance(value, torch.TypedStorage):
            return self._host_copy(value._untyped_storage, value.dtype)  # noqa: SLF001 (untyped() warns)
        if isinstance(value, torch.UntypedStorage):
            return self._host_copy(value, torch.uint8)
        return value if type(value) in _PLAIN_TENSORS and value.is_meta else None

    def _host_copy(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
        key = (storage.device, storage.data_ptr(), storage.nbytes())
        if key not in self._copied:
            source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            buffer = self._buffer(len(self._copied), len(source), pinned=source.is_cuda)
            self._copied[key] = buffer.copy_(source, non_blocking=source.is_cuda)
            self._sources.append(source)
        # torch rebuilds every tensor from a typed storage, and warns of one that isn't called internal.
        return torch.TypedStorage(wrap_storage=self._copied[key].untyped_storage(), dtype=dtype, _internal=True)

    def _buffer(self, index: int, size: int, pinned: bool) -> torch.Tensor:
        if index >= len(self._buffers) or len(self._buffers[index]) != size:
            self._buffers[index : index + 1] = [torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)]
        return self._buffers[index]
