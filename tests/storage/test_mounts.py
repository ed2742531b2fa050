"""Saving, resuming and the records on buckets, beside a neighbour's files, and on a network disk."""

import os
import signal
import sys

import pytest
import torch
import transformers

from robust_trainer import CheckpointError
from robust_trainer.checkpoints import verify
from robust_trainer.storage import files, rows
from tests import faults, mounts, processes, tiny
from tests.checkpoints.test_kills import build, train_and_die, unbroken  # noqa: F401

# The audit event, and the end of its path, just before which the process dies.
POINTS = {
    "before the weights": ("open", "run/checkpoint-4/config.json"),
    "before the trainer state": ("open", "run/checkpoint-4/trainer_state.json"),
    "before the first manifest": ("shutil.copyfile", "checkpoint-4/robust_manifest.json"),
    "before it is published": ("os.remove", "checkpoint-4/robust_unfinished"),
    "after the manifest": ("os.remove", "pending/checkpoint-4"),
    "while deleting": ("shutil.rmtree", "run/checkpoint-2"),
    "while replacing its own": ("shutil.copyfile", "replaced/checkpoint-4/optimizer.pt"),
}


def on(kind, folder, function, *args, **kwargs):
    mounts.mount(kind, folder)
    function(*args, **kwargs)


def resume_and_save(folder, weights):
    trainer = tiny.trained(build(tiny.ours, folder), resume_from_checkpoint=True)
    trainer.save_model()
    saved = transformers.LlamaForCausalLM.from_pretrained(folder)
    assert torch.equal(torch.cat([one.flatten() for one in saved.parameters()]), weights)


@pytest.mark.parametrize(
    ("kind", "point"), [("mountpoint", one) for one in POINTS] + [("gcsfuse", "after the manifest")]
)
def test_a_kill_and_a_resume_on_a_bucket(tmp_path, unbroken, kind, point):  # noqa: F811
    folder = tmp_path / "run"
    assert processes.run(on, kind, folder, train_and_die, tiny.ours, folder, *POINTS[point]) == -signal.SIGKILL
    assert processes.run(on, kind, folder, resume_and_save, folder, tiny.weights(unbroken).detach()) == 0
    assert faults.events(folder, "resumed") and not faults.events(folder, "save_failed")
    assert [row["current_steps"] for row in faults.log_rows(folder)] == [1, 2, 3, 4, 5, 6, 6]
    assert [(row["name"], row["verdict"]) for row in verify.survey(folder)] == [("checkpoint-6", "verified")]
    assert (faults.status(folder)["state"], faults.status(folder)["attempt"]) == ("finished", 2)


def keep_the_best(kind, folder, **options):
    evaluation = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best["accept_findings"] = ["best_is_worst"]
    return tiny.trained(kind(folder, save_total_limit=1, **evaluation, **best, **options))


def best_is_stocks(folder, background):
    stock, ours = keep_the_best(tiny.stock, folder.parent / "stock"), keep_the_best(tiny.ours, folder, **background)
    assert tiny.same_weights(ours, stock)
    assert ours.state.best_model_checkpoint == str(folder / "checkpoint-2")


@pytest.mark.versioned
@pytest.mark.parametrize("background", [{}, {"background_save": True}])
def test_the_best_model_and_rotation_on_a_bucket(tmp_path, background):
    assert processes.run(on, "mountpoint", tmp_path / "run", best_is_stocks, tmp_path / "run", background) == 0
    assert faults.checkpoints(tmp_path / "run") == [2, 6]


def count_copies(folder):
    copied = []
    sys.addaudithook(lambda event, args: copied.append(str(args[0])) if event == "shutil.copyfile" else None)
    tiny.ours(folder, save_steps=3).train()
    assert not [name for name in copied if name.endswith(("safetensors", "optimizer.pt"))]


def test_a_checkpoint_goes_to_a_bucket_once(tmp_path):
    assert processes.run(on, "gcsfuse", tmp_path, count_copies, tmp_path) == 0


def second_job(folder):
    with pytest.raises(CheckpointError, match="Another live job"):
        tiny.ours(folder).train()


def test_a_second_job_is_refused_on_a_bucket_without_locks(tmp_path):
    def start_another(**_):
        assert processes.run(on, "mountpoint", tmp_path, second_job, tmp_path) == 0

    tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 1, start_another)]).train()


def grow_a_log(path):
    rewrites, writer = [], rows.RowWriter(path)
    sys.addaudithook(lambda event, args: rewrites.append(args) if event == "shutil.copyfile" else None)
    for number in range(2000):
        writer.append({"number": number, "text": "x" * 100})
    writer.flush()
    assert len(rewrites) < 20


def test_a_long_log_is_not_rewritten_for_every_row(tmp_path):
    (path := tmp_path / "log.jsonl").write_text("x" * 2_000_000)  # It ends in a torn line, too.
    assert processes.run(on, "mountpoint", tmp_path, grow_a_log, path) == 0
    assert [row["number"] for row in rows.read_rows(path)] == list(range(2000))


@pytest.mark.parametrize("options", [dict, lambda: {"peft_config": tiny.lora()}], ids=["full", "lora"])
def test_a_neighbours_files_come_and_go(tmp_path, options):
    def sync(state, **_):
        mounts.sagemaker_sync(tmp_path / "run", "uploading")
        for name in (".model.safetensors.Xy12zA", "optimizer.pt.partial", "_SYNCING"):
            (tmp_path / f"run/checkpoint-{state.global_step}" / name).write_text("" if name[0] == "_" else "half")

    callbacks = [faults.At("on_save", [2, 4], sync), faults.At("on_step_end", 4, faults.pause)]
    build(tiny.ours, tmp_path / "run", callbacks=callbacks, **options()).train()
    mounts.sagemaker_sync(tmp_path / "run", "uploaded")
    for name in (".model.safetensors.Xy12zA", "optimizer.pt.partial", "_SYNCING"):
        (tmp_path / "run/checkpoint-4" / name).unlink()
    resumed = tiny.trained(build(tiny.ours, tmp_path / "run", **options()), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, tiny.trained(build(tiny.stock, tmp_path / "stock", **options())))
    assert faults.events(tmp_path / "run", "resumed")[0]["checkpoint"] == "checkpoint-4"
    assert not faults.events(tmp_path / "run", "quarantined")


def test_a_stale_size_does_not_reach_the_manifest(tmp_path, monkeypatch):
    """NFS answers ``stat`` from when it last saw the file, which may be when it was half written."""

    def stale(path, **options):
        found = list(stat(path, **options))
        found[6] //= 2 if str(path).endswith("optimizer.pt") else 1
        return os.stat_result(found) if str(path).endswith("optimizer.pt") else stat(path, **options)

    stat = os.stat
    monkeypatch.setattr(os, "stat", stale)
    tiny.ours(tmp_path, save_steps=6).train()
    assert files.sizes(tmp_path / "checkpoint-6") != files.sizes(tmp_path / "checkpoint-6", files.size_of)
    assert verify.survey(tmp_path)[0]["verdict"] == "verified"
    monkeypatch.undo()
    assert verify.survey(tmp_path)[0]["verdict"] == "verified"
