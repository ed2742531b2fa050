"""Reads, restores and writes a model's config, so that it means the same model as in training."""

import json
import math
from pathlib import Path
from typing import Any

from ..compat import config_files
from ..formats import Settings


def as_trained(config: Any, recorded: Settings, but: tuple[str, ...] = ()) -> Any:
    """Returns the config with what the script changed in it, such as the scaling of positions."""
    if recorded.get("model_type") != config.model_type:
        return config
    stored = config_files.parse(config.to_json_string(use_diff=False))
    restored = _restored(stored, recorded, but)
    return config if json.dumps(restored) == json.dumps(stored) else type(config).from_dict(restored)


def _restored(stored: Settings, recorded: Settings, but: tuple[str, ...]) -> Settings:
    stored, recorded = config_files.spelled_alike(stored, recorded)
    restored = dict(stored)
    for name, value in recorded.items():
        if name not in stored or name in but or name.startswith("_"):
            continue
        if name.endswith("_config") and isinstance(value, dict) and isinstance(stored[name], dict):
            restored[name] = _restored(stored[name], value, but)
        else:
            restored[name] = _with_non_finite(value, stored[name])
    return restored


def _with_non_finite(recorded: Any, stored: Any) -> Any:
    """Put back the infinities and NaNs, which a manifest has as null."""
    if isinstance(recorded, list) and isinstance(stored, list) and len(recorded) == len(stored):
        return list(map(_with_non_finite, recorded, stored))
    if isinstance(recorded, dict) and isinstance(stored, dict):
        return {name: _with_non_finite(value, stored.get(name)) for name, value in recorded.items()}
    is_non_finite = isinstance(stored, float) and not math.isfinite(stored)
    return stored if recorded is None and is_non_finite else recorded


def as_written(config: Any, file: Path) -> Any:
    """Returns the config that was loaded from ``file``, as the transformers that wrote the file meant it."""
    written = config_files.parse(file.read_bytes())
    if config_files.is_of_this_generation(written):
        return config
    return type(config).from_dict(config_files.for_both(written))


def respell(file: Path) -> None:
    """Infinity stays a bare word, which both generations read."""
    config = config_files.for_both(config_files.parse(file.read_bytes()))
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
