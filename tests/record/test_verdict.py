"""The verdict is "Yes" only for a run that ended better than it began, with no finding open."""

import functools
import json

import pytest
import torch
from datasets import Dataset

from robust_trainer.cli import main
from tests import faults, tiny


@pytest.fixture
def verdict(tmp_path, capsys):
    def read():
        capsys.readouterr()
        main(["status", str(tmp_path), "--json"])
        return json.loads(capsys.readouterr().out)["verdict"]

    return read


def test_a_run_that_learned_is_sound(tmp_path, verdict):
    trainer = tiny.trained(tiny.ours(tmp_path, max_steps=20))
    assert (verdict()["sound"], verdict()["answer"], verdict()["findings"]) == (True, "yes", [])
    assert faults.status(tmp_path)["loss"]["initial"] == pytest.approx(trainer.state.log_history[0]["loss"], abs=1e-4)


def test_damage_before_the_first_log_is_seen_across_a_resume(tmp_path, verdict):
    options = {"learning_rate": 5.0, "max_steps": 30, "logging_steps": 10, "save_steps": 10}
    tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 10, faults.pause)], **options).train()
    trainer = tiny.trained(tiny.ours(tmp_path, **options), resume_from_checkpoint=True)
    first, _, last = (row["loss"] for row in trainer.state.log_history if "loss" in row)
    assert first > last > 10  # By its log, it learned.
    assert not verdict()["sound"] and "Loss rose from about 3." in verdict()["reason"]


def test_a_finding_stays_open_until_an_attempt_trains_without_it(tmp_path, verdict):
    def launch(max_steps, is_cut):
        net = tiny.model()
        net.lm_head.weight.register_hook(torch.zeros_like if is_cut else torch.clone)
        options = {"max_steps": max_steps, "save_steps": 10, "lr_scheduler_type": "constant"}
        tiny.ours(tmp_path, model=net, **options).train(resume_from_checkpoint=True)
        return verdict()

    for _ in ("the run", "a relaunch that trains nothing"):
        found = launch(10, is_cut=True)
        assert (found["answer"], found["findings"]) == ("doubtful", ["no_gradient"]) and "lm_head" in found["reason"]
    assert launch(20, is_cut=False)["sound"]


def test_one_step_shows_nothing(tmp_path, verdict):
    tiny.ours(tmp_path, max_steps=1).train()
    assert (verdict()["sound"], verdict()["answer"]) == (False, "unknown")


def test_a_later_evaluation_of_other_rows_does_not_count(tmp_path, verdict):
    options = {"eval_dataset": Dataset.from_dict({"text": tiny.texts(26)[24:]}), "eval_strategy": "steps"}
    trainer = tiny.trained(tiny.ours(tmp_path, max_steps=30, eval_steps=10, **options))
    before = verdict()
    other = Dataset.from_dict({"input_ids": [[31, 7, 20, 9, 28]], "labels": [[31, 7, 20, 9, 28]]})
    assert trainer.evaluate(other)["eval_loss"] > 3
    assert verdict() == before and before["sound"]
    last = faults.status(tmp_path)["evaluations"]["eval_token_loss"][-1][1]
    assert f"to {last:.4g}." in before["reason"]


def test_the_evaluations_of_an_attempt_without_a_token_loss_count_too(tmp_path, verdict):
    options = {"eval_dataset": tiny.held_out(), "eval_strategy": "steps", "eval_steps": 4, "max_steps": 12}
    first = tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 4, faults.pause)], **options)
    first.compute_loss = functools.partial(first.compute_loss)
    (start,) = [row for row in tiny.trained(first).state.log_history if "eval_loss" in row]
    assert "eval_token_loss" not in start
    tiny.ours(tmp_path, **options).train(resume_from_checkpoint=True)
    assert f"Evaluation loss went from {start['eval_loss']:.4g}" in verdict()["reason"]


@pytest.mark.parametrize(("damaged", "is_sound"), [(20, False), (24, True)])
def test_an_earlier_runs_checkpoint_has_no_say(tmp_path, damaged, is_sound):
    for steps in (24, 20):
        tiny.ours(tmp_path, max_steps=steps, save_steps=steps).train()
    (tmp_path / f"checkpoint-{damaged}/model.safetensors").write_bytes(b"")
    main(["report", str(tmp_path)])
    page = (tmp_path / "report.html").read_text()
    assert ("checkpoint-20 are finite" in page, "The newest checkpoint" in page) == (is_sound, not is_sound)
