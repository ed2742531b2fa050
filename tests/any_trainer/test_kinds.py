"""What the mixin promises, on each kind of trainer."""

import shutil
import signal

import pytest
import torch

from robust_trainer import CheckpointError
from robust_trainer.checkpoints import verify
from tests import faults, tiny
from tests.any_trainer.kinds import GRPO, KINDS, alarms, history

pytestmark = [pytest.mark.versioned, pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)]


def test_a_run_that_is_signalled_and_loses_its_disk_ends_as_its_base_class_does(tmp_path, kind):
    run = tmp_path / "run"
    # The signal comes between two logs, when the trainer holds metrics of its own.
    schedule = {"gradient_accumulation_steps": 2, "logging_steps": 2, "save_steps": 2, "eval_steps": 2}
    settings = {**schedule, "max_steps": 4, "eval_strategy": "steps", "load_best_model_at_end": True}
    mirror = {"checkpoint_mirror": (tmp_path / "mirror").as_uri()}
    stock = tiny.trained(kind.stocks(tmp_path / "stock", **settings))
    with pytest.raises(SystemExit):
        signalling = [faults.At("on_step_begin", 2, faults.send(signal.SIGTERM))]
        kind.ours(run, callbacks=signalling, **settings, **mirror).train()
    assert verify.examine(run / "checkpoint-3").verdict == "verified"
    shutil.rmtree(run)
    ours = tiny.trained(kind.ours(run, **settings, **mirror), resume_from_checkpoint=True)
    assert faults.events(run, "resumed")[-1]["checkpoint"] == "checkpoint-3"
    assert tiny.same_weights(ours, stock)
    for row, stocks_row in zip(history(ours), history(stock), strict=True):
        # A mean over steps of two attempts is summed in float64, and stock's in float32.
        assert row.pop("loss", 0) == pytest.approx(stocks_row.pop("loss", 0), rel=1e-6)
        assert row == stocks_row
    assert alarms(run) == []
    guards = faults.status(run)["guards"]
    assert guards["checkpoints"] == guards["steps"] == "active"
    assert "cutting batches, trim_padding and fast_steps are off" in guards["memory"]
    assert "the audit" in guards["preflight"]


def test_bad_steps_are_skipped_and_rolled_back_and_reordered_rows_are_refused(tmp_path, kind):
    settings = {"save_steps": 2, "max_bad_steps": 2, "max_rollbacks": 1, "max_steps": 6}
    seen = {}
    note = faults.At("on_step_begin", range(6), lambda state, **_: seen.update({state.global_step: tiny.weights(ours)}))
    ours = kind.ours(tmp_path, callbacks=[note], **settings)
    faults.poison_loss(ours, [4, 5]).train()
    assert [event["step"] for event in faults.events(tmp_path, "step_skipped")] == [4, 5]
    assert kind is GRPO or faults.events(tmp_path, "step_skipped")[0]["texts"]
    assert torch.equal(seen[4], seen[3])
    assert torch.equal(seen[5], seen[2]) and not torch.equal(seen[3], seen[2])
    assert tiny.weights(ours).isfinite().all() and not torch.equal(tiny.weights(ours), seen[5])
    with pytest.raises(CheckpointError, match="another order|other tokens"):
        kind.ours(tmp_path, order=range(15, -1, -1), **settings).train(resume_from_checkpoint=True)
