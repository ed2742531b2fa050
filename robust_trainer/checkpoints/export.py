"""``save_model()`` writes beside the model that it replaces, and swaps only once the new one is whole."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..compat import engines
from ..errors import CheckpointError
from ..record.files import rename, sync
from . import manifest, weights

_DRAFT = "_saving"
_FULL_MODEL = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model.bin*", "pytorch_model-*-of-*.bin")


def export(trainer: Any, save: Callable[[str], None], target: Path, state_dict: Any, inventory: Any) -> None:
    draft = target / _DRAFT
    if not trainer.args.should_save:
        return save(str(draft))  # Some engines need every rank to take part.
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        if (target / "README.md").is_file():  # peft updates the model card that it finds.
            shutil.copyfile(target / "README.md", draft / "README.md")
        with engines.every_node_writes(trainer):
            save(str(draft))
        if state_dict is None or state_dict:  # ZeRO-3 passes an empty one when it isn't asked to gather.
            learned = weights.trainable(trainer.model)
            if state_dict is not None and inventory:
                learned = {name: one for name, one in state_dict.items() if name in inventory.trainable_names}
            bad = weights.first_non_finite(learned)
            if problem := f"{bad} is not finite" if bad else inventory and inventory.missing_from(draft):
                raise CheckpointError(
                    f"The model was not saved: {problem}. What {target} held is untouched. "
                    "Use the last checkpoint, or pass disabled_guards=['checkpoints'] to save it regardless."
                )
        _swap(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _swap(draft: Path, target: Path) -> None:
    names = list(manifest.sizes(draft))
    for name in names:
        sync(draft / name)
    is_full_model = any(any(draft.glob(pattern)) for pattern in _FULL_MODEL)
    earlier = [path for pattern in _FULL_MODEL for path in target.glob(pattern)] if is_full_model else []
    # Shards can't be swapped in one step. The index leaves first and arrives last, so that no mixture ever loads.
    if any(name.endswith(".index.json") for name in names):
        for path in earlier:
            if path.name.endswith(".index.json"):
                path.unlink()
    for name in sorted(names, key=lambda name: name.endswith(".index.json")):
        rename(draft / name, target / name)
    for path in earlier:
        if path.name not in names:
            path.unlink(missing_ok=True)
    sync(target)
