"""Reads and writes the copies behind ``checkpoint_mirror``, laid out as in ``output_dir``. Imports no torch."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..formats import (
    EVENTS_FILE,
    LOG_FILE,
    MANIFEST_FILE,
    OWN_FOLDER,
    STATUS_FILE,
    UNFINISHED_FILE,
    Checkpoint,
    Manifest,
)
from ..storage.files import copy_and_hash, replacing, strict_json
from ..storage.remote import Remote
from . import manifest, verify
from .problem import Problem

RECORDS = (f"{OWN_FOLDER}/earlier/{LOG_FILE}", LOG_FILE, EVENTS_FILE, STATUS_FILE)
RECORDS_EVERY_SECONDS = 15.0
_READ_BYTES = 16 << 20  # Each read may be a request of its own.
_FOLDER = re.compile(r"checkpoint-([0-9]+)(\.[0-9]+)?")  # The second number is for a name that was taken.

Progress = Callable[[int], object]


class Changed(Exception):
    """A checkpoint no longer matches its manifest, so a copy of it would be of no use."""


@dataclass(frozen=True)
class Copy:
    """One node's part of a checkpoint. ``content`` is None if the folder holds nothing that we can vouch for."""

    folder: str
    step: int
    content: Manifest | None
    is_finished: bool = False
    damage: str | None = None

    @property
    def name(self) -> str:
        return f"checkpoint-{self.step}"

    @property
    def id(self) -> str | None:
        return self.content["id"] if self.content else None

    @property
    def run(self) -> object:
        return self.content["run"].get("id") if self.content else None


