"""Writes ``trainer_log.jsonl``, in LLaMA-Factory's row format."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from ..formats import LOG_FILE, OWN_FOLDER, LogPlace
from ..storage.rows import RowWriter, cut, read_rows
from .events import Events

_TAIL_BYTES = 256


def _clock(seconds: float) -> str:
    minutes, second = divmod(int(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


class LogFile:
    """Writes a run's log rows, and cuts them back on a resume, so that the file holds each step once."""

    def __init__(self, run_dir: Path, events: Events) -> None:
        self.run_dir = run_dir
        self._writer = RowWriter(self._path)
        self._events = events
        self.writes = False
        self._started = time.monotonic()
        self._size = 0
        # Rows from an evaluate() before the first train(), which belong to the run that follows.
        self._early: list[dict[str, object]] | None = []

    @property
    def _path(self) -> Path:
        return self.run_dir / LOG_FILE

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def write(self, step: int, total: int, logs: Mapping[str, object]) -> None:
        elapsed = self.elapsed
        row = {
            **logs,
            "current_steps": step,
            "total_steps": total,
            "percentage": round(100 * step / total, 2) if total else 0.0,
            "elapsed_time": _clock(elapsed),
            "remaining_time": _clock(elapsed / step * (total - step) if step else 0),
        }
        if self._early is not None:
            self._early.append(row)
        self._append([row])

    def _append(self, rows: Iterable[Mapping[str, object]]) -> None:
        self._writer.path = self._path
        if not self.writes:
            return
        with self._may_fail():
            for row in rows:
                self._writer.append(row)
                self._size = self._writer.size

    def flush(self) -> None:
        """Writes out the rows that wait, as those of a large file on a bucket do."""
        with self._may_fail():
            self._writer.flush()

    @contextlib.contextmanager
    def _may_fail(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"{self._path} can't be written ({error}). Training goes on without some rows; free disk space."
            self._events.once("log_file", message, key="write")

    def place(self) -> LogPlace:
        return {"size": self._size, "elapsed": self.elapsed}

    def with_digest(self, place: LogPlace) -> LogPlace:
        self.flush()
        return {**place, "tail": self._tail(place["size"])}

    def _tail(self, size: int) -> str | None:
        try:
            with self._path.open("rb") as file:
                file.seek(max(size - _TAIL_BYTES, 0))
                return xxhash.xxh3_64_hexdigest(file.read(min(size, _TAIL_BYTES)))
        except OSError:
            return None

    def start_afresh(self) -> None:
        early = self._early or []
        self._early = None
        self._started = time.monotonic()
        self._cut(0, f"earlier/{LOG_FILE}", keep_unless_rows=len(early))
        self._append(early)

    def go_back(self, place: LogPlace | None, history: list[dict[str, Any]], total: int) -> int:
        """Continue from a checkpoint. Where this isn't the file that it knew, its history fills a new one.

        Returns the last step that the abandoned rows had reached.
        """
        self._early = None
        self._started = time.monotonic() - (place["elapsed"] if place else 0)
        if place and place["tail"] and self._tail(place["size"]) == place["tail"]:
            reached = max((row.get("current_steps", 0) for row in read_rows(self._path, place["size"])), default=0)
            self._cut(place["size"], "abandoned_log.jsonl")
            return int(reached)
        self._cut(0, "abandoned_log.jsonl")
        for entry in history:
            self.write(entry.get("step", 0), total, {name: value for name, value in entry.items() if name != "step"})
        return 0

    def _cut(self, size: int, keep_in: str, keep_unless_rows: int = 0) -> None:
        self.flush()
        self._size = size
        if self.writes and self._path.is_file() and self._path.stat().st_size > size:
            keeps = not keep_unless_rows or sum(1 for _ in read_rows(self._path)) > keep_unless_rows
            cut(self._path, size, self.run_dir / OWN_FOLDER / keep_in if keeps else None)
