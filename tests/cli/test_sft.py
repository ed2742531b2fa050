import json
import os
import shlex
from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict

from robust_trainer import ConfigError, DataError, PreflightError, RobustSFTConfig
from robust_trainer.cli import main, settings, sft
from robust_trainer.cli.check import check
from robust_trainer.cli.sources import DataOptions
from robust_trainer.cli.split import rows_to_hold_out
from robust_trainer.compat.model_options import ModelOptions
from tests import faults, tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
YAML = """\
model_name_or_path: base
dataset_name: rows.jsonl
output_dir: out
use_cpu: true
max_steps: 4
learning_rate: 1e-2
per_device_train_batch_size: 2
gradient_checkpointing: false
disable_tqdm: true
report_to: none
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    tiny.model().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    Path("rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in tiny.texts(20)))


def argv(flags="", yaml=""):
    Path("run.yaml").write_text(YAML + yaml)
    return ["--config", "run.yaml", *shlex.split(flags)]


def build(flags="", yaml=""):
    return sft.build_trainer(argv(flags, yaml))


def tokens(dataset):
    return [row["input_ids"] for row in dataset]


class Steps(transformers.TrainerCallback):
    def __init__(self, fail_at=None):
        self.taken, self.fail_at = [], fail_at

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.fail_at:
            raise RuntimeError("injected")
        self.taken.append(state.global_step + 1)


def steps_taken(flags, fail_at=None):
    trainer, steps = build(flags), Steps(fail_at)
    trainer.add_callback(steps)
    sft.run(trainer)
    return steps.taken


def test_it_trains_an_adapter_that_peft_loads(capsys):
    assert sft.train(argv("--use_peft --lora_r 2 --lora_target_modules all-linear --eval_fraction 0.2")) == 0
    printed = capsys.readouterr().out
    assert "Saved the model in out" in printed and "eval_loss" in printed
    adapter = peft.PeftModel.from_pretrained(tiny.model(), "out")
    assert all(weight.any() for name, weight in adapter.named_parameters() if "lora_B" in name)


def test_the_same_command_resumes():
    with pytest.raises(RuntimeError, match="injected"):
        steps_taken("--save_steps 2", fail_at=2)
    assert steps_taken("--save_steps 2") == [3, 4]
    assert steps_taken("--output_dir other --resume_from_checkpoint out/checkpoint-2") == [3, 4]
    assert steps_taken("--save_steps 2 --overwrite_output_dir") == [1, 2, 3, 4]


def test_every_launch_starts_from_the_same_adapter_and_split():
    one, other = (build("--use_peft --eval_fraction 0.25") for _ in range(2))
    assert tiny.same_weights(one, other)
    assert tokens(one.eval_dataset) == tokens(other.eval_dataset) and len(one.eval_dataset) == 5
    assert not any(row in tokens(one.train_dataset) for row in tokens(one.eval_dataset))


def test_equal_rows_are_held_out_together_unless_an_older_run_goes_on():
    def shared(flags=""):
        trainer = build(f"--eval_fraction 0.25 {flags}")
        return [row for row in tokens(trainer.eval_dataset) if row in tokens(trainer.train_dataset)]

    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text() * 2)
    assert not shared()
    by_rows = shared("--accept_findings eval_overlap")
    Path("out/checkpoint-2").mkdir(parents=True)
    Path("out/checkpoint-2/robust_manifest.json").write_text('{"time": 1}')
    assert shared() == by_rows != []


def test_the_answers_of_one_conversation_are_held_out_together():
    turns = [[{"role": role, "content": f"{talk}"} for role in ("user", "assistant") * 3] for talk in range(8)]
    rows = Dataset.from_list([{"prompt": one[:at], "completion": [one[at]]} for one in turns for at in (1, 3, 5)])
    is_held = rows_to_hold_out(rows, 0.25, 0, None, True).reshape(8, 3)
    assert (is_held.all(axis=1).sum(), is_held.sum()) == (2, 6)
    plain = tiny.rows(20)
    assert (rows_to_hold_out(plain, 0.25, 0, None, True) == rows_to_hold_out(plain, 0.25, 0, None, False)).all()


def test_lora_options_need_use_peft_to_be_given():
    with pytest.raises(ConfigError, match="use_peft"):
        build("--lora_r 2")
    assert not isinstance(build("--lora_r 2", "use_peft: false\n").model, peft.PeftModel)


def test_flags_override_the_file_in_either_spelling(monkeypatch):
    monkeypatch.setenv("TEAM", "")
    yaml = "max_seq_length: 9\ntorch_dtype: float16\neval_strategy: no\nenv:\n  TEAM: 7\nrun_metadata: {a: 1}\n"
    trainer = build("""--max-length=5 --dtype bfloat16 --max_steps -1 --lr_scheduler_kwargs '{"b": 2}'""", yaml)
    args = trainer.args
    assert (args.max_length, args.max_steps, args.learning_rate, args.lr_scheduler_kwargs) == (5, -1, 0.01, {"b": 2})
    assert (trainer.model.dtype, os.environ["TEAM"], args.run_metadata) == (torch.bfloat16, "7", {"a": 1})
    assert build("--max_length none").args.max_length is None


def test_an_eval_file_turns_evaluation_on():
    assert build("--eval_file rows.jsonl").args.eval_strategy == "epoch"
    assert build("--eval_file rows.jsonl --load_best_model_at_end --save_steps 2").args.eval_steps == 2


def test_folders_and_their_splits():
    DatasetDict(train=tiny.rows(6), held=tiny.rows(2)).save_to_disk("saved")
    Path("plain").mkdir()
    tiny.rows(6).to_json("plain/train.jsonl")
    tiny.rows(2).to_json("plain/test.jsonl")
    for flags in ("saved --dataset_test_split held", "plain"):
        trainer = build(f"--eval_strategy epoch --dataset_name {flags}")
        assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (6, 2)
        with pytest.raises(DataError, match="'valid'"):
            build(f"--dataset_name {flags} --dataset_train_split valid")
    assert len(tokens(build("--dataset_name plain --dataset_streaming").train_dataset)) == 6


def test_a_saved_dataset_can_be_sliced():
    DatasetDict(train=tiny.rows(6), held=tiny.rows(2)).save_to_disk("saved")
    options = DataOptions(dataset_name="saved", dataset_train_split="train[:50%]+held[-1:]")
    rows, _ = options.load("out", 0, evaluates=False)
    assert list(rows["text"]) == [*tiny.texts(6)[:3], tiny.texts(2)[-1]]
    with pytest.raises(DataError, match="has no rows"):
        DataOptions(dataset_name="saved", dataset_train_split="train[100:]").load("out", 0, evaluates=False)


def test_a_folder_is_checked_unless_it_holds_more_than_the_shapes():
    def columns(row, **options):
        Path("plain").mkdir(exist_ok=True)
        for split in ("train", "test"):
            Path(f"plain/{split}.jsonl").write_text(json.dumps(row))
        train, held_out = DataOptions(dataset_name="plain").load("out", 0, True, **options)
        assert train.column_names == held_out.column_names
        return train.column_names

    assert columns({"instruction": "a", "output": "b", "id": 1}) == ["prompt", "completion"]
    assert columns({"text": "a", "input_ids": [1]}) == ["text", "input_ids"]
    assert columns({"text": "a", "body": "b"}, text_field="body") == ["text", "body"]
    with pytest.raises(DataError, match="train.jsonl: 'text' is empty"):
        columns({"text": ""})


@pytest.mark.parametrize("word", ["1.10", "off", "true", "0123", "1e3", "0x1F", "1_000", "2024-01-01", "12:30"])
def test_yaml_text_stays_text(monkeypatch, word):
    monkeypatch.setenv("ON", "")
    yaml = f"""
        run_name: {word}
        lora_target_modules: [{word}]
        datasets: [{{path: {word}, split: {word}, data_files: {{train: [{word}]}}}}]
        env: {{ON: {word}}}
        run_metadata: {{version: {word}}}
        lr_scheduler_kwargs: {{min_lr: 0.10, nested: {{warm: off, steps: 1_000}}}}
        save_strategy: off
        packing: on
        seed: 010
    """
    Path("run.yaml").write_text(yaml)
    from_file = settings.read_file(["--config", "run.yaml"])
    given = settings.gather([], from_file, (ModelOptions, DataOptions, RobustSFTConfig), [])
    assert os.environ["ON"] == word
    assert given == {
        "run_name": word,
        "lora_target_modules": [word],
        "datasets": [{"path": word, "split": word, "data_files": {"train": [word]}}],
        "run_metadata": {"version": True if word == "true" else word},
        "lr_scheduler_kwargs": {"min_lr": 0.1, "nested": {"warm": False, "steps": 1000}},
        "save_strategy": "no",
        "packing": True,
        "seed": 10,
    }
    assert type(given["run_name"]) is type(given["lora_target_modules"][0]) is str


def test_a_datasets_block_is_joined():
    block = "datasets:\n- path: rows.jsonl\n  fraction: 2\n- {path: json, data_files: rows.jsonl, fraction: 1}\n"
    trainer = build(yaml=block + "test_split_size: 0.1\n")
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (27, 3)


def test_data_without_text_names_its_columns():
    Dataset.from_dict({"body": ["a b"]}).save_to_disk("saved")
    with pytest.raises(DataError, match="'body'.*dataset_text_field"):
        build("--dataset_name saved")


@pytest.mark.parametrize(
    ("flags", "yaml", "message"),
    [
        ("--learning_rte 1", "", "Did you mean 'learning_rate'"),
        ("", "learning_rte: 1\n", "Did you mean 'learning_rate'"),
        ("", "seed: [1\n", "run.yaml, line 12"),
        ("", "max_steps: 5\n", "line 11.*set twice"),
        ("", "seed: 1.5\n", "whole number"),
        ("", "datasets:\n- pth: x\n", "Did you mean 'path'"),
        ("--config absent.yaml", "", "absent.yaml can't be read"),
        ("--max_steps", "", "needs a value"),
        ("--packing maybe", "", "true or false"),
        ("--save_strategy often", "", "often"),
        ("--num_processes 2", "", "accelerate launch"),
        ("--eval_strategy steps", "", "eval_file or eval_fraction"),
        ("--eval_fraction 2", "", "between 0 and 1"),
        ("--dataset_name absent.jsonl", "", "no such file"),
        ("--dataset_name absent/rows", "", "absent/rows can't be loaded"),
        ("--model_name_or_path absent", "", "model absent can't be loaded"),
        ("--resume_from_checkpoint absent", "", "no folder"),
        ("--use_peft --lora_target_modules absent", "", "absent"),
    ],
)
def test_bad_input_gets_one_line(flags, yaml, message):
    with pytest.raises((ConfigError, DataError), match=message) as caught:
        build(flags, yaml)
    assert "\n" not in str(caught.value)


def test_check_judges_the_run_and_trains_nothing():
    assert check(argv("--push_to_hub")) == 0
    assert not list(Path("out").glob("**/*.safetensors"))
    with pytest.raises(PreflightError, match="accuracy"):
        check(argv("--eval_fraction 0.2 --load_best_model_at_end --metric_for_best_model accuracy"))


def test_the_example_builds():
    Path("examples").symlink_to(EXAMPLES)
    trainer = sft.build_trainer(["--config", "examples/sft.yaml", "--model_name_or_path", "base"])
    assert (len(trainer.train_dataset), len(trainer.eval_dataset), trainer.args.eval_strategy) == (119, 21, "steps")
    assert set(trainer.eval_dataset["source"]) == {"chat_train", "alpaca_train"}


def test_help_lists_the_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        sft.train(["--help"])
    assert {"--eval_fraction", "--max_seq_length", "--max_bad_steps"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("flags", ["--dataset_name chats/train.jsonl", "--dataset_name chats --dataset_streaming"])
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No system turn') }}", "No system turn"),
        ("{{ messages[0].content + 1 }}", "TypeError"),
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ messages[0].content }} <eos>", "drops every answer"),
    ],
)
def test_check_names_a_bad_chat_template(capsys, flags, template, cause):
    if "streaming" in flags and tiny.TRANSFORMERS < (4, 50):
        pytest.skip("this trl finds no conversations in a stream")
    tiny.tokenizer(chat_template=template).save_pretrained("base")
    turns = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c d"}]
    Path("chats").mkdir()
    Path("chats/train.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 8)
    assert main(["check", *argv(flags)]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert "chat template" in line and cause in line


@pytest.mark.versioned
@pytest.mark.parametrize("as_flag", [True, False], ids=["flag", "yaml"])
@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("adam_beta1", "0.0", 0.0),
        ("adam_beta1", "0", 0.0),
        ("lora_dropout", "0", 0.0),
        ("num_train_epochs", "2", 2.0),
        ("hang_timeout", "1e3", 1000.0),
        ("max_steps", "1e3", 1000),
        ("seed", "9007199254740993", 9007199254740993),
        ("lora_alpha", "16", 16),
        ("lora_alpha", "0.5", 0.5),
        *((name, "2.0", 2) for name in ("logging_steps", "save_steps", "eval_steps", "warmup_steps")),
        *((name, "0.5", 0.5) for name in ("logging_steps", "save_steps", "eval_steps", "warmup_steps")),
    ],
)
def test_a_number_gets_the_type_of_its_option(as_flag, name, written, expected):
    Path("run.yaml").write_text(f"{name}: {written}")
    words = [f"--{name}", written] if as_flag else ["--config", "run.yaml"]
    value = settings.gather(words, settings.read_file(words), (ModelOptions, RobustSFTConfig), [])[name]
    assert (value, type(value)) == (expected, type(expected))


def test_a_number_with_an_exponent_is_a_number_in_a_mapping_too():
    words = argv(yaml="lr_scheduler_kwargs: {min_lr: 1e-6, large: 2.5e3, quoted: '1e-6', commit: 12e4567}\n")
    given = settings.gather(words, settings.read_file(words), (ModelOptions, DataOptions, RobustSFTConfig), [])
    assert given["lr_scheduler_kwargs"] == {"min_lr": 1e-6, "large": 2500.0, "quoted": "1e-6", "commit": "12e4567"}


@pytest.mark.versioned
def test_a_run_that_recorded_whole_numbers_resumes_without_a_changed_setting():
    """The first release read every whole number as an int."""
    numbers = {"weight_decay": 0, "max_grad_norm": 1, "num_train_epochs": 2, "warmup_ratio": 0, "chars_per_token": 3}
    flags = "--adam_beta1 0.0 --save_steps 2 " + " ".join(f"--{name} {value}" for name, value in numbers.items())
    first = sft.build_trainer(argv(flags), **numbers)
    first.add_callback(Steps(fail_at=2))
    with pytest.raises(RuntimeError, match="injected"):
        sft.run(first)
    assert steps_taken(flags) == [3, 4]
    assert not faults.events(Path("out"), "setting_changed")
