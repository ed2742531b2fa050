"""What only a GPU can show. Each test is skipped without CUDA, and needs nothing but pytest and the stack."""

import os

import pytest
import torch

from tests import device_cases, faults, processes, tiny

pytestmark = pytest.mark.gpu

SETUPS = {
    "fp16": {"fp16": True},
    "bf16": {"bf16": True},
    "fused adamw": {"optim": "adamw_torch_fused"},
    "fp16 with fused adamw": {"fp16": True, "optim": "adamw_torch_fused"},
    "background saves": {"bf16": True, "background_save": True},
    "pinned batches from workers": {"dataloader_pin_memory": True, "dataloader_num_workers": 1},
}


def passes(case, *args, devices=1, **options):
    """In a process of its own, since accelerate remembers its device and precision for the life of one."""
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:devices]
    job = processes.start(case, *args, environment={"CUDA_VISIBLE_DEVICES": ",".join(visible)}, **options)
    return processes.finish(job, timeout=180) == [0]  # The first may have kernels to compile.


@pytest.mark.parametrize("setup", SETUPS)
def test_stocks_weights_through_a_pause_and_a_failure(tmp_path, setup):
    assert passes(device_cases.stocks_weights_through_a_pause_and_a_failure, tmp_path, **SETUPS[setup])


@pytest.mark.parametrize("case", device_cases.ON_ONE_DEVICE, ids=lambda case: case.__name__)
def test_on_one_device(tmp_path, case):
    assert passes(case, tmp_path)


def test_a_nan_step_and_a_rollback_in_bf16(tmp_path):
    assert passes(device_cases.a_nan_step_and_a_rollback, tmp_path, bf16=True)


def test_fast_steps_in_bf16(tmp_path):
    assert passes(device_cases.fast_steps, tmp_path, bf16=True)


def test_a_model_on_two_devices(tmp_path):
    assert passes(device_cases.a_model_on_two_devices, tmp_path, devices=2)


def allow_a_gigabyte():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.get_device_properties(0).total_memory)


def test_a_real_shortage(tmp_path):
    assert passes(device_cases.a_shortage, tmp_path, rows=256, width=8192, limit_memory=allow_a_gigabyte)


def a_paged_optimizer(folder):
    def build(name):
        model = device_cases.model(intermediate_size=8192)  # Only a weight of 100,000 values or more is paged.
        return device_cases.build(tiny.ours, folder / name, model=model, optim="paged_adamw_32bit", save_steps=2)

    whole = tiny.trained(build("whole"))
    resumed = tiny.trained(build("resumed"), resume_from_checkpoint=str(folder / "whole/checkpoint-2"))
    device_cases.assert_same_weights(resumed, whole)
    assert any(getattr(state["state1"], "is_paged", False) for state in resumed.optimizer.state.values())


def test_a_paged_optimizer_stays_paged_after_a_resume(tmp_path):
    pytest.importorskip("bitsandbytes")
    assert passes(a_paged_optimizer, tmp_path)


def fsdp_with_offload(folder):
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_OFFLOAD_PARAMS="true")  # As accelerate launch would.
    options = {"fsdp": "full_shard auto_wrap offload"}
    if tiny.TRANSFORMERS >= (5, 0):
        options = {"fsdp": True, "fsdp_config": {"cpu_offload": True}}
    options |= {"max_steps": 8, "save_steps": 4, "gradient_accumulation_steps": 2, "train_dataset": tiny.rows(20)}
    trainer = faults.poison_loss(device_cases.build(tiny.ours, folder, bf16=True, **options), [2])
    trainer.train()
    assert type(trainer.model_wrapped).__name__.startswith(("FSDP", "FullySharded"))
    assert trainer.args.world_size == int(os.environ["WORLD_SIZE"])


def test_fsdp_with_offload(tmp_path):
    ranks = min(torch.cuda.device_count(), 2)
    assert processes.run_ranks(fsdp_with_offload, tmp_path, ranks=ranks) == [0] * ranks
    assert faults.checkpoints(tmp_path) == [4, 8]
    assert len(faults.events(tmp_path, "step_skipped")) == 1
