"""Options and repairs on the sharded engines, on two real ranks."""

import math
import threading
import time

import pytest
import torch

from robust_trainer.checkpoints import verify
from tests import faults, processes, tiny
from tests.engines.engine import ENGINES, HAS_DEEPSPEED, build, held, keep, kept, rank, same
from tests.engines.test_engines import launch
from tests.engines.test_ranks import uneven

pytestmark = pytest.mark.engines

# One variant of each sharded engine that this stack runs.
SHARDED = sorted({name.split("-")[0]: name for name in reversed(ENGINES) if not name.startswith("ddp")}.values())
# transformers 5 reads offloading from here, and no longer from the fsdp string.
FSDP_CONFIG = {"version": 1, "cpu_offload": True, "sync_module_states": False}
OFFLOAD = {"fsdp_config": FSDP_CONFIG} if tiny.TRANSFORMERS >= (5, 0) else {}


each_sharded_engine = pytest.mark.parametrize("engine", SHARDED)


def assert_same_update(folder, name, reference="stock"):
    for ours, stock, start in zip(*(kept(folder, one) for one in (name, reference, "start")), strict=True):
        assert (ours - stock).norm() < 1e-4 * (stock - start).norm()


def train_in_pieces(engine, folder, **options):
    """The ranks' rows differ so much that they want different numbers of pieces."""
    keep(
        tiny.trained(uneven(tiny.stock, folder / "start", engine, max_steps=1, learning_rate=0.0, **options)),
        folder,
        "start",
    )
    stock = uneven(tiny.stock, folder / "stock", engine, **options)
    whole = faults.limit_memory(stock, math.inf)
    keep(tiny.trained(stock), folder, "stock")
    ours = uneven(tiny.ours, folder / "ours", engine, trim_padding=True, **options)
    pieces = faults.limit_memory(ours, math.inf)
    keep(tiny.trained(ours), folder, "ours")
    assert len(pieces) > len(whole) and sum(pieces) < sum(whole)
    for entry, expected in zip(ours.state.log_history, stock.state.log_history, strict=True):
        for name in {"loss", "num_tokens", "entropy", "mean_token_accuracy"} & set(expected):
            assert entry[name] == pytest.approx(expected[name], rel=2e-4), name


def with_and_without_accumulation(engine, folder):
    for accumulation in (1, 2):
        train_in_pieces(engine, folder / str(accumulation), gradient_accumulation_steps=accumulation)


@each_sharded_engine
def test_trim_padding_gives_stocks_update(tmp_path, engine):
    assert processes.run_ranks(with_and_without_accumulation, engine, tmp_path) == [0, 0]
    for folder in (tmp_path / "1", tmp_path / "2"):
        assert_same_update(folder, "ours")
        assert not faults.events(folder / "ours", "trim_padding")


@pytest.mark.skipif(HAS_DEEPSPEED or not SHARDED, reason="runs on another stack")
def test_trim_padding_under_fsdp_offload(tmp_path):
    assert processes.run_ranks(train_in_pieces, "fsdp1-offload", tmp_path, **OFFLOAD) == [0, 0]
    assert_same_update(tmp_path, "ours")


def run_short_on_one_rank(engine, folder, where):
    trainer = uneven(tiny.ours, folder / "ours", engine, save_steps=1)
    faults.limit_memory(trainer, 70, where, lambda: rank() == 1 and trainer.state.global_step > 0)
    keep(tiny.trained(trainer, resume_from_checkpoint=True), folder, "ours")


def train_stock(engine, folder):
    keep(tiny.trained(uneven(tiny.stock, folder / "start", engine, max_steps=1, learning_rate=0.0)), folder, "start")
    keep(tiny.trained(uneven(tiny.stock, folder / "stock", engine)), folder, "stock")


@each_sharded_engine
def test_a_relaunch_takes_the_step_that_ran_short_in_pieces(tmp_path, engine):
    engine = f"{engine[:5]}-sharded" if engine[:5] == "fsdp2" else engine  # torch can't load a full SGD state there.
    where = "backward" if engine[:5] in ("fsdp1", "zero2") else "forward"
    assert processes.run(launch, run_short_on_one_rank, engine, tmp_path, where, restarts=1) == 0
    assert processes.run_ranks(train_stock, engine, tmp_path) == [0, 0]
    assert_same_update(tmp_path, "ours")
    (notice,) = faults.events(tmp_path / "ours", "out_of_memory")
    assert (notice["attempt"], faults.status(tmp_path / "ours")["shortage"]) == (2, None)


