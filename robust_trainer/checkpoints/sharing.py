"""What the ranks of one disk see of each other's files. NFS remembers for up to a minute that a name was missing."""

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ConfigError, agreed
from ..formats import OWN_FOLDER
from ..storage.files import sizes

if TYPE_CHECKING:
    from ..session import Session

STALE_SECONDS = 65.0


def _look_again(path: Path) -> bool:
    """Listing a folder makes the client forget what it knew of it."""
    for folder in reversed(path.parents[:3]):
        with contextlib.suppress(OSError):
            os.listdir(folder)
    return path.exists()


def _appear(session: "Session", paths: list[Path]) -> bool:
    deadline = time.monotonic() + STALE_SECONDS
    while paths := [path for path in paths if not (path.exists() or _look_again(path))]:
        if time.monotonic() > deadline:
            return False
        session.tick()
        time.sleep(0.2)
    return True


def await_files(session: "Session", folder: Path) -> None:
    """Until this rank sees the files that its owner sees. A collective."""
    ranks = session.ranks
    if ranks.size > 1:
        names = ranks.gather(list(sizes(folder)) if ranks.is_owner else [])[ranks.owner]
        # Once is enough to learn that the disk isn't shared at all.
        ranks.sees_owner = ranks.sees_owner and _appear(session, [folder / name for name in names])


def require_shared_disk(session: "Session") -> None:
    """Each rank writes a shard of its own, which only a checkpoint on its owner's disk can count. A collective."""
    ranks = session.ranks
    probe = session.storage.path / OWN_FOLDER / f"probe-{ranks.token}"  # No rank has asked for this name before.
    if ranks.is_owner:
        probe.write_bytes(b"")
    ranks.gather(None)
    seen = ranks.gather(_appear(session, [probe]))
    if ranks.is_owner:
        probe.unlink()
    if not all(seen):
        raise agreed(
            ConfigError(
                f"Rank {seen.index(False)} doesn't share output_dir with the first rank, so every checkpoint would "
                "lack its shard. Choose a folder that all nodes share, or set save_on_each_node=True."
            )
        )
