"""A model is written beside the one that it replaces, and swapped in only once it is whole."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from .files import rename, sizes, sync

DRAFT = "_saving"
_FULL_MODEL = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model.bin*", "pytorch_model-*-of-*.bin")


@contextlib.contextmanager
def replacing_model(target: Path) -> Iterator[Path]:
    draft = target / DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        if (target / "README.md").is_file():  # peft updates the model card that it finds.
            shutil.copyfile(target / "README.md", draft / "README.md")
        yield draft
        _swap(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _swap(draft: Path, target: Path) -> None:
    names = list(sizes(draft))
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
