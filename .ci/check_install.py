"""Fails if installing robust_trainer did more to an environment than add the package and what it needs.

Usage: PYTHON .ci/check_install.py BEFORE AFTER, with the environment's Python and two lists of name==version.
"""

import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def read_versions(path: str) -> dict[str, str]:
    pins = (line.split("==") for line in Path(path).read_text().splitlines())
    return {canonicalize_name(name): version for name, version in pins}


def needed_by(package: str) -> set[str]:
    """The package, and all that it requires here, directly or not."""
    seen = set()
    waiting = [(canonicalize_name(package), "")]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        for requirement in map(Requirement, metadata.requires(name) or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(requirement.name), wanted) for wanted in ("", *requirement.extras)]
    return {name for name, _ in seen}


def faults(before: dict[str, str], after: dict[str, str], needed: set[str]) -> list[str]:
    found = []
    for name, version in before.items():
        if name not in after:
            found.append(f"The install removed {name} {version}.")
        elif after[name] != version:
            found.append(f"The install changed {name} from {version} to {after[name]}.")
    for name in sorted(after.keys() - before.keys() - needed):
        found.append(f"The install added {name}, which robust_trainer doesn't need.")
    return found


if __name__ == "__main__":
    before, after = map(read_versions, sys.argv[1:])
    sys.exit("\n".join(faults(before, after, needed_by("robust_trainer"))) or 0)
