"""Fetches from the mirror what a launch needs: the run's records, and the checkpoint to go on from."""

import contextlib
import json
import logging
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm

from ..errors import CheckpointError, ConfigError, RobustTrainerError, agreed
from ..formats import EVENTS_FILE, MANIFEST_FILE, OWN_FOLDER, STATUS_FILE, Status
from ..ranks import Ranks, SharedProgress
from ..record.events import Events
from ..record.secrets import masked
from ..record.status import read_status
from ..storage.base import Storage
from ..storage.files import remove_tree, rename
from ..storage.patience import Unanswered
from ..storage.remote import PATIENCE_SECONDS, Remote
from . import manifest, mirrored_records
from .claim import Claim
from .lineage import Lineage
from .mirror import Copy, Mirror
from .verify import STATE_FILE

_Value = TypeVar("_Value")
_SILENT_SECONDS = 120.0  # Then the collective takes over, which notices a rank that has died.
_LEAST_PATIENCE_SECONDS = 5.0  # A driver takes a moment to load and to log in.


def url_for_trial(url: str, trial_folder: str) -> str:
    """Each trial of a hyperparameter search has a folder of its own in the mirror, as it has in ``output_dir``."""
    head, mark, query = url.partition("?")
    return f"{head.rstrip('/')}/{trial_folder}{mark}{query}"


def _require_outside(remote: Remote, output_dir: Path) -> None:
    """Prove the right to write and delete, and that what is written doesn't land in ``output_dir``.

    A URL has many spellings, and ``output_dir`` may be a mount of the same bucket. So a file is written and looked for.
    """
    refusal = ConfigError("checkpoint_mirror lies in output_dir, and would be lost with it. Choose another place.")
    here = output_dir.resolve()
    if remote.is_local and Path(remote.path("")).resolve().is_relative_to(here):
        raise refusal
    probe = f"{OWN_FOLDER}/probe-{uuid.uuid4().hex}"
    remote.write(probe, b"")
    parts = remote.path(probe).split("/")
    places = (here.joinpath(*parts[start:]) for start in range(len(parts)))
    is_inside = any(place.is_file() and place.resolve().is_relative_to(here) for place in places)
    remote.remove(probe)
    if is_inside:
        raise refusal


