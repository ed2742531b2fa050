"""A stopped LoRA run with ``fast_steps``, registered state and a mirror resumes and exports, as commit 5f3cf26 left it.

SIGTERM stopped it in step 4 of 6. ``unbroken.json`` has the adapter that the same script ends with when left alone.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

from robust_trainer.cli import main
from tests import faults, stored_runs, tiny

pytestmark = pytest.mark.versioned

FIXTURES = Path(__file__).parent / "fixtures/format1_lora"


@pytest.fixture(params=[(4, 38), (5, 27)], ids=str)
def written_on(request, tmp_path, monkeypatch):
    """The release of transformers that wrote the run, a copy of which is now the working directory."""
    if request.param > tiny.TRANSFORMERS:
        pytest.skip("transformers doesn't read what a later one wrote")
    stored = FIXTURES / "transformers-{}.{}".format(*request.param)
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "job"))
    return request.param


@pytest.mark.parametrize("disk", ["kept", "lost"])
def test_it_resumes_to_the_unbroken_runs_weights(written_on, disk):
    if disk == "lost":
        shutil.rmtree("run")
    trainer, counter = stored_runs.lora_run()
    trainer.train(resume_from_checkpoint=True)
    assert faults.events("run", "resumed")[0]["checkpoint"] == "checkpoint-4"
    assert counter.steps == [1, 2, 3, 4, 5, 6]
    assert main(["verify", "file://mirror"]) == 0
    assert faults.checkpoints("mirror") == [4, 6]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {6}
    if written_on == tiny.TRANSFORMERS:  # Other stacks shuffle and weigh the rows in other ways.
        unbroken = torch.tensor(json.loads(Path("unbroken.json").read_text())["weights"])
        torch.testing.assert_close(stored_runs.adapter_weights(trainer), unbroken, rtol=0, atol=1e-5)
        changed = {event["setting"] for event in faults.events("run", "setting_changed")}
        assert changed <= {"robust_trainer", "torch"}  # Two stacks have transformers 4.38, beside different torches.


def test_it_exports(written_on):
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert main(["export", "run", "--to", "merged"]) == 0
    trained = tiny.logits(PeftModel.from_pretrained(load("base"), "run/checkpoint-4"))
    torch.testing.assert_close(tiny.logits(load("merged")), trained, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(tiny.logits(load("base")), trained, rtol=1e-4, atol=1e-5)
