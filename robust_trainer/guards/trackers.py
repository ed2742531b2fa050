"""A reporting callback can fail without harming the run. Any other callback's error propagates."""

import copy
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import CallbackHandler

from ..compat import reporting
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import handles
from .base import Guard

if TYPE_CHECKING:
    from ..session import Session

_LONGEST_PAUSE_SECONDS = 600.0
_PAUSE_PER_SECOND_LOST = 20  # So a dead tracker takes at most a twentieth of the run's time.


@dataclass
class _Outage:
    """One tracker's failures in one event."""

    failures: int = 0
    missed: int = 0
    retry_at: float = 0.0


class Trackers(Guard):
    """Stands between upstream's dispatch and each tracker."""

    name, lasting = "trackers", True

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._outages: dict[tuple[int, str], _Outage] = {}
        self._open: list[TrainerCallback] = []

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.CALL_EVENT: self._dispatch}

    def _dispatch(self, call_event: Original, /, *args: object, **kwargs: object) -> object:
        handler = self.trainer.callback_handler
        if not any(reporting.is_tracker(callback) for callback in handler.callbacks):
            return call_event(*args, **kwargs)
        return call_only(handler, [self.shielded(callback) for callback in handler.callbacks])(*args, **kwargs)

    def shielded(self, callback: TrainerCallback) -> TrainerCallback:
        return _Shielded(functools.partial(self._deliver, callback)) if reporting.is_tracker(callback) else callback

    def _deliver(
        self,
        tracker: TrainerCallback,
        event: str,
        args: object,
        state: TrainerState,
        control: object,
        /,
        **kwargs: object,
    ) -> object:
        if event == "on_train_begin":
            self._outages = {key: outage for key, outage in self._outages.items() if key[0] != id(tracker)}
            self._open.append(tracker)
        elif not handles(tracker, event):
            return None

        def begin() -> object:
            shared = {
                name: value for name, value in kwargs.items() if name not in ("logs", "metrics", "event", "checkpoint")
            }
            result = tracker.on_train_begin(args, state, control, **shared)
            if (metadata := self.session.options.run_metadata) and state.is_world_process_zero:
                reporting.send_metadata(tracker, metadata)
            return result

        if event == "on_train_begin":
            return self._attempt(tracker, event, begin)
        unstarted = (id(tracker), "on_train_begin")
        if event == "on_train_end":
            self._open = [one for one in self._open if one is not tracker]
        elif unstarted in self._outages:
            self._attempt(tracker, "on_train_begin", begin)
        return self._attempt(tracker, event, lambda: getattr(tracker, event)(args, state, control, **kwargs))

    def _attempt(self, tracker: TrainerCallback, event: str, action: Callable[[], object]) -> object:
        key, name, started = (id(tracker), event), type(tracker).__name__, time.monotonic()
        outage = self._outages.get(key, _Outage())
        if started < outage.retry_at:
            outage.missed += 1
            return None
        try:
            result = action()
        except Exception as error:
            seconds = time.monotonic() - started
            pause = min(2.0 ** min(outage.failures, 20) - 1, _LONGEST_PAUSE_SECONDS)
            outage.retry_at = time.monotonic() + max(pause, _PAUSE_PER_SECOND_LOST * seconds)
            outage.failures, outage.missed = outage.failures + 1, outage.missed + 1
            self._outages[key] = outage
            if outage.failures == 1:
                message = (
                    f"{name} failed in {event}: {type(error).__name__}: {error}. The run goes on, and the tracker is "
                    "tried again after growing pauses. Check its service; trainer_log.jsonl has every row."
                )
                self.events.report("tracker_error", message, this_rank=True, tracker=name, seconds=seconds)
            return None
        if self._outages.pop(key, None):
            message = f"{name} works again in {event}, after missing {outage.missed} calls."
            self.events.report("tracker_recovered", message, logging.INFO, this_rank=True, tracker=name)
        return result

    def after_failure(self, interrupted: bool) -> None:
        """Upstream tells callbacks only of a normal end, which leaves a dead run showing as alive."""
        opened, self._open = self._open, []
        for tracker in opened:
            self._attempt(tracker, "closing", functools.partial(reporting.close, tracker, self.trainer, interrupted))


def call_only(handler: CallbackHandler, callbacks: list[TrainerCallback]) -> Original:
    """Upstream's own dispatch, over a view of the handler that has these callbacks."""
    view = copy.copy(handler)
    view.callbacks = callbacks
    return functools.partial(type(handler).call_event, view)


class _Shielded:
    """Takes a tracker's place, and passes every event to ``deliver``."""

    def __init__(self, deliver: Callable[..., object]) -> None:
        self._deliver = deliver

    def __getattr__(self, event: str) -> Callable[..., object]:
        return functools.partial(self._deliver, event)