EIGHT_STEPS = {"max_steps": 8, "lr_scheduler_type": "constant"}  # DeepSpeed holds the schedule in a step that it skips.


def roll_back(engine, folder):
    after = {}
    note = faults.At("on_step_begin", range(9), lambda state, **_: after.update({state.global_step: held(trainer)}))
    options = {"save_steps": 2, "max_bad_steps": 2, "max_rollbacks": 1, "callbacks": [note]}
    trainer = build(tiny.ours, engine, folder, **EIGHT_STEPS, **options)
    keep(tiny.trained(faults.poison_loss(trainer, [4, 5]) if rank() == 1 else trainer), folder, "whole")
    assert torch.equal(after[5], after[2]) and not torch.equal(after[3], after[2])
    skip_instead(engine, folder)


def skip_instead(engine, folder):
    """A run that never took step 3 has the weights and the optimizer state that a rollback should restore."""
    trainer = build(tiny.ours, engine, folder / "skips", **EIGHT_STEPS)
    keep(tiny.trained(faults.poison_loss(trainer, [3, 4, 5])), folder, "skips")


@pytest.mark.parametrize("engine", [name for name in ENGINES if not name.startswith("ddp")])
def test_a_rollback_equals_never_having_taken_those_steps(tmp_path, engine):
    assert processes.run_ranks(roll_back, engine, tmp_path) == [0, 0]
    assert faults.events(tmp_path, "rollback")[0]["checkpoint"] == "checkpoint-2"
    assert same(kept(tmp_path, "whole"), kept(tmp_path, "skips"))


def save_in_the_background(engine, folder):
    import torch.distributed.checkpoint as dcp

    writers, write_data = set(), dcp.FileSystemWriter.write_data

    def slowly(writer, *args):
        writers.add(threading.current_thread())
        time.sleep(0.3)  # Training has moved on by then.
        return write_data(writer, *args)

    dcp.FileSystemWriter.write_data = slowly
    keep(tiny.trained(build(tiny.ours, engine, folder, save_steps=2, background_save=True)), folder, "whole")
    assert bool(writers - {threading.main_thread()}) == ("sharded" in engine)
    for kind in (tiny.ours, tiny.stock)[: 1 + (engine == "fsdp2-sharded" and tiny.TRANSFORMERS >= (5, 27))]:
        trainer = tiny.trained(
            build(kind, engine, folder / kind.__name__), resume_from_checkpoint=f"{folder}/checkpoint-2"
        )
        assert torch.equal(held(trainer), kept(folder, "whole")[rank()])


@pytest.mark.parametrize("engine", sorted({*SHARDED[:1], *(name for name in ENGINES if "sharded" in name)}))
def test_background_save(tmp_path, engine):
    assert processes.run_ranks(save_in_the_background, engine, tmp_path) == [0, 0]
    assert [row["verdict"] for row in verify.survey(tmp_path)] == ["verified"] * 3
    assert len(faults.events(tmp_path, "background_save")) == ("sharded" not in engine)


def widen_moments(optimizer, **_):
    """float64 holds a float32 exactly, so a repair loses nothing."""
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"].double()


def meet_wide_moments(folder):
    def offloading(kind, name, *callbacks):
        return build(kind, "fsdp1-offload", folder / name, max_steps=3, callbacks=list(callbacks), **OFFLOAD)

    fault = faults.At("on_step_end", 1, widen_moments)
    keep(tiny.trained(offloading(tiny.stock, "healthy")), folder, "healthy")
    trainer = tiny.trained(offloading(tiny.ours, "ours", fault))
    assert trainer.model_wrapped.cpu_offload.offload_params
    assert {state["exp_avg"].dtype for state in trainer.optimizer.state.values()} == {torch.float32}
    keep(trainer, folder, "ours")
    with pytest.raises(RuntimeError, match="dtype"):
        offloading(tiny.stock, "stock", fault).train()


@pytest.mark.skipif(HAS_DEEPSPEED or not SHARDED, reason="runs on another stack")
def test_optimizer_state_is_repaired_under_fsdp_offload(tmp_path):
    assert processes.run_ranks(meet_wide_moments, tmp_path) == [0, 0]
    assert same(kept(tmp_path, "ours"), kept(tmp_path, "healthy"))
    assert "exp_avg was torch.float64" in faults.events(tmp_path / "ours", "state_repaired")[0]["message"]
