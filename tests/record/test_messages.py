import logging
import os
import subprocess
import sys

import pytest

from robust_trainer.record.messages import logger
from tests import faults, tiny


@pytest.mark.parametrize("configured", [False, True])
def test_a_warning_has_its_own_line_beside_the_progress_bar(tmp_path, capsys, monkeypatch, configured):
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(sys.stderr)] * configured)
    faults.poison_loss(tiny.ours(tmp_path, disable_tqdm=False, logging_steps=100), [3]).train()
    said = capsys.readouterr().err
    lines = [line for line in said.split("\n") if "skip" in line.lower()]
    assert "%|" in said and lines and not [line for line in lines if "%|" in line]


def test_a_closed_pipe_raises_nothing(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "robust_trainer", "status", tmp_path]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == 2
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream := os.fdopen(writer, "w"))
        logger.warning("unread")
        with pytest.raises(BrokenPipeError):
            stream.close()
        logger.warning("unread")
