"""No secret and no training row leaves the machine with a save, a push, the mirror or a tracker."""

import shutil
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from transformers.integrations import TensorBoardCallback

from robust_trainer import RobustSFTConfig, RobustSFTTrainer
from robust_trainer.checkpoints import manifest
from robust_trainer.cli import main
from robust_trainer.record.report import write_report
from robust_trainer.storage.files import checksum, write_json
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


def test_a_report_from_another_process_stays_out_of_a_queued_push(tmp_path, hub):
    def report_and_finish(**_):
        command = [sys.executable, "-m", "robust_trainer", "report", tmp_path]
        assert subprocess.check_output(command, text=True).strip().endswith("_robust/report.html")
        hub.finish()

    callbacks = [faults.At("on_train_end", 1, report_and_finish)]
    trainer = tiny.ours(tmp_path, max_steps=1, save_steps=1, push_to_hub=True, callbacks=callbacks)
    trainer.create_model_card = lambda *_, **__: None
    trainer.train()
    assert "model.safetensors" in hub.files and not [name for name in hub.files if name.startswith(("report", "_"))]
    assert (tmp_path / "report.html").is_file()


def test_a_downloaded_repository_resumes_from_its_last_checkpoint(tmp_path):
    unbroken = tiny.trained(tiny.ours(tmp_path / "run", max_steps=3, save_steps=2))
    shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "clone/last-checkpoint")
    resumed = tiny.trained(tiny.ours(tmp_path / "clone", max_steps=3, save_steps=2), resume_from_checkpoint=True)
    assert faults.events(tmp_path / "clone", "resumed") and tiny.same_weights(resumed, unbroken)


def test_a_doubtful_save_is_not_pushed(tmp_path, hub):
    callbacks = [faults.At("on_step_end", 1, faults.boom), faults.At("on_step_end", 1, lambda **_: None)]
    trainer = tiny.ours(tmp_path, push_to_hub=True, hub_strategy="checkpoint", callbacks=callbacks)
    trainer.callback_handler.callbacks[-1].on_save = lambda *_, **__: None
    with pytest.raises(faults.Boom):
        trainer.train()
    hub.finish()
    assert faults.events(tmp_path, "doubtful_save") and not hub.tokens


def test_the_mirror_gets_no_row_and_no_unknown_flags_value(tmp_path, monkeypatch):
    def fail(**_):
        raise ValueError(f"can't use {BAD_TEXT}")

    monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", "-p", SECRET, "--db", SECRET, "--seed", "7"])
    mirror = tmp_path / "mirror"
    options = {"model": poisoned(), "train_dataset": data(), "per_device_train_batch_size": 8}
    callbacks = [faults.At("on_step_end", 4, fail)]
    with pytest.raises(ValueError, match="can't use"):
        tiny.ours(tmp_path / "run", checkpoint_mirror=mirror.as_uri(), callbacks=callbacks, **options).train()
    example = faults.events(tmp_path / "run", "preflight")[0]["summary"]["example"]
    quotes = [BAD_TEXT, max((text for text, _ in example), key=len)]
    sent = b"".join(path.read_bytes() for path in mirror.rglob("*") if path.is_file())
    assert not [text for text in (SECRET, *quotes) if text.encode() in sent]
    assert faults.events(mirror, "step_skipped")[0]["rows"] == [17]
    status = faults.status(mirror)
    assert (status["command"][2:], status["error"]["type"]) == (
        ["-p", "***", "--db", "***", "--seed", "7"],
        "ValueError",
    )
    page = write_report(tmp_path / "run", []).read_text()
    assert "--seed 7" in page and SECRET not in page


@pytest.mark.versioned
@pytest.mark.parametrize("writer", ["stock", "an earlier release"])
def test_a_token_that_another_wrote_into_a_checkpoint_is_not_mirrored(tmp_path, writer):
    def launch(disk):
        trainer = tiny.ours(tmp_path / disk, checkpoint_mirror=mirror.as_uri(), max_steps=1, save_steps=1)
        trainer.train(resume_from_checkpoint=True)

    mirror = tmp_path / "mirror"
    checkpoint = tmp_path / "a/checkpoint-1"
    first = (tiny.stock if writer == "stock" else tiny.ours)(
        tmp_path / "a", max_steps=1, save_steps=1, hub_token=SECRET
    )
    first.train()
    if content := manifest.read(checkpoint):
        torch.save(first.args, checkpoint / "training_args.bin")
        content["files"]["training_args.bin"] = checksum(checkpoint / "training_args.bin")
        write_json(checkpoint / "robust_manifest.json", manifest.with_digest(content))
        shutil.copytree(checkpoint, mirror / checkpoint.name)
    launch("a")
    assert holding_the_secret(checkpoint) and not holding_the_secret(mirror)
    assert (main(["verify", mirror.as_uri()]), main(["verify", str(checkpoint)])) == (0, 0)
    launch("b")
    assert stored_args(tmp_path / "b/checkpoint-1").max_steps == 1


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
