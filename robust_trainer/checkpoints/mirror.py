"""Reads and writes the copies behind ``checkpoint_mirror``, laid out as in ``output_dir``. Imports no torch."""

import functools
import io
import itertools
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash

from ..formats import MANIFEST_FILE, OWN_FOLDER, UNFINISHED_FILE, Checkpoint, FileEntry, Manifest
from ..storage import pieces
from ..storage.files import strict_json
from ..storage.patience import Unanswered
from ..storage.pieces import Progress
from ..storage.remote import Remote
from . import manifest, verify
from .lineage import Lineage, beyond_limit
from .problem import Problem

_FOLDER = re.compile(r"checkpoint-([0-9]+)(\.[0-9]+)?")  # The second number is for a name that was taken.


class Changed(Exception):
    """A checkpoint no longer matches its manifest, so a copy of it would be of no use."""


@dataclass(frozen=True)
class Original:
    """A checkpoint on this disk, as it is to be mirrored. ``substitutes`` go in place of the files that they name."""

    path: Path
    content: Manifest
    substitutes: Mapping[str, bytes]

    @functools.cached_property
    def files(self) -> dict[str, FileEntry]:
        changed = {
            name: FileEntry(size=len(content), xxh3_128=xxhash.xxh3_128_hexdigest(content))
            for name, content in self.substitutes.items()
        }
        return self.content["files"] | changed

    @property
    def manifest_text(self) -> bytes:
        return strict_json(manifest.with_digest({**self.content, "files": self.files}), indent=1).encode()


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

    @property
    def files(self) -> dict[str, FileEntry]:
        return self.content["files"] if self.content else {}


