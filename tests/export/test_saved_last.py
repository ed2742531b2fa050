"""The export is the model that the user last saved, on the base that it was trained on."""

import json
import os
import shutil

import peft
import pytest
import torch
import transformers

from robust_trainer import CheckpointError, ConfigError
from robust_trainer.export.choose import choose
from tests import faults, tiny
from tests.checkpoints.test_resume import damage
from tests.export.runs import assert_nothing_written, assert_same, base, export, load, small_model, train


def halve(model):
    for weight in model.parameters():
        weight.data *= 0.5 if weight.requires_grad else 1


def copy_without_times(run, to, newest):
    """A download, a day later, in which the files that match ``newest`` arrive last."""
    shutil.copytree(run, to)
    later = (to / "_robust/status.json").stat().st_mtime + 86_400
    for path in to.rglob("*"):
        os.utime(path, (later, later + path.match(newest)))
    return to


@pytest.mark.parametrize("place", ["run", "run/models/final", "elsewhere"])
def test_changes_before_save_model_are_exported(tmp_path, place, caplog, capsys):
    trainer = train(tmp_path)
    trainer.save_model(tmp_path / "run/first")
    halve(trainer.model)
    trainer.processing_class.chat_template = "{{ messages[0].content }}"
    trainer.save_model(tmp_path / place)
    caplog.clear()
    assert export(tmp_path) == 0 and f"{tmp_path / place}, the model that was saved last" in capsys.readouterr().out
    assert not [record for record in caplog.records if record.name == "robust_trainer" and record.levelname != "INFO"]
    assert_same(load(tmp_path / "out"), trainer.model)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "{{ messages[0].content }}"
    copy = copy_without_times(tmp_path / "run", tmp_path / "copy", newest="checkpoint-2/*")
    assert choose(copy).folder == tmp_path / place.replace("run", "copy")
    (tmp_path / place / "model.safetensors").unlink()
    assert choose(tmp_path / "run").folder == tmp_path / "run/first" and "is no longer there" in caplog.text


def test_a_model_that_was_saved_before_later_checkpoints_is_not(tmp_path, caplog):
    train(tmp_path).save_model()
    run = tmp_path / "run"
    tiny.ours(run, model=small_model(), max_steps=4, save_steps=2).train(resume_from_checkpoint=True)
    assert choose(run).folder == run / "checkpoint-4"
    copy = copy_without_times(run, tmp_path / "copy", newest="copy/model.safetensors")
    assert choose(copy).folder == copy / "checkpoint-4"
    (copy / "_robust/saves.json").unlink()
    assert choose(copy).folder == copy / "checkpoint-4" and "doesn't show when they were saved" in caplog.text
    damage(run / "checkpoint-4/model.safetensors", "flipped")
    with pytest.raises(CheckpointError, match="checkpoint-4, the run's last checkpoint, can't be exported"):
        choose(run)


def test_the_best_that_was_loaded_at_the_end(tmp_path):
    evaluation = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    ranking = {"metric_for_best_model": "loss", "greater_is_better": True, "accept_findings": ["best_is_worst"]}
    trainer = train(tmp_path, load_best_model_at_end=True, **ranking, **evaluation)
    run = tmp_path / "run"
    shutil.copyfile(run / "checkpoint-2/model.safetensors", run / "model.safetensors")  # As a push to the hub does.
    assert choose(run).folder == run / "checkpoint-1"
    trainer.save_model()
    assert choose(run).folder == run and export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), load(run / "checkpoint-1"))


def test_the_best_of_the_run_that_this_one_branched_from(tmp_path):
    evaluation = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    ranking = {"metric_for_best_model": "loss", "greater_is_better": True, "accept_findings": ["best_is_worst"]}
    train(tmp_path, max_steps=3, **ranking, **evaluation)
    for folder in (tmp_path / "other", tmp_path / "run"):
        branch = tiny.ours(folder, model=small_model(), max_steps=3, **ranking, **evaluation)
        branch.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
        assert choose(folder).folder == tmp_path / "run/checkpoint-1"


def test_a_subfolder_that_save_pretrained_wrote_is_named(tmp_path, caplog):
    trainer = train(tmp_path, model=base(tmp_path), peft_config=tiny.lora())
    trainer.model.save_pretrained(tmp_path / "run/same")
    halve(trainer.model)
    trainer.model.save_pretrained(tmp_path / "run/halved")
    assert choose(tmp_path / "run").folder.name == "checkpoint-2"
    assert "halved holds later weights" in caplog.text and "same holds" not in caplog.text


def test_a_finished_run_that_saved_nothing_is_not_stood_in_for(tmp_path):
    train(tmp_path).save_model()
    train(tmp_path, save_strategy="no")
    with pytest.raises(ConfigError, match="an earlier run's"):
        choose(tmp_path / "run")


@pytest.mark.versioned
def test_stocks_second_run_in_a_folder(tmp_path):
    run = tmp_path / "run"
    tiny.trained(tiny.stock(run, max_steps=4, save_steps=2)).save_model()
    assert choose(run).folder == run
    (run / "model.safetensors").rename(tmp_path / "kept")
    os.utime(run / "checkpoint-2/trainer_state.json")  # A copy may bring the earlier checkpoint last.
    assert choose(run).folder == run / "checkpoint-4"
    (tmp_path / "kept").rename(run / "model.safetensors")
    second = tiny.trained(tiny.stock(run, model=small_model(seed=1), max_steps=2, save_steps=2))
    assert choose(run).folder == run / "checkpoint-2"
    second.save_model(run / "final")
    assert choose(run).folder == run / "final"


