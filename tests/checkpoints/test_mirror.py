"""``checkpoint_mirror``: the machine is lost with its disk, and the run goes on from the mirror."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

from robust_trainer import CheckpointError, ConfigError
from robust_trainer.checkpoints import upload
from robust_trainer.checkpoints.mirror import Mirror
from robust_trainer.cli import main
from robust_trainer.storage.remote import Remote
from tests import faults, minio, processes, tiny
from tests.checkpoints.test_resume import damage
from tests.guards.test_steps import ROLLBACK, blow_up

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if minio.PROGRAM is None:
        assert not os.environ.get("ROBUST_TRAINER_REQUIRE_MINIO"), "minio is not on the PATH"
        pytest.skip("needs minio on the PATH")
    server = minio.Server(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3(server):
    os.environ.update(server.environment)
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def local(tmp_path):
    return (tmp_path / "mirror").as_uri().replace("mirror", "mirr%6Fr")  # As for a space.


@pytest.fixture(params=["local", "s3"])
def url(request):
    return request.getfixturevalue(request.param)


def build(kind, folder, url=None, **options):
    defaults = {"model": tiny.model(attention_dropout=0.2), "save_steps": 2, "max_steps": 8}
    return kind(folder, **{**defaults, **({"checkpoint_mirror": url} if url else {}), **options})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tiny.trained(build(tiny.stock, tmp_path_factory.mktemp("stock")))


def verdicts(url):
    return {row["name"]: row["verdict"] for row in Mirror(Remote(url)).survey(reads=True)}


def caught_up(folder):
    """Holds training after each save until the mirror has it, so that none is skipped."""

    def wait(state, **_):
        name = f"checkpoint-{state.global_step}"
        processes.wait_for(lambda: faults.status(folder)["mirror"]["last_checkpoint"] == name, 30)

    return faults.At("on_step_begin", [2, 4, 6], wait)


def paused_at(step, folder, url, **options):
    callbacks = [caught_up(folder), faults.At("on_step_end", step, faults.pause)]
    return tiny.trained(build(tiny.ours, folder, url, callbacks=callbacks, **options))


def assert_resumes(folder, url, step, unbroken, **options):
    resumed = tiny.trained(build(tiny.ours, folder, url, **options), resume_from_checkpoint=True)
    assert faults.events(folder, "resumed")[-1]["checkpoint"] == f"checkpoint-{step}"
    assert tiny.same_weights(resumed, unbroken)


@pytest.mark.versioned
def test_a_new_machine_goes_on_from_the_mirror(tmp_path, url, unbroken):
    with pytest.raises(faults.Boom):
        build(tiny.ours, tmp_path / "a", url, callbacks=[faults.At("on_step_end", 5, faults.boom)]).train()
    assert_resumes(tmp_path / "b", url, 5, unbroken, save_total_limit=1)
    assert [row["current_steps"] for row in faults.log_rows(tmp_path / "b")] == [*range(1, 9), 8]
    assert (faults.status(tmp_path / "b")["attempt"], len(faults.events(tmp_path / "b", "failed"))) == (2, 1)
    assert verdicts(url) == {"checkpoint-8": "verified"}
    assert faults.checkpoints(tmp_path / "b") == [8]
    assert not faults.events(tmp_path / "b", "mirror_error")
    assert json.loads(Remote(url).read("_robust/status.json"))["state"] == "finished"


@pytest.mark.parametrize("option", ["background_save", "fast_steps", "trim_padding"])
def test_a_new_machine_goes_on_under_other_options(tmp_path, local, option):
    options = {option: True, "save_total_limit": 1}
    unbroken = tiny.trained(build(tiny.ours, tmp_path / "unbroken", **options))
    build(tiny.ours, tmp_path / "a", local, callbacks=[faults.At("on_step_end", 5, faults.pause)], **options).train()
    assert_resumes(tmp_path / "b", local, 5, unbroken, **options)
    assert verdicts(local) == {"checkpoint-8": "verified"}


def test_a_rollback_holds_on_a_new_machine(tmp_path, local):
    unbroken = tiny.trained(build(tiny.ours, tmp_path / "unbroken", callbacks=[blow_up(6)], **ROLLBACK))
    callbacks = [blow_up(6), faults.At("on_step_end", 10, faults.pause)]
    build(tiny.ours, tmp_path / "a", local, callbacks=callbacks, **ROLLBACK).train()
    assert_resumes(tmp_path / "b", local, 10, unbroken, **ROLLBACK)
    assert len(faults.events(tmp_path / "b", "rollback")) == 1


def test_checkpoints_of_the_model_alone_are_mirrored(tmp_path, local):
    build(tiny.ours, tmp_path / "a", local, save_only_model=True, save_total_limit=1).train()
    assert verdicts(local) == {"checkpoint-8": "verified"}


def test_stock_starts_over_on_a_new_machine(tmp_path):
    (tmp_path / "b").mkdir()
    with pytest.raises(ValueError, match="No valid checkpoint"):
        build(tiny.stock, tmp_path / "b").train(resume_from_checkpoint=True)


def test_an_older_folder_catches_up(tmp_path, local, unbroken):
    paused_at(2, tmp_path / "a", local)
    pause = faults.At("on_step_end", 6, faults.pause)
    build(tiny.ours, tmp_path / "b", local, callbacks=[pause]).train(resume_from_checkpoint=True)
    assert_resumes(tmp_path / "a", local, 6, unbroken)
    assert faults.status(tmp_path / "a")["attempt"] == 3


def test_a_damaged_copy_on_either_side_is_passed_over(tmp_path, local, unbroken):
    paused_at(6, tmp_path / "a", local)
    shutil.copytree(tmp_path / "mirror", tmp_path / "twin")
    damage(tmp_path / "a/checkpoint-6/optimizer.pt", "flipped")
    assert_resumes(tmp_path / "a", (tmp_path / "twin").as_uri(), 6, unbroken)
    damage(tmp_path / "mirror/checkpoint-6/optimizer.pt", "flipped")
    assert verdicts(local)["checkpoint-6"] == "damaged"
    assert_resumes(tmp_path / "b", local, 4, unbroken, save_total_limit=1)
    assert len(faults.events(tmp_path / "b", "mirror_damaged")) == 1
    assert verdicts(local) == {"checkpoint-8": "verified"}


@pytest.mark.parametrize("how", ["flipped", "missing"])
@pytest.mark.parametrize("name", ["model.safetensors", "robust_manifest.json"])
def test_a_mirror_with_only_a_damaged_copy_is_no_fresh_start(tmp_path, local, name, how):
    paused_at(2, tmp_path / "a", local)
    damage(tmp_path / "mirror/checkpoint-2" / name, how)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="No checkpoint.*mirror"):
            build(tiny.ours, tmp_path / "b", local).train(resume_from_checkpoint=True)


def first_is_best():
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    best["accept_findings"] = ["best_is_worst"]
    return {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2, **best}


@pytest.mark.parametrize("first", ["stock", "branch"])
def test_what_a_run_inherits_comes_along(tmp_path, local, first):
    stock = tiny.trained(build(tiny.stock, tmp_path / "stock", **first_is_best()))
    if first == "stock":
        build(
            tiny.stock, tmp_path / "a", callbacks=[faults.At("on_step_end", 4, faults.pause)], **first_is_best()
        ).train()
    else:
        paused_at(6, tmp_path / "a", local, **first_is_best())
    dying = build(
        tiny.ours, tmp_path / "a", local, callbacks=[faults.At("on_step_begin", 4, faults.boom)], **first_is_best()
    )
    with pytest.raises(faults.Boom):
        dying.train(str(tmp_path / "a/checkpoint-4"))
    assert_resumes(tmp_path / "b", local, 4, stock, **first_is_best())


def test_the_best_model_comes_along(tmp_path, local):
    options = {"save_total_limit": 1, **first_is_best()}
    stock = tiny.trained(build(tiny.stock, tmp_path / "stock", **options))
    paused_at(6, tmp_path / "a", local, **options)
    assert list(verdicts(local)) == ["checkpoint-2", "checkpoint-6"]
    assert_resumes(tmp_path / "b", local, 6, stock, **options)


def test_another_runs_files_are_never_deleted(tmp_path, url, unbroken):
    paused_at(4, tmp_path / "a", url, learning_rate=1e-3)
    remote = Remote(url)
    remote.write("checkpoint-6/notes.txt", b"mine")
    before = remote.read("checkpoint-4/model.safetensors")
    paused_at(6, tmp_path / "b", url, save_total_limit=1)
    assert faults.events(tmp_path / "b", "earlier_run")
    assert_resumes(tmp_path / "c", url, 6, unbroken, save_total_limit=1)
    assert [name for name, verdict in verdicts(url).items() if verdict == "verified"] == [
        f"checkpoint-{step}" for step in (2, 4, 8)
    ]
    assert (remote.read("checkpoint-4/model.safetensors"), remote.read("checkpoint-6/notes.txt")) == (before, b"mine")
    assert remote.read("_robust/earlier/trainer_log.jsonl")


def test_a_folder_keeps_to_its_own_run_beside_an_unrelated_mirror(tmp_path, local, unbroken):
    paused_at(6, tmp_path / "other", local, learning_rate=1e-3)
    build(tiny.ours, tmp_path / "a", callbacks=[faults.At("on_step_end", 2, faults.pause)]).train()
    assert_resumes(tmp_path / "a", local, 2, unbroken)
    assert list(tmp_path.glob("mirror/_robust/earlier/run-*/trainer_log.jsonl"))


@pytest.mark.parametrize("left", ["nothing", "a status that was never uploaded", "a checkpoint"])
def test_a_disk_from_before_the_first_upload_comes_back(tmp_path, local, unbroken, left):
    dying = faults.At("on_step_begin", 2 * (left == "a checkpoint"), faults.boom)
    with pytest.raises(faults.Boom):
        build(tiny.ours, tmp_path / "a", local, callbacks=[dying]).train(resume_from_checkpoint=True)
    if left != "nothing":
        shutil.rmtree(tmp_path / "mirror" / ("checkpoint-2" if left == "a checkpoint" else ""))
    pause = faults.At("on_step_end", 6, faults.pause)
    build(tiny.ours, tmp_path / "b", local, callbacks=[pause]).train(resume_from_checkpoint=True)
    assert_resumes(tmp_path / "a", local, 6, unbroken)


def test_another_runs_namesake_is_not_taken_for_the_best(tmp_path, local):
    stock = tiny.trained(build(tiny.stock, tmp_path / "stock", **first_is_best()))
    paused_at(2, tmp_path / "run", local, learning_rate=1e-3, **first_is_best())
    (tmp_path / "run").rename(tmp_path / "first disk")
    paused_at(6, tmp_path / "run", local, **first_is_best())
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "first disk").rename(tmp_path / "run")
    assert_resumes(tmp_path / "run", local, 6, stock, **first_is_best())


def test_going_back_by_name_holds_against_the_mirror_and_deletes_nothing_there(tmp_path, local):
    paused_at(8, tmp_path / "a", local)
    for step in (6, 8):
        shutil.rmtree(tmp_path / f"a/checkpoint-{step}")
    pause = faults.At("on_step_end", 5, faults.pause)
    build(tiny.ours, tmp_path / "a", local, save_total_limit=1, callbacks=[pause]).train(tmp_path / "a/checkpoint-4")
    build(tiny.ours, tmp_path / "b", local).train(resume_from_checkpoint=True)
    assert faults.events(tmp_path / "b", "resumed")[-1]["checkpoint"] == "checkpoint-5"
    assert verdicts(local)["checkpoint-2"] == "verified"


def test_a_restart_with_smaller_batches_still_knows_its_checkpoint(tmp_path, local):
    def run_short(args, **_):
        if not has_failed:
            has_failed.append(True)
            raise RuntimeError("CUDA out of memory.")

    has_failed = []
    options = {"auto_find_batch_size": True, "ignore_data_skip": True}
    paused_at(2, tmp_path / "a", local, **options)
    callbacks = [faults.At("on_step_begin", 3, run_short)]
    callbacks.append(faults.At("on_train_begin", 2, lambda **_: faults.boom() if has_failed else None))
    with pytest.raises(faults.Boom):
        build(tiny.ours, tmp_path / "a", local, callbacks=callbacks, **options).train(resume_from_checkpoint=True)
    build(tiny.ours, tmp_path / "b", local, **options).train(resume_from_checkpoint=True)
    assert len(faults.events(tmp_path / "b", "resumed")) == 3


def train_until_killed(folder, url):
    dawdle = faults.At("on_step_end", range(999), lambda **_: time.sleep(0.1))
    build(tiny.ours, folder, url, max_steps=999, save_total_limit=1, callbacks=[dawdle]).train()


def test_a_second_live_job_is_refused(tmp_path, local):
    first = processes.start(train_until_killed, tmp_path / "a", local)
    try:
        processes.wait_for(lambda: list(tmp_path.glob("mirror/checkpoint-*/robust_manifest.json")))
        with pytest.raises(CheckpointError, match=f"Another live job is mirroring.*process {first.pid}"):
            build(tiny.ours, tmp_path / "b", local).train(resume_from_checkpoint=True)
    finally:
        first.kill()
        first.join()


def test_a_copy_that_lost_a_file_on_the_way_gets_no_manifest(tmp_path, local, monkeypatch):
    writing = Remote.writing
    lost = []

    def losing(remote, name):
        if name.startswith("checkpoint-8/") and not lost:
            lost.extend(path.unlink() for path in tmp_path.glob("mirror/checkpoint-8/*.safetensors"))
        return writing(remote, name)

    monkeypatch.setattr(Remote, "writing", losing)
    build(tiny.ours, tmp_path / "a", local, save_total_limit=1).train()
    assert lost and verdicts(local) == {"checkpoint-8": "verified"}


def last_upload_is_slow(folder, url, failures, stop=None, **options):
    """It takes about twice as long as anything waits without progress."""
    upload.PATIENCE_SECONDS = 1.5
    upload.PATIENCE_ON_A_SIGNAL = 1.5
    upload._LONGEST_PAUSE_SECONDS = 0.1
    writing = Remote.writing
    failed = []

    def slowly(remote, name):
        if name.startswith("checkpoint-4/"):
            time.sleep(0.25 * (failures < 9))
            if name.endswith("robust_manifest.json") and len(failed) < failures:
                failed.append(name)
                raise OSError("the quota is used up")
        return writing(remote, name)

    Remote.writing = slowly
    callbacks = [faults.At("on_step_begin", 3, faults.send(stop))] if stop else []
    build(tiny.ours, folder, url, max_steps=8 if stop else 4, callbacks=callbacks, **options).train()


def test_the_last_upload_outlasts_a_setback_and_the_hang_timeout(tmp_path, local):
    code = processes.run(last_upload_is_slow, tmp_path / "a", local, 1, signal.SIGTERM, hang_timeout=4)
    assert (code, verdicts(local)["checkpoint-4"]) == (128 + signal.SIGTERM, "verified")


def test_an_upload_that_always_fails_at_its_end_lets_the_run_end(tmp_path, local):
    assert processes.run(last_upload_is_slow, tmp_path / "a", local, 10**6, **first_is_best()) == 0
    assert "checkpoint-4 is not in the mirror" in faults.events(tmp_path / "a", "not_mirrored")[0]["message"]


def test_a_slow_mirror_skips_to_the_newest_and_never_holds_up_training(tmp_path, local, monkeypatch):
    trained = threading.Event()
    writing = Remote.writing
    begun = []

    def held_back(remote, name):
        if name.endswith("optimizer.pt"):
            begun.append(name.split("/")[0])
            assert trained.wait(60)
        return writing(remote, name)

    monkeypatch.setattr(Remote, "writing", held_back)
    callbacks = [faults.At("on_step_begin", 2, lambda **_: processes.wait_for(lambda: begun))]
    callbacks.append(faults.At("on_train_end", 8, lambda **_: trained.set()))
    build(tiny.ours, tmp_path / "a", local, save_total_limit=1, callbacks=callbacks).train()
    assert begun == ["checkpoint-2", "checkpoint-8"]
    assert (verdicts(local), faults.checkpoints(tmp_path / "a")) == ({"checkpoint-8": "verified"}, [8])
    assert not faults.events(tmp_path / "a", "not_mirrored")


def die_while_uploading(folder, url, method, ending):
    def dying(remote, name):
        if name.endswith(ending):
            os.kill(os.getpid(), signal.SIGKILL)
        return plain(remote, name)

    plain = getattr(Remote, method)
    setattr(Remote, method, dying)
    build(tiny.ours, folder, url, save_total_limit=1, callbacks=[caught_up(folder)]).train()


@pytest.mark.parametrize(
    ("method", "ending", "step"),
    [
        ("writing", "checkpoint-4/optimizer.pt", 2),
        ("writing", "checkpoint-4/robust_manifest.json", 2),
        ("remove", "checkpoint-4/robust_unfinished", 4),
        ("remove", "checkpoint-2/optimizer.pt", 4),
    ],
)
def test_a_kill_during_an_upload(tmp_path, server, s3, unbroken, method, ending, step):
    died = processes.run(die_while_uploading, tmp_path / "a", s3, method, ending, environment=server.environment)
    assert died == -signal.SIGKILL
    assert_resumes(tmp_path / "b", s3, step, unbroken, save_total_limit=1)
    assert verdicts(s3) == {"checkpoint-8": "verified"}


def preempted(folder, url):
    build(tiny.ours, folder, url, callbacks=[faults.At("on_step_begin", 2, faults.send(signal.SIGTERM))]).train()


def test_a_signal_finishes_the_last_upload(tmp_path, server, s3, unbroken):
    assert processes.run(preempted, tmp_path / "a", s3, environment=server.environment) == 128 + signal.SIGTERM
    assert json.loads(Remote(s3).read("_robust/status.json"))["state"] == "interrupted"
    assert_resumes(tmp_path / "b", s3, 3, unbroken)


def test_an_outage_is_said_once_and_outlasted(tmp_path, server, s3, unbroken):
    def restart(**_):
        processes.wait_for(lambda: faults.status(tmp_path)["mirror"]["error"])
        server.start()

    callbacks = [faults.At("on_step_end", 1, lambda **_: server.stop()), faults.At("on_step_end", 7, restart)]
    assert tiny.same_weights(tiny.trained(build(tiny.ours, tmp_path, s3, callbacks=callbacks)), unbroken)
    assert len(faults.events(tmp_path, "mirror_error")) == 1
    assert faults.status(tmp_path)["mirror"] == {"url": s3, "last_checkpoint": "checkpoint-8", "error": None}
    assert verdicts(s3)["checkpoint-8"] == "verified"


def test_an_outage_at_the_end_and_at_a_resume(tmp_path, server, s3, monkeypatch):
    monkeypatch.setattr(upload, "PATIENCE_SECONDS", 1)
    try:
        build(tiny.ours, tmp_path / "a", s3, callbacks=[faults.At("on_step_end", 7, lambda **_: server.stop())]).train()
        assert "checkpoint-8 is not in the mirror" in faults.events(tmp_path / "a", "not_mirrored")[0]["message"]
        for thread in [one for one in threading.enumerate() if one.name == "robust_trainer.mirror"]:
            thread.join(30)
            assert not thread.is_alive()
        trainer = build(tiny.ours, tmp_path / "b", s3)
        with pytest.raises(CheckpointError, match="can't be used"):
            trainer.train(resume_from_checkpoint=True)
        assert trainer.state.global_step == 0
    finally:
        server.start()
    build(tiny.ours, tmp_path / "a", s3).train(resume_from_checkpoint=True)
    assert verdicts(s3)["checkpoint-8"] == "verified"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("s3:/bucket/run", "is no URL"),
        ("s3://me:hunter2secret@bucket/run", "holds credentials"),
        ("nonesuch://bucket/run", "no URL of a folder"),
        ("oci://bucket/run", "driver for oci:// is not installed"),
        ("file://{}/run/inside", "lies in output_dir"),
        ("file://{}/file/below", "can't be used"),
    ],
)
def test_a_bad_mirror_is_refused_before_step_one(tmp_path, given, message):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=message) as error:
        build(
            tiny.ours, tmp_path / "run", given.format(tmp_path), callbacks=[faults.At("on_step_begin", 0, faults.boom)]
        ).train()
    assert "hunter2" not in str(error.value)


def test_no_access_is_refused_and_credentials_are_never_recorded(tmp_path, s3):
    paused_at(2, tmp_path, s3)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and minio.PASSWORD.encode() in path.read_bytes()]
    for url, secret in (("s3://no-such-bucket/run", minio.PASSWORD), (s3, "another-password")):
        os.environ["AWS_SECRET_ACCESS_KEY"] = secret
        with pytest.raises(ConfigError, match="can't be used"):
            build(tiny.ours, tmp_path / "b", url).train()


def test_the_commands_take_the_url(tmp_path, s3, capsys, monkeypatch):
    paused_at(4, tmp_path / "a", s3)
    monkeypatch.chdir(tmp_path)
    code = f"import sys, robust_trainer.cli as c; c.main(['status', '--json', {s3!r}]); "
    code += "assert 'torch' not in sys.modules"
    status = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]))
    assert (status["state"], status["step"], status["mirror"]["last_checkpoint"]) == ("interrupted", 4, "checkpoint-4")
    assert (main(["verify", s3]), main(["report", s3])) == (0, 0)
    assert s3 in (page := (tmp_path / "report.html").read_text()) and "Resume from checkpoint-4" in page
    weights = Remote(s3).read("checkpoint-4/model.safetensors")
    Remote(s3).write("checkpoint-4/model.safetensors", weights[::-1])
    assert (main(["verify", s3]), main(["status", f"{s3}-typo"])) == (1, 2)
    assert "model.safetensors doesn't match its checksum" in capsys.readouterr().out
