"""Every guarantee on every engine, with the fault on one rank only."""

import errno
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from robust_trainer import endings
from robust_trainer.checkpoints import verify
from tests import faults, processes, tiny
from tests.checkpoints.test_resume import damage
from tests.engines import engine as engines
from tests.engines.engine import build, held, keep, kept, on_rank, rank, same

pytestmark = pytest.mark.engines


def train_stock_and_ours(engine, folder):
    keep(tiny.trained(build(tiny.stock, engine, folder / "stock")), folder, "stock")
    trainer = tiny.trained(build(tiny.ours, engine, folder / "ours", save_steps=2))
    keep(trainer, folder, "ours")
    trainer.save_model()


@pytest.fixture(scope="module", params=engines.ENGINES)
def healthy(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    assert processes.run_ranks(train_stock_and_ours, request.param, folder) == [0, 0]
    return request.param, folder


@pytest.fixture
def engine(healthy):
    return healthy[0]


@pytest.fixture
def unbroken(healthy):
    return kept(healthy[1], "stock")


def resume(engine, folder, **options):
    trainer = tiny.trained(build(tiny.ours, engine, folder, save_steps=2, **options), resume_from_checkpoint=True)
    keep(trainer, folder, "resumed")


def assert_resumes_exactly(engine, folder, unbroken, step):
    assert processes.run_ranks(resume, engine, folder) == [0, 0]
    assert faults.events(folder, "resumed")[-1]["checkpoint"] == f"checkpoint-{step}"
    assert same(kept(folder, "resumed"), unbroken)


def test_no_fault_gives_stocks_weights(healthy, unbroken):
    assert same(kept(healthy[1], "ours"), unbroken)
    assert [row["verdict"] for row in verify.survey(healthy[1] / "ours")] == ["verified"] * 3
    assert not faults.events(healthy[1] / "ours", "step_skipped")


def meet_nans(engine, folder):
    after = {}
    note = faults.At("on_step_end", range(9), lambda state, **_: after.update({state.global_step: held(trainer)}))
    trainer = build(tiny.ours, engine, folder, callbacks=[note], max_grad_norm=0.0 if "sharded" in engine else 1.0)

    def spoil_one_value(_, inputs, output):
        if faults.in_steps(trainer, [4]):
            output.register_hook(lambda grad: grad.index_fill(-1, torch.tensor([0]), float("nan")))

    if rank() == 1:
        faults.poison_loss(trainer, [2], lambda loss: loss + float("nan"))
        next(one for name, one in trainer.model.named_modules() if name.endswith("0.mlp")).register_forward_hook(
            spoil_one_value
        )
    keep(tiny.trained(trainer), folder, "end")
    assert [torch.equal(after[step], after[step - 1]) for step in range(2, 7)] == [True, False, True, False, False]


def test_a_nan_loss_or_gradient_is_skipped_by_all(engine, tmp_path):
    assert processes.run_ranks(meet_nans, engine, tmp_path) == [0, 0]
    first, second = kept(tmp_path, "end")
    assert first.isfinite().all() and second.isfinite().all()
    assert torch.equal(first, second) or not engine.startswith(("ddp", "zero2"))
    assert [event["step"] for event in faults.events(tmp_path, "step_skipped")] == [2, 4]


def break_off(engine, folder, action, event="on_step_begin", **options):
    build(tiny.ours, engine, folder, callbacks=[faults.At(event, 2, on_rank(1, action))], **options).train()


def terminate_self(**_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_sigterm_to_one_rank(engine, unbroken, tmp_path):
    assert processes.run_ranks(break_off, engine, tmp_path, terminate_self) == [143, 143]
    assert faults.status(tmp_path)["state"] == "interrupted"
    assert_resumes_exactly(engine, tmp_path, unbroken, 3)


def launch(function, *args, restarts=0, nodes=(1, 1), ranks=2, port=None, **rendezvous):
    """torchrun's own agent, with forked workers. ``nodes`` has the fewest and the most."""
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    if restarts:  # In these tests the other ranks are dead or stuck, and will never answer.
        endings._ROLL_CALL_SECONDS = 0.3
    os.environ.update(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", LOCAL_SIZE="2")
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": f"127.0.0.1:{port or processes.free_port()}"}
    meeting |= {"local_addr": "127.0.0.1", "rdzv_configs": rendezvous}
    config = LaunchConfig(*nodes, ranks, run_id="test", max_restarts=restarts, start_method="fork", **meeting)
    elastic_launch(config, function)(*args)


def terminate_launcher(**_):
    noted = signal.getsignal(signal.SIGTERM).__self__
    os.kill(os.getppid(), signal.SIGTERM)
    processes.wait_for(lambda: noted.received)


def test_sigterm_to_the_launcher(engine, tmp_path):
    assert processes.run(launch, break_off, engine, tmp_path, terminate_launcher) != 0
    assert faults.status(tmp_path)["state"] == "interrupted"
    assert [(row["step"], row["verdict"]) for row in verify.survey(tmp_path)] == [(3, "verified")]


def die_in_the_first_attempt(engine, folder):
    def watch(event, args):
        if event == "open" and str(args[0]).endswith("checkpoint-4/trainer_state.json"):
            os.kill(os.getpid(), signal.SIGKILL)

    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.addaudithook(watch)
    resume(engine, folder)


def test_sigkill_during_a_save_with_restarts(engine, unbroken, tmp_path):
    assert processes.run(launch, die_in_the_first_attempt, engine, tmp_path, restarts=1) == 0
    assert faults.events(tmp_path, "resumed")[0]["checkpoint"] == "checkpoint-2"
    assert same(kept(tmp_path, "resumed"), unbroken)


def fail_two_saves(engine, folder):
    """Rank 0 fails at its first large file in step 2, and rank 1 at its first in step 3."""
    stop = faults.At("on_step_end", 5, faults.pause)
    trainer, save, failed = build(tiny.ours, engine, folder, save_steps=1, callbacks=[stop]), torch.save, []

    def full_disk(value, target, *args, **kwargs):
        if (
            trainer.state.global_step == 2 + rank()
            and not failed
            and "checkpoint-" in str(target)
            and "training_args" not in str(target)
        ):
            failed.append(target)
            raise OSError(errno.ENOSPC, "No space left")
        return save(value, target, *args, **kwargs)

    torch.save = full_disk
    trainer.train()


def test_failed_saves_and_a_damaged_shard(engine, unbroken, tmp_path):
    assert processes.run_ranks(fail_two_saves, engine, tmp_path) == [0, 0]
    assert faults.checkpoints(tmp_path) == [1, 4, 5]
    assert [event["step"] for event in faults.events(tmp_path, "save_failed")] == [2, 3]
    shards = [*tmp_path.glob("checkpoint-5/*/__1_0.distcp"), *tmp_path.glob("checkpoint-5/*/*rank_1_*optim*")]
    damage([*shards, tmp_path / "checkpoint-5/rng_state_1.pth"][0], "flipped")
    assert_resumes_exactly(engine, tmp_path, unbroken, 4)


def assert_an_exception_ends_the_job(engine, folder):
    assert processes.run_ranks(break_off, engine, folder, faults.boom, save_steps=1) == [1, 1]
    status = faults.status(folder)
    assert (status["state"], status["error"]["rank"], status["error"]["type"]) == ("failed", 1, "Boom")
    assert [row["verdict"] for row in verify.survey(folder)] == ["verified"] * 2


def stuck_here(args, **_):
    Path(args.output_dir, "stuck").touch()
    time.sleep(600)


def test_a_hang_and_an_exception_on_one_rank(engine, tmp_path, tmp_path_factory):
    """These are two jobs. The second runs while the first waits for its timeout."""
    hanging = processes.start_ranks(break_off, engine, tmp_path, stuck_here, hang_timeout=4)
    try:
        processes.wait_for(lambda: (tmp_path / "stuck").exists() or not hanging[1].is_alive())
        assert_an_exception_ends_the_job(engine, tmp_path_factory.mktemp("exception"))
    finally:
        assert processes.finish(*hanging) == [1, 1]
    assert [event["behind"] for event in faults.events(tmp_path, "stall")] == [[1]]
    assert (faults.status(tmp_path)["error"]["type"], faults.status(tmp_path)["error"]["rank"]) == ("Hang", 1)
    stacks = [(tmp_path / f"_robust/stacks-rank{number}.txt").read_text() for number in range(2)]
    assert "training_step" in stacks[0] or "_micro_batch" in stacks[0]
    assert "stuck_here" in stacks[1]
