"""No secret and no training row leaves the machine with a save, a push or a tracker."""

from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from transformers.integrations import TensorBoardCallback

from robust_trainer import RobustSFTConfig, RobustSFTTrainer
from robust_trainer.record.report import write_report
from tests import faults, tiny
from tests.step.test_culprits import BAD_TEXT, data, poisoned

SECRET = "made-up-1234"


def holding_the_secret(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def stored_args(folder):
    return torch.load(folder / "training_args.bin", weights_only=False)


class Hub:
    """Stands in for the hub, and talks to nobody. An upload in the background reads its folder only in ``finish``."""

    def __init__(self):
        self.files = {}
        self.tokens = set()
        self._waiting = []

    def upload_folder(self, *_, folder_path, token, ignore_patterns=None, run_as_future=False, **__):
        self.tokens.add(token)
        self._waiting.append((Path(folder_path), ignore_patterns, future := Future()))
        if not run_as_future:
            self.finish()
        return future

    def finish(self, **_):
        while self._waiting:
            folder, ignored, future = self._waiting.pop(0)
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            for name in huggingface_hub.utils.filter_repo_objects(names, ignore_patterns=ignored):
                self.files[name] = self.files.get(name, b"") + (folder / name).read_bytes()
            future.set_result(None)


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    calls = {"upload_folder": hub.upload_folder, "create_repo": lambda *_, **__: SimpleNamespace(repo_id="team/model")}
    for home in (huggingface_hub.HfApi, transformers.trainer):
        for name, call in calls.items():
            monkeypatch.setattr(home, name, call, raising=False)
    return hub


class OwnSave(RobustSFTTrainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.save_pretrained(output_dir)
        torch.save(self.args, Path(output_dir, "training_args.bin"))


@pytest.mark.parametrize("kind", [RobustSFTTrainer, OwnSave])
def test_a_saved_config_has_no_secret(tmp_path, kind):
    metadata = {"team": "search", "login": {"api_key": SECRET}, "eos_token": "END"}
    options = {"hub_token": SECRET, "run_metadata": metadata, "background_save": True}
    trainer = tiny.trained(tiny.build(kind, tmp_path, max_steps=1, save_steps=1, **options))
    trainer.save_model(tmp_path / "final")
    assert not holding_the_secret(tmp_path) and SECRET not in trainer.args.to_json_string()
    stored = stored_args(tmp_path / "checkpoint-1")
    assert isinstance(stored, RobustSFTConfig) and stored.hub_token is None
    assert stored.run_metadata == {**metadata, "login": {"api_key": None}}
    assert trainer.args.hub_token == trainer.args.run_metadata["login"]["api_key"] == SECRET


@pytest.mark.versioned
def test_a_push_has_no_secret_and_no_report(tmp_path, hub):
    tiny.stock(tmp_path, hub_token=SECRET).save_model(str(tmp_path / "older"))
    (tmp_path / "report.html").write_text("a row")
    rewrite = faults.At("on_step_begin", 1, lambda **_: write_report(tmp_path, []))
    finish = faults.At("on_train_end", 2, hub.finish)
    options = {"push_to_hub": True, "hub_token": SECRET, "hub_strategy": "checkpoint", "hub_always_push": True}
    trainer = tiny.ours(tmp_path, max_steps=2, save_steps=1, callbacks=[rewrite, finish], **options)
    trainer.create_model_card = lambda *_, **__: None
    trainer.train()
    assert "<html" in (tmp_path / "report.html").read_text()
    trainer.save_model()
    assert {"training_args.bin", "older/training_args.bin", "model.safetensors"} <= set(hub.files)
    assert "report.html" not in hub.files and (tmp_path / "report.html").is_file()
    assert not [name for name, content in hub.files.items() if SECRET.encode() in content]
    assert hub.tokens == {SECRET} and stored_args(tmp_path / "older").max_steps == 6


def test_a_tracker_gets_no_secret_and_no_row(tmp_path):
    heard = []

    class Tracker(TensorBoardCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            heard.append(args.to_json_string())

        def on_intervention(self, args, state, control, event, **kwargs):
            heard.append(str(event))

    options = {"model": poisoned(), "train_dataset": data(), "max_steps": -1, "num_train_epochs": 1}
    trainer = tiny.ours(tmp_path, callbacks=[Tracker()], per_device_train_batch_size=8, **options)
    trainer.args.gradient_checkpointing_kwargs = {"token": SECRET}
    trainer.train()
    assert "step_skipped" in heard[-1] and BAD_TEXT in str(faults.events(tmp_path, "step_skipped"))
    assert not [text for text in heard if SECRET in text or BAD_TEXT in text]
    assert trainer.args.gradient_checkpointing_kwargs == {"token": SECRET}
