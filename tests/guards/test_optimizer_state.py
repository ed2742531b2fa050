import pytest
import torch

from tests import faults, tiny


def cast(model, **_):
    model.to(torch.bfloat16)


def cast_under_the_gradient(model, **_):
    for parameter in model.parameters():
        parameter.data = parameter.data.double()


def spoil_one_moment(optimizer, **_):
    state = next(iter(optimizer.state.values()))
    state["exp_avg"] = state["exp_avg"].double()


@pytest.mark.parametrize("fault", [cast, spoil_one_moment])
def test_state_follows_its_parameter(tmp_path, fault):
    with pytest.raises(RuntimeError, match="dtype|needs_dynamic_casting"):
        tiny.stock(tmp_path / "stock", callbacks=[faults.At("on_step_end", 2, fault)]).train()
    trainer = tiny.trained(tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 2, fault)]))
    for parameter, state in trainer.optimizer.state.items():
        assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == parameter.dtype
        assert (state["step"].dtype, int(state["step"])) == (torch.float32, 6)
    assert len(faults.events(tmp_path, "state_repaired")) == 1


def test_a_repair_after_a_resume_changes_no_weight(tmp_path):
    stock = tiny.trained(tiny.stock(tmp_path / "stock"))
    tiny.ours(tmp_path, save_steps=3, callbacks=[faults.At("on_step_end", 3, faults.pause)]).train()
    resumed = tiny.ours(tmp_path, callbacks=[faults.At("on_train_begin", 3, spoil_one_moment)])
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=True), stock)


def test_a_gradient_follows_its_parameter(tmp_path):
    trainer = tiny.ours(tmp_path)
    clip = trainer.accelerator.clip_grad_norm_
    trainer.accelerator.clip_grad_norm_ = lambda *args: (clip(*args), cast_under_the_gradient(trainer.model))[0]
    trainer.train()
    assert "a gradient was torch.float32" in faults.events(tmp_path, "state_repaired")[0]["message"]


class MasterWeights(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                master = self.state[parameter].setdefault("master", parameter.detach().double())
                parameter.data.copy_(master.sub_(parameter.grad, alpha=0.01))


def test_an_optimizer_with_its_own_dtypes_is_left_alone(tmp_path):
    model = tiny.model()
    trainer = tiny.trained(tiny.ours(tmp_path, model=model, optimizers=(MasterWeights(model.parameters(), 0.1), None)))
    assert {state["master"].dtype for state in trainer.optimizer.state.values()} == {torch.float64}
    assert not faults.events(tmp_path, "state_repaired")
