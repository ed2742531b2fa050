"""Spells a model's ``config.json`` so that transformers 4 and 5 read the same model from it."""

import json
import math
from typing import Any

from transformers import CONFIG_MAPPING

from ..formats import Settings
from .versions import installed

_FLOAT_TAG = "__float__"
_ROPE = "rope_parameters"
_ROPE_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
# Where transformers 4 has other names for those two, by model type.
_ROPE_NAMES = {
    "gpt_neox": _NEOX_NAMES,
    "gpt_neox_japanese": _NEOX_NAMES,
    "modernbert-decoder": {"rope_theta": "global_rope_theta"},
}
_LOCAL_THETA_NAMES = {
    "gemma3_text": "rope_local_base_freq",
    "gemma3n_text": "rope_local_base_freq",
    "modernbert-decoder": "local_rope_theta",
}
_ROPE_BY_LAYER_IN_4 = {*_LOCAL_THETA_NAMES, "olmo3"}
_OLD_THETA_FIELDS = {"rope_theta", "rotary_emb_base", "global_rope_theta"}
_OLD_ROPE_FIELDS = {
    *_OLD_THETA_FIELDS,
    *_LOCAL_THETA_NAMES.values(),
    "rope_scaling",
    "partial_rotary_factor",
    "rotary_pct",
}
# transformers 4 refuses any further field in these models' scaling.
_STRICT_SCALING = dict.fromkeys(("phi3", "phi4_multimodal"), ("type", "short_factor", "long_factor"))
_SCALING_OF_TWO_FIELDS = ("llama", "falcon", "gpt_neox", "persimmon", "phi", "stablelm")  # Before 4.43.
_MAMBA_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}
_LAYER_NAMES = dict.fromkeys(("granitemoehybrid", "zamba", "zamba2"), _MAMBA_LAYERS)


def tag_floats(value: Any) -> Any:
    """Spell infinity and NaN in strict JSON, as transformers 5 does."""
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_TAG: json.dumps(value)}
    if isinstance(value, dict):
        return {name: tag_floats(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [tag_floats(item) for item in value]
    return value


def parse(text: str | bytes) -> Settings:
    """Read JSON in which infinity and NaN are bare words, or tagged."""
    return json.loads(text, object_hook=lambda item: float(item[_FLOAT_TAG]) if set(item) == {_FLOAT_TAG} else item)


def is_of_this_generation(config: Settings) -> bool:
    """Whether the installed major version of transformers wrote this config, or it doesn't say."""
    here = installed("transformers").major
    return _generation(config) in (None, here)


def _generation(config: Settings) -> int | None:
    major = str(config.get("transformers_version")).partition(".")[0]
    return int(major) if major.isdigit() else None


def spelled_alike(stored: Settings, recorded: Settings) -> tuple[Settings, Settings]:
    """The fields of a config as the installed transformers has it, and as a run recorded it, under the same names."""
    # Only transformers 4 has the settings of generation in a model's config.
    is_recorded_by_4 = bool(recorded.keys() & _OLD_THETA_FIELDS) and "return_dict_in_generate" in recorded
    if installed("transformers").major < 5:
        return stored, recorded if is_recorded_by_4 else for_both(recorded)
    if not (is_recorded_by_4 and _ROPE in stored):
        return stored, recorded
    # transformers 5 reads the old fields only in the absence of its own.
    old_fields = {name: recorded[name] for name in _OLD_ROPE_FIELDS if name in recorded}
    return _without_rope(stored) | old_fields, recorded


def _without_rope(config: Settings) -> Settings:
    return {name: value for name, value in config.items() if name != _ROPE}


def for_both(config: Settings, generation: int | None = None) -> Settings:
    """The fields of a config that either generation wrote, with what the other needs to read it alike."""
    generation = _generation(config) or generation
    if generation == 4:  # It passes on the field of a base that 5 wrote, unread, and 5 would follow that.
        config = _without_rope(config)
    respelled = {name: for_both(value, generation) if _is_config(value) else value for name, value in config.items()}
    if config.get("dtype"):
        respelled["torch_dtype"] = config["dtype"]
    respelled |= {old: config[new] for old, new in _former_names(config).items() if new in config}
    if config.get(_ROPE):
        respelled |= _old_rope_fields(config)
    if names := _LAYER_NAMES.get(config.get("model_type", "")):
        respelled |= {
            field: [names.get(kind, kind) for kind in respelled[field]]
            for field in ("layer_types", "layers_block_type")
            if respelled.get(field)
        }
    return respelled


def _former_names(config: Settings) -> dict[str, str]:
    """A config's class keeps each field that it has renamed as an alias of the new one."""
    model_type = config.get("model_type", "")
    if installed("transformers").major < 5 or model_type not in CONFIG_MAPPING:
        return {}
    return CONFIG_MAPPING[model_type].attribute_map


def _is_config(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _old_rope_fields(config: Settings) -> Settings:
    model_type = config.get("model_type", "")
    rope = config[_ROPE]
    fields = {}
    if any(isinstance(value, dict) for value in rope.values()):  # Each kind of layer has its own.
        if model_type in _LOCAL_THETA_NAMES and rope.get("sliding_attention"):
            fields[_LOCAL_THETA_NAMES[model_type]] = rope["sliding_attention"]["rope_theta"]
        rope = rope.get("full_attention") if model_type in _ROPE_BY_LAYER_IN_4 else None
    if not rope:
        return fields
    names = _ROPE_NAMES.get(model_type, {})
    fields |= {names.get(name, name): rope[name] for name in _ROPE_BESIDE_SCALING if name in rope}
    return fields | {"rope_scaling": _scaling(rope, model_type)}


def _scaling(rope: Settings, model_type: str) -> Settings | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    rest = {name: value for name, value in rope.items() if name not in (*_ROPE_BESIDE_SCALING, "rope_type", "type")}
    if kind == "default" and not rest:
        return None
    if set(rest) == {"factor"} and model_type in _SCALING_OF_TWO_FIELDS:
        return {"type": kind, **rest}
    scaling = {"type": kind, "rope_type": kind, **rest}
    return {name: value for name, value in scaling.items() if name in _STRICT_SCALING.get(model_type, scaling)}
