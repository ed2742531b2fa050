"""The thread that keeps the heartbeat, polls the guards, and ends this rank when another has failed."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .phase import Phase

if TYPE_CHECKING:
    from .session import Session

_POLL_SECONDS = 0.5
_JOIN_SECONDS = 2.5
_LEAVE_AFTER_SECONDS = 8.0


@contextlib.contextmanager
def watched(session: "Session") -> Iterator[None]:
    done = threading.Event()
    ranks = session.ranks
    status = session.status
    guards = session.guards

    def watch() -> None:
        # Hundreds of ranks share one store, so a large job asks it less often.
        while not done.wait(min(_POLL_SECONDS * max(1, ranks.size / 32), 2.0)):
            status.beat()
            follow_failed_rank()
            for guard in () if done.is_set() else guards:
                guard.on_poll()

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
