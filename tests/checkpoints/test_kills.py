"""A real process is killed at each point of a save. Running it again gives the unbroken run's weights."""

import errno
import fcntl
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from robust_trainer.checkpoints import verify
from tests import faults, processes, tiny

# The audit event, and the end of its path, just before which the process dies.
POINTS = {
    "before anything is written": ("open", "pending/checkpoint-4"),
    "before the weights": ("open", "checkpoint-4/config.json"),
    "before the trainer state": ("open", "checkpoint-4/trainer_state.json"),
    "before the rename": ("os.rename", "staging/checkpoint-4"),
    "before the resume file": ("open", "checkpoint-4/robust_resume_0.pt"),
    "while hashing": ("open", "run/checkpoint-4/optimizer.pt"),
    "before the manifest appears": ("os.rename", "checkpoint-4/robust_manifest.json"),
    "after the manifest": ("os.remove", "pending/checkpoint-4"),
    "before rotation": ("os.rename", "trash/checkpoint-2"),
    "while deleting": ("os.rmdir", "trash/checkpoint-2"),
    "in the last save": ("os.rename", "checkpoint-6/robust_manifest.json"),
    "while replacing its own": ("os.rename", "replaced/checkpoint-4"),
    "after the replacement": ("shutil.rmtree", "replaced/checkpoint-4"),
}
# The same, where nothing can be renamed.
COPYING_POINTS = {
    "while writing in place": ("open", "run/checkpoint-4/trainer_state.json"),
    "while copying the manifest": ("shutil.copyfile", "checkpoint-4/robust_manifest.json"),
    "after the manifest": ("os.remove", "pending/checkpoint-4"),
    "while deleting": ("shutil.rmtree", "run/checkpoint-2"),
    "while replacing its own": ("shutil.copyfile", "replaced/checkpoint-4/optimizer.pt"),
}


def build(kind, folder, **options):
    sizes = {"save_steps": 2, "save_total_limit": 1, "gradient_accumulation_steps": 2, "train_dataset": tiny.rows(12)}
    return kind(folder, model=tiny.model(attention_dropout=0.2), **sizes, **options)


def train_and_die(kind, folder, event, ending, **options):
    def watch(name, args):
        if name == event and any(str(path).endswith(ending) for path in args[:2]):
            if name == "shutil.copyfile":  # Half of the file arrives.
                content = Path(args[0]).read_bytes()
                Path(args[1]).write_bytes(content[: len(content) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = build(kind, folder, **options)
    if "replaced" in ending:  # A callback that asks for a second save of the step.
        trainer.add_callback(faults.At("on_step_end", 4, lambda **_: trainer._save_checkpoint(trainer.model, None)))
    sys.addaudithook(watch)
    trainer.train()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tiny.trained(build(tiny.stock, tmp_path_factory.mktemp("stock")))


def assert_resumes_exactly(folder, unbroken, **options):
    resumed = tiny.trained(build(tiny.ours, folder, **options), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, unbroken)
    assert faults.events(folder, "resumed") or faults.events(folder, "already_finished")
    assert [row["current_steps"] for row in faults.log_rows(folder)] == [1, 2, 3, 4, 5, 6, 6]
    assert [(row["name"], row["verdict"]) for row in verify.survey(folder)] == [("checkpoint-6", "verified")]
    assert not list(Path(folder, "_robust").glob("[prs]*/checkpoint-*"))


@pytest.mark.parametrize(
    ("point", "background"),
    [pytest.param(point, False, marks=[pytest.mark.contract] * ("trainer state" in point)) for point in POINTS]
    + [(point, True) for point in list(POINTS)[1:8]],
)
@pytest.mark.slow
def test_a_kill_at_each_point_of_a_save(tmp_path, unbroken, point, background):
    folder = tmp_path / "run"
    assert (
        processes.run(train_and_die, tiny.ours, folder, *POINTS[point], background_save=background) == -signal.SIGKILL
    )
    for path in folder.glob("checkpoint-*"):  # Even to stock's eyes, what is there is whole.
        assert torch.load(path / "optimizer.pt")["state"] and (path / "trainer_state.json").is_file()
    assert_resumes_exactly(folder, unbroken, background_save=background)


def without_rename_locks_or_sync(patch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def only_stocks(old, new):
        (shutil.copytree if Path(old).name.startswith("tmp-checkpoint") else refuse)(old, new)
        shutil.rmtree(old)

    for owner, name in ((os, "replace"), (os, "rename"), (Path, "rename"), (os, "fsync"), (fcntl, "lockf")):
        patch(owner, name, refuse)
    if tiny.TRANSFORMERS < (4, 46):  # Its own save renames and syncs.
        patch(os, "rename", only_stocks)
        patch(os, "fsync", lambda _: None)


def die_without_rename(folder, event, ending):
    without_rename_locks_or_sync(setattr)
    train_and_die(tiny.ours, folder, event, ending)


@pytest.mark.parametrize("point", COPYING_POINTS)
def test_a_kill_on_a_filesystem_without_rename_locks_or_sync(tmp_path, monkeypatch, unbroken, point):
    folder = tmp_path / "run"
    assert processes.run(die_without_rename, folder, *COPYING_POINTS[point]) == -signal.SIGKILL
    without_rename_locks_or_sync(monkeypatch.setattr)
    assert_resumes_exactly(folder, unbroken)


@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 46), reason="this stack stages its saves")
def test_one_such_kill_breaks_stocks_retry(tmp_path):
    assert processes.run(train_and_die, tiny.stock, tmp_path, *POINTS["before the trainer state"]) == -signal.SIGKILL
    with pytest.raises(FileNotFoundError):
        build(tiny.stock, tmp_path).train(resume_from_checkpoint=True)
