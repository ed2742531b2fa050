"""Describes, beside a saved adapter, the base that it was trained on. peft records little more than its name."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft import PeftModel

from ..compat import config_files
from ..engines.tensors import active_adapters, plain_name
from ..formats import FORMAT_VERSION, Settings
from ..record.secrets import masked_values
from ..storage.files import replacing
from . import saves
from .weights import sample_of

BASE_FILE = "robust_base.json"
_SAMPLED_TENSORS = 128
# What loading, training or saving writes into a model's config.
_BOOKKEEPING = re.compile(r"_.*|.*(_version|_or_path)|(torch_)?dtype|architectures|use_cache")


def write(model: Any, weights: Mapping[str, torch.Tensor], revision: str | None, folder: Path) -> None:
    """Describe the base of the adapter in ``folder``. ``weights`` are those of the model's that this rank has whole."""
    config = {name: value for name, value in model.config.to_dict().items() if not _BOOKKEEPING.fullmatch(name)}
    generation = getattr(model, "generation_config", None)
    description = {
        "format_version": FORMAT_VERSION,
        "fingerprint": saves.fingerprint(folder),
        "revision": getattr(model.config, "_commit_hash", None) or revision,
        "dtype": str(model.dtype).removeprefix("torch."),
        "adapters": active_adapters(model) if isinstance(model, PeftModel) else model.active_adapters(),
        "config": masked_values(config),
        "generation_config": generation and json.loads(generation.to_json_string()),
        "values": _sampled(model, weights),
    }
    text = json.dumps(config_files.tag_floats(description), default=str)
    with replacing(folder / BASE_FILE) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def read(folder: Path) -> Settings | None:
    """The description in a folder, unless something else has since saved another adapter there."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        description = config_files.parse((folder / BASE_FILE).read_bytes())
        if description["fingerprint"] == saves.fingerprint(folder):
            return description
    return None


def _sampled(model: Any, weights: Mapping[str, torch.Tensor]) -> dict[str, list[float]]:
    """A few values of some of the base's weights. A layer that has its adapter merged in no longer shows them."""
    is_merged = any(getattr(module, "merged_adapters", None) for module in model.modules())
    left_out = {*model.peft_config, "base_layer"} if is_merged else set(model.peft_config)
    held = {plain_name(name): weight for name, weight in weights.items() if _is_unquantized(weight)}
    names = [name for name in held if not left_out & set(name.split("."))]
    names.sort(key=lambda name: xxhash.xxh3_64_intdigest(name.encode()))  # A stride might meet one kind of layer only.
    return {name: sample_of(held[name]) for name in names[:_SAMPLED_TENSORS]}


def _is_unquantized(weight: torch.Tensor) -> bool:
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and not weight.is_meta
    return is_plain and weight.is_floating_point() and weight.element_size() > 1
