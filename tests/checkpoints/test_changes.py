"""A resume applies new rates, and refuses another base, other data, or a model that computes something else."""

import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from robust_trainer import CheckpointError
from robust_trainer.checkpoints import data_digests, other_run, settings
from tests import faults, tiny
from tests.guards.test_steps import blow_up

NEW_RATES = {"learning_rate": 1e-3, "weight_decay": 0.1, "adam_beta2": 0.9}


def pause_at(step):
    return faults.At("on_step_end", step, faults.pause)


@pytest.mark.versioned
@pytest.mark.parametrize("first", [tiny.ours, tiny.stock])
def test_new_rates_apply_and_outlast_a_rollback_and_a_resume(tmp_path, first):
    def note(state, **_):
        decaying, others = trainer.optimizer.param_groups
        used[state.global_step] = (decaying["lr"], decaying["weight_decay"], others["weight_decay"], *others["betas"])

    used, options = {}, {"max_steps": 8, "save_steps": 2}
    first(tmp_path, callbacks=[pause_at(2)], **options).train()
    options |= {**NEW_RATES, "max_bad_steps": 1, "max_rollbacks": 1}
    for callbacks in ([blow_up(3), pause_at(6)], []):
        trainer = tiny.ours(tmp_path, callbacks=[faults.At("on_step_begin", range(8), note), *callbacks], **options)
        trainer.train(resume_from_checkpoint=True)
    assert faults.events(tmp_path, "rollback")[0]["checkpoint"] == "checkpoint-2"
    assert used == {step: (1e-3 * ((8 - step) / 8), 0.1, 0.0, 0.9, 0.9) for step in range(2, 8)}
    assert (faults.cures(tmp_path), faults.events(tmp_path, "setting_changed")) == (["rate_changed"], [])


def test_a_new_rate_applies_to_the_same_trainer(tmp_path):
    trainer = tiny.trained(
        tiny.ours(tmp_path, save_steps=2, max_steps=3, lr_scheduler_type="constant", callbacks=[pause_at(2)])
    )
    trainer.args.learning_rate = 1e-3
    assert tiny.trained(trainer, resume_from_checkpoint=True).optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize("first", [tiny.ours, tiny.stock])
def test_a_new_rate_for_the_users_own_optimizer_is_refused(tmp_path, first):
    def build(kind, rate, **options):
        net = tiny.model()
        own = (torch.optim.AdamW(net.parameters(), rate), None)
        return kind(tmp_path, model=net, optimizers=own, save_steps=2, max_steps=3, **options)

    build(first, 1e-2, callbacks=[pause_at(2)]).train()
    with pytest.raises(CheckpointError, match="learning_rate was 0.01 .* your own.*rate_changed"):
        build(tiny.ours, 1e-3).train(resume_from_checkpoint=True)
    assert build(tiny.ours, 1e-2).train(resume_from_checkpoint=True).global_step == 3


def test_a_finished_run_is_not_passed_off_as_one_on_other_rows(tmp_path):
    tiny.ours(tmp_path, max_steps=1, save_steps=1).train()
    others = Dataset.from_dict({"text": [f"z y {text}" for text in tiny.texts()]})
    with pytest.raises(CheckpointError, match="24 of 24 sampled rows.*data_changed"):
        tiny.ours(tmp_path, max_steps=1, train_dataset=others).train(resume_from_checkpoint=True)
    tiny.ours(tmp_path, max_steps=1, train_dataset=others, accept_findings=["data_changed"]).train(True)
    assert tiny.ours(tmp_path, max_steps=2, max_length=4).train(resume_from_checkpoint=True).global_step == 2


PROMPT = list(range(100, 140))
ROWS = [[*PROMPT, *range(200 + row, 220 + 3 * row)] for row in range(20)]


