"""Notices when no rank makes progress, says which is behind, and with ``hang_timeout`` ends the job."""

import contextlib
import faulthandler
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..formats import OWN_FOLDER, Failure
from ..session import Session
from .base import Guard
from .checkpoints import Checkpoints

REPORT_AFTER_SECONDS = 600.0
_ROLL_CALL_SECONDS = 2.5
_LAST_RESORT_SECONDS = 6.0


class Stalls(Guard):
    """Reports a job in which no rank makes progress, and with ``hang_timeout`` ends it.

    It is armed from ``on_train_begin`` to ``on_train_end``.
    """

    name = "stalls"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._timeout = session.options.hang_timeout
        self._timer_lock = threading.Lock()
        self._armed = False
        self._reported = False
        self._stacks: TextIO | None = None
        self._seen_here: object = None  # This rank's progress at the last poll.
        self._seen_anywhere = 0  # That of all ranks.
        self._saved_bytes = 0
        self._since = 0.0  # When any rank last made progress.

    @property
    def _folder(self) -> Path:
        return self.session.storage.path / OWN_FOLDER

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.on_train_end()
            if self._stacks is not None:
                self._stacks.close()
                with contextlib.suppress(OSError):
                    if not os.path.getsize(self._stacks.name):
                        os.unlink(self._stacks.name)

    def on_train_begin(self) -> None:
        self.session.tick()
        self._since = time.monotonic()
        self._armed = True
        self._reset_last_resort()

    def on_micro_batch(self) -> None:
        self.session.tick()

    on_step_end = on_micro_batch
    on_prediction_step = on_micro_batch

    def on_train_end(self) -> None:
        """Disarms the watch. Uploads follow, whose progress we can't see."""
        with self._timer_lock:
            self._armed = False
        if self._timeout:
            faulthandler.cancel_dump_traceback_later()

    def after_failure(self, interrupted: bool) -> None:
        self.on_train_end()

    before_exit = after_failure

    def on_poll(self) -> None:
        here = (self.session.ticks, self._measure_save())
        # A rank that waits for another's long save or evaluation isn't stalled, so any rank's progress counts.
        anywhere = self.session.ranks.store.add("progress", int(here != self._seen_here))
        if anywhere != self._seen_anywhere or not self._armed:
            self._since = time.monotonic()
            self._reported = False
            self._reset_last_resort()
        self._seen_here = here
        self._seen_anywhere = anywhere
        seconds = time.monotonic() - self._since
        if not self._reported and seconds >= (self._timeout or REPORT_AFTER_SECONDS):
            self._reported = True
            self._report(seconds, anywhere)

    def _measure_save(self) -> int:
        """The bytes that the save has written.

        Counting them walks the checkpoint, on the very disk that the save waits for. So one rank does it, and seldom.
        """
        checkpoints = self.session.guard(Checkpoints)
        quiet = time.monotonic() - self._since
        is_due = self._armed and quiet >= (self._timeout or REPORT_AFTER_SECONDS) / 3
        if checkpoints and is_due and self.session.ranks.is_owner:
            self._saved_bytes = checkpoints.saver.bytes_written() or self._saved_bytes
        return self._saved_bytes

    def _stacks_file(self) -> TextIO:
        if self._stacks is None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._stacks = (self._folder / f"stacks-rank{self.session.ranks.rank}.txt").open("a")
            except OSError:
                return sys.__stderr__ or sys.stderr
        return self._stacks

    def _reset_last_resort(self) -> None:
        """Restarts faulthandler's timer, which needs no GIL. A hang that holds the GIL stops this thread too."""
        with self._timer_lock:
            if self._armed and self._timeout:
                seconds = self._timeout + _LAST_RESORT_SECONDS
                faulthandler.dump_traceback_later(seconds, exit=True, file=self._stacks_file())

    def _report(self, seconds: float, stall: int) -> None:
        ranks = self.session.ranks
        step = self.events.step
        with contextlib.suppress(OSError):
            stacks = self._stacks_file()
            print(f"\nRank {ranks.rank} at step {step}, {time.ctime()}:", file=stacks, flush=True)
            faulthandler.dump_traceback(stacks)
        ranks.store.post(f"stall/{stall}/{ranks.rank}", ranks.collectives_started())
        if ranks.size > 1:
            time.sleep(_ROLL_CALL_SECONDS)
        if ranks.is_owner:
            # A rank that is too frozen to answer is behind all that do.
            answers = [ranks.store.read(f"stall/{stall}/{rank}") for rank in range(ranks.size)]
            places = [-1 if answer is None else answer for answer in answers]
            behind = [rank for rank, place in enumerate(places) if place == min(places)]
            who = f"Rank {', '.join(map(str, behind))} is behind. " if len(behind) < ranks.size else ""
            ending = (
                "The job is ended; run it again to resume." if self._timeout else "Set hang_timeout to end such jobs."
            )
            message = f"No progress for {seconds:.0f} s after step {step}. {who}Stacks are in {self._folder}. {ending}"
            level = logging.ERROR if self._timeout else logging.WARNING
            self.events.report("stall", message, level, seconds=seconds, behind=behind)
            if self._timeout:
                error = Failure(type="Hang", message=message, traceback="", rank=behind[0])
                # Claimed, so that the broken collectives that follow aren't taken for the cause.
                self.session.status.write(state="failed", error=ranks.store.claim("error", error))
        if self._timeout:
            time.sleep(1.0 if ranks.size > 1 else 0)  # The launcher ends every rank once one exits.
            os._exit(1)
