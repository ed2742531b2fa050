"""A draw's run without faults, and its comparison with stock's."""

import fnmatch
import itertools
import json
import shutil

import pytest
import torch
from transformers import TrainerCallback

from tests import faults, tiny

from . import trainers
from .running import require

# Every difference that is allowed, with its reason.
# Clocks differ, and our counts of interventions reach the trackers (guards.rst).
UNCOMPARED_METRICS = ("*runtime", "*per_second", "*preparation_time", "interventions/*", "eval_token_loss")
# Stock logs no loss for each source (quality.rst).
UNCOMPARED_METRICS += ("loss/*", "eval_loss/*")
# What we add to output_dir (formats.rst).
OUR_FILES = (
    "_robust/*",
    "trainer_log.jsonl",
    "*/robust_manifest.json",
    "*/robust_resume_0.pt",
    "*/robust_extra_weights.safetensors",
)
# It pickles the config, with the time in logging_dir, and our class if an option is ours. Only its name is compared.
UNCOMPARED_BYTES = ("*/training_args.bin",)
# It holds the logged metrics, so it is compared as JSON, without those above.
STATE_FILE = "trainer_state.json"
# A batch in pieces gives the same update only to rounding (guards.rst). This is a share of the distance trained.
ROUNDING = 1e-4
# A background save writes copies in host memory, and torch notes where each tensor was.
HOST_BYTES = ("*/optimizer.pt",)
# Fast steps round too (speed.rst), and these files hold the result.
ROUNDED_BYTES = ("*.safetensors", "*/optimizer.pt", "*/trainer_state.json")


def without_extra_save(ours, stock):
    """The last step is saved on every stack (checkpoints.rst), and the callbacks are told."""
    extra = ("on_save", stock.last)
    if extra in stock.events or extra not in ours.events:
        return ours.events
    at = ours.events.index(extra)
    return ours.events[:at] + ours.events[at + 1 :]


def expected_checkpoints(one, ours, stock):
    """The last step is saved, and rotation spares it (checkpoints.rst). It may push out the oldest but the best."""
    if one.saves == "no" or stock.last in stock.kept:
        return stock.kept
    spare = [step for step in stock.kept if step != ours.best][:1] if len(stock.kept) >= (one.limit or 99) else []
    return [*(step for step in stock.kept if step not in spare), stock.last]


EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


def weights(trainer):
    return torch.from_numpy(tiny.weights(trainer).cpu().numpy())


def matches(name, patterns):
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def require_same(what, got, expected):
    for place, (one, other) in enumerate(itertools.zip_longest(got, expected)):
        require(one == other, f"{what}: item {place} is {one}, not {other}")


def comparable(history):
    """As text, in which NaN equals NaN."""
    rows = [{name: value for name, value in row.items() if not matches(name, UNCOMPARED_METRICS)} for row in history]
    return [json.dumps(row, sort_keys=True) for row in rows]


class Unbroken:
    """A run without faults, and all that it left. All run under one path, which some of the files hold."""

    def __init__(self, one, scratch, name, base, cures=False, prepare=None):
        self.events, folder = [], scratch / "run"
        trainer = trainers.build(one, base, scratch, cures)
        if prepare:
            prepare(trainer)

        def note(event):
            return lambda args, state, *_, **__: self.events.append((event, state.global_step))

        # A mere handler of these would switch off the background, and the regrouping of whole steps.
        unheard = ["on_save"] * one.background + ["on_substep_end"] * one.fast
        heard = [event for event in EVENTS if event not in unheard]
        trainer.add_callback(trainers.callback(**{event: note(event) for event in heard}))
        self.untrained = weights(trainer)
        trainer.train()
        self.weights, self.last = weights(trainer), trainer.state.global_step
        self.history, self.kept = comparable(trainer.state.log_history), faults.checkpoints(folder)
        self.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        self.best = int((trainer.state.best_model_checkpoint or "-0").rpartition("-")[2])
        folder.mkdir(exist_ok=True)
        self.folder = folder.rename(scratch / name)
        shutil.rmtree(scratch / "mirror", ignore_errors=True)

    def distance(self, other_weights):
        """As a share of the distance that was trained."""
        return float((other_weights - self.weights).norm() / (self.weights - self.untrained).norm())

    def files(self, steps):
        names = sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file())
        others = [f"checkpoint-{step}/*" for step in self.kept if step not in steps]
        return [name for name in names if not matches(name, [*OUR_FILES, *others])]

    def content(self, name):
        content = (self.folder / name).read_bytes()
        if not name.endswith(STATE_FILE):
            return content
        state = json.loads(content)
        return json.dumps({**state, "log_history": comparable(state["log_history"])})


def _compare_to_rounding(ours, stock):
    distance = stock.distance(ours.weights)
    require(distance <= ROUNDING, f"unbroken: the weights are off stock's by {distance:.2g} of the distance trained")
    for row, stocks in zip(map(json.loads, ours.history), map(json.loads, stock.history), strict=True):
        require(row == pytest.approx(stocks, rel=1e-3, abs=2e-4, nan_ok=True), f"unbroken: {row} is not {stocks}")


def compare_with_stock(one, ours, stock):
    if one.fast:
        _compare_to_rounding(ours, stock)
    else:
        distance = (ours.weights - stock.weights).abs().max()
        require(
            torch.equal(ours.weights, stock.weights), f"unbroken: the weights are up to {distance:.2g} from stock's"
        )
        require_same("unbroken: logged metrics", ours.history, stock.history)
    require(not torch.equal(ours.weights, ours.untrained) or one.best, "unbroken: nothing was trained")
    require_same("unbroken: callback events", without_extra_save(ours, stock), stock.events)
    require(ours.kept == expected_checkpoints(one, ours, stock), f"unbroken: kept {ours.kept}, and stock {stock.kept}")
    shared = set(ours.kept) & set(stock.kept)
    require_same("unbroken: files", ours.files(shared), stock.files(shared))
    uncompared = UNCOMPARED_BYTES + (ROUNDED_BYTES if one.fast else ())
    uncompared += HOST_BYTES if one.device and one.background else ()
    names = [name for name in stock.files(shared) if not matches(name, uncompared)]
    differing = [name for name in names if ours.content(name) != stock.content(name)]
    require(not differing, f"unbroken: the content of {differing} is not stock's")
