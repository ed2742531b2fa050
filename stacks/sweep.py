"""Runs the contract suite on every minor release of transformers, in the stack of its day.

Its day is the last on which it was the newest. A whole sweep, or one of named releases, updates ``docs/sweep.csv``.
"""

import argparse
import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from importlib import metadata
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "docs/sweep.csv"
PACKAGES = ("transformers", "trl", "accelerate", "peft", "datasets")
OLDEST = (4, 38)
# All stacks share one torch, as its own releases have stacks of their own. It needs a recent typing-extensions.
SHARED = ("torch", "typing-extensions")
EXTRA = ("rich", "tensorboardX")  # Old trl imports the one without requiring it, and a test logs with the other.
LIBRARY = "site-packages"  # Under any other name dill, which datasets hashes with, pickles whole modules.
STOCK_FAILS = "stock can't train"
CONTROL = "import tempfile; from tests import conftest, tiny; tiny.stock(tempfile.mkdtemp(dir={!r})).train()"

Row = dict[str, str]


def minor(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]


def released() -> list[Row]:
    index = os.environ.get("UV_DEFAULT_INDEX", "https://pypi.org/simple").rstrip("/")
    request = urllib.request.Request(
        f"{index}/transformers/", headers={"Accept": "application/vnd.pypi.simple.v1+json"}
    )
    with urllib.request.urlopen(request) as response:
        wheels = [one for one in json.load(response)["files"] if one["filename"].endswith(".whl") and not one["yanked"]]
    first: dict[tuple[int, ...], date] = {}
    for wheel in sorted(wheels, key=lambda one: one["upload-time"]):
        version = wheel["filename"].split("-")[1]
        if minor(version) >= OLDEST and not Version(version).is_prerelease:
            first.setdefault(minor(version), date.fromisoformat(wheel["upload-time"][:10]))
    minors = sorted(first)
    ends = [*(first[one] for one in minors[1:]), date.today()]
    return [
        {"transformers": "{}.{}.*".format(*one), "day": str(max(end - timedelta(1), first[one]))}
        for one, end in zip(minors, ends, strict=True)
    ]


def recorded() -> list[Row]:
    return list(csv.DictReader(TABLE.read_text().splitlines())) if TABLE.exists() else []


def chosen_by_commit(count: int) -> list[Row]:
    """From the table, so that no new release can fail a commit that has nothing to do with it."""
    rows = [row for row in recorded() if row["result"] != STOCK_FAILS]
    commit = int(subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT), 16)
    return [rows[(commit + part * len(rows) // count) % len(rows)] for part in range(count)]


def uv(*arguments: object) -> None:
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True, cwd=ROOT)


def build_shared(work: Path) -> Path:
    python = work / "shared/bin/python"
    torch = next(pin for pin in (ROOT / "stacks/t527.txt").read_text().split() if pin.startswith("torch="))
    uv("venv", "--allow-existing", "--python", sys.executable, work / "shared")
    uv("pip", "install", "--python", python, "--compile-bytecode", torch, "pytest", "hypothesis")
    (work / "shared.txt").write_text("\n".join(SHARED))
    return python


def build(row: Row, python: Path, folder: Path) -> Row:
    """Our own requirements take part, so a bound that shuts this stack out shows in the table."""
    pins = [f"{name}=={row[name]}" if name in row else name for name in PACKAGES]
    limits = ["--exclude-newer", f"{row['day']}T23:59:59Z", "--excludes", folder.parent / "shared.txt"]
    uv("pip", "install", "--python", python, "--target", folder / LIBRARY, *limits, "-r", "setup.cfg", *pins, *EXTRA)
    found = {one.name.lower(): one.version for one in metadata.distributions(path=[str(folder / LIBRARY)])}
    return {**{name: found[name] for name in PACKAGES}, "day": row["day"]}


def check(row: Row, python: Path, keeps: bool) -> Row:
    folder = python.parents[2] / "{}.{}".format(*minor(row["transformers"].removesuffix(".*")))

    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        environment = {**os.environ, "PYTHONPATH": str(folder / LIBRARY), "PYTHONDONTWRITEBYTECODE": ""}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run([python, *arguments], cwd=ROOT, env=environment, text=True, **output)

    # Collecting the other files would take their time, and their dependencies.
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "contract" in path.read_text()]
    options = ["--tb=short", "-pno:cacheprovider", f"--basetemp={folder}/runs"]
    try:
        row = build(row, python, folder)
        tests = run("-m", "pytest", "-qm", "contract", *options, *files)
        row["result"] = ", ".join(re.findall(r"\d+ (?:failed|passed|errors?)", tests.stdout.splitlines()[-1]))
        if tests.returncode:
            control = run("-c", CONTROL.format(str(folder)))
            row["result"] = STOCK_FAILS if control.returncode else f"FAILED: {row['result']}"
            print((control if control.returncode else tests).stdout)
        print(*(f"{name} {value}" for name, value in row.items()), sep="; ", flush=True)
        return row
    finally:
        if not keeps:
            shutil.rmtree(folder, ignore_errors=True)


def record(result: Row) -> None:
    rows = {minor(row["transformers"]): row for row in [*recorded(), result]}
    with TABLE.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*PACKAGES, "day", "result"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", type=minor, help="such as 4.41 (default: all)")
    parser.add_argument("--by-commit", type=int, metavar="N", help="instead, N rows of the table, by HEAD's hash")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the stacks there, to look into a failure")
    parser.add_argument("--jobs", type=int, default=2, help="stacks at a time")
    given = parser.parse_args()
    rows = chosen_by_commit(given.by_commit) if given.by_commit else released()
    if unknown := set(given.releases) - {minor(row["transformers"].removesuffix(".*")) for row in rows}:
        parser.error("transformers {}.{} is not among the releases".format(*min(unknown)))
    rows = [row for row in rows if not given.releases or minor(row["transformers"][:-2]) in given.releases]
    results = []
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(given.jobs) as pool:
        python = build_shared((given.keep or Path(work)).resolve())
        for result in pool.map(lambda row: check(row, python, bool(given.keep)), rows):
            results.append(result)
            if not given.by_commit:
                record(result)
    # The table's rows have trained before, so there a stock that fails is a fault of the stack's build.
    allowed = r"\d+ passed" if given.by_commit else rf"\d+ passed|{STOCK_FAILS}"
    return int(not all(re.fullmatch(allowed, row["result"]) for row in results))


if __name__ == "__main__":
    sys.exit(main())
