"""Waits until the ranks of one disk see each other's files.

NFS remembers for up to a minute that a name was missing.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import ConfigError, agreed
from ..formats import OWN_FOLDER
from ..ranks import Ranks
from ..storage.files import sizes

STALE_SECONDS = 65.0


def _look_again(path: Path) -> bool:
    """Whether the path exists after a listing of its folders, which makes the client forget what it knew."""
    for folder in reversed(path.parents[:3]):
        with contextlib.suppress(OSError):
            os.listdir(folder)
    return path.exists()


def _appear(paths: list[Path], tick: Callable[[], None]) -> bool:
    deadline = time.monotonic() + STALE_SECONDS
    while paths := [path for path in paths if not (path.exists() or _look_again(path))]:
        if time.monotonic() > deadline:
            return False
        tick()
        time.sleep(0.2)
    return True


def await_files(ranks: Ranks, folder: Path, tick: Callable[[], None]) -> None:
    """Collective. Wait until this rank sees the files that its owner sees."""
    if ranks.size > 1:
        names = ranks.gather(list(sizes(folder)) if ranks.is_owner else [])[ranks.owner]
        # Once is enough to learn that the disk isn't shared at all.
        ranks.sees_owner = ranks.sees_owner and _appear([folder / name for name in names], tick)


def require_shared_disk(ranks: Ranks, run_dir: Path, tick: Callable[[], None]) -> None:
    """Collective. Refuse a run in which a rank would write its shard to another disk than its owner's."""
    probe = run_dir / OWN_FOLDER / f"probe-{ranks.token}"  # No rank has asked for this name before.
    if ranks.is_owner:
        probe.write_bytes(b"")
    ranks.gather(None)
    seen = ranks.gather(_appear([probe], tick))
    if ranks.is_owner:
        probe.unlink()
    if not all(seen):
        raise agreed(
            ConfigError(
                f"Rank {seen.index(False)} doesn't share output_dir with the first rank, so every checkpoint would "
                "lack its shard. Choose a folder that all nodes share, or set save_on_each_node=True."
            )
        )
