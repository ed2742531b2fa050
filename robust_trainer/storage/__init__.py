"""Makes files and checkpoints visible, on a disk, on a bucket or behind a URL.

No other code knows how, and this imports no torch.
"""

import os
import uuid
from pathlib import Path

from ..formats import OWN_FOLDER
from .base import Storage
from .bucket import BucketStorage
from .files import remove_tree
from .posix import PosixStorage


def storage_at(run_dir: Path, renames_folders: bool = True) -> Storage:
    """The storage that suits a run's folder. The two kinds differ only in how they write."""
    return PosixStorage(run_dir) if renames_folders else BucketStorage(run_dir)


def renames_folders(run_dir: Path) -> bool:
    """Whether a folder can be renamed there.

    Each kind of mount refuses with an error of its own, so any error counts.
    """
    probe = run_dir / OWN_FOLDER / "trash" / uuid.uuid4().hex
    try:
        (probe / "before").mkdir(parents=True)
        (probe / "before/file").write_bytes(b"")
        os.rename(probe / "before", probe / "after")
    except OSError:
        return False
    finally:
        remove_tree(probe)
    return True
