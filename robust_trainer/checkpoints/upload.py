"""Keeps the mirror up to date, from threads, while training goes on."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..formats import STATUS_FILE, Manifest
from ..ranks import Ranks
from ..record.events import Events
from ..record.status import StatusFile
from ..storage import remote
from ..storage.base import step_of
from ..storage.files import checksum, sizes
from . import manifest, mirrored_records, stored_args
from .fetch import Fetcher
from .mirror import Changed, Original
from .mirrored_records import RECORDS, RECORDS_EVERY_SECONDS
from .problem import listed
from .verify import STATE_FILE

PATIENCE_SECONDS = 60.0
PATIENCE_ON_A_SIGNAL = 20.0  # At the end, without any progress.
_SETBACKS = 3  # Uploads that may fail half-way, before the bytes of the next no longer count as progress.
_LONGEST_PAUSE_SECONDS = 8.0
_LAST_RECORDS_SECONDS = 8.0
_PAUSE_PER_SECOND_SPENT = 20  # So that a long log takes at most a twentieth of the line.


@dataclass(frozen=True)
class Offer:
    """A committed checkpoint, with the best ones, which a resume from it needs too."""

    number: int  # The same on every node.
    name: str
    best: frozenset[str]
    limit: int | None  # As it was at the commit. None while every older one has to stay.


class Uploader:
    """Uploads committed checkpoints and the run's records to the mirror, and tries again through outages.

    Owners upload. They agree on each checkpoint through the rank store, as one counts only with all its parts.
    """

    def __init__(self, fetcher: Fetcher, run_dir: Path, ranks: Ranks, events: Events, status: StatusFile) -> None:
        self._status = status
        self._ranks = ranks
        self._events = events
        self._fetcher = fetcher
        self._run_dir = run_dir
        self._offers: list[Offer] = []
        self._active: Offer | None = None
        self._done = -1
        self._mirrored = -1  # Behind _done if that checkpoint could not be copied.
        self._setbacks = 0
        self._sent = 0  # In bytes, of the checkpoint that is under way.
        self._total = 0  # That checkpoint's size.
        self._last: str | None = None
        self._stocks: dict[str, Manifest] = {}
        self._errors: dict[str, str] = {}
        self._final_error: str | None = None  # Why the run ends without its last checkpoint in the mirror.
        self._records: dict[str, tuple[object, float]] = {}  # Each one's version in the mirror, and its next turn.
        self._recorded_from = 0.0  # When the last round of uploads of the records began, once it is over.
        self._closed = threading.Event()
        self._records_due = threading.Event()
        self._recorder = threading.Thread(target=self._keep_records, name="robust_trainer.mirror", daemon=True)
        self._lock = threading.Lock()

    def start(self) -> None:
        self._note(None, None)
        if self._ranks.is_owner:
            # From here on a slow answer holds nothing up, so hang_timeout has no say.
            self._fetcher.mirror.remote.patience = remote.PATIENCE_SECONDS
            threading.Thread(target=self._keep_checkpoints, name="robust_trainer.mirror", daemon=True).start()
        if self._ranks.rank == 0:
            self._recorder.start()

    def offer(self, number: int, name: str, best: set[str | None], limit: int | None) -> None:
        self._offers = [*self._offers[-1:], Offer(number, name, frozenset(filter(None, best)), limit)]

    def send_status(self, tick: Callable[[], None]) -> None:
        """Have the records uploaded now, and wait a short while for the status, which the next machine must see."""
        if not self._recorder.is_alive():
            return
        asked = time.monotonic()
        self._records_due.set()
        deadline = asked + _LAST_RECORDS_SECONDS
        while self._recorded_from < asked and time.monotonic() < deadline:
            tick()
            time.sleep(0.02)

    def pinned(self) -> set[str]:
        """What the local rotation has to leave for now."""
        with self._lock:
            return {self._active.name, *self._active.best} if self._active else set()

    def _is_behind(self) -> bool:
        return bool(self._offers) and self._offers[-1].number > self._done

    def _wait(self, condition: Callable[[], object]) -> bool:
        while not condition():
            if self._closed.wait(0.05) or self._ranks.store.is_lost:
                return False
        return True

    def _keep_checkpoints(self) -> None:
        turn = 0
        while self._wait(self._is_behind) and not (self._closed.is_set() or self._ranks.store.is_lost):
            turn += 1
            self._take_turn(turn)

    def _take_turn(self, turn: int) -> None:
        store = self._ranks.store
        nodes = len(self._ranks.owners)
        mirror = self._fetcher.mirror
        number = store.claim(f"mirror/{turn}", self._offers[-1].number) if nodes > 1 else 0
        if not self._wait(lambda: self._offers[-1].number >= number):
            return
        pause = 0.5
        content = None
        while not self._closed.is_set():
            with self._lock:  # One node alone may move on to a newer checkpoint after each failure.
                agreed_on = [known for known in self._offers if nodes > 1 and known.number == number]
                offer = (nodes > 1 and self._active) or [*agreed_on, self._offers[-1]][0]
                self._active = offer
            with self._outage_noted("checkpoints"):
                content = self._upload(offer)
                break
            if self._sent:
                self._setbacks += 1
            self._sent = 0
            self._closed.wait(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        self._active = None
        store.add(f"mirror/{turn}/done", 1)
        if not self._wait(lambda: store.add(f"mirror/{turn}/done", 0) >= nodes) or self._closed.is_set():
            return
        if content is not None:
            self._last = offer.name
            self._mirrored = offer.number
            self._note(None, None)
            with self._outage_noted("checkpoints"):  # Or the next turn does it.
                self._fetcher.confirm_claim()
                mirror.rotate(content, self._fetcher.node, offer.limit, offer.best)
        self._done = offer.number
        self._records_due.set()

    def _upload(self, offer: Offer) -> Manifest | None:
        """Returns the manifest of the offered checkpoint, unless that can't be copied."""
        content = None
        for name in [*sorted(offer.best - {offer.name}), offer.name]:
            content = manifest.read_if_sound(self._run_dir / name) or self._describe_stocks(name)
            if content is None or not manifest.has_checksums(content):
                content = None  # It is just being saved again.
                continue
            self._sent = 0
            self._total = sum(entry["size"] for entry in content["files"].values())
            try:
                self._copy(self._run_dir / name, content)
            except Changed as change:
                if manifest.read_if_sound(self._run_dir / name) == content:
                    message = f"{name} is not mirrored, because {change}. Leave saved checkpoints as they are."
                    self._events.report("not_mirrored", message)
                content = None
        return content

    def _copy(self, checkpoint: Path, content: Manifest) -> None:
        original = Original(checkpoint, content, stored_args.blanked_among(checkpoint, content["files"]))
        self._fetcher.confirm_claim()
        if mended := self._fetcher.mirror.upload(original, self._fetcher.node, self._advance):
            message = f"The mirror's {checkpoint.name} was damaged, and is uploaded again: {listed(mended)}."
            self._events.report("mirror_damaged", message, checkpoint=checkpoint.name)

    def _describe_stocks(self, name: str) -> Manifest | None:
        """Make up a manifest for one of stock's checkpoints, which a run may go on from, or find to be its best."""
        folder = self._run_dir / name
        run = self._status.fields["run"]
        if name not in self._stocks and run and (folder / STATE_FILE).is_file() and not any(folder.glob("robust_*")):
            self._stocks[name] = {
                "id": f"{run['id']}-{name}",
                "step": step_of(name) or 0,
                "time": time.time(),
                "run": run,
                "settings": {},
                "is_stocks": True,
                "nodes": len(self._ranks.owners),
                "files": {file: checksum(folder / file) for file in sizes(folder)},
            }
        return self._stocks.get(name) if folder.is_dir() else None

    def _advance(self, count: int) -> None:
        if self._closed.is_set():
            raise InterruptedError("the run has ended")
        self._sent += count
        if self._setbacks < _SETBACKS:
            self._fetcher.progress.note()

    def _keep_records(self) -> None:
        while True:
            is_last = self._closed.is_set()
            self._records_due.clear()
            began = time.monotonic()
            with self._outage_noted("records"):
                self._fetcher.confirm_claim()
                for name in RECORDS:
                    self._put_record(name, at_once=is_last or name == STATUS_FILE)
            self._recorded_from = began
            if is_last:
                return
            self._records_due.wait(RECORDS_EVERY_SECONDS)

    def _put_record(self, name: str, at_once: bool) -> None:
        path = self._run_dir / name
        started = time.monotonic()
        if path.is_file():
            version = (path.stat().st_size, path.stat().st_mtime_ns)
            mirrored, due = self._records.get(name, (0, 0))
            if version != mirrored and (at_once or started >= due):
                mirrored_records.put(self._fetcher.mirror.remote, self._run_dir, name)
                seconds = time.monotonic() - started
                pause = _PAUSE_PER_SECOND_SPENT * seconds if seconds > 1 else 0
                self._records[name] = version, started + pause

    @contextlib.contextmanager
    def _outage_noted(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each driver has errors of its own.
            self._note(work, f"{type(error).__name__}: {error}")
        else:
            if work in self._errors:
                self._note(work, None)

    def _note(self, work: str | None, error: str | None) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            was_down = bool(self._errors)
            url = self._fetcher.url
            others = {name: text for name, text in self._errors.items() if name != work}
            self._errors = {**others, work: error} if work and error else others
            if self._errors and not was_down:
                message = (
                    f"The mirror {url} fails ({error}). Training goes on, and the upload is tried again; until it "
                    "works, the newest checkpoints are on this machine only."
                )
                self._events.report("mirror_error", message)
            elif was_down and not self._errors:
                self._events.report("mirror_recovered", f"The mirror {url} works again.", logging.INFO)
                self._records_due.set()
            self._write_status()
            if work == "checkpoints" and "records" in self._errors:
                self._records_due.set()

    def _write_status(self) -> None:
        error = next(iter(self._errors.values()), self._final_error)
        self._status.write(mirror={"url": self._fetcher.url, "last_checkpoint": self._last, "error": error})

    def finish(self, is_hurried: bool) -> None:
        """Every rank waits for the last upload, since a launcher ends the job soon after any rank has left."""
        ranks = self._ranks
        store = ranks.store
        patience = PATIENCE_ON_A_SIGNAL if is_hurried else PATIENCE_SECONDS
        self._setbacks = 0
        with (
            self._fetcher.bar("Mirroring the last checkpoint", 0)
            if self._is_behind()
            else contextlib.nullcontext() as bar
        ):
            for _ in self._fetcher.progress.while_moving(patience):
                is_done = not self._is_behind() if ranks.is_owner else store.read(f"mirror/finished/{ranks.owner}")
                if is_done:
                    break
                if bar is not None:
                    bar.total = self._total
                    bar.update(self._sent - bar.n)
            if bar is not None and not self._is_behind():
                bar.total = self._total
                bar.update(self._total - bar.n)
        if self._is_behind():
            name = self._offers[-1].name
            self._final_error = f"the upload of {name} got no further for {patience:.0f} s"
            message = (
                f"{name} is not in the mirror, as its upload got no further for {patience:.0f} s. It is safe in "
                f"{self._run_dir}: copy it before this machine goes, or run again here to upload it."
            )
            self._events.report("not_mirrored", message, logging.ERROR)
        elif self._mirrored < self._done:
            self._final_error = f"{self._offers[-1].name} was changed or removed before its upload"
        if self._final_error:
            self._write_status()
        store.post(f"mirror/finished/{ranks.rank}", True)

    def close(self) -> None:
        """Stop the threads and upload the records once more. Call it after the run's last status and event."""
        self._closed.set()
        self._records_due.set()
        if self._recorder.is_alive():
            self._recorder.join(_LAST_RECORDS_SECONDS)
