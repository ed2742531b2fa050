"""Reopens, in each tracker, the run that an earlier attempt began. One that the user chose is left alone."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState

from .attacher import assigned
from .reporting import kinds_of

_DATED_FOLDER = re.compile(r"runs/[A-Za-z]+[0-9]{2}_[0-9]{2}-[0-9]{2}-[0-9]{2}_[^/]*")  # Upstream's default.


class _Amended:
    """A module, with some of its functions replaced."""

    def __init__(self, module: object, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_module"], name)


class TrackerRun:
    """One tracker's run, which a later attempt reopens and fills in. A subclass for each tracker says how.

    ``id`` is what the next attempt reopens. It is None if the run isn't ours to choose.
    """

    name = ""

    def __init__(self, tracker: Any, trainer: Trainer, known: str | None, was_opened_by_user: bool) -> None:
        self._tracker = tracker
        self._args = trainer.args
        self._state = trainer.state
        self.id = known
        self._was_opened_by_user = was_opened_by_user
        self.is_emptied = False  # Whether the run was known, but the tracker has nothing of it.

    @classmethod
    def is_opened(cls, tracker: Any) -> bool:
        """Whether the tracker has a run open.

        One that opens its own while the trainer is built is asked before that.
        """
        return False

    def opening(self) -> contextlib.AbstractContextManager[None]:
        """Held around the tracker's ``on_train_begin``, so that it opens the known run."""
        raise NotImplementedError

    def has(self, step: int, logs: Mapping[str, object]) -> bool:
        """Whether an earlier attempt has already sent this row."""
        return False

    def lacks(self, step: int, logs: Mapping[str, object]) -> bool:
        """Whether the tracker lacks this row from before the checkpoint, which would leave a gap."""
        return self.is_emptied

    def fill_gaps(self, log: Callable[[TrainerState, dict[str, object]], object]) -> None:
        for entry in self._state.log_history:
            logs = {name: value for name, value in entry.items() if name != "step"}
            if "step" in entry and self.lacks(entry["step"], logs):
                then = copy.copy(self._state)
                then.global_step = entry["step"]
                then.epoch = entry.get("epoch")
                log(then, logs)


class _MLflow(TrackerRun):
    """A run in MLflow.

    MLflow logs in the background, so a kill loses rows, and it keeps both values of a step that is logged twice.
    """

    name = "MLflowCallback"

    def __init__(self, tracker: Any, trainer: Trainer, known: str | None, was_opened_by_user: bool) -> None:
        super().__init__(tracker, trainer, known, was_opened_by_user)
        self._points: set[tuple[str, int]] | None = None  # The loss curves' keys and steps that a known run has.

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        tracker = self._tracker
        mlflow = tracker._ml_flow
        known = self.id
        logged: dict[str, str] = {}

        def start_run(**options: object) -> object:
            self._points = set() if known else None
            run = self._reopened(mlflow, known, options) if known else None
            run = run or mlflow.start_run(**options)
            logged.update(run.data.params)
            self.id = run.info.run_id
            return run

        def log_params(params: dict[str, object], **options: object) -> object:
            """One parameter that has changed, such as the dated ``logging_dir``, would fail its whole batch."""
            return mlflow.log_params({name: value for name, value in params.items() if name not in logged}, **options)

        if os.environ.get("MLFLOW_RUN_ID"):
            self.id = None
            yield
            return
        tracker._initialized = tracker._initialized and not (known and mlflow.active_run() is None)
        with assigned(tracker, "_ml_flow", _Amended(mlflow, start_run=start_run, log_params=log_params)):
            yield

    def _reopened(self, mlflow: Any, known: str, options: dict[str, object]) -> Any:
        try:
            earlier = mlflow.get_run(known)
        except mlflow.MlflowException as error:
            if error.get_http_status_code() >= 500:
                raise  # The server is down, and is tried again.
            return None
        with contextlib.suppress(mlflow.MlflowException):  # It was deleted, or is of another experiment.
            run = mlflow.start_run(run_id=known, nested=options.get("nested", False))
            curves = [key for key in earlier.data.metrics if key.endswith("loss")]
            history = mlflow.MlflowClient().get_metric_history
            self._points = {(key, point.step) for key in curves for point in history(known, key)}
            return run
        return None

    def has(self, step: int, logs: Mapping[str, object]) -> bool:
        return any((key, step) in self._points for key in logs) if self._points else False

    def lacks(self, step: int, logs: Mapping[str, object]) -> bool:
        return self._points is not None and any(key.endswith("loss") for key in logs) and not self.has(step, logs)


