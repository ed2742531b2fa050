"""``status``, ``verify`` and ``report``, and ``plot_loss``."""

import json
import shutil
import subprocess
import sys

import pytest

from robust_trainer import ConfigError
from robust_trainer.cli import main
from robust_trainer.record import status
from tests import faults, tiny


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    evaluation = {"eval_dataset": tiny.rows(2), "eval_strategy": "steps", "eval_steps": 2}
    trainer = tiny.ours(
        folder, save_steps=2, plot_loss=True, callbacks=[faults.At("on_step_begin", 5, faults.boom)], **evaluation
    )
    with pytest.raises(faults.Boom):
        faults.poison_loss(trainer, [2]).train()
    return folder


def test_a_failed_run_gets_its_plots_and_report(failed):
    assert (failed / "training_loss.png").is_file() and (failed / "training_eval_loss.png").is_file()
    assert "Boom" in (failed / "report.html").read_text()


def test_missing_matplotlib_is_reported_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    trainer = tiny.ours(tmp_path, plot_loss=True)
    with pytest.raises(ConfigError, match="plot"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_status(failed, capsys):
    assert main(["status", str(failed)]) == 1
    assert "Boom on rank 0: injected" in capsys.readouterr().out
    main(["status", str(failed), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["state"], found["step"], found["last_checkpoint"]) == ("failed", 5, "checkpoint-5")
    assert found["interventions"] == {"step_skipped": 1}


def test_a_run_that_died_without_a_word_is_killed(failed, tmp_path):
    (tmp_path / "_robust").mkdir()
    (tmp_path / "_robust/status.json").write_text(
        json.dumps({**faults.status(failed), "state": "running", "heartbeat": 1})
    )
    assert status.read_status(tmp_path)["state"] == "killed"


def test_the_status_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["sft", "--hub_token", "hf_a", "--hub-token=hf_b", "--eos_token", "<eos>"])
    assert status.StatusFile(tmp_path, False).fields["command"][1:] == [
        "--hub_token",
        "***",
        "--hub-token=***",
        "--eos_token",
        "<eos>",
    ]


def test_verify(failed, tmp_path, capsys):
    folder = shutil.copytree(failed, tmp_path / "run")
    assert main(["verify", str(folder)]) == 0
    (folder / "checkpoint-4/optimizer.pt").unlink()
    capsys.readouterr()
    assert main(["verify", str(folder), "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [row["problems"] for row in rows] == [[], ["optimizer.pt is missing"], []]
    assert main(["verify", str(folder / "checkpoint-2")]) == 0
    assert main(["verify", str(tmp_path)]) == 1


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["stats"], "status"),
        (["status", ".", "--jsno"], "--json"),
        (["report", "nowhere"], "not a folder"),
        (["verify"], "DIR"),
    ],
)
def test_bad_input_is_one_line_and_exit_two(capsys, words, hint):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert hint in line


def test_reading_a_folder_imports_no_torch(failed, tmp_path):
    program = (
        "import sys; from robust_trainer.cli import main; run, page = sys.argv[1:];"
        "main(['status', run]); main(['verify', run]); main(['report', run, '--output', page]);"
        "sys.exit('torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", program, failed, tmp_path / "page.html"], capture_output=True).returncode
        == 0
    )
    assert (tmp_path / "page.html").is_file()
