"""Every intervention, said once on the logger and kept in ``_robust/events.jsonl``."""

import contextlib
import json
import logging
import time
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from ..formats import EVENTS_FILE, FORMAT_VERSION, Event
from ..storage.files import strict_json
from ..storage.rows import append_row, read_rows
from .messages import logger
from .secrets import masked, masked_values

# The kinds that count as interventions, and what the summary calls them.
INTERVENTIONS = {
    "step_skipped": "skipped step",
    "spike": "spike",
    "rollback": "rollback",
    "out_of_memory": "out-of-memory recovery",
    "save_failed": "failed save",
    "quarantined": "quarantined checkpoint",
    "resumed": "resume",
    "tracker_error": "tracker error",
    "mirror_error": "mirror outage",
    "stall": "stall",
    "state_repaired": "optimizer state repair",
    "value_replaced": "replaced log value",
    "non_finite_evaluation": "non-finite evaluation",
}
_ROUTINE = ("started", "saved", "finished")


def count_events(run_dir: Path) -> Counter[str]:
    """By kind, over every attempt of the folder's latest run."""
    counts: Counter[str] = Counter()
    for row in read_rows(run_dir / EVENTS_FILE):
        if row.get("kind") == "started" and row.get("fresh"):
            counts.clear()
        counts[str(row.get("kind"))] += 1
    return counts


class Events:
    """A trainer's events, on their way to the logger, the event file and ``on_intervention``.

    Outside a run they only reach the logger, and wait for the next run's file.
    """

    def __init__(self) -> None:
        self.speaks = True
        self.step = 0
        self.counts: Counter[str] = Counter()
        # For the user's callbacks, as (method, keyword, value). Any thread adds, and the training thread takes.
        self.notices: deque[tuple[str, str, object]] = deque()
        self._path: Path | None = None
        self._attempt = 0
        self._waiting: list[Event] = []
        self._said: set[tuple[str, str]] = set()

    def open(self, run_dir: Path, attempt: int, fresh: bool, versions: dict[str, str]) -> None:
        self._path = run_dir / EVENTS_FILE
        self._attempt = attempt
        self.counts = Counter() if fresh else count_events(run_dir)
        self.report("started", f"Attempt {attempt} started.", logging.INFO, fresh=fresh, versions=versions)
        waiting = self._waiting
        self._waiting = []
        for row in waiting:
            self._append(row)

    @property
    def is_open(self) -> bool:
        return self._path is not None

    def close(self) -> None:
        self._path = None
        self._said.clear()  # The next attempt may be another run's.

    def report(
        self, kind: str, message: str, level: int = logging.WARNING, *, this_rank: bool = False, **details: object
    ) -> None:
        """Say an event and keep it. One rank per folder speaks for all, unless only ``this_rank`` knows of it."""
        self.record(kind, message, level, details, this_rank)

    def record(
        self, kind: str, message: str, level: int, details: Mapping[str, object], this_rank: bool = False
    ) -> None:
        """``report``, for details that may have any key."""
        self.say(message, logging.DEBUG if kind in _ROUTINE else level, this_rank)
        self.keep(kind, message, level, details, this_rank)

    def say(self, message: str, level: int, this_rank: bool = False) -> None:
        """Write to the logger alone."""
        if self.speaks or this_rank:
            logger.log(level, masked(message))

    def keep(self, kind: str, message: str, level: int, details: Mapping[str, object], this_rank: bool = False) -> None:
        """Write to the file alone."""
        if self.speaks or this_rank:
            head = {"time": time.time(), "step": self.step, "kind": kind, "level": logging.getLevelName(level).lower()}
            self._append(cast(Event, {**head, "message": masked(message), **masked_values(details)}))

    def once(
        self, kind: str, message: str, level: int = logging.WARNING, key: str = "", this_rank: bool = False
    ) -> None:
        """Report an event unless this attempt already has, under the same ``key`` or else with the same message."""
        if (kind, key or message) not in self._said:
            self._said.add((kind, key or message))
            self.report(kind, message, level, this_rank=this_rank)

    def _append(self, row: Event) -> None:
        if self._path is None:
            self._waiting.append(row)
            return
        self.counts[row["kind"]] += 1
        row = {"format_version": FORMAT_VERSION, "attempt": self._attempt, **row}
        with contextlib.suppress(OSError):  # The logger has it, and a full disk is reported where it matters.
            append_row(self._path, row)
        if row["kind"] in INTERVENTIONS:
            self.notices.append(("on_intervention", "event", json.loads(strict_json(row))))

    def interventions(self) -> dict[str, int]:
        return {kind: self.counts[kind] for kind in INTERVENTIONS if self.counts[kind]}

    def summarise(self) -> None:
        parts = [f"{INTERVENTIONS[kind]} x{count}" for kind, count in self.interventions().items()]
        if parts and self.speaks:
            logger.warning(f"Interventions in this run: {', '.join(parts)}. Details are in {self._path}.")
