"""The real TensorBoard, Aim and MLflow."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import urllib.request

import pytest
from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback

from robust_trainer.guards import trackers
from tests import faults, processes, tiny

METADATA = {"team": "search", "ticket": 7}


def board(folder, kind=TensorBoardCallback):
    from torch.utils.tensorboard import SummaryWriter

    return kind(SummaryWriter(str(folder / "board")))


def read_board(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "board")).Reload()


def text(folder, tag):
    return read_board(folder).Tensors(f"{tag}/text_summary")[0].tensor_proto.string_val[0].decode()


class Flaky(TensorBoardCallback):
    down, calls = (), 0

    def on_log(self, args, state, control, **kwargs):
        self.calls += 1
        if state.global_step in self.down:
            raise ConnectionError("refused")
        super().on_log(args, state, control, **kwargs)


class NeedsMetadata(TensorBoardCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        dict(getattr(args, "additional_metadata", None))


@pytest.mark.parametrize("kind", [Flaky, NeedsMetadata])
def test_a_tracker_that_kills_stock_does_not_kill_us(tmp_path, kind):
    broken = type("Broken", (kind,), {"down": [2]})
    with pytest.raises((ConnectionError, TypeError)):
        tiny.stock(tmp_path / "stock", callbacks=[board(tmp_path / "stock", broken)]).train()
    trainer = tiny.trained(tiny.ours(tmp_path, callbacks=[board(tmp_path, broken)]))
    assert tiny.same_weights(trainer, tiny.trained(tiny.stock(tmp_path / "stock")))
    assert [event["tracker"] for event in faults.events(tmp_path, "tracker_error")] == ["Broken"]


def test_a_tracker_that_is_put_on_the_list_in_mid_run_is_shielded_too(tmp_path):
    def add(**_):
        trainer.callback_handler.callbacks.append(board(tmp_path, type("Broken", (Flaky,), {"down": [3]})))

    trainer = tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 3, add)])
    trainer.train()
    assert [event["tracker"] for event in faults.events(tmp_path, "tracker_error")] == ["Broken"]


def test_a_dead_tracker_is_backed_off_and_tried_again(tmp_path, monkeypatch):
    tracker, now = board(tmp_path, Flaky), [0.0]
    tracker.down = range(2, 20)
    monkeypatch.setattr(trackers, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    a_second_a_step = faults.At("on_step_end", range(99), lambda **_: now.__setitem__(0, now[0] + 1))
    tiny.ours(tmp_path, max_steps=32, callbacks=[tracker, a_second_a_step]).train()
    assert [point.step for point in read_board(tmp_path).Scalars("train/loss")] == [1, 29, 30, 31, 32]
    assert tracker.calls == 11
    assert (len(faults.events(tmp_path, "tracker_error")), len(faults.events(tmp_path, "tracker_recovered"))) == (1, 1)
    assert read_board(tmp_path).Scalars("train/interventions/tracker_error")[0].value == 1


def test_any_other_callbacks_error_propagates_and_trackers_are_closed(tmp_path):
    class Mine(TrainerCallback):
        def on_log(self, *args, **kwargs):
            raise ConnectionError

    tracker = board(tmp_path)
    with pytest.raises(ConnectionError):
        tiny.ours(tmp_path, callbacks=[tracker, Mine()], run_metadata='{"team": "search"}').train()
    assert tracker.tb_writer is None
    assert (text(tmp_path, "status"), text(tmp_path, "run_metadata")) == ("failed", '{"team": "search"}')


def aim_run(folder, metadata, fail):
    from aim.hugging_face import AimCallback

    tracker = AimCallback(
        str(folder), system_tracking_interval=None, log_system_params=False, capture_terminal_logs=False
    )
    trainer = tiny.ours(
        folder, run_metadata=metadata, callbacks=[tracker, *[faults.At("on_step_end", 3, faults.boom)] * fail]
    )
    with contextlib.suppress(faults.Boom):
        trainer.train()
    assert tracker._run is None
    run = tracker.experiment
    assert (run.get("run_metadata"), run.get("status")) == (metadata or None, "failed" if fail else None)
    assert not faults.events(folder, "tracker_error")


@pytest.mark.parametrize(("metadata", "fail"), [(None, False), ({}, False), (METADATA, True)])
def test_aim(tmp_path, metadata, fail):
    pytest.importorskip("aim")
    assert processes.run(aim_run, tmp_path, metadata, fail, environment={"__AIM_TEST_MODE__": "1"}) == 0


def answers(url):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(f"{url}/health", timeout=2).status == 200


def mlflow_run(kind, folder, fault, server=None):
    import mlflow

    def kill_server(**_):
        os.killpg(server, signal.SIGKILL)
        time.sleep(0.5)

    action = {"exception": faults.boom, "server": kill_server}[fault]
    options = {"run_metadata": METADATA} if kind is tiny.ours else {}
    trainer = kind(folder, report_to=["mlflow"], callbacks=[faults.At("on_step_end", 3, action)], **options)
    with contextlib.suppress(faults.Boom):
        trainer.train()
    if fault == "exception":
        run = mlflow.get_run(mlflow.last_active_run().info.run_id)
        assert run.info.status == ("FAILED" if kind is tiny.ours else "RUNNING")
        assert run.data.tags.get("team") == ("search" if kind is tiny.ours else None)


@pytest.mark.slow
def test_mlflow_with_its_server_killed_in_mid_run(tmp_path):
    pytest.importorskip("mlflow")
    port = processes.free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    lean = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=tmp_path, env=lean, start_new_session=True, **quiet)
    client = {"environment": {"MLFLOW_TRACKING_URI": url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}}
    try:
        processes.wait_for(lambda: answers(url))
        assert processes.run(mlflow_run, tiny.stock, tmp_path / "stock", "exception", **client) == 0
        assert processes.run(mlflow_run, tiny.ours, tmp_path / "failed", "exception", **client) == 0
        assert processes.run(mlflow_run, tiny.ours, tmp_path / "orphan", "server", server.pid, **client) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert faults.status(tmp_path / "orphan")["state"] == "finished"
    assert {event["tracker"] for event in faults.events(tmp_path / "orphan", "tracker_error")} == {"MLflowCallback"}
    assert processes.run(mlflow_run, tiny.stock, tmp_path / "stock", "exception", **client) == 1
