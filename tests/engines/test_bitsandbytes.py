"""A paged optimizer stays paged through a resume and a rollback."""

import pytest
import torch

from tests import faults, tiny

bitsandbytes = pytest.importorskip("bitsandbytes")


class Paged(bitsandbytes.optim.PagedAdamW32bit):
    """Only a GPU can page, so this notes which buffers would be paged."""

    def __init__(self, weights):
        super().__init__(weights, lr=1e-2)
        self.buffers = []

    def get_state_buffer(self, weight, dtype=torch.float32):
        self.buffers.append(super().get_state_buffer(weight, dtype))
        return self.buffers[-1]


def build(kind, folder, **options):
    model = tiny.model()
    return kind(folder, model=model, optimizers=(Paged(model.parameters()), None), save_steps=2, **options)


def is_in_its_first_buffers(trainer):
    optimizer = trainer.optimizer.optimizer
    moments = [state[name] for state in optimizer.state.values() for name in ("state1", "state2")]
    return sorted(map(id, moments)) == sorted(map(id, optimizer.buffers))


def test_a_resume(tmp_path):
    whole = tiny.trained(build(tiny.stock, tmp_path / "whole"))
    checkpoint = str(tmp_path / "whole/checkpoint-4")
    stock = tiny.trained(build(tiny.stock, tmp_path / "stock"), resume_from_checkpoint=checkpoint)
    ours = tiny.trained(build(tiny.ours, tmp_path / "ours"), resume_from_checkpoint=checkpoint)
    assert tiny.same_weights(ours, whole)
    assert is_in_its_first_buffers(ours) and not is_in_its_first_buffers(stock)


def test_a_rollback(tmp_path):
    stock = tiny.trained(build(tiny.stock, tmp_path / "stock", callbacks=[faults.skipping([3, 4, 5])]))
    ours = faults.poison_loss(build(tiny.ours, tmp_path / "ours", max_bad_steps=2, max_rollbacks=1), [4, 5])
    assert tiny.same_weights(tiny.trained(ours), stock)
    assert faults.events(tmp_path / "ours", "rollback") and is_in_its_first_buffers(ours)
