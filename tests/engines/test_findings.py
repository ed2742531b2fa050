"""Findings and guilty rows, on two real ranks."""

import pytest

from tests import faults, processes, tiny
from tests.engines.engine import ENGINES, build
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
