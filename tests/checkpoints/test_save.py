"""Commit, rotation, failed saves, the lock and the final export."""

import errno
import fcntl
import json
import os
import shutil
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import SafetensorError

from robust_trainer import CheckpointError, RobustSFTTrainer
from robust_trainer.checkpoints import lock, verify
from robust_trainer.formats import STATUS_FILE
from robust_trainer.storage import files
from tests import faults, processes, tiny


def verdicts(folder):
    return {row["step"]: row["verdict"] for row in verify.survey(folder)}


def manifest(folder, step):
    return json.loads((folder / f"checkpoint-{step}/robust_manifest.json").read_text())


def by_metric(*values):
    """Evaluates and saves at every step, and ranks the steps by those values."""
    remaining = iter(values)
    evaluation = {"eval_dataset": tiny.rows(2), "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    ranking = {"metric_for_best_model": "score", "greater_is_better": True, "load_best_model_at_end": True}
    return {"compute_metrics": lambda _: {"score": next(remaining)}, **evaluation, **ranking}


@pytest.mark.filterwarnings("ignore:Environment variable")
def test_stock_tools_load_and_resume_our_checkpoint(tmp_path, monkeypatch):
    ours = tiny.trained(tiny.ours(tmp_path, save_steps=3))
    assert verdicts(tmp_path) == {3: "verified", 6: "verified"}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    assert torch.equal(loaded.lm_head.weight, ours.model.lm_head.weight)
    if tiny.TRANSFORMERS < (4, 50):
        monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    stock = tiny.trained(tiny.stock(tmp_path / "stock"), resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert tiny.same_weights(stock, ours)


def test_files_added_by_callbacks_and_overrides_are_covered(tmp_path):
    class Adds(RobustSFTTrainer):
        """Adds files before, inside and after stock's save."""

        def _save_checkpoint(self, model, trial, metrics=None):
            folder = tmp_path / f"checkpoint-{self.state.global_step}"
            folder.mkdir()
            (folder / "before.txt").write_text("1")
            super()._save_checkpoint(model, trial, metrics)
            assert (folder / "model.safetensors").is_file()
            (folder / "after.txt").write_text("2")

        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            assert Path(output_dir).name.removeprefix("tmp-") == "checkpoint-6"  # The prefix is stock's, on 4.38.
            (Path(output_dir) / "inside.txt").write_text("3")

    callback = faults.At("on_save", 6, lambda **_: (tmp_path / "checkpoint-6/callback.txt").write_text("4"))
    tiny.build(Adds, tmp_path, save_steps=6, callbacks=[callback]).train()
    assert {"before.txt", "after.txt", "inside.txt", "callback.txt"} < set(manifest(tmp_path, 6)["files"])
    assert verdicts(tmp_path) == {6: "verified"}


def test_an_override_that_never_calls_super_is_committed_too(tmp_path):
    class Own(RobustSFTTrainer):
        """Saves only the model, without ``super()``."""

        def _save_checkpoint(self, model, trial, metrics=None):
            self.save_model(str(tmp_path / f"checkpoint-{self.state.global_step}"))

    tiny.build(Own, tmp_path, save_steps=2, save_total_limit=2).train()
    assert verdicts(tmp_path) == {4: "verified", 6: "verified"}


def test_a_push_gets_the_committed_folder(tmp_path):
    trainer = tiny.ours(tmp_path, save_steps=3)
    pushed = []
    trainer.args.push_to_hub = True
    trainer._push_from_checkpoint = lambda folder: pushed.append((folder, verify.examine(Path(folder)).verdict))
    trainer.train()
    assert pushed == [(str(tmp_path / f"checkpoint-{step}"), "verified") for step in (3, 6)]


@pytest.mark.parametrize(("limit", "kept"), [(1, [2, 6]), (2, [2, 6]), (3, [2, 5, 6])])
def test_rotation_keeps_the_newest_and_the_best(tmp_path, limit, kept):
    trainer = tiny.trained(tiny.ours(tmp_path, save_total_limit=limit, **by_metric(1, 9, 2, 3, 4, 5)))
    assert faults.checkpoints(tmp_path) == kept
    saved = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())
    assert saved["best_model_checkpoint"] == trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert (faults.status(tmp_path)["best_checkpoint"], trainer.args.save_total_limit) == ("checkpoint-2", limit)


def test_a_first_metric_of_nan_is_not_the_best(tmp_path):
    trainer = tiny.trained(tiny.ours(tmp_path, max_steps=3, **by_metric(float("nan"), 2, 1)))
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")


def test_a_fresh_start_spares_an_earlier_run_and_a_resume_follows_the_newer(tmp_path):
    tiny.ours(tmp_path, save_steps=4, max_steps=12).train()
    earlier = manifest(tmp_path, 4)["id"]
    newer = {"save_steps": 1, "save_total_limit": 1, "learning_rate": 3e-3}
    tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 5, faults.pause)], **newer).train()
    assert faults.checkpoints(tmp_path) == [5, 8, 12]
    assert manifest(tmp_path / "_robust/earlier", 4)["id"] == earlier
    assert len(faults.events(tmp_path, "earlier_run")) == 1
    (tmp_path / "_robust/status.json").unlink()
    resumed = tiny.trained(tiny.ours(tmp_path, **newer), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, tiny.trained(tiny.stock(tmp_path / "stock", **newer)))
    assert [row["current_steps"] for row in faults.log_rows(tmp_path)] == [1, 2, 3, 4, 5, 6, 6]


