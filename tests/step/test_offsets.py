"""Every pass that we make describes its own tokens. FlashAttention would read and write wherever the offsets point."""

import pytest
import torch

from robust_trainer.step.pieces import BOUNDS, spans, two_tokens_of
from tests import faults, processes, tiny
from tests.engines.engine import ENGINES, build, rank
from tests.step.test_culprits import data, poisoned
from tests.step.test_fast import CHECKPOINTING

KEEPS_SEQUENCES_APART = pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="this stack cuts no joined batch")


def joined(rows):
    """A padding-free batch with all that FlashAttention is told of it."""
    lengths = [len(row["input_ids"]) for row in rows]
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    bounds = dict(zip(BOUNDS, (offsets, offsets, max(lengths), max(lengths)), strict=True))
    return {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions, **bounds}


def fits(batch):
    tokens = batch["input_ids"].numel()
    sides = [(batch[f"cu_seq_lens_{side}"], batch[f"max_length_{side}"]) for side in "qk"]
    return all((ends[0], ends[-1], ends.diff().max()) == (0, tokens, longest) for ends, longest in sides)


def passes_with_offsets(trainer):
    """Fills with the number of tokens of each such pass, and whether its offsets fit them."""
    seen = []

    def note(_, __, given):
        if given.get(BOUNDS[0]) is not None:
            seen.append((given["input_ids"].numel(), fits(given)))

    trainer.model.model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


@pytest.mark.parametrize("first_position", [0, 5])
def test_every_part_of_a_joined_batch(first_position):
    batch = joined([{"input_ids": [7] * length} for length in (3, 1, 6, 2)])
    batch["position_ids"][0, :3] += first_position
    parts = [two_tokens_of(batch), *(span for limit in range(13) for span in spans(batch, limit))]
    assert all(fits(part.of(batch)) for part in parts)


@KEEPS_SEQUENCES_APART
def test_the_audit_the_rehearsal_trials_pieces_and_the_search_for_a_culprit(tmp_path):
    options = {"train_dataset": data(), "per_device_train_batch_size": 8, "max_steps": 3, **CHECKPOINTING}
    trainer = tiny.ours(tmp_path, model=poisoned(), data_collator=joined, fast_steps=True, **options)
    seen = passes_with_offsets(trainer)
    faults.limit_memory(trainer, 40, only_if=lambda: trainer.model.training)
    trainer.train()
    assert faults.events(tmp_path, "out_of_memory") and faults.events(tmp_path, "step_skipped")
    assert len(seen) > 9 and all(is_right for _, is_right in seen)


def short_on_one_rank(folder):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1, "max_steps": 1}
    trainer = build(tiny.ours, "ddp", folder, data_collator=joined, **options)
    seen = passes_with_offsets(trainer)
    faults.limit_memory(trainer, 20, only_if=lambda: rank() and trainer.model.training)
    trainer.train()
    assert all(is_right for _, is_right in seen) and ((2, True) in seen) == bool(rank())


@KEEPS_SEQUENCES_APART
@pytest.mark.engines
@pytest.mark.skipif("ddp" not in ENGINES, reason="only DDP makes that pass")
def test_the_pass_that_completes_ddps_collectives_after_a_shortage(tmp_path):
    assert processes.run_ranks(short_on_one_rank, tmp_path) == [0, 0]
