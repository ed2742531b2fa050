"""Stores checkpoints on a mounted bucket, where a folder can't be renamed, and a copy would be a second upload."""

from collections.abc import Mapping
from pathlib import Path

from ..formats import UNFINISHED_FILE
from .posix import PosixStorage


class BucketStorage(PosixStorage):
    """Keeps checkpoints on a bucket without staging them.

    Stock writes straight into ``checkpoint-N``, and only the manifest, which comes last, makes that count.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.staging = path

    def begin(self, name: str) -> None:
        super().begin(name)
        # It tells a copy of the folder from a whole one. transformers 4.38 also needs it: only into a folder that
        # holds something does it write directly, without a rename of its own.
        (self.path / name).mkdir(exist_ok=True)
        (self.path / name / UNFINISHED_FILE).write_bytes(b"")

    def publish(self, name: str) -> None:
        self._carry_over(name)
        (self.path / name / UNFINISHED_FILE).unlink(missing_ok=True)

    def commit(self, name: str, manifest: Mapping[str, object]) -> None:
        (self.path / name / UNFINISHED_FILE).unlink(missing_ok=True)  # An override's own save is never published.
        super().commit(name, manifest)
