"""Most guards' state is read only when a failure calls for it. It is then still that of the last step's end."""

import pytest
import torch
from datasets import Dataset

from robust_trainer.guards.base import Guard
from tests import faults, tiny

pytestmark = pytest.mark.versioned

# An epoch has four steps. The third step is skipped, and a log and an evaluation follow the sixth.
FAILURES = [
    ("on_step_begin", 2),
    ("on_step_begin", 3),
    ("on_step_begin", 4),
    ("on_substep_end", 5),
    ("on_step_end", 5),
    ("on_epoch_end", 4),
    ("on_epoch_begin", 4),
    ("on_log", 6),
    ("on_evaluate", 6),
    ("on_step_begin", 6),
]


def saved_after_a_failure(folder, event, step):
    rows = Dataset.from_dict({"text": tiny.texts(16), "source": ["a", "b"] * 8})
    options = {"train_dataset": rows, "gradient_accumulation_steps": 2, "max_steps": 9, "save_steps": 100}
    options |= {"eval_dataset": tiny.rows(2), "eval_strategy": "steps", "eval_steps": 6, "logging_steps": 6}
    trainer = tiny.ours(folder, callbacks=[faults.At(event, step, faults.boom)], **options)
    with pytest.raises(faults.Boom):
        faults.poison_gradient(trainer, [3]).train()
    point = torch.load(folder / f"checkpoint-{step}" / "robust_resume_0.pt", weights_only=True)
    return [moment["parts"] for moment in (point, point["closed"]) if moment]


@pytest.mark.parametrize(("event", "step"), FAILURES)
def test_it_is_what_reading_every_guard_at_every_step_gives(tmp_path, monkeypatch, event, step):
    late = saved_after_a_failure(tmp_path / "late", event, step)
    monkeypatch.setattr(Guard, "is_restless", True)
    assert late == saved_after_a_failure(tmp_path / "at once", event, step)
    assert {"steps", "progress", "row_losses", "losses"} <= late[0].keys()
