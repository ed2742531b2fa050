"""Refuses before step 1 a run that could not learn, or would fail later."""

import logging

from .. import preflight
from ..checkpoints import reloadable
from ..preflight.verdict import announce
from .base import Guard


class Preflight(Guard):
    """A resumed run has printed its summary before."""

    name = "preflight"

    def before_train(self) -> None:
        session = self.session
        found = preflight.examine(self.trainer, session.checks)
        own_error = preflight.run_added(found, self.trainer, session.added_checks)
        announce(found, session.ranks, self.events, logging.DEBUG if session.start else logging.INFO, own_error)
        session.has_own_stops |= reloadable.stop_at(self.trainer, self.events, found.turn_ends)
