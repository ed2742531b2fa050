"""How much more memory this process may take before the system kills it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup v2 and v1: where the groups are, the file with the limit, and what in memory.stat can't be reclaimed.
_VERSIONS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_bytes(root: Path = Path("/")) -> int:
    """psutil sees the whole node, though a container or a Slurm job may be limited at any level above our group."""
    return min([psutil.virtual_memory().available, *_rooms(root), *_own_rooms()])


def _own_rooms() -> Iterator[int]:
    """Under ``ulimit -v`` or ``-d``."""
    process = psutil.Process()
    for limit, used in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")) if psutil.LINUX else ():
        if (most := process.rlimit(getattr(psutil, limit))[0]) != psutil.RLIM_INFINITY:
            yield most - getattr(process.memory_info(), used)


def _rooms(root: Path) -> Iterator[int]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.is_file() else ():
        _, controllers, group = line.split(":", 2)
        for mount, limit, held in [_VERSIONS[name] for name in controllers.split(",") if name in _VERSIONS]:
            for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                folder = root / "sys/fs/cgroup" / mount / level
                with contextlib.suppress(OSError, ValueError):  # This level isn't mounted here, or has no limit.
                    used = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    yield int((folder / limit).read_text()) - sum(int(used.get(name, 0)) for name in held)
