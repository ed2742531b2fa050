import ctypes
import time
from pathlib import Path

import pytest

from robust_trainer.guards import GUARDS, stalls
from robust_trainer.guards.base import Guard
from tests import faults, processes, tiny


def stuck_here(**_):
    time.sleep(600)


def holding_the_gil(**_):
    ctypes.PyDLL(None).sleep(600)


def train(folder, hang):
    tiny.ours(folder, hang_timeout=3, callbacks=[faults.At("on_step_end", 2, hang)]).train()


@pytest.mark.parametrize("hang", [stuck_here, holding_the_gil])
def test_a_hang_ends_the_job_with_its_stack(tmp_path, hang):
    assert processes.run(train, tmp_path, hang) == 1
    assert hang.__name__ in (tmp_path / "_robust/stacks-rank0.txt").read_text()
    if hang is stuck_here:
        assert faults.status(tmp_path)["error"]["type"] == "Hang"


def test_without_a_timeout_a_stall_is_only_reported(tmp_path, monkeypatch):
    def until_reported(**_):
        processes.wait_for(lambda: [event for event in faults.events(tmp_path, "stall") if event["step"] == 2])

    monkeypatch.setattr(stalls, "REPORT_AFTER_SECONDS", 0.5)
    assert (
        tiny.trained(tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 2, until_reported)])).state.global_step
        == 6
    )


def train_slowly(folder):
    slow_evaluation = faults.At("on_prediction_step", 2, lambda **_: time.sleep(0.5))
    options = {
        "eval_dataset": tiny.rows(10),
        "per_device_eval_batch_size": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    trainer = tiny.ours(folder, hang_timeout=3, max_steps=2, save_steps=2, callbacks=[slow_evaluation], **options)
    save = trainer._save_rng_state

    def slow_save(staged):
        save(staged)
        for part in range(10):
            time.sleep(0.5)
            Path(staged, f"part{part}").write_text("x")

    trainer._save_rng_state = slow_save
    trainer.train()


@pytest.mark.slow
def test_long_evaluations_and_saves_are_not_hangs(tmp_path):
    assert processes.run(train_slowly, tmp_path) == 0
    assert not list(tmp_path.glob("_robust/stacks*"))


def test_a_poll_that_raises_ends_no_other(tmp_path, monkeypatch):
    class Faulty(Guard):
        name = "faulty"

        def on_poll(self):
            raise faults.Boom("injected")

    monkeypatch.setattr("robust_trainer.mixin.GUARDS", (Faulty, *GUARDS))
    monkeypatch.setattr(stalls, "REPORT_AFTER_SECONDS", 0.2)
    tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 2, lambda **_: time.sleep(2.5))]).train()
    assert faults.events(tmp_path, "stall")
    assert len(faults.events(tmp_path, "poll_failed")) == 1
