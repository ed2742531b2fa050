"""Notes in a run's folder where and when ``save_model()`` wrote, since a copy of the folder loses its files' times."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import TypedDict

import xxhash

from ..formats import FORMAT_VERSION, OWN_FOLDER, STATUS_FILE
from ..storage.base import step_of
from ..storage.files import write_json
from .verify import ADAPTER_FILES, WEIGHT_FILES

_SAVES_FILE = f"{OWN_FOLDER}/saves.json"
_SAMPLED_PLACES = 256
_SAMPLED_BYTES = 256


class Note(TypedDict):
    """One call of ``save_model()``."""

    time: float
    step: int
    is_adapter: bool
    fingerprint: str


def weight_files(folder: Path) -> list[Path]:
    """A saved model's weights. A subfolder's count if it is a named adapter's, and not a save of its own."""
    found = sorted(path for pattern in WEIGHT_FILES for path in folder.glob(pattern))
    return [path for path in found if path.parent == folder or _is_named_adapter(path.parent)]


def main_weight_files(folder: Path) -> list[Path]:
    """The weights at a folder's top, or else its named adapters'. Subfolders come and go beside a saved model."""
    found = weight_files(folder)
    return [path for path in found if path.parent == folder] or found


def _is_named_adapter(folder: Path) -> bool:
    return step_of(folder.name) is None and not (folder / "training_args.bin").exists()


def fingerprint(folder: Path) -> str:
    """Hash some bytes from all over a folder's weights, to tell when something else has replaced them."""
    digest = xxhash.xxh3_64()
    for path in main_weight_files(folder):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLED_PLACES, _SAMPLED_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()


def has_adapter(folder: Path) -> bool:
    return any(path.name in ADAPTER_FILES for path in weight_files(folder))


def note(run: Path, target: Path, step: int, is_adapter: bool) -> None:
    """Note that ``target`` was just saved. Before a first ``train()`` there is no run to note it in."""
    if not (run / STATUS_FILE).is_file():
        return
    home = run.resolve()
    folder = target.resolve()
    name = folder.relative_to(home).as_posix() if folder.is_relative_to(home) else str(folder)
    with contextlib.suppress(OSError):  # The model is saved, and its files' times stand in.
        notes = {other: its_note for other, its_note in _read(run).items() if (run / other).is_dir()}
        notes[name] = Note(time=time.time(), step=step, is_adapter=is_adapter, fingerprint=fingerprint(target))
        write_json(run / _SAVES_FILE, {"format_version": FORMAT_VERSION, "saves": notes})


def noted(run: Path) -> dict[Path, Note]:
    """The notes by folder. A folder may since have gone, or been written over."""
    return {Path(os.path.normpath(run / name)): its_note for name, its_note in _read(run).items()}


def _read(run: Path) -> dict[str, Note]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        notes = json.loads((run / _SAVES_FILE).read_bytes())["saves"]
        return {name: its_note for name, its_note in notes.items() if its_note.keys() >= Note.__required_keys__}
    return {}
