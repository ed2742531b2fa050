"""Tells a misspelt name of a layer from one that another architecture has."""

import difflib
from collections.abc import Iterable
from pathlib import Path

import transformers
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

_CLOSE = 0.8  # On difflib's scale of likeness.
# Of models that bring their own code, or that are newer than some supported releases of transformers.
_ELSEWHERE = {"gate_up_proj", "qkv_proj", "q_a_proj", "q_b_proj", "kv_a_proj", "kv_b_proj", "wqkv", "W_pack"}


def meant_layer(target: str, untargeted: Iterable[str]) -> str | None:
    """Which of these layers a target is a misspelling of, if any."""
    parts = target.split(".")
    endings = {".".join(path.split(".")[-len(parts) :]) for path in untargeted}
    spellings = {ending.lower(): ending for ending in sorted(endings)}
    nearest = difflib.get_close_matches(target.lower(), spellings, n=1, cutoff=_CLOSE)
    if not nearest or all(part.isdigit() or _is_known(part) for part in parts):
        return None
    return spellings[nearest[0]]


def _is_known(name: str) -> bool:
    """Whether any architecture has a layer of that name. Their source is searched, as importing them takes long."""
    defaults = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.values()
    if name in _ELSEWHERE or any(name in targets for targets in defaults):
        return True
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return any(f"self.{name} = ".encode() in source.read_bytes() for source in sources)
