"""Tells when a resume would pass off another run as the checkpoint's: on another base, other data or other arithmetic.

Each ``other_`` function takes the settings of then and of now, and returns why the resume must stop, or None.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..formats import Settings
from . import any_data, row_digests, settings
from .verify import tensor_sizes

_HALF_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_ALTERS_THE_BASE = re.compile("pissa|olora|loftq|corda|lora_ga")
# Only these stop, because each release adds fields to a config, and most fields leave the weights' meaning alone.
_CHANGES_THE_OUTPUT = re.compile(
    r"r|num_virtual_tokens|(lora_)?alpha|alpha_pattern|use_rslora|use_dora|rope_.*|.*rotary_(pct|factor|emb_base|dim)|"
    r".*norm_eps(ilon)?|hidden_act(ivation)?|activation_function|.*_softcapping|num_attention_heads|num_experts_per_tok"
)


def reasons(was: Settings, now: Settings, checkpoint: Path, run_dir: Path, shows_base: bool) -> dict[str, str]:
    """Each reason to stop, by the name of its finding. ``shows_base`` is whether the model is still the run's base."""
    found = {
        "base_changed": other_base(was, now, checkpoint, run_dir) if shows_base else None,
        "data_changed": other_data(was, now, checkpoint),
        "model_changed": other_arithmetic(was, now, checkpoint),
    }
    return {name: reason for name, reason in found.items() if reason}


def other_base(was: Settings, now: Settings, checkpoint: Path, run_dir: Path) -> str | None:
    old = was.get("base")
    new = now["base"]
    if not (old and new and settings.base_outcome(old, new, run_dir) and _weights_differ(was, now, checkpoint)):
        return None
    if new["is_needed"]:
        outcome = "so the adapter would be put on a model that it wasn't trained for"
    else:
        outcome = "but the checkpoint's would replace them"
    return (
        f"{checkpoint.name} was trained from the base model {old['name']!r}. The model is now {new['name']!r}, with "
        f"other weights, {outcome}. Restore the base, or choose another output_dir to train the new one."
    )


def _weights_differ(was: Settings, now: Settings, checkpoint: Path) -> bool:
    """Whether the bases, whose digests differ, are sure to differ by more than the way in which they were loaded."""
    old = was["base"]
    new = now["base"]
    # An adapter's checkpoint holds the base's weights that were altered, such as resized embeddings.
    restored = {name for path in checkpoint.glob("*.safetensors") for name in tensor_sizes(path) if new["is_needed"]}
    initialisations = str(_fields(was, "init_lora_weights") + _fields(now, "init_lora_weights"))
    is_altered = bool(_ALTERS_THE_BASE.search(initialisations))  # By an SVD, which no two machines repeat to the bit.
    if "values" not in old:  # Release 0.1 kept only the digest, which can't be rounded, nor leave a tensor out.
        is_loaded_alike = old.get("dtype") == new["dtype"] and not _is_upgraded(was, now)
        is_quantized_alike = _fields(was, "quantization_config") == _fields(now, "quantization_config")
        has_extras = any(checkpoint.glob("robust_extra_weights.*"))
        return is_loaded_alike and is_quantized_alike and not is_altered and not has_extras
    shared = old["values"].keys() & new["values"].keys()
    names = [name for name in shared - restored if not (is_altered and ".base_layer." in name)]
    are_both_rounded = {old["dtype"], new["dtype"]} == _HALF_TYPES.keys()
    return any(values_differ(old["values"][name], new["values"][name], are_both_rounded) for name in names)


def values_differ(was: Sequence[float | None], now: Sequence[float | None], are_both_rounded: bool) -> bool:
    if len(was) != len(now) or None in was or None in now:  # Another shard, or not finite.
        return False
    old = torch.tensor(was)
    new = torch.tensor(now)
    if are_both_rounded:
        return not torch.allclose(old, new, rtol=torch.finfo(torch.bfloat16).eps, atol=1e-7)
    return not any(torch.equal(old.to(dtype), new.to(dtype)) for dtype in _HALF_TYPES.values())


