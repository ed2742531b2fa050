"""Keeps a tracker's failure from harming the run. Any other callback's error propagates."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

from transformers import TrainerCallback, TrainerState

from ..checkpoints.stored_args import pickled_without_secrets
from ..compat import reporting
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import handles
from ..compat.tracker_runs import TrackerRun, kind_of_run
from ..phase import Phase
from ..record.row_texts import without_row_texts
from ..record.secrets import MASK, replacements, without_secrets
from ..session import Session
from .base import Guard
from .checkpoints import Checkpoints
from .signals import Signals
from .tracker_timeout import CUTOFF, Traffic

_LONGEST_PAUSE_SECONDS = 600.0
# What all tracker calls together may take once the run is to end, early or normally, and then each further call.
HURRIED_SECONDS = 10.0
FINISHING_SECONDS = 18.0
_GRACE_SECONDS = 1.0
_PAUSE_PER_SECOND_LOST = 20  # So a dead tracker takes at most a twentieth of the run's time.


@dataclass
class _Outage:
    """One tracker's failures in one event."""

    failures: int = 0
    missed: int = 0
    retry_at: float = 0.0


class Trackers(Guard):
    """Stands between upstream's dispatch and each tracker, to catch its errors, retry it and reopen its run."""

    name = "trackers"
    lasting = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._outages: dict[tuple[int, str], _Outage] = {}
        self._open: list[TrainerCallback] = []
        self._runs: dict[int, TrackerRun] = {}
        self._opened_by_user: dict[int, bool] = {}
        self._traffic: Traffic | None = None  # Watched from a normal end on.
        self._held_up = 0.0
        self._polled_at = 0.0
        self._masked_fields: dict[str, object] | None = None  # Those of the config that hold a secret, without it.

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        kinds = [reporting.kinds_of(callback) for callback in self.trainer.callback_handler.callbacks]
        self._traffic = None
        self._held_up = 0.0
        self._runs = {}
        if not any(kinds):
            yield
            return
        with CUTOFF.installed() as can_cut:
            try:
                yield
            finally:
                if can_cut and any(names and "TensorBoardCallback" not in names for names in kinds):
                    CUTOFF.bound_exit_hooks(waits_for_uploads=not self._is_hurried())

    def on_train_end(self) -> None:
        self._traffic = Traffic() if self._open else None

    def _is_hurried(self) -> bool:
        signals = self.session.guard(Signals)
        return self.session.phase is Phase.ENDING or bool(signals and signals.received)

    def on_poll(self) -> None:
        """Breaks off a call that holds up the run's end.

        After a normal end an upload that is moving, as of the model, is waited for.
        """
        started = CUTOFF.started
        now = time.monotonic()
        last_poll = self._polled_at
        self._polled_at = now
        if started is None or not (self._is_hurried() or self._traffic):
            return
        self._held_up += now - max(started, last_poll)
        if self._traffic and not self._is_hurried():
            is_due = min(self._held_up, self._traffic.quiet_seconds()) > FINISHING_SECONDS
        else:
            is_due = self._held_up > HURRIED_SECONDS
        if is_due and now - started > _GRACE_SECONDS:
            CUTOFF.cut(started)

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.CALL_EVENT: self._dispatch}

    def _dispatch(self, call_event: Original, /, *args: object, **kwargs: object) -> object:
        handler = self.trainer.callback_handler
        if not reporting.has_tracker(handler.callbacks):
            return call_event(*args, **kwargs)
        return reporting.call_only(handler, [self.shielded(callback) for callback in handler.callbacks])(
            *args, **kwargs
        )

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
        if event == "on_init_end" and (kind := kind_of_run(tracker)):
            self._opened_by_user[id(tracker)] = kind.is_opened(tracker)
        if event == "on_train_begin":
            self._outages = {key: outage for key, outage in self._outages.items() if key[0] != id(tracker)}
            self._open.append(tracker)
        elif not handles(tracker, event):
            return None
        if event == "on_intervention":
            kwargs["event"] = without_row_texts(cast(dict, kwargs["event"]))

        def begin() -> object:
            shared = {
                name: value for name, value in kwargs.items() if name not in ("logs", "metrics", "event", "checkpoint")
            }
            with self._run_continued(tracker, state) as run:
                result = tracker.on_train_begin(args, state, control, **shared)
            if run is not None:
                if run.is_emptied:
                    message = f"{run.name} can't go on with the last attempt's run, so the rows so far are sent again."
                    self.events.once("tracker_run", message, logging.INFO, key=run.name)
                run.fill_gaps(lambda then, logs: tracker.on_log(args, then, control, logs=logs, **shared))
            if (metadata := self.session.options.run_metadata) and state.is_world_process_zero:
                reporting.send_metadata(tracker, without_secrets(metadata))
            return result

        if event == "on_train_begin":
            return self._attempt(tracker, event, begin)
        unstarted = (id(tracker), "on_train_begin")
        if event == "on_train_end":
            self._open = [other for other in self._open if other is not tracker]
        elif unstarted in self._outages:
            self._attempt(tracker, "on_train_begin", begin)
        run = self._runs.get(id(tracker))
        if event == "on_log" and run and run.has(state.global_step, cast(dict, kwargs["logs"])):
            return None
        return self._attempt(tracker, event, lambda: getattr(tracker, event)(args, state, control, **kwargs))

    @contextlib.contextmanager
    def _run_continued(self, tracker: TrainerCallback, state: TrainerState) -> Iterator[TrackerRun | None]:
        """Inside, the tracker reopens an earlier attempt's run.

        The run's id is kept with the lineage, and so in the status and in every checkpoint.
        """
        checkpoints = self.session.guard(Checkpoints)
        kind = kind_of_run(tracker)
        if not (checkpoints and kind and state.is_world_process_zero) or self.session.trial is not None:
            yield None
            return
        lineage = checkpoints.saver.lineage
        twins = [other for other in self._open if kind_of_run(other) is kind]
        earlier_twins = next(place for place, twin in enumerate([*twins, tracker]) if twin is tracker)
        key = kind.name + "+" * earlier_twins
        is_users = self._opened_by_user.setdefault(id(tracker), kind.is_opened(tracker))
        run = kind(tracker, self.trainer, lineage.trackers.get(key), is_users)
        self._runs[id(tracker)] = run
        try:
            with run.opening():
                yield run
        finally:
            if run.id is not None:
                lineage.trackers = {**lineage.trackers, key: run.id}
                self.session.status.write(run=lineage.as_json())

    @contextlib.contextmanager
    def _config_masked(self, event: str) -> Iterator[None]:
        """Inside, the config has no secret that a tracker would record.

        A copy won't do, since some trackers change the config. Stock itself hides the fields that end in ``_token``.
        """
        fields = vars(self.trainer.args)
        if self._masked_fields is None or event == "on_train_begin":  # The search is too slow for every step.
            self._masked_fields = replacements(fields, MASK)
        if not self._masked_fields:
            yield
            return
        masks = {name: value for name, value in self._masked_fields.items() if not name.endswith("_token")}
        live = {name: fields[name] for name in masks}
        fields.update(masks)
        try:
            # wandb saves the model once more, with a copy of the config, and uploads that.
            with pickled_without_secrets(self.adapter) if event == "on_train_end" else contextlib.nullcontext():
                yield
        finally:
            fields.update(live)

    def _attempt(self, tracker: TrainerCallback, event: str, action: Callable[[], object]) -> object:
        key = (id(tracker), event)
        name = type(tracker).__name__
        started = time.monotonic()
        outage = self._outages.get(key, _Outage())
        if started < outage.retry_at:
            outage.missed += 1
            return None
        try:
            with self._config_masked(event), CUTOFF.call():
                result = action()
        except Exception as error:
            seconds = time.monotonic() - started
            pause = min(2.0 ** min(outage.failures, 20) - 1, _LONGEST_PAUSE_SECONDS)
            outage.retry_at = time.monotonic() + max(pause, _PAUSE_PER_SECOND_LOST * seconds)
            outage.failures += 1
            outage.missed += 1
            self._outages[key] = outage
            if outage.failures == 1:
                if event in ("closing", "on_train_end"):
                    outcome = "It may lack the run's end."
                else:
                    outcome = "The run goes on, and the tracker is tried again after growing pauses."
                message = (
                    f"{name} failed in {event}: {type(error).__name__}: {error}. {outcome} Check its service; "
                    "trainer_log.jsonl has every row."
                )
                self.events.report("tracker_error", message, this_rank=True, tracker=name, seconds=seconds)
            return None
        if self._outages.pop(key, None):
            message = f"{name} works again in {event}, after missing {outage.missed} calls."
            self.events.report("tracker_recovered", message, logging.INFO, this_rank=True, tracker=name)
        return result

    def after_failure(self, interrupted: bool) -> None:
        """Closes the open trackers.

        Upstream tells callbacks only of a normal end, which leaves a dead run showing as alive.
        """
        opened = self._open
        self._open = []
        for tracker in opened:
            self._attempt(tracker, "closing", functools.partial(reporting.close, tracker, self.trainer, interrupted))


class _Shielded:
    """Takes a tracker's place, and passes every event to ``deliver``."""

    def __init__(self, deliver: Callable[..., object]) -> None:
        self._deliver = deliver

    def __getattr__(self, event: str) -> Callable[..., object]:
        return functools.partial(self._deliver, event)
