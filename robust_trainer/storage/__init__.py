"""The only code that knows how a save becomes visible. Imports no torch."""

from pathlib import Path

from .base import Storage
from .posix import PosixStorage


def storage_at(run_dir: Path) -> Storage:
    return PosixStorage(run_dir)
