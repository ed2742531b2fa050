"""The tools for a trial, as any guard would use them."""

import torch

from robust_trainer.mixin import session_of
from robust_trainer.step.trial import GradientSample, sequences, trial_mode
from tests import tiny


def as_lists(batch):
    return [{name: values.tolist() for name, values in sequence.items()} for sequence in sequences(batch)]


def test_padded_and_packed_batches_give_the_same_sequences():
    padded = {
        "input_ids": torch.tensor([[6, 7, 8], [0, 9, 1]]),
        "attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]]),
        "labels": torch.tensor([[-100, 7, 8], [-100, -100, 1]]),
    }
    packed = {
        "input_ids": torch.tensor([[6, 7, 8, 9, 1]]),
        "position_ids": torch.tensor([[0, 1, 2, 0, 1]]),
        "labels": torch.tensor([[-100, 7, 8, -100, 1]]),
    }
    alone = [{"input_ids": [[6, 7, 8]], "labels": [[-100, 7, 8]]}, {"input_ids": [[9, 1]], "labels": [[-100, 1]]}]
    assert as_lists(padded) == as_lists(packed) == alone


def test_a_trial_has_no_dropout_and_leaves_no_trace(tmp_path):
    trainer = tiny.ours(tmp_path, model=tiny.model(attention_dropout=0.5).train())
    ids = torch.arange(6, 18)[None]
    before = torch.get_rng_state()
    with trial_mode(session_of(trainer).engine, with_gradient=True) as model:
        sample = GradientSample(model, tolerance=1e-6)
        first, again, other = (sample.of(model(input_ids=row, labels=row).loss) for row in (ids, ids, ids + 1))
        torch.rand(())
    assert sample.agree(again, first) and not sample.agree(other, first)
    assert trainer.model.training and all(weight.grad is None for weight in trainer.model.parameters())
    assert torch.equal(torch.get_rng_state(), before)