@pytest.mark.parametrize(
    ("rows", "stops"),
    [
        ([row[:50] for row in ROWS], False),
        ([row[-30:] for row in ROWS], False),
        ([[2, *row, 1] for row in ROWS], False),
        ([[*row, 7, 8] for row in ROWS], False),
        ([[7, *row[1:]] for row in ROWS], False),
        ([[7, 8, 9]] * 10 + ROWS[10:], False),
        ([[7, 8, 9]] * 11 + ROWS[11:], True),
        ([[*PROMPT, *(token + 1 for token in row[40:])] for row in ROWS], True),
        ([[*PROMPT, *range(300, 305 + row)] for row in range(20)], True),
    ],
)
def test_which_rows_are_others(rows, stops):
    def described(rows):
        table = Dataset.from_dict({"input_ids": rows})
        return {"data": data_digests.describe(table, ["input_ids"], {1, 2}), "versions": {}}

    assert bool(other_run.other_data(described(ROWS), described(rows), Path("checkpoint-1"))) == stops


@pytest.mark.versioned
def test_which_bases_and_configs_are_others(tmp_path):
    def described(net):
        return settings.describe(tiny.ours(tmp_path, model=net, peft_config=tiny.lora()), "plain", None)

    def is_other_base(was, now):
        return bool(other_run.other_base(was, now, tmp_path / "checkpoint-1", tmp_path))

    loads = [described(tiny.model().to(dtype)) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    assert not any(is_other_base(was, now) for was in loads for now in loads)
    another = described(tiny.model(1).bfloat16())
    assert all(is_other_base(was, another) for was in loads)
    for field, value, stops in (
        ("rope_theta", 5e5, True),
        ("rms_norm_eps", 0.1, True),
        ("attention_dropout", 0.1, False),
    ):
        reason = other_run.other_arithmetic(loads[0], described(tiny.model(**{field: value})), tmp_path)
        assert (field in (reason or "")) == stops


def test_a_respelled_config_is_the_same():
    was = {"others": {"C.rope_theta": 1e4, "C.rope_scaling": None}, "versions": {"transformers": "4"}}
    for theta in (1e4, 5e5):
        now = {"others": {"C.rope_parameters": {"rope_type": "default", "rope_theta": theta}}, "versions": {}}
        assert bool(other_run.other_arithmetic(was, now, Path("checkpoint-1"))) == (theta != 1e4)


def test_a_copy_of_the_checkpoint_is_no_other_base(tmp_path):
    tiny.ours(tmp_path / "run", model=tiny.published(tmp_path / "base"), max_steps=1, save_steps=1).train()
    net = type(tiny.model()).from_pretrained(shutil.copytree(tmp_path / "run/checkpoint-1", tmp_path / "copy"))
    assert tiny.ours(tmp_path / "run", model=net, max_steps=2).train(resume_from_checkpoint=True).global_step == 2


def test_a_finished_run_is_not_passed_off_as_one_with_another_rate_or_fewer_rows(tmp_path):
    options = {"max_steps": 2, "save_steps": 2}
    tiny.ours(tmp_path, **options).train()
    for change in ({"learning_rate": 1e-3}, {"train_dataset": tiny.rows(16), "ignore_data_skip": True}):
        with pytest.raises(CheckpointError, match="already ended.*another output_dir"):
            tiny.ours(tmp_path, **options, **change).train(resume_from_checkpoint=True)
    assert tiny.ours(tmp_path, **options).train(resume_from_checkpoint=True).global_step == 2


def test_an_adapter_of_another_shape_is_refused_by_its_setting(tmp_path):
    shape = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
    tiny.ours(tmp_path, max_steps=1, save_steps=1, peft_config=tiny.lora(**shape)).train()
    others = {
        "r was 4 and is now 8": {"peft_config": tiny.lora(**{**shape, "r": 8})},
        "target_modules was": {"peft_config": tiny.lora(**{**shape, "target_modules": ["q_proj"]})},
        "holds an adapter, and this run trains the whole model": {},
    }
    for message, other in others.items():
        with pytest.raises(CheckpointError, match=f"{message}.*another output_dir"):
            tiny.ours(tmp_path, max_steps=2, **other).train(resume_from_checkpoint=True)
