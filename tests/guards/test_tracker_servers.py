"""A resume finds its tracker's run again, or else opens one that has the whole curve."""

import importlib.util
import os
import sys

import pytest

from tests import faults, processes, tiny
from tests.guards import tracker_servers

pytestmark = pytest.mark.slow


def train_up_to(step, folder, tracker):
    pause = faults.At("on_step_end", step, faults.pause)
    trainer = tiny.ours(folder, max_steps=9, save_steps=1, report_to=[tracker], callbacks=[pause])
    trainer.train(resume_from_checkpoint=True)
    assert not faults.events(folder, "tracker_error")


def with_wandb(step, folder):
    train_up_to(step, folder, "wandb")
    sys.modules["wandb"].finish()
    assert "WANDB_RUN_ID" not in os.environ
    assert sys.modules["wandb"].setup().settings.run_id is None  # Or the process's next run would join this one.


def test_wandb_on_sagemaker_and_after_the_run_was_deleted(tmp_path):
    pytest.importorskip("wandb")
    server = tracker_servers.Wandb()
    with tracker_servers.serving(server.answer) as address:
        environment = server.environment(address, tmp_path) | {"SM_TRAINING_ENV": "{}", "TRAINING_JOB_NAME": "job"}
        for step in (1, 2):
            assert processes.run(with_wandb, step, tmp_path / "run", environment=environment) == 0
        assert list(server.curves.values()) == [[1, 2]]
        server.deleted.update(server.curves)
        assert processes.run(with_wandb, 3, tmp_path / "run", environment=environment) == 0
    assert list(server.curves.values()) == [[1, 2], [1, 2, 3]]
    assert len(faults.events(tmp_path / "run", "tracker_run")) == 1


def with_clearml(step, folder):
    from clearml import Task
    from clearml.utilities.check_updates import CheckPackageUpdates

    CheckPackageUpdates._package_version_checked = True  # Or it would ask its makers' server.
    Task.force_requirements_env_freeze(requirements_file=os.devnull)  # Finding them takes seconds.
    train_up_to(step, folder, "clearml")


def test_clearml_also_after_the_task_was_deleted(tmp_path):
    pytest.importorskip("clearml")
    server = tracker_servers.ClearML()
    with tracker_servers.serving(server.answer) as address:
        environment = server.environment(address, tmp_path)
        for step in (1, 2):
            assert processes.run(with_clearml, step, tmp_path / "run", environment=environment) == 0
        assert list(server.curves.values()) == [[1, 2]]
        server.tasks.clear()
        assert processes.run(with_clearml, 3, tmp_path / "run", environment=environment) == 0
    assert list(server.curves.values()) == [[1, 2], [1, 2, 3]]


def with_trackio(folder):
    from trackio.sqlite_storage import SQLiteStorage

    for step in (1, 2):
        train_up_to(step, folder, "trackio")
    (run,) = SQLiteStorage.get_runs("huggingface")
    rows = SQLiteStorage.get_logs("huggingface", run)
    assert [row["train/global_step"] for row in rows if "train/loss" in row] == [1, 2]


def test_trackio(tmp_path):
    if not importlib.util.find_spec("trackio"):  # Importing it here would fix its folder.
        pytest.skip("needs trackio")
    assert processes.run(with_trackio, tmp_path / "run", environment={"TRACKIO_DIR": str(tmp_path)}) == 0
