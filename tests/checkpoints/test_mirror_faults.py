"""The mirror loses nothing to a kill, a hang, a damaged copy, a rollback or a file's size."""

import contextlib
import shutil
import threading
from pathlib import Path

import pytest

from robust_trainer import CheckpointError, ConfigError, RobustSFTConfig, RobustSFTTrainer
from robust_trainer.checkpoints import fetch, upload
from robust_trainer.cli import main, sft
from robust_trainer.storage import pieces, remote
from robust_trainer.storage.files import write_json
from tests import drivers, faults, processes, tiny
from tests.checkpoints.test_mirror import build, s3, server, verdicts  # noqa: F401
from tests.checkpoints.test_resume import damage
from tests.guards.test_steps import ROLLBACK, blow_up


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    build(tiny.ours, folder / "a", (folder / "mirror").as_uri(), max_steps=2).train()
    return folder


@pytest.fixture
def mirror(tmp_path, finished):
    """The mirror of a finished run, whose disk is the folder ``a`` beside it."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return tmp_path / "mirror"


def relaunch(folder, url, **options):
    build(tiny.ours, folder, url, **{"max_steps": 2, **options}).train(resume_from_checkpoint=True)


def test_a_relaunch_mends_the_files_that_are_damaged_in_the_mirror(tmp_path, mirror):
    damage(mirror / "checkpoint-2/optimizer.pt", "missing")
    damage(mirror / "checkpoint-2/model.safetensors", "flipped")
    (mirror / "checkpoint-2/scheduler.pt").write_bytes(b"PK")
    opened = []
    relaunch(tmp_path / "a", drivers.faulty(mirror, lambda call, path: opened.append((call, Path(path)))))
    written = {path.name for call, path in opened if call == "wb" and path.parent.name == "checkpoint-2"}
    assert written == {"optimizer.pt", "model.safetensors", "scheduler.pt"}
    assert verdicts(mirror.as_uri()) == {"checkpoint-2": "verified"}
    assert len(faults.events(tmp_path / "a", "mirror_damaged")) == 1


def test_the_events_outlive_a_status_that_was_emptied_and_a_checkpoint_is_read_once(tmp_path, mirror):
    (mirror / "_robust/status.json").write_bytes(b"")
    opened = []
    relaunch(tmp_path / "b", drivers.faulty(mirror, lambda call, path: opened.append((call, Path(path).name))))
    assert [event["checkpoint"] for event in faults.events(mirror, "saved")] == ["checkpoint-2"]
    assert opened.count(("rb", "optimizer.pt")) == 1
    assert not {("wb", "events.jsonl"), ("wb", "status.json"), ("wb", "trainer_log.jsonl")} & set(opened)


def test_events_that_never_reached_the_mirror_come_back_with_their_disk(tmp_path, mirror):
    with (tmp_path / "a/_robust/events.jsonl").open("a") as file:
        file.write('{"time": 1.5, "attempt": 1, "step": 2, "kind": "stall", "level": "warning", "message": "last"}\n')
    relaunch(tmp_path / "b", mirror.as_uri())
    relaunch(tmp_path / "a", mirror.as_uri())
    assert [event["attempt"] for event in faults.events(mirror, "started")] == [1, 2, 3]
    assert len(faults.events(mirror, "stall")) == 1


@pytest.mark.parametrize("hanging", [("ls", "mirror"), ("rb", "status.json"), ("rb", "model.safetensors")], ids=str)
def test_a_launch_ends_when_the_mirror_hangs(tmp_path, mirror, monkeypatch, hanging):
    monkeypatch.setattr(fetch, "_LEAST_PATIENCE_SECONDS", 0)
    ended = threading.Event()
    url = drivers.faulty(mirror, lambda call, path: (call, Path(path).name) == hanging and ended.wait(60))
    with pytest.raises(CheckpointError, match="no answer for 1 s"):
        relaunch(tmp_path / "b", url, hang_timeout=1)
    ended.set()
    assert not faults.checkpoints(tmp_path / "b") and not list(mirror.glob("_robust/claims/*"))


def test_an_upload_that_hangs_is_made_again_elsewhere(tmp_path, monkeypatch):
    def hang_once(call, path):
        if call == "wb" and path.endswith("checkpoint-2/optimizer.pt"):
            ended.wait(60)

    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 1)
    ended = threading.Event()
    build(tiny.ours, tmp_path / "a", drivers.faulty(tmp_path / "mirror", hang_once), max_steps=2).train()
    ended.set()
    assert verdicts((tmp_path / "mirror").as_uri()) == {"checkpoint-2.2": "verified"}


def test_a_retry_keeps_the_files_that_have_arrived(tmp_path):
    def fail_once(call, path):
        if call == "wb" and "checkpoint-2" in path:
            written.append(Path(path).name)
            if written[-1] == "scheduler.pt" and written.count("scheduler.pt") == 1:
                raise ConnectionError("reset")

    written = []
    build(tiny.ours, tmp_path / "a", drivers.faulty(tmp_path / "mirror", fail_once), max_steps=2).train()
    assert (written.count("optimizer.pt"), written.count("scheduler.pt")) == (1, 2)
    assert verdicts((tmp_path / "mirror").as_uri()) == {"checkpoint-2": "verified"}


def test_a_file_too_large_for_one_object_goes_in_pieces(tmp_path, s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pieces, "PIECE_BYTES", 40_000)
    build(tiny.ours, tmp_path / "a", s3, max_steps=2).train()
    store = remote.Remote(s3)
    names = store.listing("checkpoint-2")
    assert "optimizer.pt.piece-0002" in names and max(store.size(f"checkpoint-2/{name}") for name in names) == 40_000
    relaunch(tmp_path / "b", s3, max_steps=4, save_total_limit=1)
    assert faults.events(tmp_path / "b", "resumed")[-1]["checkpoint"] == "checkpoint-2"
    assert verdicts(s3) == {"checkpoint-4": "verified"}


def test_a_checkpoint_that_a_rollback_gave_up_never_returns(tmp_path):
    class Freezing(RobustSFTTrainer):
        """Copies the disk and the mirror as a kill would leave them, between the rollback and its save."""

        def _save_checkpoint(self, *args, **kwargs):
            if faults.events(tmp_path / "live/a", "rollback") and not (tmp_path / "killed").exists():
                skipped = shutil.ignore_patterns("claims", "*.tmp")
                shutil.copytree(tmp_path / "live", tmp_path / "killed", ignore=skipped)
            super()._save_checkpoint(*args, **kwargs)

    def begins_at(disk):
        steps = []
        url = shutil.copytree(tmp_path / "killed/mirror", tmp_path / f"mirror of {disk}").as_uri()
        note = faults.At("on_train_begin", range(99), lambda state, **_: steps.append(state.global_step))
        relaunch(
            tmp_path / "killed" / disk, url, callbacks=[note, faults.At("on_step_end", 5, faults.pause)], **ROLLBACK
        )
        return steps, sorted(verdicts(url))

    def is_mirrored(state, **_):
        processes.wait_for(tmp_path.joinpath(f"live/mirror/checkpoint-{state.global_step}/robust_manifest.json").exists)

    callbacks = [blow_up(6), faults.At("on_step_begin", [2, 4, 6, 8], is_mirrored)]
    callbacks.append(faults.At("on_step_end", 10, faults.pause))
    url = (tmp_path / "live/mirror").as_uri()
    tiny.build(Freezing, tmp_path / "live/a", checkpoint_mirror=url, callbacks=callbacks, **ROLLBACK).train()
    assert "checkpoint-6" not in verdicts(url) and (tmp_path / "killed/mirror/checkpoint-6").exists()
    silence(tmp_path / "killed/a")
    shutil.copytree(tmp_path / "killed/a", tmp_path / "killed/before the quarantine")
    shutil.copytree(tmp_path / "killed/mirror/checkpoint-6", tmp_path / "killed/before the quarantine/checkpoint-6")
    for disk in ("a", "new disk", "before the quarantine"):
        assert begins_at(disk) == ([4], ["checkpoint-2", "checkpoint-4", "checkpoint-5"])


def test_a_rollback_after_a_lost_disk_fetches_its_checkpoint(tmp_path):
    def is_mirrored(**_):
        processes.wait_for((tmp_path / "mirror/checkpoint-4/robust_manifest.json").exists)

    options = {"checkpoint_mirror": (tmp_path / "mirror").as_uri(), **ROLLBACK}
    callbacks = [faults.At("on_step_begin", 4, is_mirrored), blow_up(6), faults.At("on_step_end", 6, faults.pause)]
    tiny.ours(tmp_path / "lost", callbacks=callbacks, **options).train()
    resumed = tiny.trained(tiny.ours(tmp_path / "new", **options), resume_from_checkpoint=True)
    reference = tiny.stock(tmp_path / "stock", max_steps=14, callbacks=[faults.skipping(range(5, 10))])
    assert tiny.same_weights(resumed, tiny.trained(reference))
    fetched = [event["checkpoint"] for event in faults.events(tmp_path / "new", "fetched")]
    assert fetched == ["checkpoint-6", "checkpoint-4"]


@pytest.mark.parametrize(
    ("stops", "limit", "loses_disk"), [([7], 1, False), ([7], None, False), ([4, 5, 7], 2, True), ([8], 1, True)]
)
def test_a_save_at_a_stop_does_not_change_where_a_rollback_goes(tmp_path, stops, limit, loses_disk):
    def launch(*callbacks):
        options = {"max_steps": 12, "save_steps": 3, "max_bad_steps": 3, "max_rollbacks": 1, "save_total_limit": limit}
        if loses_disk:
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
            options["checkpoint_mirror"] = (tmp_path / "mirror").as_uri()
            callbacks += (faults.At("on_step_begin", 6, is_mirrored),)
        trainer = faults.poison_gradient(tiny.ours(tmp_path / "run", callbacks=[*callbacks], **options), [9, 10, 11])
        return tiny.trained(trainer, resume_from_checkpoint=True)

    def is_mirrored(**_):
        processes.wait_for((tmp_path / "mirror/checkpoint-6/robust_manifest.json").exists)

    for step in stops:
        with pytest.raises(faults.Boom):
            launch(faults.At("on_step_begin", step, faults.boom))
    resumed = launch()
    reference = tiny.stock(tmp_path / "stock", max_steps=12, callbacks=[faults.skipping(range(7, 12))])
    assert tiny.same_weights(resumed, tiny.trained(reference))
    assert limit is None or len(faults.checkpoints(tmp_path / "run")) == limit


def test_saves_at_stops_fill_the_places_that_the_limit_leaves(tmp_path):
    options = {"save_steps": 50, "save_total_limit": 3, "max_rollbacks": 1}
    for step in (1, 2, 3, 4):
        with pytest.raises(faults.Boom):
            trainer = tiny.ours(tmp_path, callbacks=[faults.At("on_step_begin", step, faults.boom)], **options)
            trainer.train(resume_from_checkpoint=True)
    assert faults.checkpoints(tmp_path) == [2, 3, 4]


def test_a_resume_among_skipped_steps_leaves_the_sound_checkpoint_in_the_mirror(tmp_path):
    def launch(disk, *callbacks):
        options = {"checkpoint_mirror": (tmp_path / "mirror").as_uri(), "save_total_limit": 1, **ROLLBACK}
        trainer = faults.poison_gradient(tiny.ours(tmp_path / disk, callbacks=[*callbacks], **options), [6, 7, 8])
        trainer.train(resume_from_checkpoint=True)

    def is_mirrored(**_):
        processes.wait_for((tmp_path / "mirror/checkpoint-4/robust_manifest.json").exists)

    launch("first", faults.At("on_step_begin", 4, is_mirrored), faults.At("on_step_end", 6, faults.pause))
    launch("second", faults.At("on_step_end", 7, faults.pause))
    launch("third")
    assert [event["checkpoint"] for event in faults.events(tmp_path / "third", "rollback")] == ["checkpoint-4"]


def silence(folder):
    """Makes a copied status say that its job has been dead for long."""
    write_json(folder / "_robust/status.json", {**faults.status(folder), "heartbeat": 0})


def test_the_command_fails_after_saving_if_the_last_upload_did(tmp_path, monkeypatch):
    def refuse(call, path):
        if call == "wb" and "checkpoint-" in path:
            raise OSError("the quota is used up")

    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 0.5)
    trainer = build(tiny.ours, tmp_path / "a", drivers.faulty(tmp_path / "mirror", refuse), max_steps=2)
    with pytest.raises(CheckpointError, match="not in the mirror.*quota"):
        sft.run(trainer)
    assert (tmp_path / "a/model.safetensors").is_file() and main(["status", str(tmp_path / "a")]) == 0
    again = build(tiny.ours, tmp_path / "a", (tmp_path / "mirror").as_uri(), max_steps=2, resume_from_checkpoint=True)
    assert sft.run(again) == 0 and faults.checkpoints(tmp_path / "mirror") == [2]


@pytest.mark.parametrize(
    "spelling", ["local://{}/run", "simplecache::file://{}/run/m", "file://{}/link/m", "faulty://{}/run/m"]
)
def test_a_mirror_in_output_dir_is_refused_in_any_spelling(tmp_path, spelling):
    drivers.faulty(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "run")
    with pytest.raises(ConfigError, match="lies in output_dir"):
        build(tiny.ours, tmp_path / "run", spelling.format(tmp_path)).train()


@pytest.mark.parametrize(
    ("url", "has_credentials"),
    [
        ("https://madeup@host.invalid/run", True),
        ("sftp://A1b2C3d4A1b2C3d4A1b2@host.invalid/run", True),
        ("simplecache::s3://me:made/up@bucket/run", True),
        ("az://container/run?sv=2024&sig=madeup", True),
        ("s3://bucket/run?X-Amz-Credential=madeup", True),
        ("https://host.invalid/run?t=A1b2C3d4A1b2C3d4", True),
        ("s3://bucket/run?endpoint_override=me%3Amadeup%40host.invalid", True),
        ("sftp://alice@host.invalid:2222/run", False),
        ("abfs://checkpoints20240101@account.invalid/run", False),
        ("hdfs://host.invalid:8020/user/alice@corp.invalid/run", False),
        ("s3://bucket/keys/0123456789abcdef0123?region=eu-west-1&scheme=http&endpoint_override=localhost:9000", False),
    ],
)
def test_a_url_with_credentials_is_refused(tmp_path, url, has_credentials):
    with pytest.raises(ConfigError, match="holds credentials") if has_credentials else contextlib.nullcontext():
        assert tiny.arguments(tmp_path, RobustSFTConfig, checkpoint_mirror=url).checkpoint_mirror == url
