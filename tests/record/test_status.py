import errno
import json
import resource
from pathlib import Path

import pytest

from robust_trainer.cli import main
from robust_trainer.record import status
from tests import faults, processes, tiny


def no_room(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def fail_on_a_full_disk(folder):
    def fill(**_):
        Path.write_text = no_room
        size = (folder / "_robust/status.json").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        raise RuntimeError("The writer failed. " + "x" * 9000)

    with pytest.raises(RuntimeError):
        tiny.ours(folder, callbacks=[faults.At("on_step_end", 2, fill)]).train()


def test_a_failure_on_a_full_disk_is_recorded_in_the_room_that_the_status_has(tmp_path, capsys):
    processes.run(fail_on_a_full_disk, tmp_path)
    assert (main(["status", str(tmp_path)]), main(["report", str(tmp_path)])) == (1, 0)
    said = " ".join(capsys.readouterr().out.split())
    assert said.startswith("state failed disk full") and "The writer failed" in said
    assert "Free some disk space" in (tmp_path / "report.html").read_text()


def test_the_heartbeat_outlasts_a_full_disk(tmp_path, monkeypatch):
    file = status.StatusFile(tmp_path, True)
    file.write(step=1)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", no_room)
        file.fields.update(heartbeat=0, step=2)
        file.beat()
    found = status.read_status(tmp_path)
    assert (found["state"], found["step"], found["disk_full"]) == ("running", 2, True)
    file.write()
    assert "disk_full" not in status.read_status(tmp_path)


def test_a_paused_run_blames_no_signal(tmp_path, capsys):
    status.StatusFile(tmp_path, True).write(state="interrupted", stopped_early=True, step=2, max_steps=6)
    (tmp_path / "_robust/events.jsonl").write_text(json.dumps({"kind": "interrupted", "signal": None}))
    assert main(["status", str(tmp_path)]) == 0
    assert "interrupted: a callback paused it" in capsys.readouterr().out
    for _ in range(2):
        main(["report", str(tmp_path)])
        assert "A callback paused it" in (tmp_path / "report.html").read_text()
        (tmp_path / "_robust/status.json").unlink(missing_ok=True)