def test_an_earlier_run_keeps_its_newest_and_best_until_a_later_one_gets_as_far(tmp_path):
    def kept_of_the_first():
        found = [json.loads(path.read_text()) for path in tmp_path.rglob("robust_manifest.json")]
        return sorted(content["step"] for content in found if content["run"]["generation"] == 1)

    tiny.ours(tmp_path, max_steps=4, **by_metric(1, 9, 2, 3)).train()
    for _ in range(2):
        tiny.ours(tmp_path, max_steps=2, save_steps=2, save_total_limit=1).train()
    assert kept_of_the_first() == [2, 4]
    tiny.ours(tmp_path, max_steps=4, save_steps=4, save_total_limit=1).train()
    assert kept_of_the_first() == []


def fail_saves(trainer, steps, error):
    save = trainer._save_optimizer_and_scheduler

    def half_save(folder):
        if trainer.state.global_step not in steps:
            return save(folder)
        (Path(folder) / "optimizer.pt").write_bytes(b"half")
        raise error

    trainer._save_optimizer_and_scheduler = half_save
    return trainer


DISK_FULL = [OSError(errno.ENOSPC, "No space left"), RuntimeError("file write failed"), SafetensorError("StorageFull")]


@pytest.mark.parametrize("error", DISK_FULL, ids=lambda error: type(error).__name__)
def test_a_failed_save_leaves_nothing_and_training_goes_on(tmp_path, error):
    saves = []
    note = faults.At("on_save", range(9), lambda state, **_: saves.append(state.global_step))
    trainer = tiny.trained(fail_saves(tiny.ours(tmp_path / "ours", save_steps=2, callbacks=[note]), [4], error))
    assert verdicts(tmp_path / "ours") == {2: "verified", 6: "verified"}
    assert saves == [2, 6]
    assert not list(tmp_path.rglob("checkpoint-4"))
    assert len(faults.events(tmp_path / "ours", "save_failed")) == 1
    assert tiny.same_weights(trainer, tiny.trained(tiny.stock(tmp_path / "stock")))
    with pytest.raises(type(error)):
        fail_saves(tiny.stock(tmp_path / "stock", save_steps=2), [4], error).train()


@pytest.mark.parametrize(
    ("steps", "message", "kept"), [(range(2, 9), "3 saves in a row", [1]), ([6], "last save", [5])]
)
def test_failed_saves_that_stop_the_run(tmp_path, steps, message, kept):
    with pytest.raises(CheckpointError, match=f"{message}.*No space left.*checkpoint-{kept[0]} is intact"):
        fail_saves(tiny.ours(tmp_path, save_steps=1, save_total_limit=1), steps, DISK_FULL[0]).train()
    assert faults.checkpoints(tmp_path) == kept