def test_stocks_run_after_ours(tmp_path):
    train(tmp_path, max_steps=4)
    tiny.stock(tmp_path / "run", max_steps=3, save_steps=3).train()
    assert choose(tmp_path / "run").folder == tmp_path / "run/checkpoint-3"


def test_a_mirror_that_a_longer_run_used_before(tmp_path):
    mirror = {"checkpoint_mirror": (tmp_path / "mirror").as_uri()}
    train(tmp_path / "first", max_steps=4, **mirror)
    second = train(tmp_path / "second", model=small_model(seed=1), **mirror)
    assert choose(tmp_path / "mirror").folder.name == "checkpoint-2.2" and export(tmp_path, run="mirror") == 0
    assert_same(load(tmp_path / "out"), second.model)


def test_an_unfinished_run_falls_back_on_an_older_checkpoint(tmp_path, caplog):
    train(tmp_path, max_steps=4, save_steps=1, callbacks=[faults.At("on_step_end", 2, faults.pause)])
    damage(tmp_path / "run/checkpoint-2/model.safetensors", "flipped")
    assert choose(tmp_path / "run").folder.name == "checkpoint-1" and "checkpoint-2 is passed over" in caplog.text


def second_adapter(model):
    merged = peft.get_peft_model(model, tiny.lora(init_lora_weights=False)).merge_and_unload()
    vars(merged).pop("peft_config", None)
    return peft.get_peft_model(merged, tiny.lora())


@pytest.mark.versioned
def test_a_saved_adapter_brings_all_that_the_script_did_to_its_base(tmp_path):
    base(tmp_path)
    model = second_adapter(load(tmp_path / "base", rms_norm_eps=0.01))
    model.get_base_model().model.norm.requires_grad_()
    trainer = train(tmp_path, model=model, save_strategy="no")
    model.generation_config.repetition_penalty = 1.5
    trainer.save_model(tmp_path / "final")
    assert export(tmp_path, run="final") == 0
    assert_same(load(tmp_path / "out"), model)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["repetition_penalty"] == 1.5


def test_pefts_own_save_is_completed_from_the_checkpoint(tmp_path):
    base(tmp_path)
    trainer = train(tmp_path, model=second_adapter(load(tmp_path / "base", rms_norm_eps=0.01)))
    trainer.save_model()
    halve(trainer.model)
    trainer.model.save_pretrained(tmp_path / "run")
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), trainer.model)


def test_a_merged_adapter_that_no_save_holds_is_not_lost_in_silence(tmp_path, capsys):
    model = base(tmp_path)
    torch.save(model.state_dict(), tmp_path / "base/pytorch_model.bin")  # A save compares with safetensors alone.
    (tmp_path / "base/model.safetensors").unlink()
    train(tmp_path, model=second_adapter(load(tmp_path / "base")), save_strategy="no").save_model()
    assert export(tmp_path) == 1 and "other weights than the adapter was trained on" in capsys.readouterr().err
    assert_nothing_written(tmp_path)


def test_a_whole_model_that_was_saved_over_its_adapter(tmp_path):
    trainer = train(tmp_path, model=base(tmp_path), peft_config=tiny.lora())
    trainer.save_model()
    trainer.model = trainer.model.merge_and_unload()
    trainer.model.lm_head.weight.data *= 2
    trainer.save_model()
    copy_without_times(tmp_path / "run", tmp_path / "copy", newest="adapter_model.safetensors")
    assert export(tmp_path, run="copy") == 0
    assert_same(load(tmp_path / "out"), trainer.model)


@pytest.mark.versioned
def test_an_adapter_that_was_saved_into_the_folder_of_its_base(tmp_path):
    train(tmp_path).save_model()
    second = train(tmp_path, model=load(tmp_path / "run"), peft_config=tiny.lora())
    second.save_model()
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), second.model)


def test_an_adapter_that_was_unloaded_does_not_replace_the_saved_one(tmp_path):
    trainer = train(tmp_path, model=base(tmp_path), peft_config=tiny.lora())
    trainer.save_model()
    merged = trainer.model.merge_and_unload()
    with pytest.raises(CheckpointError, match="set trainer.model to what merge_and_unload"):
        trainer.save_model()
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), merged)


def test_a_checkpoint_that_is_the_adapters_base_stays_where_it_is(tmp_path):
    def second_stage(**options):
        return train(tmp_path, model=load(tmp_path / "run/checkpoint-2"), peft_config=tiny.lora(), **options)

    train(tmp_path)
    with pytest.raises(ConfigError, match="checkpoint-2 is the base of this run's adapter.*another output_dir"):
        second_stage(max_steps=4)
    options = {"max_steps": 3, "save_steps": 3, "save_total_limit": 1}
    with pytest.raises(faults.Boom):
        second_stage(callbacks=[faults.At("on_step_begin", 2, faults.boom)], **options)
    assert "is the base" in faults.events(tmp_path / "run", "save_failed")[0]["message"]
    second_stage(**options, save_strategy="epoch")
    last = second_stage(**options)  # By now the base is of a run that rotation would clear away.
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), last.model)
