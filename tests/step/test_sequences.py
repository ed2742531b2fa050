"""The sequences of a batch, and their losses, are found as a plain loop over its tokens finds them."""

import random

import pytest
import torch

from robust_trainer.step.rows.label_losses import ForwardWatch

IGNORED = -100


class Scores(torch.nn.Module):
    def forward(self, log_probs):
        return {"log_probs": log_probs}


def drawn_batch(chooser):
    """Rows with padding on either side and several sequences each, and those sequences as they were put in."""
    width = chooser.randint(2, 9)
    rows = []
    sequences = []
    for _ in range(chooser.randint(1, 4)):
        start = chooser.randrange(width)
        end = chooser.randint(start + 1, width)
        row = []
        for column in range(width):
            is_real = start <= column < end
            if column == start or (is_real and chooser.random() < 0.3):
                sequences.append(([], []))
            token = chooser.randrange(50)
            label = token if chooser.random() < 0.7 else IGNORED  # On the padding too, where it must not count.
            chance = -chooser.randrange(1, 64) / 8
            row.append((token, label, is_real, len(sequences[-1][0]) if is_real else 0, chance))
            if is_real:
                sequences[-1][0].append(token)
                sequences[-1][1].extend([-chance] if column and label != IGNORED else [])
        rows.append(row)
    *columns, chances = torch.tensor(rows).unbind(-1)
    names = ("input_ids", "labels", "attention_mask", "position_ids")
    return dict(zip(names, (column.long() for column in columns), strict=True)), chances[:, 1:], sequences


@pytest.mark.parametrize("mask_type", [torch.int64, torch.bool, torch.bfloat16], ids=str)
def test_each_sequence_has_its_own_tokens_and_losses(mask_type):
    chooser = random.Random(0)
    model = Scores()
    for _ in range(200):
        batch, chances, sequences = drawn_batch(chooser)
        batch["attention_mask"] = batch["attention_mask"].to(mask_type)
        with ForwardWatch(model, None, batch) as watch:
            model(chances)
        reading = watch.reading(None, torch.device("cpu"))
        batch["input_ids"].zero_()  # As a collator that fills it again.
        found = [(scored.ids.tolist(), scored.loss, scored.labels) for scored in reading()]
        assert found == [(ids, sum(losses), len(losses)) for ids, losses in sequences]
        assert not model._forward_hooks