class Fetcher:
    """Knows what the mirror holds, and downloads from it. Only owners reach the mirror."""

    mirror: Mirror  # Set on owners, as they connect.

    whole: list[list[Copy]]  # Set on all ranks, as is the next.
    damaged: dict[str, str]

    def __init__(self, url: str, storage: Storage, ranks: Ranks, events: Events, *, is_quiet: bool) -> None:
        self.url = url
        self._storage = storage
        self._ranks = ranks
        self._events = events
        self._is_quiet = is_quiet or ranks.rank != 0
        self.node = self._ranks.owners.index(self._ranks.owner)
        self.progress = SharedProgress(self._ranks.store, "mirror/progress")
        self._turn = 0
        self._claim: Claim | None = None  # The first node's.

    def connect(self, output_dir: Path, is_resume: bool, hang_timeout: float | None) -> None:
        """Collective. Claim the mirror and take stock, or refuse one that can't be used. Call ``close`` in any case."""
        patience = max(hang_timeout or PATIENCE_SECONDS, _LEAST_PATIENCE_SECONDS)
        # A scheduler gives up on bad input, and an outage may look the same. So for a resume it isn't called that.
        kind = CheckpointError if is_resume else ConfigError
        remedy = "Check the URL, the credentials and the right to write and delete"
        self._on_owners(lambda: self._connect(output_dir, patience), kind, remedy)
        self.whole, self.damaged = self._ranks.gather(self._reading(self._take_stock))[0] or ([], {})

    def confirm_claim(self) -> None:
        if self._claim:
            self._claim.confirm()

    def close(self) -> None:
        if self._claim:
            self._claim.release()

    def _on_owners(self, work: Callable[[], _Value], kind: type[RobustTrainerError], remedy: str) -> _Value | None:
        """Collective. Owners do the work while the others wait, and a failure on any is raised on all."""
        result = None
        failure = None
        try:
            result = work() if self._ranks.is_owner else None
        except RobustTrainerError as error:
            failure = error
        except Unanswered as error:
            message = f"checkpoint_mirror {self.url} gave {error}. Run again once it answers."
            failure = CheckpointError(message)
        except Exception as error:  # Each driver has errors of its own.
            cause = masked(f"{type(error).__name__}: {error}")
            failure = kind(f"checkpoint_mirror {self.url} can't be used ({cause}). {remedy}.")
        self._turn += 1
        store = self._ranks.store
        key = f"mirror/owners/{self._turn}"
        store.add(key, int(self._ranks.is_owner))
        for _ in self.progress.while_moving(_SILENT_SECONDS):
            if store.add(key, 0) >= len(self._ranks.owners):
                break
        if failure := self._ranks.first(failure):
            raise agreed(failure)
        return result

    def _reading(self, work: Callable[[], _Value]) -> _Value | None:
        return self._on_owners(work, CheckpointError, "Run again once it can be read")

    def _connect(self, output_dir: Path, patience: float) -> None:
        remote = Remote(self.url, patience)
        self.mirror = Mirror(remote)
        _require_outside(remote, output_dir)
        if self.node == 0:
            self._claim = Claim(remote)
            self._claim.take()

    def _take_stock(self) -> tuple[list[list[Copy]], dict[str, str]]:
        copies = self.mirror.copies()
        self._take_records(copies)
        return self._whole_among(copies), {copy.name: copy.damage for copy in copies if copy.damage}

    def _whole_among(self, copies: list[Copy]) -> list[list[Copy]]:
        return [parts for first in copies if (parts := self.mirror.parts(first))]

    def look_again(self) -> None:
        """Collective. Take stock anew, since this job has uploaded and rotated copies."""
        self.whole = self._ranks.gather(self._reading(lambda: self._whole_among(self.mirror.copies())))[0] or []

    def _mirrored_run(self, copies: list[Copy]) -> tuple[Lineage | None, int]:
        """The run that the mirror's records are of, and its last attempt, which is 0 if there are none."""
        remote = self.mirror.remote
        content = mirrored_records.read(remote, STATUS_FILE)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            status = json.loads(content or b"")
            return Lineage.parse(status["run"]), int(status["attempt"])
        # A damaged status, or a kill before the first, must not cost the other records.
        runs = filter(None, (Lineage.parse(copy.content["run"]) for copy in reversed(copies) if copy.content))
        return max(runs, key=lambda run: run.generation, default=None), mirrored_records.last_attempt(remote)

    def _take_records(self, copies: list[Copy]) -> None:
        """Take the mirror's records if they are of a later attempt, or set them aside if of an unrelated run."""
        remote = self.mirror.remote
        runs = {copy.run for copy in copies}
        other, attempt = self._mirrored_run(copies)
        run = other.id if other else None
        if not (attempt or other):
            return
        ours = Status()
        with contextlib.suppress(RobustTrainerError):
            ours = read_status(self._storage.path) or ours
        own = Lineage.parse(ours.get("run"))
        has_start = own and (ours.get("last_checkpoint") or own.parent or own.origin)
        # An attempt that died here before its first save, and of which the next machine never heard.
        was_overtaken = (
            own and other and not has_start and run in runs - {own.id} and other.generation >= own.generation
        )
        if own is None or own.id in (run, *runs) or was_overtaken:
            if attempt > ours.get("attempt", 0) or own is None or was_overtaken:
                mirrored_records.get(remote, self._storage.path)
            else:  # Another machine may have made an attempt of the same number.
                mirrored_records.get(remote, self._storage.path, [EVENTS_FILE])
        elif self.node == 0:
            mirrored_records.set_aside(remote, run)

    def lineages(self) -> list[Lineage]:
        found = (Lineage.parse(parts[0].content["run"]) for parts in reversed(self.whole) if parts[0].content)
        return list(filter(None, found))

    def of(self, lineage: Lineage | None) -> list[list[Copy]]:
        """That run's checkpoints, newest first, without those that it has given up."""
        if lineage is None:
            return []
        standing = [parts for parts in reversed(self.whole) if not lineage.gave_up(parts[0].content)]
        return [parts for parts in standing if parts[0].run == lineage.id or parts[0].id == lineage.origin]

    def named(self, name: str, lineage: Lineage | None) -> list[list[Copy]]:
        """The copies of this name: that run's, then earlier runs', since a branch inherits its best checkpoint."""

        def generation(parts: list[Copy]) -> int:
            found = Lineage.parse(parts[0].content and parts[0].content["run"])
            return found.generation if found else 0

        earlier = [parts for parts in self.whole if lineage and 0 < generation(parts) < lineage.generation]
        return [parts for parts in [*self.of(lineage), *sorted(earlier, key=generation)[::-1]] if parts[0].name == name]

    def download(self, parts: list[Copy]) -> Path:
        """Collective. Download a checkpoint to a folder out of sight, where it stays until it is verified."""
        target = self._storage.path / OWN_FOLDER / "fetched" / parts[0].name
        self._reading(lambda: self._download(parts, target))
        return target

    def _own_part(self, parts: list[Copy]) -> Copy:
        return parts[self.node if self.node < len(parts) else 0]

    def _download(self, parts: list[Copy], target: Path) -> None:
        remove_tree(target.parent)
        own = self._own_part(parts)
        sources: dict[str, tuple[Copy, int]] = {}
        for part in [*parts, own]:  # Under FSDP and ZeRO a rank reads other nodes' shards too.
            sources |= {name: (part, entry["size"]) for name, entry in part.files.items()}
        with self.bar(f"Fetching {own.name}", sum(size for _, size in sources.values())) as bar:

            def advance(count: int) -> None:
                bar.update(count)
                self.progress.note()

            for name, (part, _) in [*sources.items(), (MANIFEST_FILE, (own, 0))]:
                self.mirror.fetch(part, name, target, advance)

    def bar(self, label: str, total: int) -> tqdm:
        return tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=self._is_quiet)

    def place(self, parts: list[Copy], fetched: Path, is_stocks: bool) -> None:
        """Collective. Move a verified download into ``output_dir``."""
        if self._ranks.is_owner:
            self.mirror.verified.add(self._own_part(parts).folder)
            if is_stocks:
                (fetched / MANIFEST_FILE).unlink()
            rename(fetched, self._storage.path / fetched.name)
        self._ranks.gather(None)
        message = f"{fetched.name} was fetched from {self.url}."
        self._events.report("fetched", message, logging.INFO, checkpoint=fetched.name)

    def discard(self, fetched: Path) -> None:
        if self._ranks.is_owner:
            remove_tree(fetched)

    def best_of(self, checkpoint: Path, lineage: Lineage | None) -> str | None:
        """Collective. Name the best checkpoint that this one names, if some node lacks it or has a namesake."""
        name = None
        if self._ranks.is_owner:
            name = Path(json.loads((checkpoint / STATE_FILE).read_bytes()).get("best_model_checkpoint") or "").name
        if name and (best := self._storage.path / name).is_dir():
            copies = [first for first, *_ in self.of(lineage) if first.content and not first.content.get("is_stocks")]
            own_id = (manifest.read_if_sound(checkpoint) or {}).get("id")
            best_id = (manifest.read_if_sound(best) or {}).get("id")
            # The best is uploaded first, so the mirror knows which one a mirrored checkpoint means.
            is_mirrored = own_id in {copy.id for copy in copies}
            meant = [copy.id for copy in copies if copy.name == name and is_mirrored]
            name = name if meant and best_id not in meant else None
        return self._ranks.first(name)
