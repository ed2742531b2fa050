"""Updates that are too small for bfloat16 weights still add up."""

import pytest
import torch

from robust_trainer import PreflightError
from robust_trainer.compat.adapter import TrainerAdapter
from robust_trainer.step import wide_update
from robust_trainer.step.dither import Dither
from tests import faults, tiny
from tests.guards.test_optimizer_state import MasterWeights

SMALL_RATE = {"learning_rate": 1e-5, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 1}


def narrow():
    return tiny.model().bfloat16()


class Subclassed(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.versioned
@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_the_weights_make_the_progress_of_float32_and_resume_exactly(tmp_path, optim):
    options = {**SMALL_RATE, "optim": optim, "save_steps": 1, "max_steps": 4}
    start = torch.cat([weight.detach().float().flatten() for weight in narrow().parameters()])
    right = tiny.weights(tiny.trained(tiny.stock(tmp_path / "stock", model=narrow().float(), **options))) - start
    whole = tiny.trained(tiny.ours(tmp_path / "run", model=narrow(), **options))
    assert (tiny.weights(whole) - start) @ right / (right @ right) == pytest.approx(1, abs=0.15)
    assert (faults.cures(tmp_path / "run"), faults.findings(tmp_path / "run")) == (["updates_round_away"], {})
    resumed = tiny.ours(tmp_path / "again", model=narrow(), **options)
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=str(tmp_path / "run/checkpoint-2")), whole)


@pytest.mark.parametrize("why", ["accepted", "master weights"])
def test_what_is_left_alone_gives_stocks_weights(tmp_path, why):
    def run(kind, **options):
        net = narrow()
        optimizer = MasterWeights(net.parameters(), 1e-5) if why == "master weights" else None
        return tiny.trained(
            kind(tmp_path, model=net, optimizers=(optimizer, None), max_steps=3, **SMALL_RATE, **options)
        )

    accepted = ["updates_round_away"] if why == "accepted" else []
    assert tiny.same_weights(run(tiny.stock), run(tiny.ours, accept_findings=accepted))


def test_an_optimizer_that_cannot_be_wrapped_is_stopped_before_update_1(tmp_path):
    net = narrow()
    optimizer = Subclassed(net.parameters(), 1e-5)
    optimizer.names = {weight: name for name, weight in net.named_parameters()}
    with pytest.raises(PreflightError, match="rounds away.*Subclassed can't be handed"):
        tiny.ours(tmp_path, model=net, optimizers=(optimizer, None)).train()
    assert not optimizer.state


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"foreach": True}), (Subclassed, {})]
)
def test_a_step_in_portions_is_one_step_and_its_second_moment_decays(tmp_path, monkeypatch, kind, options):
    def run(dtype):
        shapes = {(50, 40): dtype, (30,): dtype, (20,): torch.float32}
        held = [torch.nn.Parameter(torch.full(shape, 0.125, dtype=its_dtype)) for shape, its_dtype in shapes.items()]
        optimizer, seen = kind(held, 1e-4, **options), []
        optimizer.register_step_post_hook(lambda *_: seen.append(held[0].float().mean()))
        update = wide_update.WideUpdate(adapter, optimizer)
        for step in range(50):
            for weight in held:
                weight.grad = torch.full_like(weight, 0.5**6 if step else 1.0)
            with update.during(step):
                optimizer.step()
        assert seen[-1] == held[0].float().mean()
        return len(seen), held, optimizer.state[held[0]]

    monkeypatch.setattr(wide_update, "PORTION_SIZE", 800)
    adapter = TrainerAdapter(tiny.stock(tmp_path))
    (calls, held, state), (right_calls, right, right_state) = run(torch.bfloat16), run(torch.float32)
    assert (calls, state["step"]) == (right_calls, 50)
    assert torch.equal(held[2], right[2])
    assert (0.125 - held[0].float()).mean().item() == pytest.approx(0.125 - right[0].mean().item(), rel=0.05)
    assert abs(state["exp_avg_sq"].float().mean() / right_state["exp_avg_sq"].mean() - 1) < 0.01
    assert state["exp_avg_sq"].dtype == (torch.float32 if kind is Subclassed else torch.bfloat16)


def test_no_room_for_the_copies_is_an_obstacle(monkeypatch):
    monkeypatch.setattr(wide_update.host_memory, "free_bytes", lambda: 1000)
    assert "doesn't have free" in wide_update.obstacle(Subclassed(narrow().parameters()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_what_the_type_can_hold(dtype):
    exact = torch.tensor([1.0, -0.5, 0.0, torch.inf, torch.nan]).repeat(100)
    exact.view(torch.int32)[-1] = 0x7FFFFFFF  # CUDA's NaN.
    Dither(64).round_into(target := torch.empty(500, dtype=dtype), exact)
    torch.testing.assert_close(target.float(), exact, rtol=0, atol=0, equal_nan=True)


def test_a_rate_that_is_lowered_at_a_resume_gets_the_cure_from_there(tmp_path):
    options = {"save_steps": 2, "max_steps": 4}
    tiny.ours(tmp_path, model=narrow(), callbacks=[faults.At("on_step_end", 2, faults.pause)], **options).train()
    tiny.ours(tmp_path, model=narrow(), learning_rate=1e-6, **options).train(resume_from_checkpoint=True)
    assert (faults.cures(tmp_path), faults.findings(tmp_path)) == (["rate_changed", "updates_round_away"], {})
