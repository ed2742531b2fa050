import json

import pytest

from tests import faults, tiny

SHARED = {"current_steps", "total_steps", "epoch", "percentage", "elapsed_time", "remaining_time"}


def evaluating(folder, **options):
    return tiny.ours(folder, eval_dataset=tiny.rows(4), eval_strategy="steps", eval_steps=2, **options)


def test_every_log_call_is_a_row_at_once_also_after_evaluation(tmp_path):
    counts = []
    count = faults.At("on_log", range(9), lambda **_: counts.append(len(faults.log_rows(tmp_path))))
    trainer = evaluating(tmp_path, callbacks=[count])
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    rows = faults.log_rows(tmp_path)
    assert counts == list(range(1, 13))
    assert [row["current_steps"] for row in rows if "loss" in row] == [1, 2, 3, 4, 5, 6]
    assert [row["current_steps"] for row in rows if "eval_loss" in row] == [0, 2, 4, 6, 6]
    assert set(rows[4]) >= SHARED | {"loss", "learning_rate", "grad_norm"}
    assert set(rows[3]) > SHARED | {"eval_loss", "eval_runtime"}
    assert (rows[4]["percentage"], rows[4]["total_steps"], rows[-1]["remaining_time"]) == (50.0, 6, "0:00:00")
    assert not (tmp_path / "_robust/earlier").exists()


def test_it_outlives_a_crash_and_a_torn_line(tmp_path):
    with pytest.raises(faults.Boom):
        evaluating(tmp_path, callbacks=[faults.At("on_step_begin", 3, faults.boom)]).train()
    with (tmp_path / "trainer_log.jsonl").open("a") as file:
        file.write('{"current_steps": 4, "lo')
    evaluating(tmp_path).evaluate()
    assert "eval_loss" in json.loads((tmp_path / "trainer_log.jsonl").read_text().splitlines()[-1])
    evaluating(tmp_path).train(resume_from_checkpoint=True)
    assert [row["current_steps"] for row in faults.log_rows(tmp_path)] == [1, 2, 2, 3, 4, 4, 5, 6, 6, 6]
    assert '"lo' in (tmp_path / "_robust/abandoned_log.jsonl").read_text()


def test_a_fresh_start_keeps_the_earlier_log_aside(tmp_path):
    tiny.ours(tmp_path).train()
    earlier = faults.log_rows(tmp_path)
    tiny.ours(tmp_path, max_steps=2).train()
    assert len(faults.log_rows(tmp_path)) == 3
    assert faults.json_lines(tmp_path / "_robust/earlier/trainer_log.jsonl") == earlier


def test_losses_after_a_skipped_step_are_real(tmp_path):
    faults.poison_loss(tiny.ours(tmp_path), [2]).train()
    assert [row["loss"] is None for row in faults.log_rows(tmp_path)[:-1]] == [False, True, False, False, False, False]
