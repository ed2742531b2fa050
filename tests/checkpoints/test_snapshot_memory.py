"""A snapshot shares nothing with the live state, and allocates its memory once."""

import torch

from robust_trainer.checkpoints.snapshot_memory import SnapshotMemory


class Counting(torch.nn.Linear):
    """A layer with extra state, which it hands out live."""

    def __init__(self):
        super().__init__(2, 2, dtype=torch.bfloat16)
        self.seen = ([1], torch.ones(1))

    def get_extra_state(self):
        return self.seen


def snapshot(memory, state):
    copy = memory.copy(state)
    memory.end()
    return copy


def test_extra_state_is_copied():
    layer = Counting()
    copy = snapshot(SnapshotMemory(), layer.state_dict())
    layer.seen[0].append(2)
    layer.seen[1].add_(1)
    assert copy["_extra_state"] == ([1], torch.ones(1))
    assert copy._metadata == layer.state_dict()._metadata
    assert copy["weight"].data_ptr() != layer.weight.data_ptr()
    assert torch.equal(copy["weight"], layer.weight)


def test_the_next_save_reuses_the_buffers():
    memory = SnapshotMemory()
    state = {"weight": torch.zeros(3), "empty": torch.zeros(0), "meta": torch.zeros(1, device="meta")}
    first = snapshot(memory, state)
    state["weight"].add_(1)
    second = snapshot(memory, state)
    assert second["weight"].data_ptr() == first["weight"].data_ptr()
    assert second["weight"].tolist() == [1, 1, 1]