class Mirror:
    """The copies of a run's checkpoints in a remote store.

    The first node's files are at the top, and each further node's in a folder of its own.
    """

    def __init__(self, remote: Remote) -> None:
        self.remote = remote
        self._finished: dict[str, Copy] = {}  # These don't change, so each is read once.
        self.verified: set[str] = set()  # The folders of the copies that this job has written or read whole.
        self._sent: dict[str, dict[str, int]] = {}  # The sizes of the files that went into each unfinished folder.
        self._hung: set[str] = set()  # Folders in which a write that was left behind may yet take effect.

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
        is_free = set(names) <= {UNFINISHED_FILE}  # A full store tears the first write, and leaves only that.
        return None if is_free else Copy(folder, step, None, damage=damage)

    def parts(self, first: Copy) -> list[Copy]:
        """List every node's part of a checkpoint, or none unless all are there."""
        if not (first.is_finished and first.content):
            return []
        others = [self.copies(node) for node in range(1, first.content.get("nodes", 1))]
        found = [next((copy for copy in copies if copy.is_finished and copy.id == first.id), None) for copies in others]
        return [first, *filter(None, found)] if all(found) else []

    def upload(self, original: Original, node: int, progress: Progress) -> list[Problem]:
        """See to it that the mirror has a sound copy. Returns what was wrong with one that it already had."""
        finished = [copy for copy in self.copies(node) if copy.is_finished and copy.folder not in self._hung]
        existing = next((copy for copy in finished if copy.id == original.content["id"]), None)
        folder = existing.folder if existing else self._folder_for(original, node)
        try:
            if existing:
                return self._mend(existing, original, progress)
            self._fill(folder, original, progress)
            return []
        except Unanswered:
            self._hung.add(folder)
            raise

    def _folder_for(self, original: Original, node: int) -> str:
        """The folder that the last try began, or a free one. The run's other unfinished copies are removed."""
        for copy in self.copies(node):
            if copy.id == original.content["id"] and copy.folder in self._sent.keys() - self._hung:
                return copy.folder
            if not copy.is_finished and copy.run == original.content["run"]["id"]:
                self.remove(copy)
        taken = {copy.folder for copy in self.copies(node)} | self._hung
        name = _place_of(node) + original.path.name
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        return next(candidate for candidate in names if candidate not in taken)

    def _fill(self, folder: str, original: Original, progress: Progress) -> None:
        """Copy a checkpoint. The manifest goes first under another name, which says whose the files are."""
        self.remote.write(f"{folder}/{UNFINISHED_FILE}", original.manifest_text)
        sent = self._sent.setdefault(folder, {})
        for name in original.files:
            if name in sent:
                progress(sent[name])
            elif self._send(folder, original, name, progress):
                sent[name] = original.files[name]["size"]
        # The machine that replaces this one may have cleared the folder, and a manifest would let older copies go.
        if lost := [name for name, size in sent.items() if self._problem_of_size(folder, name, size)]:
            self._sent[folder] = {name: size for name, size in sent.items() if name not in lost}
            raise OSError(f"{folder}/{lost[0]} is not as it was uploaded")
        self.remote.write(f"{folder}/{MANIFEST_FILE}", original.manifest_text)
        self.verified.add(folder)
        self.remote.remove(f"{folder}/{UNFINISHED_FILE}")
        del self._sent[folder]

    def _send(self, folder: str, original: Original, name: str, progress: Progress) -> bool:
        """Upload one file. Returns whether it was as the manifest says, which only a harmless one need not be."""
        entry = original.files[name]
        path = original.path / name
        if name in original.substitutes or path.is_file():
            with io.BytesIO(original.substitutes[name]) if name in original.substitutes else path.open("rb") as source:
                if pieces.send(self.remote, f"{folder}/{name}", entry["size"], source, progress) == entry:
                    return True
        if entry["size"] and not verify.is_harmless(original.path, name):
            raise Changed(f"{name} has changed since its commit")
        return False

    def _mend(self, copy: Copy, original: Original, progress: Progress) -> list[Problem]:
        """Upload again the files that are damaged in the mirror, and those that went there without their substitute."""
        problems = list(self._problems(copy, copy.folder not in self.verified, progress))
        mended = [problem for problem in problems if self._send(copy.folder, original, str(problem.file), progress)]
        outdated = [name for name in original.substitutes if copy.files.get(name) != original.files[name]]
        for name in outdated:
            self._send(copy.folder, original, name, progress)
        if outdated:
            self.remote.replace(f"{copy.folder}/{MANIFEST_FILE}", original.manifest_text)
            self._finished.pop(copy.folder, None)
        self.verified.add(copy.folder)
        return mended

    def remove(self, copy: Copy) -> None:
        """Remove a copy, but only the files that its manifest names."""
        self._finished.pop(copy.folder, None)
        self._sent.pop(copy.folder, None)
        self.verified.discard(copy.folder)
        if copy.is_finished and (text := self.remote.read(f"{copy.folder}/{MANIFEST_FILE}")):
            self.remote.write(f"{copy.folder}/{UNFINISHED_FILE}", text)
        self.remote.remove(f"{copy.folder}/{MANIFEST_FILE}")
        for name, entry in copy.files.items():
            pieces.remove(self.remote, f"{copy.folder}/{name}", entry["size"])
        self.remote.remove(f"{copy.folder}/{UNFINISHED_FILE}")
        folders = {parent for name in (*copy.files, UNFINISHED_FILE) for parent in PurePosixPath(name).parents}
        for folder in sorted(folders, reverse=True):
            self.remote.remove_if_empty(str(PurePosixPath(copy.folder, folder)))

    def rotate(self, newest: Manifest, node: int, limit: int | None, protected: Container[str]) -> None:
        """Once ``newest`` is whole, remove what its run gave up, and apply the limit to the run's copies up to it."""
        whole = {first.id for first in self.copies() if first.run == newest["run"]["id"] and self.parts(first)}
        if newest["id"] not in whole:
            return
        lineage = Lineage.parse(newest["run"])
        for copy in self.copies(node):
            if lineage and lineage.gave_up(copy.content):
                self.remove(copy)
        own = [copy for copy in self.copies(node) if copy.run == newest["run"]["id"] and copy.step <= newest["step"]]
        own.sort(key=lambda copy: (copy.id == newest["id"], copy.folder not in self._hung))
        kept = {copy.name: copy for copy in own if copy.id in whole}
        contents = {name: kept[name].content for name in sorted(kept, key=lambda name: kept[name].step)}
        surplus = beyond_limit(contents, limit, protected) if limit and limit > 0 else []
        for copy in own:
            if copy.name in surplus or copy != kept.get(copy.name):
                self.remove(copy)

    def fetch(self, copy: Copy, name: str, target: Path, progress: Progress) -> None:
        """Download one file into that folder. A missing one is left for the verification to name."""
        path = target / name
        size = copy.files[name]["size"] if name in copy.files else 0
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("wb") as file:
                pieces.receive(self.remote, f"{copy.folder}/{name}", size, file, progress)
        except FileNotFoundError:
            path.unlink()

    def survey(self, reads: bool) -> list[Checkpoint]:
        """Give a verdict on every copy. Without ``reads``, only the files' sizes are compared."""
        rows: list[Checkpoint] = []
        for first in self.copies():
            parts = self.parts(first)
            problems = [str(problem) for part in parts for problem in self._problems(part, reads, lambda _: None)]
            verdict = "verified" if reads else "unchecked"
            if problems or first.damage:
                verdict = "damaged"
            if not parts:
                problems = [first.damage or ("a node's part is missing" if first.is_finished else "it has no manifest")]
                verdict = "damaged" if first.damage else "unfinished"
            sizes = [entry["size"] for part in parts for entry in part.files.values()]
            finite = first.content.get("weights_finite") if first.content and not problems else None
            # A running job may have rotated it away meanwhile.
            if not (parts and problems) or self.remote.read(f"{first.folder}/{MANIFEST_FILE}"):
                found = {"problems": problems, "bytes": sum(sizes), "weights_finite": finite}
                rows.append(Checkpoint(name=first.folder, step=first.step, verdict=verdict, **found))  # type: ignore[typeddict-item]
        return rows

    def _problems(self, copy: Copy, reads: bool, progress: Progress) -> Iterator[Problem]:
        for name, entry in copy.files.items():
            problem = self._problem_of_size(copy.folder, name, entry["size"])
            if reads and entry["size"] and not problem:
                problem = self._problem_of_content(copy.folder, name, entry, progress)
            if problem:
                yield Problem(name, problem)

    def _problem_of_size(self, folder: str, name: str, size: int) -> str | None:
        try:
            found = pieces.measure(self.remote, f"{folder}/{name}", size)
        except FileNotFoundError:
            return "is missing" if size else None  # An empty file is some program's marker.
        return None if found == size else f"has {found} bytes instead of {size}"

    def _problem_of_content(self, folder: str, name: str, entry: FileEntry, progress: Progress) -> str | None:
        try:
            found = pieces.receive(self.remote, f"{folder}/{name}", entry["size"], None, progress)
        except FileNotFoundError:
            return "is missing"
        return None if found == entry else "doesn't match its checksum"


def _place_of(node: int) -> str:
    return f"{OWN_FOLDER}/nodes/{node}/" if node else ""