def test_a_disk_that_fails_only_at_the_sync(tmp_path, monkeypatch):
    def fsync(descriptor):
        if "checkpoint-2" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fsync)
    trainer = tiny.trained(tiny.ours(tmp_path, max_steps=3, **by_metric(2, 9, 1)))
    assert verdicts(tmp_path) == {1: "verified", 3: "verified"}
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")


@pytest.mark.parametrize("adapter", [False, True])
def test_incomplete_weights_are_never_committed(tmp_path, adapter):
    trainer = tiny.ours(tmp_path, save_steps=3, **({"peft_config": tiny.lora()} if adapter else {}))
    whole = trainer.model.state_dict

    def forgetful(*args, **kwargs):
        lose = trainer.state.global_step == 3
        return {name: one for name, one in whole(*args, **kwargs).items() if not (lose and "1.self_attn.q" in name)}

    trainer.model.state_dict = forgetful
    trainer.train()
    assert faults.checkpoints(tmp_path) == [6]
    assert "layers.1.self_attn.q_proj" in faults.events(tmp_path, "save_failed")[0]["message"]


def test_too_little_space_is_announced_before_step_one(tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    tiny.ours(tmp_path, save_steps=3).train()
    assert [event["step"] for event in faults.events(tmp_path, "disk_space")] == [0]


def refuse(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_filesystem_without_rename_locks_or_sync(tmp_path, monkeypatch):
    for owner, name in ((os, "replace"), (os, "rename"), (os, "fsync"), (fcntl, "lockf")):
        monkeypatch.setattr(owner, name, refuse(errno.ENOSYS))
    if tiny.TRANSFORMERS < (4, 46):  # Its own save renames and syncs.
        monkeypatch.setattr(os, "rename", lambda old, new: shutil.copytree(old, new) and shutil.rmtree(old))
        monkeypatch.setattr(os, "fsync", lambda _: None)
    tiny.ours(tmp_path, save_steps=2, save_total_limit=2).train()
    assert verdicts(tmp_path) == {4: "verified", 6: "verified"}
    assert faults.status(tmp_path)["state"] == "finished"


def test_a_rename_that_is_refused_at_first(tmp_path, monkeypatch):
    attempts = iter([refuse(errno.EACCES), refuse(errno.EACCES), os.replace])
    monkeypatch.setattr(os, "replace", lambda *paths: next(attempts)(*paths))
    (tmp_path / "old").mkdir()
    files.rename(tmp_path / "old", tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def train_until_told(folder):
    def wait(**_):
        (folder / "_robust/lock").read_bytes()  # As a backup would, which drops a POSIX lock.
        (folder / "waiting").touch()
        processes.wait_for((folder / "go").exists)

    tiny.ours(folder, callbacks=[faults.At("on_step_end", 2, wait)]).train()


def test_a_second_live_job_is_refused(tmp_path):
    first = processes.start(train_until_told, tmp_path)
    try:
        processes.wait_for((tmp_path / "waiting").exists)
        with pytest.raises(CheckpointError, match=f"Another live job.*process {first.pid}"):
            tiny.ours(tmp_path).train()
        assert faults.status(tmp_path)["state"] == "running"
    finally:
        (tmp_path / "go").touch()
    assert processes.finish(first) == [0]


@pytest.mark.parametrize("alive", [True, False])
def test_a_job_on_another_host_is_known_by_its_heartbeat(tmp_path, monkeypatch, alive):
    monkeypatch.setattr(lock, "_SILENT_SECONDS", 60 if alive else 0.5)
    status = {"format_version": 1, "state": "running", "step": 1, "attempt": 1, "pid": 1}

    def beat():
        files.write_json(
            tmp_path / STATUS_FILE, {**status, "host": f"not-{socket.gethostname()}", "heartbeat": time.time()}
        )

    beat()
    if alive:
        threading.Timer(1.0, beat).start()
    with lock.exclusive(tmp_path) as refusal:
        assert bool(refusal) == alive


def test_saving_by_the_clock_changes_neither_the_weights_nor_the_best(tmp_path):
    def options():
        return {**by_metric(9, 1, 2, 3, 1, 1), "save_steps": 2}

    stock = tiny.trained(tiny.stock(tmp_path / "stock", **options()))
    by_clock = {"save_every_minutes": 1e-9, "accept_findings": ["best_unsaved"]}  # The cure would save the best.
    assert tiny.same_weights(tiny.trained(tiny.ours(tmp_path / "often", **by_clock, **options())), stock)
    assert faults.checkpoints(tmp_path / "often") == [1, 2, 3, 4, 5, 6]
    tiny.ours(tmp_path / "seldom", save_every_minutes=60).train()
    assert faults.checkpoints(tmp_path / "seldom") == []


def test_a_failed_export_leaves_the_good_model(tmp_path):
    trainer = tiny.ours(tmp_path)
    trainer.save_model()
    good = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    trainer.model.lm_head.weight.data.fill_(float("inf"))
    with pytest.raises(CheckpointError, match="lm_head.weight is not finite"):
        trainer.save_model()

    def half_save(folder, **_):
        (Path(folder) / "model.safetensors").write_bytes(b"half")
        raise DISK_FULL[0]

    trainer.model.save_pretrained = half_save
    with pytest.raises(OSError, match="No space"):
        trainer.save_model()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == good


def test_an_export_is_stocks_and_replaces_stale_weights(tmp_path):
    tiny.model(1).save_pretrained(tmp_path / "ours", max_shard_size=10_000)
    tiny.stock(tmp_path / "stock").save_model()
    tiny.ours(tmp_path / "ours").save_model()
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))
    assert (tmp_path / "ours/model.safetensors").read_bytes() == (tmp_path / "stock/model.safetensors").read_bytes()


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 50), reason="this stack has no such strategy")
def test_saving_only_the_best_keeps_it(tmp_path):
    options = {**by_metric(1, 9, 2, 3, 4, 5), "save_strategy": "best", "load_best_model_at_end": False}
    tiny.ours(tmp_path, save_total_limit=1, save_every_minutes=1e-9, **options).train()
    assert faults.checkpoints(tmp_path) == [2, 6]


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 50), reason="this stack ranks a checkpoint only as it saves it")
def test_a_best_that_is_evaluated_after_its_save(tmp_path):
    options = {**by_metric(9, 1, 2), "eval_strategy": "epoch", "save_steps": 2, "load_best_model_at_end": False}
    trainer = tiny.trained(tiny.ours(tmp_path, train_dataset=tiny.rows(4), save_total_limit=1, **options))
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert faults.checkpoints(tmp_path) == [2, 6]


