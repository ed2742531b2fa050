"""The oracle: a draw gives what stock gives, ends there through its faults too, and exports as the live model."""

import dataclasses
import random
import shutil
import tempfile
import traceback
from functools import partial
from pathlib import Path

import torch
import trl

from robust_trainer import RobustSFTTrainer
from tests import faults

from . import draws, exported, running, trainers
from .broken import Chain
from .running import Mismatch, Raised, require
from .unbroken import ROUNDING, Unbroken, compare_with_stock, require_same


@dataclasses.dataclass
class Result:
    draw: draws.Draw
    verdict: str = "passed"
    reason: str = ""
    faults: list = dataclasses.field(default_factory=list)
    fired: list[str] = dataclasses.field(default_factory=list)  # The faults, cures and rollbacks that took place.

    def __str__(self):
        chain = ", ".join(map(str, self.faults)) or f"not reached: {', '.join(self.draw.faults)}"
        lines = [f"seed {self.draw.seed} {self.verdict}", f"options: {self.draw}", f"faults:  {chain}"]
        return "\n  ".join(lines + ([f"reason:  {self.reason}"] if self.reason else []))


def logged_steps(folder):
    marks = ("loss", "loss/a", "loss/b", "eval_loss", "train_loss")
    return [(row["current_steps"], *(name for name in marks if name in row)) for row in faults.log_rows(folder)]


def _poison_for(one, healthy):
    """Choose the steps that make the run roll back. There are none if no checkpoint comes early enough."""
    first_save = min((row["step"] for row in faults.events(healthy.folder, "saved")), default=healthy.last)
    # The last sound update is suspect, so the checkpoint must be older than that.
    steps = range(first_save + 2, healthy.last - trainers.BAD_STEPS + 2)
    if not one.rolls_back or not steps:
        return None
    return partial(trainers.poison, first_step=random.Random(f"poison {one.seed}").choice(steps))


def _compare_ours(result, scratch, stock, is_quiet):
    one = result.draw
    run = partial(running.run, Unbroken, one, scratch, is_quiet=is_quiet)
    reference = run("ours", RobustSFTTrainer)
    compare_with_stock(one, reference, stock)
    poison = _poison_for(one, reference)
    if one.cure or poison:
        reference = run("cured or poisoned", RobustSFTTrainer, True, poison)
    result.fired += [f"cure of {name}" for name in faults.cures(reference.folder)]

    chain = Chain(one, scratch, is_quiet)
    result.faults = chain.placed
    finished = chain.finish(reference, poison)
    result.fired += [fault.kind for fault in chain.placed] + ["lost disk"] * chain.lost_disks
    require_same("resumed: trainer_log.jsonl", logged_steps(scratch / "run"), logged_steps(reference.folder))
    with running.surroundings(is_quiet):
        exported.compare_export(one, scratch, finished.logits)

    if poison:
        require(chain.rollback, "the run never rolled back")
        result.fired.append("rollback")
        # A fault may cost the checkpoint that the unbroken run went back to.
        if chain.rollback["checkpoint"] == faults.events(reference.folder, "rollback")[-1]["checkpoint"]:
            _require_same_weights(finished, reference, may_round=one.rounds)
        back_to = int(chain.rollback["checkpoint"].rpartition("-")[2])
        skip = partial(trainers.skip_as_a_rollback_did, back_to=back_to, at_step=chain.rollback["step"])
        for name in ("run", "mirror"):
            shutil.rmtree(scratch / name, ignore_errors=True)
        # The control lacks the poison's hook, after which fast_steps regroups no rows.
        _require_same_weights(finished, run("control", RobustSFTTrainer, True, skip), one.rounds or one.fast)
    else:
        _require_same_weights(finished, reference, may_round=one.rounds)


def _require_same_weights(finished, reference, may_round):
    error = reference.distance(finished.weights)
    is_same = torch.equal(finished.weights, reference.weights) or (may_round and error <= ROUNDING)
    require(is_same, f"resumed: the weights are off by {error:.2g} of the distance trained")


def check(seed, is_quiet=False):
    result = Result(one := draws.draw(seed))
    with tempfile.TemporaryDirectory() as name, running.surroundings(is_quiet):
        scratch = Path(name).resolve()
        trainers.publish_base(one, scratch / "base")
        try:
            stock = running.run(Unbroken, one, scratch, "stock", trl.SFTTrainer, is_quiet=is_quiet)
        except Raised as raised:
            return Result(one, "skipped", f"stock fails: {raised}")
        # The best model can hide NaN weights, and stock's log a NaN loss. An untrained model's loss is 3.5.
        if not stock.weights.isfinite().all() or not all(loss < 1000 for loss in stock.losses):
            return Result(one, "skipped", "stock diverges")
        try:
            _compare_ours(result, scratch, stock, is_quiet)
        except (Mismatch, Raised) as failure:
            result.verdict, result.reason = "failed", str(failure)
        except Exception as error:
            traceback.print_exc()
            result.verdict, result.reason = "failed", running.describe(error)
    return result
