"""Findings and guilty rows, on two real ranks."""

import signal

import pytest
import torch

from tests import faults, processes, tiny
from tests.engines.engine import ENGINES, build, keep, kept, on_rank, rank, same
from tests.step.test_culprits import data, poisoned

pytestmark = pytest.mark.engines


def with_faults(engine, folder):
    build(tiny.ours, engine, folder, model=poisoned(), train_dataset=data(), max_steps=6).train()


@pytest.mark.parametrize("engine", [name for name in ENGINES if "-" not in name])
def test_the_guilty_rows_of_any_rank_are_named(tmp_path, engine):
    assert processes.run_ranks(with_faults, engine, tmp_path) == [0, 0]
    rows = faults.events(tmp_path, "step_skipped")[0]["rows"]
    assert 17 in rows and len(rows) == (1 if engine == "ddp" else 2)
    assert not faults.findings(tmp_path)


def with_cures(engine, folder):
    def run(name, rate, callbacks=(), resume=None):
        options = {"model": tiny.model().bfloat16(), "max_steps": 4, "lr_scheduler_type": "constant", "save_steps": 4}
        trainer = build(tiny.ours, engine, folder / name, learning_rate=rate, callbacks=list(callbacks), **options)
        keep(tiny.trained(trainer, resume_from_checkpoint=resume), folder, name)
        return trainer

    calls = []
    signal.signal(signal.SIGUSR1, lambda *_: calls.append(rank()))
    run("whole", 1e-5, [faults.At("on_step_begin", 1, on_rank(1, faults.send(signal.SIGUSR1)))])
    assert calls == [1] * rank()
    run("resumed", 1e-5, resume=str(folder / "whole/checkpoint-2"))
    slower = run("slower", 1e-6, resume=str(folder / "whole/checkpoint-2"))
    assert {group["lr"] for group in slower.optimizer.param_groups} == {1e-6}


@pytest.mark.parametrize("engine", [name for name in ENGINES if name in ("ddp", "fsdp2-sharded")])
def test_small_updates_a_scripts_handler_and_a_new_rate_on_two_ranks(tmp_path, engine):
    assert processes.run_ranks(with_cures, engine, tmp_path) == [0, 0]
    assert faults.cures(tmp_path / "whole") == ["updates_round_away", "own_signal_handler"]
    assert same(kept(tmp_path, "resumed"), kept(tmp_path, "whole"))
    assert engine != "ddp" or torch.equal(*kept(tmp_path, "whole"))