def test_a_best_that_failed_to_save_makes_way_for_the_next(tmp_path):
    trainer = tiny.trained(fail_saves(tiny.ours(tmp_path, **by_metric(1, 9, 5, 2, 2, 2)), [2], DISK_FULL[0]))
    assert (trainer.state.best_metric, trainer.state.best_model_checkpoint) == (5, str(tmp_path / "checkpoint-3"))


def test_the_best_loads_without_its_optimizer(tmp_path):
    prune = faults.At("on_save", 3, lambda **_: (tmp_path / "checkpoint-1/optimizer.pt").unlink())
    trainer = tiny.trained(tiny.ours(tmp_path, callbacks=[prune], **by_metric(9, 1, 1, 1, 1, 1)))
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert torch.equal(trainer.model.lm_head.weight, best.lm_head.weight)


def test_an_infinite_buffer_is_no_damage(tmp_path):
    def masked():
        model = tiny.model()
        model.register_buffer("limit", torch.tensor(float("inf")))
        return model

    tiny.stock(tmp_path, model=masked(), save_steps=3).train()
    trainer = tiny.trained(tiny.ours(tmp_path, model=masked()), resume_from_checkpoint=True)
    trainer._save(str(tmp_path), trainer.model.state_dict())
    assert not faults.events(tmp_path, "quarantined")
