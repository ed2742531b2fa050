"""Keeps an export under a hidden name while it is written, and gives it its own only when it is whole."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from ..errors import ConfigError, RobustTrainerError
from ..storage.files import files_in, rename, sync


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except RobustTrainerError:
        raise
    except Exception as error:  # Each library has its own for a full disk, and tokenizers a bare Exception.
        raise RobustTrainerError(
            f"The export can't be written to {target} ({type(error).__name__}: {error}). Nothing was left there. "
            "Free some space, or choose another folder."
        ) from error


def _require_vacant(target: Path, work: Path) -> None:
    if target.exists() and not target.is_dir():
        raise ConfigError(f"{target} is a file. Give --to a new or empty folder.")
    if target.is_dir() and (held := sorted(path.name for path in target.iterdir() if path != work)):
        raise ConfigError(f"{target} is not empty: it holds {held[0]}. Give --to a new or empty folder.")


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[tuple[Path, Path]]:
    """Gives the draft, and a scratch folder on the same disk."""
    target = target.resolve()
    # A folder that exists may be a mount point or someone's working directory, so it is filled and not replaced.
    home = next(path for path in (target, *target.parents) if path.exists())
    work = home / f".export-{uuid.uuid4().hex[:8]}.partial"
    draft = work / "model"
    scratch = work / "scratch"
    _require_vacant(target, work)
    try:
        try:
            draft.mkdir(parents=True)
            scratch.mkdir()
        except OSError as error:
            raise ConfigError(f"{target} can't be made ({error}). Give --to a folder that you can write.") from None
        yield draft, scratch
        _require_vacant(target, work)
        with writing(target):
            _publish(draft, target)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _publish(draft: Path, target: Path) -> None:
    for name in files_in(draft):
        sync(draft / name)
    is_new = not target.exists()
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_new:
        with contextlib.suppress(OSError):  # A mounted bucket renames no folder.
            os.rename(draft, target)
            return
    # Nothing loads without its config, so that arrives last.
    names = sorted(os.listdir(draft), key=lambda name: name in ("config.json", "adapter_config.json"))
    try:
        target.mkdir(exist_ok=True)
        for name in names:
            rename(draft / name, target / name)
    except BaseException:
        for path in (target / name for name in names):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        if is_new:
            with contextlib.suppress(FileNotFoundError):  # On a bucket it has gone with its last file.
                target.rmdir()
        raise
