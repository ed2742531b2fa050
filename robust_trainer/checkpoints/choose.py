"""Chooses the checkpoint that a launch continues from, in agreement between the ranks."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from transformers import TrainingArguments

from ..errors import CheckpointError, agreed
from ..formats import Manifest, Status
from ..ranks import Ranks
from ..record.events import Events
from ..storage.base import Storage, step_of
from . import manifest, verify
from .examiner import Examiner
from .fetch import Fetcher
from .lineage import Lineage
from .mirror import Copy
from .problem import Problem, listed
from .verify import Verdict

_PUSHED_CHECKPOINT = "last-checkpoint"  # What stock calls it in a repository of the hub, which may be downloaded here.


@dataclass
class Choice:
    """The run that this launch belongs to, and the checkpoint that it goes on from, if any."""

    lineage: Lineage
    path: Path | None = None
    manifest: Manifest | None = None


def requested(given: object, args: TrainingArguments) -> bool | str:
    """``train()``'s argument, or else the config's field, where a command line leaves true and false as text."""
    given = args.resume_from_checkpoint if given is None else given
    if isinstance(given, str | os.PathLike):
        return {"true": True, "false": False, "": False}.get(str(given).lower(), str(given))
    return bool(given)


def _completeness(checkpoint: Path) -> int:
    """2 if it was committed, 1 if it is whole all the same, or else 0."""
    if (content := manifest.read_if_sound(checkpoint)) is None:
        return 0
    return 2 if manifest.has_checksums(content) else int(not verify.examine(checkpoint).problems)


def _kinds_of_file(content: Manifest | None) -> dict[str, str]:
    """A file of each kind in a checkpoint, by its name without the steps and ranks that appear in some."""
    return {re.sub("_?[0-9]+", "", name): name for name in content["files"]} if content else {}


class Chooser:
    """Chooses the checkpoint to resume, on the disk or in the mirror. ``previous`` is the last attempt's status."""

    def __init__(
        self,
        storage: Storage,
        ranks: Ranks,
        events: Events,
        examiner: Examiner,
        fetcher: Fetcher | None,
        previous: Status,
    ) -> None:
        """Collective. Clear up after a kill, and take stock of the checkpoints and of the runs that they belong to."""
        self._storage = storage
        self._ranks = ranks
        self._events = events
        self._examiner = examiner
        self._fetcher = fetcher
        self._previous = previous
        self._downloaded: set[str] = set()
        lineage = None
        names = []
        recovered = []
        if self._ranks.is_owner:
            for name, moved_to in storage.recover(_completeness):
                recovered.append(name)
                message = f"The save of {name} was cut off before its commit. It is set aside in {moved_to}."
                self._events.report("quarantined", message, checkpoint=name, moved_to=str(moved_to))
            lineage = Lineage.newest_in(storage, previous.get("run"))
            lineage = self._as_in_mirror(lineage, fetcher) if fetcher else lineage
            names = [(name, bool(lineage and lineage.wrote(storage.path / name))) for name in storage.names()]
        self._recovered = [name for names in self._ranks.gather(recovered) for name in names]
        everyone = self._ranks.gather((lineage, names, Lineage()))
        known = [lineage for lineage, *_ in everyone if lineage]
        self._latest = max(known, key=lambda run: run.generation, default=None)
        self._new = everyone[0][2]
        earlier = [*known, *(fetcher.lineages() if fetcher else ())]
        self._new.generation = max((run.generation for run in earlier), default=0) + 1
        self._mirrored = fetcher.of(self._latest) if fetcher else []
        entries = [entry for _, names, _ in everyone for entry in names]
        self._present = sorted({name for name, _ in entries}, key=lambda name: step_of(name) or 0)
        ignored = set(self._latest.ignores if self._latest else ()) - {name for name, is_own in entries if is_own}
        self._own = [name for name in self._present if name not in ignored]

    def _as_in_mirror(self, local: Lineage | None, fetcher: Fetcher) -> Lineage | None:
        """A later run in the mirror takes this folder over, unless the folder's own run was never mirrored there."""
        mirrored = fetcher.lineages()
        if local is not None and local.id not in {run.id for run in mirrored}:
            return local
        latest = max([*filter(None, [local]), *mirrored], key=lambda run: run.generation, default=None)
        if latest is None:
            return None
        # The mirror's checkpoints may know of a rollback that its status missed.
        latest.rollbacks = max((run.rollbacks for run in (latest, *mirrored) if run.id == latest.id), key=len)
        for name in self._storage.names():
            content = manifest.read_if_sound(self._storage.path / name)
            if content and latest.id != content["run"].get("id") and latest.origin != content["id"]:
                latest.ignores = list(dict.fromkeys([*latest.ignores, name]))
        return latest

    def choose(self, request: bool | str) -> Choice:
        """Collective. ``request`` is a checkpoint's path, True for the newest, or False for a fresh start."""
        if isinstance(request, str):
            return self._named(Path(request))
        return self._newest() if request else self._fresh(asked_to_resume=False)

    def _fresh(self, asked_to_resume: bool) -> Choice:
        if self._present:
            self._events.report(
                "earlier_run",
                f"{self._storage.path} holds {len(self._present)} checkpoints of an earlier run, up to "
                f"{self._present[-1]}. This run starts from step 0 and deletes none of the last run's, and a later "
                "resume follows this run. To continue the earlier one, pass its checkpoint as resume_from_checkpoint.",
            )
        elif self._mirrored and not asked_to_resume:
            message = (
                f"The mirror holds an earlier run, up to {self._mirrored[0][0].name}. This run starts from step 0 and "
                "deletes none of it. To continue the earlier one instead, pass resume_from_checkpoint=True."
            )
            self._events.report("earlier_run", message)
        elif asked_to_resume:
            had_one = self._previous.get("last_checkpoint")
            message = f"{had_one} is gone from" if had_one else "There is no checkpoint in"
            level = logging.WARNING if had_one else logging.INFO
            self._events.report("fresh_start", f"{message} {self._storage.path}, so training starts at step 0.", level)
        self._new.ignores = self._present
        if asked_to_resume and self._latest and self._previous.get("state") != "finished":
            self._new.trackers = self._latest.trackers  # It is the same run, which had not got to a checkpoint.
            if self._fetcher:  # One may be left on a disk that comes back.
                self._new.id = self._latest.id
                self._new.rollbacks = self._latest.rollbacks
        return Choice(self._new)

    def _examine(self, path: Path) -> Verdict:
        """Collective. Examine a checkpoint. One of this run's also fails if the user's files can't be trusted."""
        found = self._examiner.examine(path)
        if found.problems or not found.manifest or path.name not in self._own or not self._is_here(path):
            return found
        why = found.manifest.get("doubt")
        earlier = self._own[: self._own.index(path.name)]
        if earlier and found.manifest.get("unsettled"):
            before = manifest.read_if_sound(self._storage.path / earlier[-1])
            present = _kinds_of_file(found.manifest)
            if lacking := [name for kind, name in _kinds_of_file(before).items() if kind not in present]:
                why = why or f"its save was cut off before it had {min(lacking)}, which {earlier[-1]} has"
        return Verdict("unfinished", [Problem(None, why)]) if (why := self._ranks.first(why)) else found

    def _is_here(self, path: Path) -> bool:
        return self._ranks.gather(path.resolve().parent == self._storage.path.resolve())[0]

    def _named(self, path: Path) -> Choice:
        found = self._examine(path)
        is_here = self._is_here(path)
        # get_last_checkpoint() names the newest folder, whether or not its save was finished.
        was_cut_off = path.name in self._recovered or (found.verdict == "unfinished" and self._own[-1:] == [path.name])
        if found.problems and is_here and was_cut_off:
            return self._newest()
        if found.problems:
            raise agreed(
                CheckpointError(
                    f"{path} can't be resumed: {listed(found.problems)}. Name another checkpoint, or pass "
                    "resume_from_checkpoint=True for the newest one that verifies."
                )
            )
        if found.manifest and (reason_to_distrust := found.manifest.get("doubt")):
            self._events.report("inexact_resume", f"{path.name} is resumed as you asked, though {reason_to_distrust}.")
        is_overtaken = bool(self._mirrored) and self._mirrored[0][0].step > (step_of(path.name) or 0)
        if is_here and self._own[-1:] == [path.name] and not is_overtaken:
            return Choice(self._latest or self._new, path, found.manifest)
        # Anything but the newest begins a branch, which later resumes follow.
        self._new.ignores = [name for name in self._present if not (is_here and name == path.name)]
        self._new.origin = found.manifest["id"] if found.manifest else None
        self._new.parent = None if is_here else str(path.resolve())
        if is_here and found.manifest and (source := Lineage.parse(found.manifest["run"])):
            self._new.spares = [source.generation]  # A requeued script names it again.
        return Choice(self._new, path, found.manifest)

    def _newest(self) -> Choice:
        rejected: dict[Path, Verdict] = {}
        parent = [Path(self._latest.parent)] if self._latest and self._latest.parent else []
        names = sorted({*self._own, *(parts[0].name for parts in self._mirrored)}, key=lambda name: step_of(name) or 0)
        for path in [*(self._storage.path / name for name in reversed(names)), *parent]:
            found = self._examine(path) if path in parent or path.name in self._own else None
            if found and self._latest and self._ranks.first(self._latest.gave_up(found.manifest)):
                found = Verdict("unfinished", [Problem(None, "a rollback gave it up")])
            if found is None or found.problems:
                found = (
                    self._fetched(path, found, self._mirrored)
                    or found
                    or Verdict("damaged", [Problem(None, "the mirror's copy is damaged")])
                )
            if not found.problems:
                self._quarantine(rejected, f"{path.name} is used instead")
                self._fetch_best_of(path)
                return Choice(self._latest or self._new, path, found.manifest)
            rejected[path] = found
        damaged_in_mirror = self._fetcher.damaged if self._fetcher else {}
        for name, damage in damaged_in_mirror.items():
            rejected.setdefault(
                self._storage.path / name, Verdict("damaged", [Problem(None, f"in the mirror, {damage}")])
            )
        # Nothing is moved before this error, or the scheduler's next retry would find the folder empty and restart.
        if any(found.verdict == "damaged" for found in rejected.values()):
            listing = " ".join(f"{path.name}: {listed(found.problems)}." for path, found in rejected.items())
            hint = " Nodes with their own disks need save_on_each_node=True." if self._ranks.size > 1 else ""
            raise agreed(
                CheckpointError(
                    f"No checkpoint in {self._storage.path} is usable. {listing} Restore one from a copy, or start "
                    f"afresh with resume_from_checkpoint=False.{hint}"
                )
            )
        self._quarantine(rejected, "there is no other")
        self._present = [name for name in self._present if name not in self._own]
        pushed = self._storage.path / _PUSHED_CHECKPOINT
        if (self._latest is None or self._latest.origin) and self._ranks.gather(pushed.is_dir())[0]:
            return self._named(pushed)
        return self._fresh(asked_to_resume=True)

    def left_in_mirror(self, lineage: Lineage) -> dict[str, Manifest | None]:
        """The run's checkpoints that the mirror had at the launch, and that this disk has never had, by name."""
        standing = self._fetcher.of(lineage) if self._fetcher else []
        contents = {parts[0].name: parts[0].content for parts in reversed(standing) if parts in self._mirrored}
        return {name: content for name, content in contents.items() if name not in {*self._own, *self._downloaded}}

    def fetch_for_rollback(self, path: Path, lineage: Lineage) -> bool:
        """Collective. Bring one of those here, with its best checkpoint. Returns whether the mirror still had it."""
        assert self._fetcher is not None
        self._fetcher.look_again()
        if self._fetched(path, None, self._fetcher.of(lineage)) is None:
            return False
        self._fetch_best_of(path)
        return True

    def _fetch_best_of(self, path: Path) -> None:
        if self._fetcher and (best := self._fetcher.best_of(path, self._latest)):
            copies = self._fetcher.named(best, self._latest)
            if self._fetched(self._storage.path / best, None, copies) and self._latest:
                self._latest.ignores = [name for name in self._latest.ignores if name != best]

    def _fetched(self, path: Path, local: Verdict | None, copies: list[list[Copy]]) -> Verdict | None:
        """Collective. Put the mirror's copy there, if one verifies. What is there now is set aside."""
        fetcher = self._fetcher
        for parts in [parts for parts in copies if self._storage.path / parts[0].name == path]:
            assert fetcher is not None
            copy = fetcher.download(parts)
            found = self._examiner.examine(copy)
            if found.problems:
                fetcher.discard(copy)
                message = f"The mirror's {path.name} is damaged, and is passed over: {listed(found.problems)}."
                self._events.report("mirror_damaged", message, checkpoint=path.name)
                continue
            if local is not None:
                self._quarantine({path: local}, "the mirror's copy is used instead")
            elif self._ranks.is_owner and path.exists():
                moved_to = self._storage.set_aside(path.name, "earlier")
                message = (
                    f"{path.name} was in the way of the mirror's, and is now in {moved_to}. Delete it if unneeded."
                )
                self._events.report("moved_aside", message, checkpoint=path.name, moved_to=str(moved_to))
            is_stocks = bool(found.manifest and found.manifest.get("is_stocks"))
            fetcher.place(parts, copy, is_stocks)
            self._downloaded.add(path.name)
            return Verdict("plausible") if is_stocks else found
        return None

    def _quarantine(self, rejected: dict[Path, Verdict], instead: str) -> None:
        for path, found in rejected.items():
            if self._ranks.is_owner and path.is_dir() and path.name in self._own:
                moved_to = self._storage.set_aside(path.name)
                self._events.report(
                    "quarantined",
                    f"{path.name} is {found.verdict}: {listed(found.problems)}. It is now in {moved_to}, to "
                    f"inspect or delete; {instead}.",
                    checkpoint=path.name,
                    moved_to=str(moved_to),
                )
