"""Everything that a run's folder tells, whether we wrote it, or stock, or LLaMA-Factory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, cast

from ...errors import ConfigError, RobustTrainerError
from ...findings import PREFLIGHT_EVENT, is_accepted, row_of
from ...formats import EVENTS_FILE, FORMAT_VERSION, LOG_FILE, OWN_FOLDER, Checkpoint
from ...storage.rows import read_rows
from ..status import read_status
from .curves import Curve, number, read_history, read_log

_STATE_FILE = "trainer_state.json"
_NEWER = f"{EVENTS_FILE} is of a newer format, and may be misread. Upgrade robust_trainer."
_ENDINGS = ("finished", "interrupted", "failed")


class Event(TypedDict):
    """A row of the event file. It has more keys, which only the page shows."""

    kind: str
    attempt: float
    step: float
    seconds: float


@dataclass
class RunRecord:
    """What the report knows of a run. ``ours`` says whether robust_trainer wrote the folder."""

    folder: Path
    checkpoints: list[Checkpoint]
    ours: bool
    url: str | None = None  # The mirror that the folder's files came from.
    status: Mapping[str, object] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    versions: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # What could not be read or drawn.
    state: str = "unknown"
    step: int = 0
    max_steps: int = 0
    elapsed: object = None

    def curve(self, key: str) -> Curve:
        return self.curves.get(key, Curve())

    def evaluations(self) -> dict[str, Curve]:
        """The evaluation loss, or one for each named set. Beside ``eval_loss``, such a name is an auxiliary loss."""
        prefix = "eval_loss" if "eval_loss" in self.curves else "eval_"
        per_token = {token_loss_beside(key) for key in self.curves}
        keys = [key for key in self.curves if key.startswith(prefix) and key not in per_token]
        return {key: self.curves[key] for key in keys if "loss/" not in key}

    def of_sources(self, loss: str) -> dict[str, Curve]:
        """The curves of ``loss`` or ``eval_loss`` by source."""
        return {key.partition("/")[2]: curve for key, curve in self.curves.items() if key.startswith(f"{loss}/")}

    def own_checkpoints(self) -> list[Checkpoint]:
        """Without those that an earlier run left in the folder."""
        earlier = [] if self.url else listed(mapping(self.status.get("run")).get("ignores"))
        return [checkpoint for checkpoint in self.checkpoints if checkpoint["name"] not in earlier]

    def of_kind(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["kind"] == kind]

    def last(self, kind: str) -> Mapping[str, object]:
        return events[-1] if (events := self.of_kind(kind)) else {}

    def findings(self) -> list[Mapping[str, object]]:
        """Those of the last preflight, and those of training since the attempt that got furthest."""
        checked = max(number(self.last(kind).get("attempt")) for kind in ("preflight", PREFLIGHT_EVENT))
        trained = max(self.events, key=lambda event: event["step"])["attempt"] if self.events else 0
        before: list[Mapping[str, object]] = []
        since: dict[str, Mapping[str, object]] = {}
        for event in self.events:
            if event["kind"] == PREFLIGHT_EVENT and event["attempt"] == checked:
                before.append(event)
            elif event["kind"] != PREFLIGHT_EVENT and "finding" in event and event["attempt"] >= trained:
                since[str(event.get("finding"))] = event
        return list(map(self._as_it_stands, [*before, *since.values()]))

    def _as_it_stands(self, event: Mapping[str, object]) -> Mapping[str, object]:
        """With its meaning from the table, and as a note if a later attempt has accepted it."""
        name = str(event.get("finding"))
        row = row_of(name)
        is_open = event["level"] in ("warning", "error")
        if is_open and is_accepted(name, list(map(str, listed(self.status.get("accept_findings"))))):
            event = {**event, "accepted": True}
            is_open = False
        return {**event, "level": event["level"] if is_open else "info", "meaning": row.meaning if row else ""}

    def open_findings(self) -> list[Mapping[str, object]]:
        """The warnings and the stops. Notes, cures and accepted findings are closed."""
        return [event for event in self.findings() if event["level"] != "info"]

    @property
    def error(self) -> dict[str, object]:
        return mapping(self.status.get("error") or self.last("failed").get("error")) if self.state == "failed" else {}


def token_loss_beside(loss: str) -> str:
    """The name of the mean over all labels that is logged beside an evaluation loss."""
    return f"{loss.removesuffix('loss')}token_loss"


def mapping(value: object) -> dict[str, object]:
    return value if isinstance(value, dict) else {}


def read_run(folder: Path, checkpoints: Sequence[Mapping[str, object]]) -> RunRecord:
    by_step = sorted(cast(Sequence[Checkpoint], checkpoints), key=lambda one: one["step"])
    run = RunRecord(folder.resolve(), by_step, (folder / OWN_FOLDER).is_dir())
    try:
        run.status = read_status(folder) or {}
    except RobustTrainerError as error:
        run.notes.append(str(error))
    if run.status.get("disk_full"):
        run.notes.append("The disk was full when the run last wrote its status, so its last events may be missing.")
    try:
        _read_events(run)
        if (run.folder / LOG_FILE).is_file():
            run.curves, row = read_log(run.folder / LOG_FILE, null_is_nan=run.ours)
            run.step = int(number(row.get("current_steps")))
            run.max_steps = int(number(row.get("total_steps")))
            run.elapsed = row.get("elapsed_time")
    except OSError as error:
        raise RobustTrainerError(f"{error.filename} can't be read ({error.strerror}). Check its permissions.") from None
    # LLaMA-Factory's log has no gradient norm, and can end at the first evaluation.
    if not (run.ours and run.curves):
        _read_trainer_state(run)
    if not (run.ours or run.curves or run.checkpoints or run.max_steps or run.notes):
        raise ConfigError(f"{folder} has no {LOG_FILE}, {_STATE_FILE} or checkpoint. Give the run's output_dir.")

    last = str(run.status.get("last_checkpoint"))
    if not run.checkpoints and (folder / last).is_dir():  # An interrupted job has no time to verify any.
        step = int(number(last.rpartition("-")[2]))
        run.checkpoints = [
            Checkpoint(name=last, step=step, verdict="unchecked", problems=[], bytes=None, weights_finite=None)
        ]
    run.step = int(number(run.status.get("step"), run.step))
    run.step = max(run.step, *(int(curve.steps[-1]) for curve in run.curves.values()), 0)
    run.max_steps = int(number(run.status.get("max_steps"), run.max_steps))
    run.versions = mapping(run.status.get("versions") or run.last("started").get("versions")) or _saved_versions(run)
    if run.status:
        run.state = str(run.status["state"])
    elif run.events:
        run.state = run.events[-1]["kind"] if run.events[-1]["kind"] in _ENDINGS else "unknown"
    elif 0 < run.max_steps <= run.step:
        run.state = "finished"
    return run


def _read_events(run: RunRecord) -> None:
    for row in read_rows(run.folder / EVENTS_FILE):
        if number(row.get("format_version")) > FORMAT_VERSION and _NEWER not in run.notes:
            run.notes.append(_NEWER)
        if row.get("kind") == "started" and row.get("fresh"):
            run.events.clear()
        numbers = {key: number(row.get(key)) for key in ("time", "attempt", "step", "seconds", "steps_lost")}
        texts = {key: str(row.get(key, "")) for key in ("kind", "level", "message")}
        run.events.append(cast(Event, {**row, **numbers, **texts}))


def _read_trainer_state(run: RunRecord) -> None:
    """The state at the top, unless a checkpoint has got further."""
    state = _read_object(run, run.folder / _STATE_FILE)
    saves = {path.name.removeprefix("checkpoint-"): path for path in run.folder.glob("checkpoint-*")}
    for digits in sorted(filter(str.isdecimal, saves), key=int, reverse=True):
        if int(digits) > number(state.get("global_step")):
            state = _read_object(run, saves[digits] / _STATE_FILE) or state
    history = listed(state.get("log_history"))
    for key, curve in read_history(history, null_is_nan=run.ours).items():
        run.curves[key] = run.curve(key).filled_from(curve)
    step = int(number(state.get("global_step")))
    if not run.ours and step >= run.step and any("train_runtime" in mapping(row) for row in history[-20:]):
        run.state = "finished"  # Stock logs this row as train() returns, after an early stop too.
    run.step = max(run.step, step)
    run.max_steps = run.max_steps or int(number(state.get("max_steps")))


def listed(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def _saved_versions(run: RunRecord) -> dict[str, object]:
    folder = run.folder / run.checkpoints[-1]["name"] if run.checkpoints else run.folder
    saved = _read_object(run, folder / "config.json") | _read_object(run, folder / "adapter_config.json")
    return {name: saved[f"{name}_version"] for name in ("transformers", "peft") if f"{name}_version" in saved}


def _read_object(run: RunRecord, path: Path) -> dict[str, object]:
    try:
        return mapping(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        run.notes.append(f"{path.relative_to(run.folder)} can't be read, and was passed over: {error}")
        return {}