class Mirror:
    """The copies of a run's checkpoints and records in a remote store.

    The first node's files are at the top, and each further node's in a folder of its own.
    """

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._finished: dict[str, Copy] = {}  # These don't change, so each is read once.

    def copies(self, node: int = 0) -> list[Copy]:
        """List a node's copies, oldest first."""
        place = _place_of(node)
        names = filter(None, map(_FOLDER.fullmatch, self.remote.listing(place)))
        found = filter(None, (self._copy_in(place + name[0], int(name[1])) for name in names))
        return sorted(found, key=lambda copy: (copy.step, copy.content["time"] if copy.content else 0))

    def _copy_in(self, folder: str, step: int) -> Copy | None:
        if folder in self._finished:
            return self._finished[folder]
        damage = None
        for name in (MANIFEST_FILE, UNFINISHED_FILE):
            try:
                if (text := self.remote.read(f"{folder}/{name}", manifest.MAX_BYTES + 1)) is not None:
                    copy = Copy(folder, step, manifest.parse(text, folder), is_finished=name == MANIFEST_FILE)
                    return self._finished.setdefault(folder, copy) if copy.is_finished else copy
            except manifest.Damaged as error:
                damage = damage or (str(error) if name == MANIFEST_FILE else None)
        names = self.remote.listing(folder)
        if manifest.resume_file(0) in names and UNFINISHED_FILE not in names:
            damage = damage or f"{MANIFEST_FILE} is missing"
        return Copy(folder, step, None, damage=damage) if names else None

    def parts(self, first: Copy) -> list[Copy]:
        """List every node's part of a checkpoint, or none unless all are there."""
        if not (first.is_finished and first.content):
            return []
        others = [self.copies(node) for node in range(1, first.content.get("nodes", 1))]
        found = [next((copy for copy in copies if copy.is_finished and copy.id == first.id), None) for copies in others]
        return [first, *filter(None, found)] if all(found) else []

    def upload(self, checkpoint: Path, content: Manifest, node: int, progress: Progress) -> None:
        """Copy a checkpoint to the mirror.

        The manifest goes first under another name, which says whose the files are, and last under its own.
        """
        copies = self.copies(node)
        text = strict_json(manifest.with_digest(content), indent=1).encode()
        if any(copy.is_finished and copy.id == content["id"] for copy in copies):
            return
        for copy in copies:
            if not copy.is_finished and copy.run == content["run"]["id"]:
                self.remove(copy)
        taken = {copy.folder for copy in self.copies(node)}
        name = _place_of(node) + checkpoint.name
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        folder = next(candidate for candidate in names if candidate not in taken)
        self.remote.write(f"{folder}/{UNFINISHED_FILE}", text)
        sent = {}
        for name, entry in content["files"].items():
            if (checkpoint / name).is_file():
                with (checkpoint / name).open("rb") as source, self.remote.writing(f"{folder}/{name}") as target:
                    if copy_and_hash(source, target, progress) == entry:
                        sent[name] = entry["size"]
                        continue
            if entry["size"] and not verify.is_harmless(checkpoint, name):
                raise Changed(f"{name} has changed since its commit")
        # The machine that replaces this one may have cleared the folder, and a manifest would let older copies go.
        if lost := [name for name, size in sent.items() if self.remote.size(f"{folder}/{name}") != size]:
            raise OSError(f"{folder}/{lost[0]} is not as it was uploaded")
        self.remote.write(f"{folder}/{MANIFEST_FILE}", text)
        self.remote.remove(f"{folder}/{UNFINISHED_FILE}")

    def remove(self, copy: Copy) -> None:
        """Remove a copy, but only the files that its manifest names."""
        files = [*(copy.content["files"] if copy.content else ()), UNFINISHED_FILE]
        self._finished.pop(copy.folder, None)
        if copy.is_finished and (text := self.remote.read(f"{copy.folder}/{MANIFEST_FILE}")):
            self.remote.write(f"{copy.folder}/{UNFINISHED_FILE}", text)
        for name in (MANIFEST_FILE, *files):
            self.remote.remove(f"{copy.folder}/{name}")
        for folder in sorted({parent for name in files for parent in PurePosixPath(name).parents}, reverse=True):
            self.remote.remove_if_empty(str(PurePosixPath(copy.folder, folder)))

    def rotate(self, newest: Manifest, node: int, limit: int | None, protected: Iterable[str]) -> None:
        """Apply the limit to this run's copies up to ``newest``, and only once that is whole."""
        whole = {first.id for first in self.copies() if first.run == newest["run"]["id"] and self.parts(first)}
        if newest["id"] not in whole:
            return
        own = [copy for copy in self.copies(node) if copy.run == newest["run"]["id"] and copy.step <= newest["step"]]
        own.sort(key=lambda copy: copy.id == newest["id"])
        kept = list({copy.name: copy for copy in own if copy.id in whole}.values())
        surplus = [copy for copy in kept if copy.id != newest["id"] and copy.name not in protected]
        surplus = surplus[: max(len(kept) - limit, 0)] if limit and limit > 0 else []
        for copy in own:
            if copy in surplus or copy not in kept:
                self.remove(copy)

    def fetch(self, copy: Copy, names: Iterable[str], target: Path, progress: Progress) -> None:
        """Download these files. A missing one is left for the verification to name."""
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with (
                contextlib.suppress(FileNotFoundError),
                self.remote.reading(f"{copy.folder}/{name}") as source,
                (target / name).open("wb") as file,
            ):
                copy_and_hash(source, file, progress, _READ_BYTES)

    def put_record(self, run_dir: Path, name: str) -> None:
        with (run_dir / name).open("rb") as source, self.remote.writing(name) as target:
            shutil.copyfileobj(source, target)

    def get_records(self, run_dir: Path) -> None:
        for name in RECORDS:
            with (
                contextlib.suppress(FileNotFoundError),
                self.remote.reading(name) as source,
                replacing(run_dir / name) as draft,
                draft.open("wb") as target,
            ):
                shutil.copyfileobj(source, target)

    def survey(self, reads: bool) -> list[Checkpoint]:
        """Give a verdict on every copy. Without ``reads``, only the files' sizes are compared."""
        rows: list[Checkpoint] = []
        for first in self.copies():
            parts = self.parts(first)
            problems = [str(problem) for part in parts for problem in self._problems(part, reads)]
            verdict = "verified" if reads else "unchecked"
            if problems or first.damage:
                verdict = "damaged"
            if not parts:
                problems = [first.damage or ("a node's part is missing" if first.is_finished else "it has no manifest")]
                verdict = "damaged" if first.damage else "unfinished"
            sizes = [entry["size"] for part in parts if part.content for entry in part.content["files"].values()]
            finite = first.content.get("weights_finite") if first.content and not problems else None
            # A running job may have rotated it away meanwhile.
            if not (parts and problems) or self.remote.read(f"{first.folder}/{MANIFEST_FILE}"):
                found = {"problems": problems, "bytes": sum(sizes), "weights_finite": finite}
                rows.append(Checkpoint(name=first.folder, step=first.step, verdict=verdict, **found))  # type: ignore[typeddict-item]
        return rows

    def _problems(self, copy: Copy, reads: bool) -> Iterable[Problem]:
        files = copy.content["files"] if copy.content else {}
        for name, entry in files.items():
            try:
                if (size := self.remote.size(f"{copy.folder}/{name}")) != entry["size"]:
                    yield Problem(name, f"has {size} bytes instead of {entry['size']}")
                elif reads:
                    with self.remote.reading(f"{copy.folder}/{name}") as file:
                        if copy_and_hash(file, None, lambda _: None, _READ_BYTES) != entry:
                            yield Problem(name, "doesn't match its checksum")
            except FileNotFoundError:
                if entry["size"]:  # An empty file is some program's marker.
                    yield Problem(name, "is missing")


def _place_of(node: int) -> str:
    return f"{OWN_FOLDER}/nodes/{node}/" if node else ""
