"""An override's own error comes out of ``train()`` unchanged, while a write that fails inside one is survived."""

import errno
import os

import pytest
import torch

from robust_trainer import RobustSFTTrainer
from tests import faults, processes, tiny
from tests.checkpoints.test_background import failing, hold_writes
from tests.checkpoints.test_save import verdicts
from tests.engines.engine import build, needs, rank


class QuotaError(RuntimeError):
    """A team's own error, of a class that torch also uses for a full disk."""


def overriding(method, moment, action):
    """A trainer class whose ``method`` calls ``action`` at step 4, before or after ``super()``."""

    def override(self, *args, **kwargs):
        if self.state.global_step == 4 and moment == "before":
            action()
        getattr(RobustSFTTrainer, method)(self, *args, **kwargs)
        if self.state.global_step == 4 and moment == "after":
            action()

    return type("Team", (RobustSFTTrainer,), {method: override})


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize(
    ("method", "moment", "error"),
    [
        ("_save_checkpoint", "before", QuotaError("No space left in the team's quota")),
        ("_save_checkpoint", "before", ConnectionRefusedError(errno.ECONNREFUSED, "refused")),
        ("save_model", "before", RuntimeError("not approved")),
        ("save_model", "after", PermissionError("not approved")),
        ("_save", "after", NotImplementedError()),
        ("_save_optimizer_and_scheduler", "before", FileNotFoundError(errno.ENOENT, "no such notes")),
        ("_save_rng_state", "after", QuotaError()),
    ],
)
def test_an_overrides_own_error_comes_out(tmp_path, method, moment, error):
    trainer = tiny.build(overriding(method, moment, raising(error)), tmp_path, save_steps=2)
    with pytest.raises(type(error)) as caught:
        trainer.train()
    assert caught.value is error
    assert trainer.state.global_step == 4
    assert verdicts(tmp_path) == {2: "verified"}
    assert not faults.events(tmp_path, "save_failed")


def test_a_bug_in_an_override_comes_out_though_torch_raises_it(tmp_path):
    kind = overriding("save_model", "after", lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        tiny.build(kind, tmp_path, save_steps=2).train()


def test_an_own_error_in_a_background_write_comes_out(tmp_path):
    with pytest.raises(QuotaError):
        hold_writes(tiny.ours(tmp_path, save_steps=2, background_save=True), failing("-2", QuotaError())).train()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
@pytest.mark.parametrize("method", ["_save_checkpoint", "save_model"])
def test_a_full_disk_under_an_overrides_own_write_is_survived(tmp_path, method):
    kind = overriding(method, "before", lambda: torch.save(torch.ones(100_000), "/dev/full"))
    tiny.build(kind, tmp_path, save_steps=2).train()
    assert verdicts(tmp_path) == {2: "verified", 6: "verified"}
    assert len(faults.events(tmp_path, "save_failed")) == 1


def fail_on_ranks(folder, method, failing_ranks):
    def action():
        if rank() in failing_ranks:
            raise QuotaError

    def team(*args, **options):
        return tiny.build(overriding(method, "before", action), *args, **options)

    try:
        build(team, "ddp", folder, save_steps=2).train()
    except QuotaError:
        raise SystemExit(7) from None


@pytest.mark.engines
@needs("ddp")
@pytest.mark.parametrize(
    ("method", "failing_ranks"), [("_save_checkpoint", [0, 1]), ("_save_checkpoint", [1]), ("_save", [0])]
)
def test_an_own_error_ends_every_rank(tmp_path, method, failing_ranks):
    codes = processes.run_ranks(fail_on_ranks, tmp_path, method, failing_ranks)
    assert all(codes)
    assert [index for index, code in enumerate(codes) if code == 7] == failing_ranks
    assert "QuotaError" in faults.status(tmp_path)["error"]["type"]
    assert verdicts(tmp_path) == {2: "verified"}
