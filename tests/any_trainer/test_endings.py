"""Kills, hangs, trackers and the public hooks, on a trainer that is not SFT's."""

import signal
import time
from pathlib import Path

import pytest
from transformers import TrainerCallback

from tests import faults, processes, tiny
from tests.any_trainer.kinds import DPO
from tests.guards.test_trackers import Flaky, board


class Counter(TrainerCallback):
    """Counts the steps of all attempts, and notes the checkpoints of this one."""

    def __init__(self):
        self.steps = 0
        self.committed = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]

    def on_step_end(self, args, state, control, **_):
        self.steps += 1

    def on_checkpoint_committed(self, args, state, control, checkpoint, **_):
        self.committed.append(Path(checkpoint).name)


def counting(folder, *callbacks, **options):
    counter = Counter()
    trainer = DPO.ours(folder, save_steps=2, callbacks=[counter, *callbacks], **options)
    trainer.register_state("counter", counter)
    return trainer, counter


def ended_by(folder, fault):
    if fault == "kill":
        trainer, _ = counting(folder, faults.At("on_step_end", 3, faults.send(signal.SIGKILL)))
    else:
        trainer, _ = counting(folder, faults.At("on_step_end", 5, lambda **_: time.sleep(600)), hang_timeout=3)
    trainer.train(resume_from_checkpoint=True)


@pytest.mark.slow
def test_a_run_outlasts_a_kill_a_hang_and_a_failing_tracker(tmp_path):
    run = tmp_path / "run"
    assert processes.run(ended_by, run, "kill") == -signal.SIGKILL
    assert processes.run(ended_by, run, "hang") == 1
    assert faults.status(run)["error"]["type"] == "Hang"
    ours, counter = counting(run, board(run, type("Broken", (Flaky,), {"down": [5]})))
    checked = []
    ours.add_preflight_check(checked.append)
    ours.train(resume_from_checkpoint=True)
    assert tiny.same_weights(ours, tiny.trained(DPO.stocks(tmp_path / "stock")))
    assert (counter.steps, counter.committed, checked) == (6, ["checkpoint-6"], [ours])
    assert [event["tracker"] for event in faults.events(run, "tracker_error")] == ["Broken"]
