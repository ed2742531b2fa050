"""One training run is one run in each real tracker, and none of them holds up an exit."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback

from robust_trainer.guards import trackers
from tests import faults, processes, tiny
from tests.guards.test_trackers import board

KILLED = -signal.SIGKILL
WANDB = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off", "WANDB_SILENT": "true"}


def attempt(kind, folder, report_to, stop_at=None, how=signal.SIGKILL, resume=True):
    callbacks = [faults.At("on_step_begin", stop_at or (), faults.send(how) if how else faults.boom)]
    if report_to == "aim":
        from aim.hugging_face import AimCallback

        callbacks.append(AimCallback(str(folder), None, None, log_system_params=False, capture_terminal_logs=False))
    trainer = kind(folder, save_steps=4, max_steps=9, report_to=[report_to] * (report_to != "aim"), callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resume)
    if report_to == "wandb":
        sys.modules["wandb"].finish()


def restart_twice(folder, report_to, environment=()):
    """Before the first checkpoint, and two steps after one."""
    assert processes.run(attempt, tiny.ours, folder, report_to, 2, environment=environment) == KILLED
    assert processes.run(attempt, tiny.ours, folder, report_to, 6, environment=environment) == KILLED
    assert processes.run(attempt, tiny.ours, folder, report_to, environment=environment) == 0
    assert not faults.events(folder, "tracker_error")


def board_curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    readers = [EventAccumulator(str(run)).Reload() for run in folder.glob("runs/*")]
    return [[point.step for point in reader.Scalars("train/loss")] for reader in readers]


def test_tensorboard(tmp_path):
    restart_twice(tmp_path, "tensorboard")
    assert board_curves(tmp_path) == [list(range(1, 10))]


@pytest.mark.versioned
def test_tensorboard_after_the_loss_of_its_files_and_in_stock(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # Or an old stock can't resume on a new torch.
    for kind in (tiny.stock, tiny.ours):
        with pytest.raises(faults.Boom):
            attempt(kind, tmp_path / kind.__name__, "tensorboard", 4, None, resume=None)
        shutil.rmtree(tmp_path / kind.__name__ / "runs")
        attempt(kind, tmp_path / kind.__name__, "tensorboard")
    assert board_curves(tmp_path / "stock") == [list(range(5, 10))]
    assert board_curves(tmp_path / "ours") == [list(range(1, 10))]


def test_a_fresh_start_is_a_new_tracker_run(tmp_path):
    attempt(tiny.ours, tmp_path, "tensorboard")
    time.sleep(1)  # Upstream names the folder by the second.
    attempt(tiny.ours, tmp_path, "tensorboard", resume=False)
    assert board_curves(tmp_path) == [list(range(1, 10))] * 2


def check_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([one.experiment_id for one in client.search_experiments()])
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss")) == list(range(1, 10))
    assert run.info.status == "FINISHED"

    os.environ["MLFLOW_RUN_ID"] = chosen = client.create_run(run.info.experiment_id).info.run_id
    trainer = tiny.ours(folder, save_steps=4, max_steps=10, report_to=["mlflow"])
    trainer.train(resume_from_checkpoint=True)
    assert [point.step for point in client.get_metric_history(chosen, "loss")] == [10]


@pytest.mark.slow
def test_mlflow(tmp_path):
    pytest.importorskip("mlflow")
    store = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    restart_twice(tmp_path / "run", "mlflow", store)
    assert processes.run(check_mlflow, tmp_path / "run", environment=store) == 0


def check_aim(folder):
    from aim import Repo, Run

    repo = Repo(str(folder))
    (identity,) = repo.list_all_runs()
    run = Run(identity, repo=repo, system_tracking_interval=None, capture_terminal_logs=False)
    curve = next(one for one in run.metrics() if one.name == "loss" and one.context.to_dict() != {"subset": "train"})
    assert sorted(curve.data.indices_list()) == list(range(1, 10))


@pytest.mark.slow
def test_aim(tmp_path):
    pytest.importorskip("aim")
    restart_twice(tmp_path, "aim", {"__AIM_TEST_MODE__": "1"})
    assert processes.run(check_aim, tmp_path, environment={"__AIM_TEST_MODE__": "1"}) == 0


def test_wandb(tmp_path):
    def ids(folder):
        return [path.name.rpartition("-")[2] for path in folder.glob("wandb/offline-run-*")]

    pytest.importorskip("wandb")
    environment = {**WANDB, **dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))}
    assert (
        processes.run(attempt, tiny.ours, tmp_path / "run", "wandb", 6, signal.SIGTERM, environment=environment) == 143
    )
    time.sleep(1)  # It names its folders by the second.
    assert processes.run(attempt, tiny.ours, tmp_path / "run", "wandb", environment=environment) == 0
    assert len(ids(tmp_path)) == 2 and len(set(ids(tmp_path))) == 1
    assert not faults.events(tmp_path / "run", "tracker_error")


class Stuck(TensorBoardCallback):
    """Waits for a server that has accepted its connection, and retries as trackers do."""

    event = ""

    def wait(self, event):
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as line:
            while event == self.event:
                with contextlib.suppress(Exception):
                    line.recv(1)

    def on_log(self, args, state, control, **kwargs):
        if state.global_step == 2 and self.event == "on_log":
            os.kill(os.getpid(), signal.SIGTERM)
            self.wait("on_log")

    def on_train_end(self, *args, **kwargs):
        self.wait("on_train_end")


def meet_a_stuck_tracker(folder, event, fails):
    trackers.HURRIED_SECONDS = trackers.FINISHING_SECONDS = 1.0
    callbacks = [board(folder, type("Stuck", (Stuck,), {"event": event}))]
    tiny.ours(folder, callbacks=[*callbacks, *[faults.At("on_step_end", 3, faults.boom)] * fails]).train()


@pytest.mark.parametrize(
    ("event", "fails", "code", "state"),
    [
        ("on_log", False, 143, "interrupted"),
        ("on_train_end", True, 1, "failed"),
        ("on_train_end", False, 0, "finished"),
    ],
)
def test_a_stuck_call_is_broken_off(tmp_path, event, fails, code, state):
    assert processes.run(meet_a_stuck_tracker, tmp_path, event, fails) == code
    assert faults.status(tmp_path)["state"] == state
    assert "broken off after" in faults.events(tmp_path, "tracker_error")[0]["message"]


class Remote(TrainerCallback):
    """Counts as a tracker with a service behind it, as all but TensorBoard do."""

    __module__ = "transformers.integrations.remote"


def signal_handlers():
    return {number: signal.getsignal(number) for number in signal.Signals}


def train_and_compare_handlers(folder, tracker, ending):
    actions = {"returns": lambda **_: None, "raises": faults.boom, "is stopped": faults.send(signal.SIGTERM)}
    callbacks = [board(folder) if tracker == "tensorboard" else Remote(), faults.At("on_step_end", 1, actions[ending])]
    trainer = tiny.ours(folder, max_steps=2, callbacks=callbacks)
    before = signal_handlers()
    with contextlib.suppress(faults.Boom, SystemExit):
        trainer.train()
    assert signal_handlers() == before


@pytest.mark.parametrize("ending", ["returns", "raises", "is stopped"])
@pytest.mark.parametrize("tracker", ["tensorboard", "remote"])
def test_train_leaves_every_signal_handler_as_it_was(tmp_path, tracker, ending):
    assert processes.run(train_and_compare_handlers, tmp_path, tracker, ending) == 0
    states = {"returns": "finished", "raises": "failed", "is stopped": "interrupted"}
    assert faults.status(tmp_path)["state"] == states[ending]


def keep_own_handler(folder, is_set_in_mid_run):
    def own(*_):
        pass

    def install(**_):
        signal.signal(signal.SIGURG, own)

    if not is_set_in_mid_run:
        install()
    setter = faults.At("on_step_end", 1 if is_set_in_mid_run else (), install)
    tiny.ours(folder, max_steps=2, callbacks=[Remote(), setter]).train()
    assert signal.getsignal(signal.SIGURG) is own


@pytest.mark.parametrize("is_set_in_mid_run", [False, True])
def test_the_programs_own_handler_of_sigurg_stays(tmp_path, is_set_in_mid_run):
    assert processes.run(keep_own_handler, tmp_path, is_set_in_mid_run) == 0


HELD_EXIT = """
import atexit, signal, sys, threading, time
from tests import conftest, faults, tiny
from tests.guards.test_tracker_runs import Remote
from robust_trainer.guards import tracker_timeout

