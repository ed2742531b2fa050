"""Options and repairs on the sharded engines, on two real ranks."""

import pytest
import torch

from robust_trainer import ConfigError
from robust_trainer.checkpoints import verify
from tests import faults, processes, tiny
from tests.engines.engine import ENGINES, HAS_DEEPSPEED, build, keep, kept, rank, same
from tests.engines.test_ranks import uneven

pytestmark = pytest.mark.engines

# One variant of each sharded engine that this stack runs.
SHARDED = sorted({name.split("-")[0]: name for name in reversed(ENGINES) if not name.startswith("ddp")}.values())
# transformers 5 reads offloading from here, and no longer from the fsdp string.
FSDP_CONFIG = {"version": 1, "cpu_offload": True, "sync_module_states": False}
OFFLOAD = {"fsdp_config": FSDP_CONFIG} if tiny.TRANSFORMERS >= (5, 0) else {}


def train_with_options(engine, folder):
    """Rows of such different lengths that DDP would trim them."""
    keep(tiny.trained(uneven(tiny.stock, folder / "stock", engine, max_steps=2)), folder, "stock")
    options = {"trim_padding": True, "background_save": True, "save_steps": 1}
    keep(tiny.trained(uneven(tiny.ours, folder / "ours", engine, max_steps=2, **options)), folder, "ours")
    trainer = build(tiny.ours, engine, folder / "rollbacks", max_rollbacks=1, save_steps=1)
    try:
        trainer.train()
    except ConfigError as error:
        (folder / f"refusal-{rank()}").write_text(f"step {trainer.state.global_step}: {error}")


@pytest.fixture(scope="module", params=SHARDED)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    assert processes.run_ranks(train_with_options, request.param, folder) == [0, 0]
    return folder


def test_trim_padding_passes_through(folder):
    (notice,) = faults.events(folder / "ours", "trim_padding")
    assert "leaves batches as they are when this engine" in notice["message"]
    assert same(kept(folder, "ours"), kept(folder, "stock"))


def test_background_save_falls_back_to_the_foreground(folder):
    (notice,) = faults.events(folder / "ours", "background_save")
    assert "in the foreground, because a sharded engine" in notice["message"]
    assert [(row["step"], row["verdict"]) for row in verify.survey(folder / "ours")] == [
        (1, "verified"),
        (2, "verified"),
    ]


def test_max_rollbacks_is_refused(folder):
    for number in range(2):
        refusal = (folder / f"refusal-{number}").read_text()
        assert refusal.startswith("step 0: max_rollbacks works in one process and under DDP only")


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
