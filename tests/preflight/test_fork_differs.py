"""Data that works in the training process but not in preflight's child trains as it does in stock."""

import json
import os

import pytest
import torch

from robust_trainer import PreflightError
from tests import faults, tiny

from .cases import pad

NOTHING_TO_LEARN = {"input_ids": [6, 7, 1], "labels": [-100] * 3}


def row(number):
    return {"input_ids": [6 + number, 7, 1], "labels": [6 + number, 7, 1]}


class Rows(torch.utils.data.Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def __getitem__(self, number):
        return self.read(number)


def from_an_open_file(folder, request):
    """Reads on from where the last read ended, so that a read of preflight's would shift the run's rows."""
    (folder / "rows").write_text("".join(json.dumps(row(number)).ljust(64) for number in range(20)))
    file = (folder / "rows").open("rb", buffering=0)
    request.addfinalizer(file.close)
    return lambda _: json.loads(file.read(64))


def skipping_unreadable_rows(folder, request):
    read = from_an_open_file(folder, request)

    def read_or_skip(number):
        try:
            return read(number)
        except OSError:
            return NOTHING_TO_LEARN

    return read_or_skip


def tied_to_its_process(*_):
    owner = os.getpid()
    return lambda number: row(number) if os.getpid() == owner else NOTHING_TO_LEARN


def raising_elsewhere(*_):
    owner = os.getpid()
    return lambda number: {owner: row(number)}[os.getpid()]


def built(kind, folder, read, role="train_dataset", **options):
    options |= {"data_collator": pad, "remove_unused_columns": False, "max_steps": 2}
    trainer = kind(folder / kind.__name__, **options)
    setattr(trainer, role, Rows(read))  # No constructor takes these on every stack.
    return trainer


@pytest.mark.parametrize("reader", [skipping_unreadable_rows, tied_to_its_process])
def test_rows_that_are_made_up_in_the_child_raise_no_alarm(tmp_path, request, reader):
    stock, ours = (tiny.trained(built(kind, tmp_path, reader(tmp_path, request))) for kind in (tiny.stock, tiny.ours))
    assert tiny.same_weights(stock, ours)
    assert not faults.findings(tmp_path / "ours")


@pytest.mark.parametrize("reader", [from_an_open_file, raising_elsewhere])
def test_an_evaluation_set_that_fails_only_in_the_child_is_not_refused(tmp_path, request, reader):
    evaluating = {"eval_dataset": tiny.held_out(), "eval_strategy": "steps", "eval_steps": 2}
    trainer = tiny.trained(built(tiny.ours, tmp_path, reader(tmp_path, request), "eval_dataset", **evaluating))
    assert any("eval_loss" in entry for entry in trainer.state.log_history)


def test_rows_that_have_no_labels_in_any_process_are_refused(tmp_path):
    with pytest.raises(PreflightError, match="no_labels"):
        built(tiny.ours, tmp_path, lambda _: NOTHING_TO_LEARN).train()


def test_a_stop_that_is_accepted_is_not_confirmed(tmp_path):
    reads = []
    trainer = built(
        tiny.ours, tmp_path, lambda _: reads.append(None) or NOTHING_TO_LEARN, accept_findings=["no_labels"]
    )
    trainer.add_callback(faults.At("on_train_begin", 0, faults.boom))
    with pytest.raises(faults.Boom):
        trainer.train()
    assert not reads
