"""An export of each engine's checkpoint computes what the ranks' model did."""

import peft
import pytest
import torch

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
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    assert processes.run_ranks(train, engine, tmp_path) == [0, 0]
    for gathered in tmp_path.glob("run/checkpoint-4/model.safetensors"):  # So that the engine's own file is read.
        gathered.unlink()
        for ours in list(gathered.parent.glob("robust_*")):
            ours.unlink()
    assert runs.export(tmp_path) == 0
    expected = torch.load(tmp_path / "logits-0.pt")
    torch.testing.assert_close(runs.logits(runs.load(tmp_path / "out")), expected, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(untrained, expected, atol=1e-4)
