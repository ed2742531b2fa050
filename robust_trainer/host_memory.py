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
    """The least that the node, the control groups and this process's own limits leave free.

    psutil sees the whole node, though a container or a Slurm job may be limited at any level above our group.
    """
    return min([psutil.virtual_memory().available, *_free_in_groups(root), *_free_under_own_limits()])


def _free_under_own_limits() -> Iterator[int]:
    """The bytes that ``ulimit -v`` and ``-d`` each leave free."""
    if not psutil.LINUX:
        return
    process = psutil.Process()
    for limit, used in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if (most := process.rlimit(getattr(psutil, limit))[0]) != psutil.RLIM_INFINITY:
            yield most - getattr(process.memory_info(), used)


def _free_in_groups(root: Path) -> Iterator[int]:
    """The bytes that this process's control group, and each one above it, leaves free."""
    memberships = root / "proc/self/cgroup"
    if not memberships.is_file():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for mount, limit, held in [_VERSIONS[name] for name in controllers.split(",") if name in _VERSIONS]:
            for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
                folder = root / "sys/fs/cgroup" / mount / level
                with contextlib.suppress(OSError, ValueError):  # This level isn't mounted here, or has no limit.
                    used = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    yield int((folder / limit).read_text()) - sum(int(used.get(name, 0)) for name in held)
