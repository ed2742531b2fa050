"""Replaces a saved model safely: the new one is written beside it, and swapped in only once it is whole."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..formats import OWN_FOLDER
from .files import files_in, remove_tree, rename, sync

DRAFT = "_saving"
_SAFETENSORS = re.compile(r"model(-[0-9]+-of-[0-9]+)?\.safetensors|model\.safetensors\.index\.json")
_PICKLES = re.compile(r"pytorch_model(-[0-9]+-of-[0-9]+)?\.bin|pytorch_model\.bin\.index\.json")


@contextlib.contextmanager
def replacing_model(target: Path) -> Iterator[Path]:
    draft = target / DRAFT
    remove_tree(draft)
    draft.mkdir(parents=True, exist_ok=True)
    try:
        if (target / "README.md").is_file():  # peft updates the model card that it finds.
            shutil.copyfile(target / "README.md", draft / "README.md")
        yield draft
        _swap(draft, target)
    finally:
        remove_tree(draft)


def _swap(draft: Path, target: Path) -> None:
    names = [name for name in files_in(draft) if ".sagemaker-" not in name]
    for name in names:
        sync(draft / name)
    # Only the model that is being replaced goes. Weights in the other format aren't that, and stay.
    formats = [kind for kind in (_SAFETENSORS, _PICKLES) if any(map(kind.fullmatch, names))]
    earlier = [path for kind in formats for path in target.iterdir() if kind.fullmatch(path.name)]
    if formats == [_PICKLES]:
        for path in list(target.iterdir()):
            if _SAFETENSORS.fullmatch(path.name):  # from_pretrained would prefer these to the new ones.
                rename(path, target / OWN_FOLDER / "earlier" / path.name)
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
