"""A reporting callback can fail without harming the run. Any other callback's error propagates."""

import copy
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..compat import reporting
from ..compat.overrides import handles
from ..record.events import Events

_LONGEST_PAUSE_SECONDS = 600.0
_PAUSE_PER_SECOND_LOST = 20  # So a dead tracker takes at most a twentieth of the run's time.


@dataclass
class _Outage:
    failures: int = 0
    missed: int = 0
    retry_at: float = 0.0


class Trackers:
    def __init__(self, events: Events, metadata: dict[str, Any]) -> None:
        self._events = events
        self._metadata = metadata
        self._outages: dict[tuple[int, str], _Outage] = {}
        self._open: list[Any] = []

    def dispatch(self, handler: Any, call_event: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        """Upstream's own dispatch, over a view of the handler in which each tracker is shielded."""
        if not any(reporting.is_tracker(callback) for callback in handler.callbacks):
            return call_event(event, *args, **kwargs)
        view = copy.copy(handler)
        view.callbacks = [
            _Shielded(self._deliver, callback) if reporting.is_tracker(callback) else callback
            for callback in handler.callbacks
        ]
        return type(handler).call_event(view, event, *args, **kwargs)

    def _deliver(self, tracker: Any, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if event == "on_train_begin":
            self._outages = {key: outage for key, outage in self._outages.items() if key[0] != id(tracker)}
            self._open.append(tracker)
        elif not handles(tracker, event):
            return None

        def begin() -> Any:
            shared = {name: value for name, value in kwargs.items() if name not in ("logs", "metrics")}
            result = tracker.on_train_begin(args, state, control, **shared)
            if self._metadata and state.is_world_process_zero:
                reporting.send_metadata(tracker, self._metadata)
            return result

        if event == "on_train_begin":
            return self._attempt(tracker, event, begin)
        unstarted = (id(tracker), "on_train_begin")
        if event == "on_train_end":
            self._open = [one for one in self._open if one is not tracker]
        elif unstarted in self._outages:
            self._attempt(tracker, "on_train_begin", begin)
        return self._attempt(tracker, event, lambda: getattr(tracker, event)(args, state, control, **kwargs))

    def _attempt(self, tracker: Any, event: str, action: Callable[[], Any]) -> Any:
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
                self._events.report("tracker_error", message, this_rank=True, tracker=name, seconds=seconds)
            return None
        if self._outages.pop(key, None):
            message = f"{name} works again in {event}, after missing {outage.missed} calls."
            self._events.report("tracker_recovered", message, logging.INFO, this_rank=True, tracker=name)
        return result

    def close_as_failed(self, trainer: Any, interrupted: bool) -> None:
        """Upstream tells callbacks only of a normal end, which leaves a dead run showing as alive."""
        opened, self._open = self._open, []
        for tracker in opened:
            self._attempt(tracker, "closing", functools.partial(reporting.close, tracker, trainer, interrupted))


class _Shielded:
    def __init__(self, deliver: Callable[..., Any], tracker: Any) -> None:
        self._deliver = functools.partial(deliver, tracker)

    def __getattr__(self, event: str) -> Callable[..., Any]:
        return functools.partial(self._deliver, event)
