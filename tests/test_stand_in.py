"""The code for a GPU, on the stand-in device."""

import functools
import os

import pytest
import torch
import trl

from robust_trainer import PreflightError, RobustSFTTrainer
from robust_trainer.guards.learning import UPDATES
from tests import device_cases, faults, processes, stand_in, tiny
from tests.step.test_compact import own, with_loss


def with_devices(count, case, *args, **options):
    stand_in.install(count)
    case(*args, **options)


def passes(case, *args, devices=1, **options):
    return processes.run(with_devices, devices, case, *args, **options) == 0


def what_cuda_refuses_and_waits_for():
    first = torch.ones(2, device="cuda", requires_grad=True)
    for wrong in (torch.ones(2), torch.ones(2, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            first + wrong
    with pytest.raises(TypeError, match="numpy"):
        first.detach().numpy()
    hosts_state = torch.get_rng_state()
    torch.nn.functional.dropout(first).to("cuda:1").sum().backward()
    assert first.grad.device == first.device == torch.device("cuda", 0)
    assert torch.equal(torch.get_rng_state(), hosts_state)
    assert not stand_in.waits
    torch.tensor([first.sum().item()], device="cuda")
    assert [kind for kind, _ in stand_in.waits] == ["read", "upload"]
    if (child := os.fork()) == 0:
        try:
            first.sum()
        except RuntimeError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_the_stand_in_is_as_strict_as_cuda():
    assert passes(what_cuda_refuses_and_waits_for, devices=2)


SETUPS = {
    "fp16 with fused adamw": {"fp16": True, "optim": "adamw_torch_fused"},
    "bf16 with background saves": {"bf16": True, "background_save": True},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_stocks_weights_through_a_pause_and_a_failure(tmp_path, setup):
    assert passes(device_cases.stocks_weights_through_a_pause_and_a_failure, tmp_path, **SETUPS[setup])


@pytest.mark.parametrize("case", device_cases.ON_ONE_DEVICE, ids=lambda case: case.__name__)
def test_on_one_device(tmp_path, case):
    assert passes(case, tmp_path)


def test_a_model_on_two_devices(tmp_path):
    assert passes(device_cases.a_model_on_two_devices, tmp_path, devices=2)


def leave_little_free():
    stand_in.memory.free = stand_in.memory.largest - 1


def test_a_shortage(tmp_path):
    assert passes(device_cases.a_shortage, tmp_path, rows=4, width=256, limit_memory=leave_little_free)


def no_room_for_a_wide_update(folder):
    trainer = device_cases.build(tiny.ours, folder, model=tiny.model().bfloat16(), learning_rate=1e-5)
    stand_in.memory.free = 100_000
    with pytest.raises(PreflightError, match="cuda:0 doesn't have free"):
        trainer.train()


def test_an_update_in_float32_that_would_not_fit_is_refused(tmp_path):
    assert passes(no_room_for_a_wide_update, tmp_path)


def waits_in_a_step(kind, folder):
    """In the first step after those in which the guards watch the weights move."""
    counts = []
    note = faults.At("on_step_begin", [UPDATES, UPDATES + 1], lambda **_: counts.append(stand_in.waits.copy()))
    options = {"model": device_cases.model(num_hidden_layers=1), "bf16": True, "gradient_accumulation_steps": 2}
    device_cases.build(kind, folder, callbacks=[note], max_steps=UPDATES + 2, logging_steps=99, **options).train()
    return counts[1] - counts[0]


def one_wait_more_than_stock(folder):
    stocks = waits_in_a_step(tiny.stock, folder / "stock")
    ours = waits_in_a_step(tiny.ours, folder / "ours")
    added = ours - stocks
    assert stocks.total() > 0
    assert added.total() == 1, added


def test_a_step_waits_for_the_device_once_more_than_stocks(tmp_path):
    assert passes(one_wait_more_than_stock, tmp_path)


def no_more_waits_than_stock(folder, loss):
    def waits(base, **options):
        counts = []
        note = faults.At("on_step_begin", [UPDATES, UPDATES + 1], lambda **_: counts.append(stand_in.waits.copy()))
        options |= {"model": tiny.model(num_hidden_layers=1), "train_dataset": device_cases.behind_a_prompt()}
        options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": UPDATES + 2}
        kind = functools.partial(tiny.build, with_loss(base, loss))
        device_cases.build(kind, folder / base.__name__, callbacks=[note], logging_steps=99, **options).train()
        return counts[1] - counts[0]

    stocks = waits(trl.SFTTrainer)
    ours = waits(RobustSFTTrainer, fast_steps=True)
    assert faults.events(folder / "RobustSFTTrainer", "speed")
    assert ours.total() <= stocks.total(), ours - stocks


@pytest.mark.parametrize("loss", [None, own], ids=["stock's loss", "own loss"])
def test_fast_steps_wait_for_the_device_no_more_than_stocks(tmp_path, loss):
    assert passes(no_more_waits_than_stock, tmp_path, loss)


def masked_in_float32(folder):
    options = {"model": tiny.model(num_hidden_layers=1, num_key_value_heads=1), "max_steps": 1, "fast_steps": True}
    trainer = device_cases.build(tiny.ours, folder, per_device_train_batch_size=4, **options)
    attention = torch.nn.functional.scaled_dot_product_attention

    def fused(*args, enable_gqa=False, **named):
        assert not (enable_gqa and len(args[0]) == 4), "only the flash kernel takes grouped keys, and only in 16 bits"
        return attention(*args, enable_gqa=enable_gqa, **named)

    torch.nn.functional.scaled_dot_product_attention = fused
    trainer.train()
    assert faults.events(folder, "speed")


def test_fast_steps_keep_grouped_attention_on_a_fused_kernel(tmp_path):
    assert passes(masked_in_float32, tmp_path)


def plain_optimizer_state(folder):
    class Scaled(RobustSFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * 1.5

    net = device_cases.model(num_hidden_layers=1)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)  # It keeps a clone of the first gradient.
    options = {"optimizers": (optimizer, None), "gradient_accumulation_steps": 2, "max_steps": 1}
    device_cases.build(functools.partial(tiny.build, Scaled), folder, model=net, **options).train()
    assert {type(state["momentum_buffer"]) for state in optimizer.state.values()} == {torch.Tensor}


@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="the stand-in needs a recent stack")
def test_following_the_count_leaves_no_trace_in_the_optimizers_state(tmp_path):
    assert passes(plain_optimizer_state, tmp_path)
