"""The thread that keeps the heartbeat, polls the guards, and ends this rank when another has failed."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator

from .phase import Phase
from .session import Session

_POLL_SECONDS = 0.5
_JOIN_SECONDS = 2.5
_LEAVE_AFTER_SECONDS = 8.0


@contextlib.contextmanager
def watched(session: Session) -> Iterator[None]:
    done = threading.Event()
    ranks = session.ranks
    status = session.status
    polls = [(f"The {guard.name} guard", guard.on_poll) for guard in session.guards if guard.defines("on_poll")]

    def watch() -> None:
        # Hundreds of ranks share one store, so a large job asks it less often.
        while not done.wait(min(_POLL_SECONDS * max(1, ranks.size / 32), 2.0)):
            survive("The heartbeat", status.beat)
            survive("The watch on the other ranks", follow_failed_rank)
            for what, poll in polls:
                if not done.is_set():
                    survive(what, poll)

    def survive(what: str, poll: Callable[[], None]) -> None:
        """One failing poll must not end the others, or the run would pass for killed and hang unwatched."""
        try:
            poll()
        except Exception as error:
            message = f"{what} failed in the background ({type(error).__name__}: {error}). It is tried again."
            session.events.once("poll_failed", message, key=what, this_rank=True)

    def follow_failed_rank() -> None:
        """This rank may be stuck in a collective that the failed one will never join, where no signal reaches it."""
        error = ranks.store.read("error") if ranks.size > 1 and session.phase is not Phase.ENDING else None
        if error is None:
            return
        status.write(state="failed", error=error)
        if not done.wait(_LEAVE_AFTER_SECONDS) and session.phase is not Phase.ENDING:
            message = f"Rank {error['rank']} failed with {error['type']}: {error['message']}. This rank stops too."
            session.events.report("failed", message, logging.ERROR, error=error)
            os._exit(1)

    thread = threading.Thread(target=watch, name="robust_trainer.watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_JOIN_SECONDS)
