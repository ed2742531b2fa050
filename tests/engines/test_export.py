"""An export of each engine's checkpoint computes what the ranks' model did."""

import dataclasses
import os
import pickle

import peft
import pytest
import torch
import transformers

from robust_trainer import RobustTrainerError
from robust_trainer.export import Request, export
from tests import processes, tiny
from tests.engines import engine as engines
from tests.export import runs

pytestmark = pytest.mark.engines

if engines.HAS_DEEPSPEED:
    CASES = ["zero2-lora", "zero3-ungathered", "zero3-lora-ungathered"]
elif tiny.TRANSFORMERS >= (5, 0):
    CASES = ["fsdp1", "fsdp2-lora", "fsdp2-sharded", "fsdp1-sharded-lora"]
else:
    CASES = engines.ENGINES[-1:]


def train(engine, folder):
    options = {"model": runs.load(folder / "base"), "max_steps": 4, "save_steps": 4, "learning_rate": 3e-2}
    if engine == "zero2-lora":  # Only the shards hold a weight that is trained outside the adapter.
        options |= {"model": peft.get_peft_model(options["model"], tiny.lora()), "peft_config": None}
        options["model"].get_base_model().model.norm.weight.requires_grad_()
    trainer = tiny.trained(engines.build(tiny.ours, engine, folder / "run", **options))
    with torch.no_grad():
        trainer.model_wrapped.eval()
        torch.save(trainer.model_wrapped(input_ids=runs.TOKENS).logits, folder / f"logits-{engines.rank()}.pt")


@pytest.mark.parametrize("engine", CASES)
def test_export(engine, tmp_path):
    untrained = runs.logits(runs.base(tmp_path, tie_word_embeddings=True))
    tiny.tokenizer(chat_template="the base's").save_pretrained(tmp_path / "base")
    assert processes.run_ranks(train, engine, tmp_path) == [0, 0]
    for gathered in tmp_path.glob("run/checkpoint-4/model.safetensors"):  # So that the engine's own file is read.
        gathered.unlink()
        for ours in list(gathered.parent.glob("robust_*")):
            ours.unlink()
    assert runs.export(tmp_path) == 0
    expected = torch.load(tmp_path / "logits-0.pt")
    torch.testing.assert_close(runs.logits(runs.load(tmp_path / "out")), expected, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(untrained, expected, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHAT_TEMPLATE
    if engine in ("zero3-ungathered", "fsdp2-sharded"):
        assert_runs_no_code_unless_trusted(tmp_path)


class Touch:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def assert_runs_no_code_unless_trusted(folder):
    checkpoint = folder / "run/checkpoint-4"
    for ours in checkpoint.glob("robust_*"):  # The checksums would give the change away.
        ours.unlink()
    for file in checkpoint.glob("pytorch_model_fsdp_0/.metadata"):
        metadata = pickle.loads(file.read_bytes())
        metadata.planner_data = Touch(folder / "ran")
        file.write_bytes(pickle.dumps(metadata))
    for file in checkpoint.glob("global_step*/*rank_0_mp_rank_00_optim_states.pt"):
        torch.save(torch.load(file, weights_only=False) | {"more": Touch(folder / "ran")}, file)
    request = Request(checkpoint, folder / "again")
    with pytest.raises(RobustTrainerError, match="mkdir.*--trust-remote-code"):
        export(request)
    assert not (folder / "ran").exists()
    export(dataclasses.replace(request, trust_remote_code=True))
    assert (folder / "ran").exists()
