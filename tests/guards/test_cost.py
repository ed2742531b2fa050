"""What the guards add to a healthy step, counted rather than timed."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from robust_trainer import RobustSFTTrainer
from robust_trainer.guards.base import Guard
from robust_trainer.guards.learning import UPDATES
from tests import faults, tiny
from tests.guards.test_loss_scaling import DividesByTheCount

# numpy() can't wait, as it refuses a tensor on a device. test_stand_in.py counts the copy that has to come first.
READS = {"item", "tolist", "cpu", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}


class HostReads(TorchFunctionMode):
    """Counts the calls that make the host wait for a device."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 3}, {"max_grad_norm": 0.0}], ids=str)
def test_one_device_synchronisation_a_step(tmp_path, options):
    def in_three_steps(kind):
        marks = []
        with HostReads() as reads:
            note = faults.At("on_step_begin", [UPDATES, UPDATES + 3], lambda **_: marks.append(reads.count))
            kind(
                tmp_path, callbacks=[note], logging_steps=2, max_steps=7, train_dataset=tiny.rows(48), **options
            ).train()
        return marks[1] - marks[0]

    assert 0 < in_three_steps(tiny.ours) - in_three_steps(tiny.stock) <= 3


def test_guards_with_nothing_left_to_do_are_not_called_in_later_steps(tmp_path):
    def note(frame, event, _):
        if event == "call" and isinstance(guard := frame.f_locals.get("self"), Guard):
            called.add((type(guard).__name__, frame.f_code.co_name))

    called = set()
    first = UPDATES + 2
    callbacks = [
        faults.At("on_step_begin", first, lambda **_: sys.setprofile(note)),
        faults.At("on_step_begin", first + 1, lambda **_: sys.setprofile(None)),
    ]
    tiny.ours(tmp_path, max_steps=first + 2, callbacks=callbacks).train()
    at_work = {name for name, point in called if point != "state_dict"}
    assert ("RowLosses", "state_dict") not in called
    assert {"Steps", "Spikes", "Checkpoints", "Signals"} <= at_work
    assert not at_work & {"Audit", "Rehearsal", "Baseline", "Rounding", "RunningStatistics", "Dealing", "BestModel"}


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="older stacks' models don't compile cleanly on this torch")
@pytest.mark.parametrize("kind", [RobustSFTTrainer, DividesByTheCount])
@pytest.mark.slow
def test_torch_compile_sees_the_same_graphs(tmp_path, kind):
    from torch._dynamo.utils import counters

    def compiled(trainer_class):
        torch._dynamo.reset()
        counters.clear()
        options = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 3, "save_steps": 2}
        trainer = tiny.build(trainer_class, tmp_path, model=tiny.model(num_hidden_layers=1), **options)
        return tiny.trained(trainer), (counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))

    own = {} if kind is RobustSFTTrainer else {"compute_loss": kind.compute_loss}
    (stock, stock_counts), (ours, counts) = compiled(type("Stock", (tiny.trl.SFTTrainer,), own)), compiled(kind)
    assert counts == stock_counts
    assert counts[0] > 0
    assert tiny.same_weights(ours, stock)