tracker_timeout.EXIT_HOOK_SECONDS = 0.5
try:
    tiny.ours(sys.argv[1], callbacks=[Remote(), faults.At("on_step_end", 1, faults.boom)]).train()
except faults.Boom:
    print("restored:", signal.getsignal(signal.SIGURG) is signal.SIG_DFL)

def waiting_in(package):
    return eval("lambda: time.sleep(600)", {"__name__": package, "time": time})

threading.Thread(target=waiting_in("neptune")).start()
atexit.register(waiting_in("comet_ml"))
"""


@pytest.mark.slow
def test_a_trackers_thread_and_exit_hook_are_broken_off_though_train_left_no_handler(tmp_path):
    command = [sys.executable, "-c", HELD_EXIT, tmp_path]
    job = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, job.stderr
    assert "restored: True" in job.stdout
    assert "neptune holds up the exit" in job.stderr
    assert "comet_ml holds up the exit" in job.stderr


FROZEN_WANDB = """
import os, signal, sys, time, psutil
from tests import conftest, faults, tiny

def freeze(**_):
    for service in psutil.Process().children(recursive=True):
        print("service", service.pid, flush=True)
        service.suspend()
    print("failing", time.time(), flush=True)
    raise faults.Boom

tiny.ours(sys.argv[1], report_to=["wandb"], callbacks=[faults.At("on_step_end", 2, freeze)]).train()
"""


@pytest.mark.slow
def test_a_frozen_wandb_lets_a_failed_job_exit_within_30_seconds(tmp_path):
    pytest.importorskip("wandb")
    environment = {**WANDB, **dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))}
    with (tmp_path / "output").open("w") as output:
        command, root = [sys.executable, "-c", FROZEN_WANDB, tmp_path / "run"], Path(__file__).parents[2]
        job = subprocess.Popen(command, cwd=root, env={**os.environ, **environment}, stdout=output)
    try:
        processes.wait_for(lambda: "failing" in (tmp_path / "output").read_text())
        assert job.wait(30) == 1
    finally:
        job.kill()
        for line in (tmp_path / "output").read_text().splitlines():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(line.split()[1]), signal.SIGKILL) if line.startswith("service") else None
    assert faults.checkpoints(tmp_path / "run") == [2]


def fail_in_a_task(folder):
    from clearml import Task
    from clearml.utilities.check_updates import CheckPackageUpdates

    CheckPackageUpdates._package_version_checked = True  # Or it would ask its makers' server.
    Task.set_offline(True)
    task = Task.init("project", "mine", auto_connect_frameworks=False, auto_resource_monitoring=False)
    marks = []
    task.mark_failed = task.mark_stopped = task.close = lambda *_, **__: marks.append(None)
    with pytest.raises(faults.Boom):
        tiny.ours(folder, report_to=["clearml"], callbacks=[faults.At("on_step_end", 2, faults.boom)]).train()
    assert not marks and not faults.events(folder, "tracker_error")


def test_a_clearml_task_that_the_user_opened_is_left_alone(tmp_path):
    pytest.importorskip("clearml")
    offline = {"CLEARML_OFFLINE_MODE": "1", "CLEARML_CACHE_DIR": str(tmp_path), "CLEARML_SUPPRESS_UPDATE_MESSAGE": "1"}
    assert processes.run(fail_in_a_task, tmp_path / "run", environment=offline) == 0