def _fields(described: Settings, field: str) -> list[object]:
    return [value for name, value in described.get("others", {}).items() if name.endswith(f".{field}")]


def _is_upgraded(was: Settings, now: Settings) -> bool:
    return any(was["versions"].get(name) != now["versions"].get(name) for name in ("transformers", "peft"))


def other_data(was: Settings, now: Settings, checkpoint: Path) -> str | None:
    """Rows are compared by their places. If those have moved, ``ignore_data_skip`` has had to allow it."""
    old = was["data"]
    new = now["data"]
    is_reordered = old.get("sorted_lengths") == new.get("sorted_lengths") and old.get("lengths") != new.get("lengths")
    if old["rows"] != new["rows"] or is_reordered:
        return None
    if old.get("each_row") and new.get("each_row"):
        compares_masks = old["mask_columns"] == new["mask_columns"] and was["versions"] == now["versions"]
        others = row_digests.count_others(old["each_row"], new["each_row"], compares_masks)
        sampled = len(new["each_row"])
    else:
        others, sampled = any_data.count_others(old.get("by_column", {}), new.get("by_column", {}))
    if others <= sampled / 2:
        return None
    return (
        f"{others} of {sampled} sampled rows of the training data have other tokens or labels than "
        f"{checkpoint.name} was trained on. Restore the data, or choose another output_dir to train on the new rows."
    )


def other_arithmetic(was: Settings, now: Settings, checkpoint: Path) -> str | None:
    if was.get("base") and now["base"] and was["base"]["is_needed"] != now["base"]["is_needed"]:
        trained = ["an adapter" if one["base"]["is_needed"] else "the whole model" for one in (was, now)]
        return f"{checkpoint.name} holds {trained[0]}, and this run trains {trained[1]}. {settings.REMEDY_FOR_A_MISFIT}"
    old = dict(_deciding_fields(was.get("others", {})))
    new = dict(_deciding_fields(now["others"]))
    changed = [name for name in old if name in new and old[name] != new[name]]
    if _is_upgraded(was, now):  # An upgrade respells words and fills in blanks, but keeps numbers.
        changed = [name for name in changed if not {type(old[name]), type(new[name])} & {str, type(None)}]
    if not changed:
        return None
    listed = "; ".join(f"{name} was {old[name]} and is now {new[name]}" for name in changed)
    return (
        f"The weights of {checkpoint.name} would compute something else than they were trained to: {listed}. "
        f"{settings.REMEDY_FOR_A_MISFIT}"
    )


def _deciding_fields(fields: Settings, prefix: str = "") -> Iterator[tuple[str, object]]:
    """The fields of the model's and the adapter's configs that decide what the weights compute, in one spelling."""
    for key, value in fields.items():
        owner, dot, field = f"{prefix}{key}".rpartition(".")
        if not dot:  # One of the trainer's arguments.
            continue
        if field in ("rope_scaling", "rope_parameters"):
            yield from _rope_fields(value or {}, owner)
        elif _CHANGES_THE_OUTPUT.fullmatch(field):
            yield f"{owner}.{field}", value
        elif isinstance(value, dict):  # The config of a part, such as text_config.
            yield from _deciding_fields(value, f"{owner}.{field}.")


def _rope_fields(rope: Settings, owner: str) -> Iterator[tuple[str, object]]:
    """transformers 5 keeps ``rope_theta`` among these, and early releases say ``type`` for ``rope_type``."""
    yield f"{owner}.rope_type", rope.get("rope_type") or rope.get("type") or "default"
    for name, value in ({"factor": 1.0} | rope).items():
        if isinstance(value, dict):  # One kind of layer's.
            yield from _rope_fields(value, f"{owner}.{name}")
        elif name not in ("type", "rope_type"):
            yield f"{owner}.rope_{name.removeprefix('rope_')}", value
