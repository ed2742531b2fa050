"""Finds the models that were saved from a run, apart from its checkpoints."""

from pathlib import Path
from typing import NamedTuple

from ..checkpoints import saves
from ..formats import STATUS_FILE
from .history import is_checkpoint

_MARKS_OF_A_SAVE = ("*/training_args.bin", "*/*/training_args.bin")


class Saved(NamedTuple):
    """A saved model. It has no ``note`` if stock, an earlier release or ``save_pretrained`` wrote it."""

    folder: Path
    time: float
    note: saves.Note | None


def saved_models(run: Path, has_checkpoints: bool) -> list[Saved]:
    """Those in the run's folder, in its subfolders, and wherever else ``save_model()`` is known to have written."""
    notes = saves.noted(run)
    inside = [mark.parent for pattern in _MARKS_OF_A_SAVE for mark in run.glob(pattern)]
    found = []
    for folder in dict.fromkeys([run, *(path for path in inside if _is_a_save_of(run, path)), *notes]):
        if folder != run and (is_checkpoint(folder) or is_checkpoint(folder.parent)):
            continue
        files = [*saves.main_weight_files(folder), *folder.glob("global_step*/*.pt")]
        if has_checkpoints and not (folder / "training_args.bin").exists():  # Then a subfolder is no named adapter's.
            files = [path for path in files if path.parent == folder]
        note = notes.get(folder)
        if files and note and note["fingerprint"] == saves.fingerprint(folder):
            found.append(Saved(folder, note["time"], note))
        elif files and (folder == run or folder in inside):
            found.append(Saved(folder, max(path.stat().st_mtime for path in files), None))
    return found


def lost_saves(run: Path, found: list[Saved]) -> dict[Path, saves.Note]:
    """What ``save_model()`` wrote, and has since been moved or removed."""
    folders = {one.folder for one in found}
    return {folder: note for folder, note in saves.noted(run).items() if folder not in folders}


def other_models(run: Path, chosen: Path, since: float) -> list[Path]:
    """Subfolders where something else has saved other weights of the chosen kind. They may be of any model."""
    names = [path.name for path in saves.main_weight_files(chosen)[:1]]
    later = [path.parent for name in names for path in run.glob(f"*/{name}") if path.stat().st_mtime > since]
    unmarked = [path for path in later if not ((path / "training_args.bin").exists() or is_checkpoint(path))]
    return [path for path in unmarked if saves.fingerprint(path) != saves.fingerprint(chosen)]


def _is_a_save_of(run: Path, folder: Path) -> bool:
    """A working folder is none, nor is the output_dir of another run."""
    path = [one for one in (folder, folder.parent) if one != run]
    is_hidden = any(one.name.startswith(("_", ".", "tmp-checkpoint-")) for one in path)
    is_another_runs = any((one / STATUS_FILE).exists() or any(one.glob("checkpoint-*")) for one in path)
    return not (is_hidden or is_another_runs)