class _Wandb(TrackerRun):
    """A run in W&B. Its charts go by ``train/global_step``, so a step that is logged twice only overlaps."""

    name = "WandbCallback"

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        wandb = self._tracker._wandb

        def init(**options: object) -> object:
            run = self._reopened(wandb, self.id, options) if self.id else None
            if run is None:
                run = wandb.init(**options)
                self.is_emptied = self.id is not None
            self.id = run.id
            return run

        if os.environ.get("WANDB_RUN_ID") or os.environ.get("WANDB_SWEEP_ID"):
            self.id = None
            yield
            return
        with assigned(self._tracker, "_wandb", _Amended(wandb, init=init)):
            yield

    def _reopened(self, wandb: Any, known: str, options: dict[str, object]) -> Any:
        """The known run, or None if it is refused, as a deleted one is for good.

        Many clients report that as they do an outage. In an outage a new run fails too, and the id is kept.
        """
        if "TRAINING_JOB_NAME" in os.environ:  # On SageMaker, wandb replaces any id but that of the environment.
            wandb.setup()  # It reads the environment once, and would give this id to every later run.
            os.environ["WANDB_RUN_ID"] = known
        try:
            return wandb.init(**options, id=known, resume="allow")
        except wandb.errors.CommError:
            return None
        finally:
            os.environ.pop("WANDB_RUN_ID", None)


class _Trackio(TrackerRun):
    """A run in Trackio, which goes on with the run of the name that it is given, and otherwise makes one up."""

    name = "TrackioCallback"

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        trackio = self._tracker._trackio

        def init(name: str | None = None, **options: object) -> object:
            run = trackio.init(name=name or self.id, **options)
            self.id = None if name else run.name
            return run

        with assigned(self._tracker, "_trackio", _Amended(trackio, init=init)):
            yield


class _ClearML(TrackerRun):
    """A task in ClearML. It opens a new one by itself if the known one is gone."""

    name = "ClearMLCallback"

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        clearml = self._tracker._clearml
        known = self.id

        def init(**options: object) -> object:
            # The 0 is what it adds to each step. With True, that would be the last attempt's last step.
            continuing = {"reuse_last_task_id": known, "continue_last_task": 0} if known else {}
            task = clearml.Task.init(**options, **continuing)
            self.is_emptied = known not in (None, task.id)
            self.id = task.id
            return task

        if not clearml.Task.running_locally():  # An agent has chosen the task.
            self.id = None
            yield
            return
        with assigned(self._tracker, "_clearml", _Amended(clearml, Task=_Amended(clearml.Task, init=init))):
            yield


class _Aim(TrackerRun):
    """A run in Aim, which overwrites a step that is logged twice."""

    name = "AimCallback"

    @classmethod
    def is_opened(cls, tracker: Any) -> bool:
        return tracker._run_hash is not None

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        tracker = self._tracker
        if self._was_opened_by_user:
            self.id = None
        elif self.id and self.id != tracker._run_hash:
            self._reopen(self.id)
        yield
        self.id = None if self._was_opened_by_user else tracker._run_hash

    def _reopen(self, known: str) -> None:
        from aim import Run
        from aim.sdk.errors import MissingRunError

        tracker = self._tracker
        spare = tracker._run
        options = {"system_tracking_interval": tracker._system_tracking_interval}
        options["capture_terminal_logs"] = tracker._capture_terminal_logs
        try:  # A killed attempt still holds the run's lock.
            run = Run(known, repo=tracker._repo_path, force_resume=True, **options)
        except MissingRunError:
            self.is_emptied = True
            return
        tracker._run = run
        tracker._run_hash = known
        if outcome := run.get("status"):
            run.remove_tag(outcome)
            del run["status"]
        if spare is None:
            return
        # The callback opens a run when the trainer is built, and the script may have put something in it.
        own_parameters = spare[...].keys() - {"__system_params"}
        if own_parameters or any(not metric.name.startswith("__") for metric in spare.metrics()):
            spare.archived = True
        else:
            spare.close()
            run.repo.delete_run(spare.hash)


class _TensorBoard(TrackerRun):
    """A run in TensorBoard, which is a folder.

    Its readers drop the steps that a new writer announces to write again.
    """

    name = "TensorBoardCallback"

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        tracker = self._tracker
        root = Path(self._args.output_dir).absolute()
        step = int(self._state.global_step)
        writer = tracker._SummaryWriter
        known = self.id

        def open_writer(log_dir: str) -> object:
            folder = Path(log_dir).absolute()
            name = folder.relative_to(root).as_posix() if folder.is_relative_to(root) else ""
            if _DATED_FOLDER.fullmatch(name):
                self.id = known if known and _DATED_FOLDER.fullmatch(known) else name
                log_dir = str(root / self.id)
            else:
                self.id = "chosen"
            self.is_emptied = bool(known) and "://" not in log_dir and not any(Path(log_dir).glob("events.*"))
            is_rewound = known and not self.is_emptied
            return writer(log_dir=log_dir, **({"purge_step": step + 1} if is_rewound else {}))

        with assigned(tracker, "_SummaryWriter", writer and open_writer):
            yield


def kind_of_run(tracker: TrainerCallback) -> type[TrackerRun] | None:
    kinds = (_MLflow, _Wandb, _Trackio, _ClearML, _Aim, _TensorBoard)
    return next((kind for kind in kinds if kind.name in kinds_of(tracker)), None)
