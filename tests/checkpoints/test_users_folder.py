"""The folder is the user's, and a resume says what they changed."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import transformers

from robust_trainer import CheckpointError
from robust_trainer.checkpoints import verify
from robust_trainer.export.choose import choose
from tests import faults, tiny
from tests.checkpoints.test_exact_resume import NoisyCollator


def pause_at_3(folder, **options):
    return tiny.trained(
        tiny.ours(folder, save_steps=3, callbacks=[faults.At("on_step_end", 3, faults.pause)], **options)
    )


def changes(folder):
    return [event["setting"] for event in faults.events(folder, "setting_changed")]


@pytest.mark.parametrize(
    ("name", "options"),
    [("generation_config.json", dict), ("tokenizer_config.json", dict)]
    + [(name, lambda: {"peft_config": tiny.lora()}) for name in ("README.md", "adapter_config.json")],
)
def test_an_edited_description_is_no_obstacle(tmp_path, name, options):
    pause_at_3(tmp_path, **options())
    path = tmp_path / "checkpoint-3" / name
    is_json = name.endswith(".json")
    path.write_text(
        json.dumps({**json.loads(path.read_text()), "base_model_name_or_path": "x"}) if is_json else "Mine."
    )
    resumed = tiny.trained(tiny.ours(tmp_path, save_steps=3, **options()), resume_from_checkpoint=str(path.parent))
    assert tiny.same_weights(resumed, tiny.trained(tiny.stock(tmp_path / "stock", **options())))
    assert not changes(tmp_path)


def writing(name, text):
    def write(args, state, **_):
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

    return write


def test_files_that_are_put_there_before_the_save_join_the_checkpoint(tmp_path):
    early = faults.At("on_step_end", [3, 6], writing("scores.json", "[1]"))
    tiny.ours(tmp_path, save_steps=3, save_total_limit=1, callbacks=[early]).train()
    assert list(tmp_path.rglob("scores.json")) == [tmp_path / "checkpoint-6/scores.json"]
    assert not faults.events(tmp_path, "moved_aside")


@pytest.mark.parametrize(("text", "resumes"), [('"done"', True), ('"pend', False)])
def test_the_users_own_json_may_be_edited_but_not_torn(tmp_path, text, resumes):
    trainer = tiny.ours(
        tmp_path, save_steps=6, callbacks=[faults.At("on_save", 6, writing("upload.json", '"pending"'))]
    )
    trainer.train()
    (tmp_path / "checkpoint-6/upload.json").write_text(text)
    with contextlib.nullcontext() if resumes else pytest.raises(CheckpointError, match="upload.json"):
        tiny.ours(tmp_path, save_steps=6, max_steps=7).train(resume_from_checkpoint=True)
    assert len(faults.events(tmp_path, "resumed")) == resumes


def test_a_trial_run_that_saves_nothing_leaves_the_checkpoints_to_their_run(tmp_path):
    pause_at_3(tmp_path)
    tiny.ours(tmp_path, max_steps=1).train()
    tiny.ours(tmp_path, save_steps=3).train(resume_from_checkpoint=True)
    assert faults.events(tmp_path, "resumed")[-1]["checkpoint"] == "checkpoint-3"


@pytest.mark.versioned
def test_a_callbacks_copy_of_the_adapter_does_not_take_its_place(tmp_path):
    def copy(model, **_):
        model.save_pretrained(str(tmp_path / "checkpoint-3/adapter_model"))

    callbacks = [faults.At("on_save", 3, copy), faults.At("on_step_end", 3, faults.pause)]
    tiny.ours(tmp_path, save_steps=3, callbacks=callbacks, **adapter()).train()
    resumed = tiny.trained(tiny.ours(tmp_path, save_steps=3, **adapter()), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, tiny.trained(tiny.stock(tmp_path / "stock", **adapter())))


def test_saving_a_model_spares_every_file_but_the_model_that_it_replaces(tmp_path):
    mine = ["model.safetensors.bak", "model-old-of-mine.safetensors", "pytorch_model.bin", "pytorch_model.bin.1"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    tiny.ours(tmp_path).save_model()
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 4


@pytest.mark.parametrize(("steps", "kept"), [([2, 2, 2, 2], [3, 4]), ([6, 4, 6, 2], [3, 4]), ([8, 2, 2, 2], [1, 3, 4])])
def test_reruns_keep_the_limit_the_last_run_and_the_one_that_got_furthest(tmp_path, steps, kept):
    for count in steps:
        tiny.ours(tmp_path, max_steps=count, save_steps=2, save_total_limit=1).train()
    runs = [json.loads(path.read_text())["run"]["generation"] for path in tmp_path.rglob("robust_manifest.json")]
    assert sorted(runs) == kept


def test_a_requeued_script_keeps_the_checkpoint_that_it_names(tmp_path):
    tiny.ours(tmp_path, save_steps=2).train()
    for _ in range(3):
        tiny.ours(tmp_path, save_steps=2, save_total_limit=1).train(str(tmp_path / "checkpoint-2"))
    assert faults.checkpoints(tmp_path) == [2, 6]


def test_a_refused_checkpoint_is_not_followed(tmp_path):
    pause_at_3(tmp_path / "run")
    tiny.ours(tmp_path / "other", save_steps=4, save_only_model=True).train()
    with pytest.raises(CheckpointError):
        tiny.ours(tmp_path / "run", save_steps=3).train(str(tmp_path / "other/checkpoint-4"))
    tiny.ours(tmp_path / "run", save_steps=3).train(resume_from_checkpoint=True)
    assert faults.events(tmp_path / "run", "resumed")[-1]["checkpoint"] == "checkpoint-3"


def test_a_setting_that_did_not_apply_is_reported_at_every_resume(tmp_path):
    pause_at_3(tmp_path)
    for steps in (4, 6):
        pause = faults.At("on_step_end", steps, faults.pause)
        options = {"learning_rate": 5e-3, "accept_findings": ["rate_changed"]}
        tiny.ours(tmp_path, save_steps=3, callbacks=[pause], **options).train(resume_from_checkpoint=True)
    assert changes(tmp_path) == ["learning_rate"] * 2


def test_a_fresh_run_deletes_no_checkpoint_of_stocks(tmp_path):
    tiny.stock(tmp_path, save_steps=5).train()
    stocks = faults.checkpoints(tmp_path)
    for _ in range(3):
        tiny.ours(tmp_path, max_steps=2, save_steps=2, save_total_limit=1).train()
    assert faults.checkpoints(tmp_path) == [2, *stocks]


def adapter(**options):
    return {"peft_config": tiny.lora(**options)}


def named(seed, name):
    model = tiny.model(seed)
    model.config.name_or_path = name
    return model


@pytest.mark.parametrize(
    ("before", "after", "setting"),
    [
        (lambda: {"model": named(0, "a")}, lambda: {"model": named(1, "b")}, "The base model"),
        (lambda: {"model": named(0, "a")}, lambda: {"model": named(0, "moved")}, None),
        (adapter, lambda: {**adapter(), "model": tiny.model(1)}, "The base model"),
        (adapter, lambda: adapter(lora_alpha=64), "LoraConfig.lora_alpha"),
        (dict, lambda: {"model": tiny.model(attention_dropout=0.1)}, "LlamaConfig.attention_dropout"),
        (dict, lambda: {"optim_args": "x=1"}, "optim_args"),
        (dict, lambda: {"data_collator": NoisyCollator()}, "The collator"),
        (dict, lambda: {"run_name": "again", "save_total_limit": 3, "log_level": "error", "hang_timeout": 600}, None),
    ],
)
def test_any_change_that_is_not_harmless_is_named(tmp_path, before, after, setting):
    pause_at_3(tmp_path, **before())
    stop = {"The base model": "base_changed", "LoraConfig.lora_alpha": "model_changed"}.get(setting)
    if stop:
        with pytest.raises(CheckpointError, match=stop):
            tiny.ours(tmp_path, save_steps=3, **after()).train(resume_from_checkpoint=True)
        assert faults.checkpoints(tmp_path) == [3]
    accepted = {"accept_findings": [stop]} if stop else {}
    tiny.ours(tmp_path, save_steps=3, **after(), **accepted).train(resume_from_checkpoint=True)
    assert changes(tmp_path) == [setting] * bool(setting)


def test_the_same_trainer_or_the_checkpoints_own_model_is_no_change(tmp_path):
    # Both are loaded, since from_pretrained may turn Hub kernels on, and that would be a change.
    trainer = pause_at_3(tmp_path, model=tiny.published(tmp_path / "base"))
    trainer.train(resume_from_checkpoint=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    tiny.ours(tmp_path, save_steps=3, model=model).train(resume_from_checkpoint=True)
    assert not changes(tmp_path)


def test_a_checkpoint_does_not_grow_by_a_random_state_an_epoch(tmp_path):
    options = {"train_dataset": tiny.rows(4), "max_steps": 60, "save_steps": 10}
    whole = tiny.trained(tiny.ours(tmp_path, data_collator=NoisyCollator(), **options))
    sizes = [(tmp_path / f"checkpoint-{step}/robust_resume_0.pt").stat().st_size for step in (10, 60)]
    assert sizes[1] - sizes[0] < 25 * 500
    resumed = tiny.ours(tmp_path / "again", data_collator=NoisyCollator(), **options)
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-50")), whole)
    assert resumed.data_collator.calls == whole.data_collator.calls


EXACT = {
    "float32 state for bf16 weights": lambda: {"model": tiny.model().to(torch.bfloat16), "optim": "adafactor"},
    "persistent workers beside evaluation": lambda: {
        "model": tiny.model(attention_dropout=0.2),
        **{"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        **{"eval_dataset": tiny.rows(2), "eval_strategy": "steps", "eval_steps": 2},
    },
}


@pytest.mark.parametrize("setup", EXACT)
def test_a_resume_is_exact(tmp_path, setup):
    whole = tiny.trained(tiny.ours(tmp_path / "whole", save_steps=3, **EXACT[setup]()))
    resumed = tiny.ours(tmp_path / "again", **EXACT[setup]())
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3")), whole)


def test_a_file_is_judged_by_its_whole_name(tmp_path):
    names = ("my notes.json", "my notes.md", "README.md of the weights.dat")
    callbacks = [faults.At("on_save", 6, writing(name, "1")) for name in names]
    tiny.ours(tmp_path, save_steps=6, callbacks=callbacks).train()
    checkpoint = tmp_path / "checkpoint-6"
    (checkpoint / "my notes.md").write_text("22")
    assert choose(tmp_path)[0] == checkpoint
    assert verify.survey(tmp_path)[0]["problems"] == ["my notes.md has 2 bytes instead of 1"]
    (checkpoint / "my notes.json").write_text("22")
    assert choose(checkpoint)[0] == checkpoint
    tiny.ours(tmp_path, save_steps=6, max_steps=7).train(resume_from_checkpoint=True)
    assert faults.events(tmp_path, "resumed")[-1]["checkpoint"] == "checkpoint-6"
    (checkpoint / names[2]).write_text("22")
    with pytest.raises(CheckpointError, match="README.md of the weights.dat has 2 bytes"):
        choose(checkpoint)
