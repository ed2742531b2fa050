"""A thread that keeps the heartbeat, and notices when no rank makes progress or another rank has failed."""

import contextlib
import faulthandler
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from ..ranks import Ranks
from ..record.events import Events
from ..record.files import OWN_FOLDER
from ..record.status import Status

REPORT_AFTER_SECONDS = 600.0
_POLL_SECONDS = 0.5
_ROLL_CALL_SECONDS = 2.5
_LEAVE_AFTER_SECONDS = 8.0
_LAST_RESORT_SECONDS = 6.0


class Watchdog:
    def __init__(self, run_dir: Path, ranks: Ranks, events: Events, status: Status) -> None:
        self._folder = run_dir / OWN_FOLDER
        self._ranks = ranks
        self._events = events
        self._status = status
        self._ticks = 0
        self._done = threading.Event()
        self._timer_lock = threading.Lock()
        self._timeout: float | None = None
        self._armed = False
        self._stacks: TextIO | None = None
        self.leaving = False
        self.other_progress: Callable[[], object] = int

    def tick(self) -> None:
        self._ticks += 1

    def arm(self, hang_timeout: float | None) -> None:
        self._timeout, self._armed = hang_timeout, True
        self.tick()
        self._reset_last_resort()

    def disarm(self) -> None:
        with self._timer_lock:
            self._armed = False
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="robust_trainer.watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._done.set()
            thread.join(_ROLL_CALL_SECONDS)
            self.disarm()
            if self._stacks is not None:
                self._stacks.close()
                with contextlib.suppress(OSError):
                    if not os.path.getsize(self._stacks.name):
                        os.unlink(self._stacks.name)

    def _watch(self) -> None:
        seen_here: object = None
        seen_anywhere, since, reported = 0, time.monotonic(), False
        # Hundreds of ranks share one store, so a large job asks it less often.
        while not self._done.wait(min(_POLL_SECONDS * max(1, self._ranks.size / 32), 2.0)):
            self._status.beat()
            self._follow_failed_rank()
            here = (self._ticks, self.other_progress())
            # A rank that waits for another's long save or evaluation isn't stalled, so any rank's progress counts.
            anywhere = self._ranks.board.add("progress", int(here != seen_here))
            if anywhere != seen_anywhere or not self._armed:
                since, reported = time.monotonic(), False
                self._reset_last_resort()
            seen_here, seen_anywhere = here, anywhere
            seconds = time.monotonic() - since
            if not reported and seconds >= (self._timeout or REPORT_AFTER_SECONDS):
                reported = True
                self._report(seconds, anywhere)

    def _stacks_file(self) -> TextIO:
        if self._stacks is None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._stacks = (self._folder / f"stacks-rank{self._ranks.rank}.txt").open("a")
            except OSError:
                return sys.__stderr__ or sys.stderr
        return self._stacks

    def _reset_last_resort(self) -> None:
        """A hang that holds the GIL stops this thread too. faulthandler's timer needs no GIL."""
        with self._timer_lock:
            if self._armed and self._timeout:
                seconds = self._timeout + _LAST_RESORT_SECONDS
                faulthandler.dump_traceback_later(seconds, exit=True, file=self._stacks_file())

    def _report(self, seconds: float, stall: int) -> None:
        ranks, step = self._ranks, self._events.step
        with contextlib.suppress(OSError):
            stacks = self._stacks_file()
            print(f"\nRank {ranks.rank} at step {step}, {time.ctime()}:", file=stacks, flush=True)
            faulthandler.dump_traceback(stacks)
        ranks.board.post(f"stall/{stall}/{ranks.rank}", ranks.collectives_started())
        if ranks.size > 1:
            time.sleep(_ROLL_CALL_SECONDS)
        if ranks.is_owner:
            # A rank that is too frozen to answer is behind all that do.
            answers = [ranks.board.read(f"stall/{stall}/{rank}") for rank in range(ranks.size)]
            places = [-1 if answer is None else answer for answer in answers]
            behind = [rank for rank, place in enumerate(places) if place == min(places)]
            who = f"Rank {', '.join(map(str, behind))} is behind. " if len(behind) < ranks.size else ""
            ending = (
                "The job is ended; run it again to resume." if self._timeout else "Set hang_timeout to end such jobs."
            )
            message = f"No progress for {seconds:.0f} s after step {step}. {who}Stacks are in {self._folder}. {ending}"
            level = logging.ERROR if self._timeout else logging.WARNING
            self._events.report("stall", message, level, seconds=seconds, behind=behind)
            if self._timeout:
                error = {"type": "Hang", "message": message, "traceback": "", "rank": behind[0]}
                # Claimed, so that the broken collectives that follow aren't taken for the cause.
                self._status.write(state="failed", error=ranks.board.claim("error", error))
        if self._timeout:
            time.sleep(1.0 if ranks.size > 1 else 0)  # The launcher ends every rank once one exits.
            os._exit(1)

    def _follow_failed_rank(self) -> None:
        """This rank may be stuck in a collective that the failed one will never join, where no signal reaches it."""
        error = self._ranks.board.read("error") if self._ranks.size > 1 and not self.leaving else None
        if error is None:
            return
        self._status.write(state="failed", error=error)
        if not self._done.wait(_LEAVE_AFTER_SECONDS) and not self.leaving:
            message = f"Rank {error['rank']} failed with {error['type']}: {error['message']}. This rank stops too."
            self._events.report("failed", message, logging.ERROR, error=error)
            os._exit(1)
