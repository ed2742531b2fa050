"""A draw's run through its faults: it is launched again and again, until it finishes."""

import json
import random
import shutil
from typing import NamedTuple

import torch

from robust_trainer import RobustSFTTrainer
from tests import faults

from . import exported, running, strikes, trainers, unbroken
from .running import Raised, require
from .strikes import ENDINGS


class Finished(NamedTuple):
    weights: torch.Tensor
    logits: torch.Tensor


def _attempt(one, scratch, armed, prepare):
    trainer = trainers.build(one, RobustSFTTrainer, scratch)
    if prepare:
        prepare(trainer)
    for number, fault in enumerate(armed):
        fault.arm(trainer, armed[:number])
    trainer.train(resume_from_checkpoint=True)
    if one.saves_model:
        trainer.save_model()
    return Finished(unbroken.weights(trainer), exported.logits(trainer.model))


def _let_an_hour_pass(scratch):
    """So that no launch waits to see whether the killed job still has a heartbeat."""
    for path in scratch.glob("*/_robust/status.json"):
        try:
            status = json.loads(path.read_text())
        except ValueError:  # The kill has cut it short.
            continue
        path.write_text(json.dumps({**status, "heartbeat": status["heartbeat"] - 3600}))


class Chain:
    """The attempts of one run. A fault is left out only if no moment is left for it, and all others must fire."""

    def __init__(self, one, scratch, is_quiet):
        self.one, self.scratch, self.is_quiet = one, scratch, is_quiet
        self.placed = []
        self.lost_disks = 0
        self.rollback = None  # The event of the last one. An earlier one was lost with its attempt.
        self._dice = random.Random(f"moments {one.seed}")
        self._kinds = list(one.faults)

    def finish(self, reference, prepare):
        while True:
            armed = self._next_faults(reference)
            ending, result = self._launch(armed, prepare)
            told = f"the attempt with {', '.join(map(str, armed)) or 'no fault'} ended as {ending}"
            told += "" if ending == "finished" else f" {result}"
            require(all(fault.fired for fault in armed), f"a fault never fired: {told}")
            require(ending in (ENDINGS[armed[-1].kind] if armed else {"finished"}), told)
            if self.one.rolls_back:
                self.rollback = next(reversed(faults.events(self.scratch / "run", "rollback")), self.rollback)
            if ending == "finished":
                require(self.placed, "no fault had a moment")
                return result
            _let_an_hour_pass(self.scratch)
            if self.one.mirror and self._dice.random() < 0.7:
                shutil.rmtree(self.scratch / "run")
                self.lost_disks += 1

    def _next_faults(self, reference):
        saved = [path.stem for place in ("run", "mirror") for path in self.scratch.glob(f"{place}/checkpoint-*")]
        done = max((int(name.rpartition("-")[2]) for name in saved), default=0)
        armed = []
        while self._kinds and (not armed or "finished" in ENDINGS[armed[-1].kind]):
            kind, marker = self._kinds.pop(0), self.scratch / f"fired-{len(self.placed)}"
            if fault := strikes.place(self.one, kind, self._dice, reference, done, len(self._kinds), marker):
                armed.append(fault)
                self.placed.append(fault)
                done = fault.step + 1
        return armed

    def _launch(self, armed, prepare):
        is_apart = not all(fault.kind.startswith(("exception", "memory")) for fault in armed)
        where = {"is_quiet": self.is_quiet, "is_apart": is_apart, "is_mounted": bool(self.one.mount)}
        try:
            return "finished", running.run(_attempt, self.one, self.scratch, armed, prepare, **where)
        except Raised as raised:
            return raised.args
