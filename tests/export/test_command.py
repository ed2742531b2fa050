"""Which checkpoint is exported, what is said, and what is left when it goes wrong."""

import errno
import os
import resource
import shutil
import signal

import pytest
import torch
from datasets import Dataset

from robust_trainer.cli import main
from tests import faults, tiny
from tests.checkpoints.test_resume import damage
from tests.export import runs
from tests.export.runs import assert_nothing_written, assert_same, export, load, saved, small_model, train


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Its best checkpoint is the first, as the highest loss is made to count as the best."""
    folder = tmp_path_factory.mktemp("whole")
    evaluation = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 1}
    ranking = {"metric_for_best_model": "loss", "greater_is_better": True, "accept_findings": ["best_is_worst"]}
    train(folder, max_steps=3, save_steps=1, **ranking, **evaluation)
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.versioned
def test_no_other_checkpoint_stands_in_for_the_best(run, tmp_path, capsys):
    (run / "checkpoint-1/optimizer.pt").unlink()  # The weights are none the worse.
    assert export(tmp_path, to="best") == 0 and "checkpoint-1, the best" in capsys.readouterr().out
    assert_same(load(tmp_path / "best"), load(run / "checkpoint-1"))
    for step in 1, 3:
        damage(run / f"checkpoint-{step}/model.safetensors", "flipped")
    assert export(tmp_path) == 1 and "checkpoint-1, the best checkpoint, can't be" in capsys.readouterr().err
    assert export(tmp_path, run="run/checkpoint-3") == 1
    shutil.rmtree(run / "checkpoint-1")
    assert export(tmp_path) == 1 and "it is missing" in capsys.readouterr().err
    assert_nothing_written(tmp_path)


def test_a_named_checkpoint_needs_no_optimizer(run, tmp_path):
    (run / "checkpoint-3/optimizer.pt").unlink()
    assert export(tmp_path, run="run/checkpoint-3") == 0
    assert_same(load(tmp_path / "out"), load(run / "checkpoint-3"))


@pytest.mark.parametrize("saves", [{}, {"save_strategy": "no"}])
def test_an_earlier_runs_checkpoints_are_not_taken(run, tmp_path, saves):
    trainer = train(tmp_path, model=small_model(seed=1), **saves)
    trainer.save_model()
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), trainer.model)


def test_a_run_that_saved_nothing_is_not_stood_in_for(run, tmp_path, capsys):
    with pytest.raises(faults.Boom):
        train(tmp_path, callbacks=[faults.At("on_step_begin", 0, faults.boom)])
    assert export(tmp_path) == 2 and "an earlier run's" in capsys.readouterr().err


def test_stocks_checkpoint_of_nans_is_passed_over_unless_the_run_ended_with_it(tmp_path, caplog, capsys):
    trainer = tiny.stock(tmp_path / "run", model=small_model(), max_steps=3, save_steps=1)
    faults.poison_gradient(trainer, [2]).train()
    assert export(tmp_path) == 1 and "checkpoint-3, the run's last checkpoint" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "run/checkpoint-3")
    assert export(tmp_path) == 0 and "checkpoint-2 is passed over" in caplog.text and "non-finite" in caplog.text
    assert_same(load(tmp_path / "out"), load(tmp_path / "run/checkpoint-1"))


def test_answers_follow_the_trained_prompt_and_are_escaped(tmp_path, capsys):
    words = tiny.tokenizer()
    words.add_tokens(["\x1b[2J"])
    row = {"input_ids": [4, 6, 5, 32, 1], "attention_mask": [1] * 5, "labels": [-100, -100, -100, 32, 1]}

    def collate(rows):
        return {name: torch.tensor([values] * len(rows)) for name, values in row.items()}

    data = Dataset.from_list([row] * 8)
    options = {"max_steps": 12, "save_steps": 12, "train_dataset": data, "data_collator": collate}
    train(tmp_path, model=small_model(vocab_size=33), tokenizer=words, **options)
    capsys.readouterr()
    assert export(tmp_path) == 0
    said = capsys.readouterr().out
    assert "Prompt: '<user> a <assistant>'\nAnswer: '\\x1b[2J' (stopped after 2 tokens)" in said and "\x1b" not in said


def test_an_answer_that_does_not_stop_is_named(tmp_path, capsys):
    model = small_model()
    model.lm_head.weight.data[1] = 0  # Some other token is always likelier than EOS.
    saved(model, tmp_path)
    assert export(tmp_path) == 0 and capsys.readouterr().out.count("did not stop") == 3


def test_bad_input_changes_nothing(run, tmp_path, capsys):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    assert export(tmp_path, to="mine") == export(tmp_path, to="mine/notes.txt") == export(tmp_path, to="run") == 2
    assert export(tmp_path, run="mine") == export(tmp_path, run="absent") == main(["export", str(run)]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 6
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["mine"]
    assert_nothing_written(tmp_path)


def test_an_empty_folder_is_filled(run, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert main(["export", str(run), "--to", "."]) == 0
    assert os.path.isfile("config.json") and not list((tmp_path / "out").glob(".*"))


def test_a_bucket_that_renames_nothing_and_sets_no_times_is_written_to(run, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    for name in ("rename", "replace", "utime", "chmod"):
        monkeypatch.setattr(os, name, refuse)
    assert export(tmp_path) == 0
    assert_same(load(tmp_path / "out"), load(run / "checkpoint-1"))


def test_a_checkpoint_that_is_rotated_away_meanwhile_is_named(run, tmp_path, capsys):
    def rotate(*_):
        shutil.rmtree(run / "checkpoint-1", ignore_errors=True)

    with torch.nn.modules.module.register_module_forward_hook(rotate):
        assert export(tmp_path) == 1 and "save_total_limit" in capsys.readouterr().err
    assert_nothing_written(tmp_path)


def test_a_write_that_fails_leaves_nothing(run, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))  # The tokenizer fits, and the weights don't.
    try:
        code = export(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and "can't be written" in capsys.readouterr().err
    assert_nothing_written(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_nothing(run, tmp_path, number, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def signal_once_written(*_):
        if list(tmp_path.glob(".*/model/model.safetensors")):
            os.kill(os.getpid(), number)

    with torch.nn.modules.module.register_module_forward_hook(signal_once_written):
        assert export(tmp_path) == 128 + number
    assert_nothing_written(tmp_path)


def test_an_adapter_that_transformers_added_is_merged(tmp_path):
    net = runs.base(tmp_path)
    net.add_adapter(tiny.lora())
    trained = runs.train(tmp_path, model=net).model
    assert runs.export(tmp_path) == 0
    runs.assert_same(runs.load(tmp_path / "out"), trained)
