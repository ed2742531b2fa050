"""What only a GPU can show. Each test is skipped without CUDA."""

import os

import pytest
import torch
import trl
from datasets import Dataset

from robust_trainer import RobustSFTTrainer
from robust_trainer.guards.values import plain_json
from tests import faults, processes, tiny
from tests.preflight.cases import pad
from tests.step.test_fast import CHECKPOINTING, behind_prompts, notices
from tests.step.test_pieces import build as build_ragged

pytestmark = pytest.mark.gpu

SETUPS = {
    "fp16": {"fp16": True},
    "bf16": {"bf16": True},
    "fused adamw": {"optim": "adamw_torch_fused"},
    "fp16 with fused adamw": {"fp16": True, "optim": "adamw_torch_fused"},
    "background saves": {"bf16": True, "background_save": True},
}


def in_own_process(function, *args):
    """accelerate remembers its device and precision for the life of a process."""
    assert processes.run(function, *args, environment={"CUDA_VISIBLE_DEVICES": "0"}) == 0


def build(kind, folder, **options):
    if kind is tiny.stock:
        options.pop("background_save", None)
    model = tiny.model(attention_dropout=0.1, attn_implementation="eager")  # Its backward is deterministic.
    return kind(
        folder, **{"model": model, "use_cpu": False, "max_steps": 8, "gradient_accumulation_steps": 2, **options}
    )


def healthy_resumed_and_poisoned(folder, options):
    stock = tiny.trained(build(tiny.stock, folder / "stock", **options))
    assert stock.args.device.type == "cuda"
    build(
        tiny.ours, folder / "ours", save_steps=3, callbacks=[faults.At("on_step_end", 3, faults.pause)], **options
    ).train()
    assert tiny.same_weights(
        tiny.trained(build(tiny.ours, folder / "ours", **options), resume_from_checkpoint=True), stock
    )
    poisoned = tiny.trained(faults.poison_loss(build(tiny.ours, folder / "nan", **options), [5]))
    assert tiny.weights(poisoned).isfinite().all()
    assert [event["step"] for event in faults.events(folder / "nan", "step_skipped")] == [5]
    assert plain_json(torch.ones(2, device="cuda", dtype=torch.float16), pytest.fail) == [1.0, 1.0]


@pytest.mark.parametrize("setup", SETUPS)
def test_stocks_weights_an_exact_resume_and_a_skip(tmp_path, setup):
    in_own_process(healthy_resumed_and_poisoned, tmp_path, SETUPS[setup])


def state_left_on_the_cpu(folder):
    def move(optimizer, **_):
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].cpu()

    build(tiny.ours, folder, optim="adamw_torch_fused", callbacks=[faults.At("on_step_end", 2, move)]).train()
    assert faults.events(folder, "state_repaired")


def test_optimizer_state_on_the_wrong_device(tmp_path):
    in_own_process(state_left_on_the_cpu, tmp_path)


def out_of_memory(folder):
    def update(name):
        rows = Dataset.from_dict({"text": [" ".join((tiny.LETTERS * 4)[i % 26 :][:63]) for i in range(256)]})
        sizes = {"per_device_train_batch_size": 256, "gradient_accumulation_steps": 1, "max_steps": 1, "optim": "sgd"}
        model = tiny.model(intermediate_size=8192, num_hidden_layers=1)
        trainer = build(tiny.ours, folder / name, model=model, train_dataset=rows, learning_rate=0.5, **sizes)
        before = tiny.weights(trainer)
        return tiny.weights(tiny.trained(trainer)) - before

    expected = update("free")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.get_device_properties(0).total_memory)
    assert (update("limited") - expected).norm() < 1e-5 * expected.norm()
    assert faults.events(folder / "limited", "out_of_memory")


def test_a_real_cuda_shortage(tmp_path):
    in_own_process(out_of_memory, tmp_path)


def fast_steps(folder, bf16):
    options = {"train_dataset": behind_prompts(), "data_collator": pad, "use_cpu": False, "bf16": bf16, **CHECKPOINTING}
    stock, ours = (
        build_ragged(kind, folder / name, **options, **more)
        for kind, name, more in ((trl.SFTTrainer, "stock", {}), (RobustSFTTrainer, "ours", {"fast_steps": True}))
    )
    start = tiny.weights(stock)
    update = tiny.weights(tiny.trained(stock)) - start
    assert (tiny.weights(tiny.trained(ours)) - start - update).norm() < (0.05 if bf16 else 1e-4) * update.norm()
    assert faults.events(folder / "ours", "speed") and not notices(folder / "ours")


@pytest.mark.parametrize("bf16", [False, True])
def test_fast_steps(tmp_path, bf16):
    in_own_process(fast_steps, tmp_path, bf16)


def fsdp_with_offload(folder):
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")  # As accelerate launch would.
    fsdp = {"fsdp": "full_shard auto_wrap offload"}
    if tiny.TRANSFORMERS >= (5, 0):
        fsdp = {"fsdp": True, "fsdp_config": {"cpu_offload": True}}
    trainer = faults.poison_loss(
        build(tiny.ours, folder, bf16=True, save_steps=4, train_dataset=tiny.rows(20), **fsdp), [2]
    )
    trainer.train()
    assert type(trainer.model_wrapped).__name__.startswith(("FSDP", "FullySharded"))
    assert trainer.args.world_size == int(os.environ["WORLD_SIZE"])


def test_fsdp_with_offload(tmp_path):
    ranks = min(torch.cuda.device_count(), 2)
    assert processes.run_ranks(fsdp_with_offload, tmp_path, ranks=ranks) == [0] * ranks
    assert faults.checkpoints(tmp_path) == [4, 8]
    assert len(faults.events(tmp_path, "step_skipped")) == 1
