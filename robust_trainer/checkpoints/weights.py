"""Checks that the trainable weights are finite, that a folder holds all of them, and that a load restored them."""

import inspect
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from .. import randomness
from ..engines.tensors import COMPILED, active_adapters, full_size, local, plain_name
from ..storage.files import replacing
from . import injected_adapter
from .base_model import altered_weights
from .problem import Problem
from .verify import ADAPTER_FILES, WEIGHT_FILES, has_shards, tensor_sizes

EXTRA_WEIGHTS_FILE = "robust_extra_weights.safetensors"
_PROBED_VALUES = 8


def trainable(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def first_non_finite(tensors: dict[str, torch.Tensor]) -> str | None:
    """Name a tensor that isn't finite. A sum is the cheapest pass, but can overflow, so a suspect is read in full."""
    by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        values = local(tensor).detach()
        if values.is_floating_point() and not values.is_meta and values.element_size() > 1:
            by_device[values.device][name] = values
    for group in by_device.values():
        sums = torch.stack([values.sum().float() for values in group.values()]).tolist()
        for (name, values), total in zip(group.items(), sums, strict=True):
            if not math.isfinite(total) and not values.isfinite().all():
                return name
    return None


def _weight_files(folder: Path) -> list[Path]:
    found = [path for pattern in WEIGHT_FILES for path in folder.glob(pattern)]
    return sorted(path for path in found if "fsdp" not in path.name)


def first_non_finite_in(folder: Path, model: torch.nn.Module) -> Problem | None:
    """Read a folder's weights for a value that is not finite. Stock saves NaN weights without a word."""
    # A mask buffer may be infinite, and a quantized weight any bit pattern.
    fixed = {name for name, _ in model.named_buffers()} | (dict(model.named_parameters()).keys() - trainable(model))
    for path in _weight_files(folder):
        for name, tensor in _tensors(path):
            if name not in fixed and first_non_finite({name: tensor}):
                return Problem(path.name, f"holds non-finite values in {name}")
    return None


def _tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if path.suffix != ".safetensors":
        lazily: dict[str, Any] = {"mmap": True} if "mmap" in inspect.signature(torch.load).parameters else {}
        yield from torch.load(path, "cpu", weights_only=True, **lazily).items()
        return
    with safe_open(path, "pt") as file:
        names = file.keys()
        yield from ((name, file.get_tensor(name)) for name in names)


def saved_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """A folder's weights, one at a time. Those of a named adapter begin with its subfolder, as in ``billing/``."""
    for path in _weight_files(folder):
        prefix = "" if path.parent == folder else f"{path.parent.name}/"
        yield from ((prefix + plain_name(name), tensor) for name, tensor in _tensors(path))


def _adapter_file(model: torch.nn.Module, folder: Path) -> Path | None:
    """The file that peft loads the active adapter from. One that isn't called ``default`` has a subfolder."""
    if not isinstance(model, PeftModel):
        return None
    homes = [*(folder / adapter for adapter in active_adapters(model)[:1] if adapter != "default"), folder]
    return next((home / name for home in homes for name in ADAPTER_FILES if (home / name).is_file()), None)


def left_out_by_peft(model: torch.nn.Module, names: list[str], folder: Path) -> list[str]:
    """Those of these weights that the folder's adapter file lacks. A prompt encoder is saved as its output."""
    path = _adapter_file(model, folder) if names else None
    if path is None:
        return []
    saved = {plain_name(name) for name, _ in _tensors(path)}
    return [name for name in dict.fromkeys(names) if name not in saved and not name.startswith("prompt_encoder.")]


def add_to_adapter(model: torch.nn.Module, added: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Put these weights into the adapter's own file, all of which peft loads."""
    path = _adapter_file(model, folder)
    if path is None or not added:
        return
    tensors = {name: weight.clone() for name, weight in _tensors(path)}
    tensors |= {name: weight.detach().to("cpu", copy=True).contiguous() for name, weight in added.items()}
    with replacing(path) as draft:
        if path.suffix == ".safetensors":
            save_file(tensors, draft, {"format": "pt"})
        else:
            with draft.open("wb") as file:  # torch refuses the draft's name.
                torch.save(tensors, file)


def trained_extras(folder: Path) -> list[str]:
    """The names of a checkpoint's extra weights, without those that were frozen when its run began."""
    if not (folder / EXTRA_WEIGHTS_FILE).is_file():
        return []
    with safe_open(folder / EXTRA_WEIGHTS_FILE, "pt") as file:
        frozen = (file.metadata() or {}).get("frozen", "").split()
        return sorted(set(file.keys()) - set(frozen))


def has_compiled_names(folder: Path) -> bool:
    return any(COMPILED in name for name in _sizes_as_named(folder) or ())


def _saved_sizes(folder: Path) -> dict[str, int] | None:
    sizes = _sizes_as_named(folder)
    return sizes and {plain_name(name): size for name, size in sizes.items()}


def _sizes_as_named(folder: Path) -> dict[str, int] | None:
    sizes: dict[str, int] = {}
    paths = _weight_files(folder)
    for path in paths:
        has_header = path.suffix == ".safetensors"
        found = tensor_sizes(path) if has_header else {name: tensor.numel() for name, tensor in _tensors(path)}
        sizes |= {(name if path.parent == folder else f"{path.parent.name}/{name}"): n for name, n in found.items()}
    # Unless it is asked to gather them, ZeRO-3 leaves the weights to its shards, beside an adapter file without any.
    return sizes if paths and (any(sizes.values()) or not has_shards(folder)) else None


def _by_plain_name(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {plain_name(name): weight for name, weight in model.named_parameters()}


class WeightIndex:
    """The model's weights by name and size, taken before an engine shards or renames them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._is_adapter = isinstance(model, PeftModel)
        self._adapters = set(model.peft_config) if isinstance(model, PeftModel) else set()
        names = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[parameter].append(plain_name(name))
        self._known = {self._as_saved(plain_name(name)) for name in model.state_dict()}
        learning = {parameter: aliases for parameter, aliases in names.items() if parameter.requires_grad}
        # peft saves only its adapters, and of a prompt encoder only the output.
        self.beyond_adapter = [aliases[0] for aliases in learning.values() if self._is_left_out(aliases[0])]
        self._expected = [
            ([self._as_saved(name) for name in aliases], full_size(parameter))
            for parameter, aliases in learning.items()
            if aliases[0] not in self.beyond_adapter
        ]
        self.trainable_names = {name for aliases in learning.values() for name in aliases}
        self.trainable_count = sum(map(full_size, learning))
        saved = learning if self._is_adapter else names
        self.saved_bytes = sum(full_size(parameter) * parameter.element_size() for parameter in saved)

    def checkpoint_bytes(self, only_model: bool) -> int:
        """An estimate, for an optimizer with two float32 moments."""
        return self.saved_bytes + (0 if only_model else 8 * self.trainable_count)

    def _is_left_out(self, name: str) -> bool:
        return self._is_adapter and (name.startswith("prompt_encoder.") or not self._adapters & set(name.split(".")))

    def _as_saved(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in {*self._adapters, "modules_to_save"})

    def _absent(self, saved: dict[str, int]) -> dict[str, int]:
        return {aliases[0]: size for aliases, size in self._expected if not any(name in saved for name in aliases)}

    def missing_from(self, folder: Path) -> str | None:
        """Say which trainable tensors the folder lacks. Renamed or fused ones, which we can't place, count by size."""
        saved = _saved_sizes(folder)
        absent = self._absent(saved) if saved is not None else {}
        if saved is None or sum(absent.values()) <= sum(n for name, n in saved.items() if name not in self._known):
            return None
        return f"{len(absent)} trainable tensors are not in the saved weights, among them {next(iter(absent))}"

    def name_in_a_save(self, name: str) -> str:
        """What ``saved_tensors`` calls one of the model's weights."""
        adapter = next((part for part in name.split(".") if part in self._adapters - {"default"}), None)
        return f"{adapter}/{self._as_saved(name)}" if adapter else self._as_saved(name)

    def unsaved_by_peft(self, model: torch.nn.Module, folder: Path) -> list[str]:
        if _adapter_file(model, folder) is None:  # An engine's shards, or a format of the user's.
            saved = _saved_sizes(folder) or {}
            return [
                name for name in self.beyond_adapter if name not in saved and not name.startswith("prompt_encoder.")
            ]
        return left_out_by_peft(model, self.beyond_adapter, folder)

    def complete_adapter(self, model: Any, state: dict[str, torch.Tensor] | None, folder: Path) -> list[str]:
        """Adds what peft left out to the adapter's own file. Returns the names."""
        if not self._is_adapter:
            return []
        held = _by_plain_name(model) if state is None else {plain_name(name): weight for name, weight in state.items()}
        names = left_out_by_peft(model, [*self.beyond_adapter, *altered_weights(model)], folder)
        added = {name: held[name] for name in names if name in held}
        add_to_adapter(model, added, folder)
        return list(added)

    def save_extras(self, model: torch.nn.Module, stepped: Container[object], altered: list[str], folder: Path) -> None:
        """Save the changed weights that are no part of the adapter, even those that a callback thawed for a while."""
        held = _by_plain_name(model) if self._is_adapter else {}
        thawed = [
            name
            for name, weight in held.items()
            if (weight.requires_grad or weight in stepped) and self._is_left_out(name)
        ]
        self.beyond_adapter = list(dict.fromkeys([*self.beyond_adapter, *thawed]))
        if names := [*self.beyond_adapter, *altered]:
            extras = {name: held[name].detach().contiguous() for name in names}
            save_file(extras, folder / EXTRA_WEIGHTS_FILE, {"frozen": " ".join(altered)})

    def complete_load(self, model: Any, folder: Path) -> bool:
        """Load what upstream's loader passes over. Returns whether the folder had the weights under other names."""
        if (folder / EXTRA_WEIGHTS_FILE).is_file():
            spellings = {plain_name(name): name for name in model.state_dict()}
            extras = load_file(folder / EXTRA_WEIGHTS_FILE).items()
            model.load_state_dict(
                {spellings.get(plain_name(name), name): weight for name, weight in extras}, strict=False
            )
        saved = _saved_sizes(folder)
        is_whole = not (self._is_adapter or injected_adapter.is_in(model))
        if not is_whole or saved is None or not self._absent(saved) or not hasattr(model, "from_pretrained"):
            return False
        with randomness.preserved():  # Only from_pretrained knows how to convert the names back.
            converted = type(model).from_pretrained(folder, config=model.config, torch_dtype=model.dtype)
        model.load_state_dict(converted.state_dict())
        return True


def sample_of(parameter: torch.Tensor) -> list[float]:
    flat = local(parameter).detach().reshape(-1)
    return flat[:: max(len(flat) // _PROBED_VALUES, 1) | 1][:_PROBED_VALUES].tolist()


def probe(model: torch.nn.Module) -> dict[str, list[float]]:
    """A few values of each trainable tensor, or of this rank's shard: enough to show later that it was loaded."""
    return {name: sample_of(parameter) for name, parameter in trainable(model).items()}


def first_unloaded(model: torch.nn.Module, saved: dict[str, list[float]]) -> str | None:
    dtypes = {name: parameter.dtype for name, parameter in trainable(model).items()}
    for name, values in probe(model).items():
        if name in saved and values != torch.tensor(saved[name], dtype=torch.float64).to(dtypes[name]).tolist():
            return name
    return None
