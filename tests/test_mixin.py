"""The four public hooks."""

import random
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

from robust_trainer import CheckpointError, ConfigError, DivergedError, PreflightError, RobustSFTTrainer
from robust_trainer.checkpoints import verify
from tests import faults, tiny
from tests.checkpoints.test_save import DISK_FULL, fail_saves
from tests.guards.test_steps import ROLLBACK, blow_up
from tests.guards.test_trackers import Flaky, board


class Tally:
    """Hands out its live tensor, as a module does."""

    def __init__(self):
        self.count = torch.zeros(())

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Ramped(RobustSFTTrainer):
    """Its loss depends on how many micro-batches it has seen."""

    crash_at = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = Tally()
        self.register_state("seen", self.seen)

    def compute_loss(self, model, inputs, return_outputs=False):
        if self.seen.count == self.crash_at:
            raise faults.Boom
        self.seen.count += 1
        return super().compute_loss(model, inputs) * float(self.seen.count) / 10


@pytest.mark.parametrize("crash_at", [4, 7, 8, 13])
def test_state_is_exact_after_a_crash_in_mid_step(tmp_path, crash_at):
    options = {"gradient_accumulation_steps": 3, "train_dataset": tiny.rows(16), "max_grad_norm": 0.0}
    whole = tiny.trained(tiny.build(Ramped, tmp_path / "whole", **options))
    broken = tiny.build(Ramped, tmp_path / "run", **options)
    broken.crash_at = crash_at
    with pytest.raises(faults.Boom):
        broken.train()
    assert faults.checkpoints(tmp_path / "run") == [broken.state.global_step]
    resumed = tiny.trained(tiny.build(Ramped, tmp_path / "run", **options), resume_from_checkpoint=True)
    assert resumed.seen.count == whole.seen.count
    assert tiny.same_weights(resumed, whole)


def test_a_redone_step_counts_once(tmp_path):
    class Counting(RobustSFTTrainer):
        loss_is_token_mean = True

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            counts["rows"] += len(inputs["input_ids"])
            if counts["rows"] == 8 and next(shortages, False):
                raise torch.cuda.OutOfMemoryError("CUDA out of memory (injected)")
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    counts, shortages = {"rows": 0, "gaps": 0}, iter([True])
    gap = faults.At("on_substep_end", range(3), lambda **_: counts.update(gaps=counts["gaps"] + 1))
    trainer = tiny.build(Counting, tmp_path, gradient_accumulation_steps=2, max_steps=3, callbacks=[gap])
    trainer.register_state("counts", SimpleNamespace(state_dict=counts.copy, load_state_dict=counts.update))
    trainer.train()
    assert len(faults.events(tmp_path, "out_of_memory")) == 1
    assert counts == {"rows": 12, "gaps": 3}


class CountsEvents(Tally, TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.count = torch.zeros(())

    def on_epoch_begin(self, *_, **__):
        self.count += 100

    def on_step_end(self, *_, **__):
        self.count += 1

    def on_epoch_end(self, *_, **__):
        self.count += 10_000


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("step", [3, 4])
def test_a_callbacks_state_counts_no_event_twice(tmp_path, step, late):
    def run(name, resume=None):
        trainer = tiny.ours(
            tmp_path / name, train_dataset=tiny.rows(8), save_steps=1, callbacks=[own := CountsEvents()]
        )
        if late:
            trainer.add_callback(faults.At("on_train_begin", range(9), lambda **_: trainer.register_state("own", own)))
        else:
            trainer.register_state("own", own)
        trainer.train(resume_from_checkpoint=resume)
        return int(own.count)

    assert run("whole") == run("resumed", str(tmp_path / f"whole/checkpoint-{step}")) == 20_206


@pytest.mark.parametrize("resumed", [False, True])
def test_a_rollback_restores_the_state_with_the_weights(tmp_path, resumed):
    if resumed:
        tiny.build(Ramped, tmp_path, callbacks=[faults.At("on_step_end", 3, faults.pause)], **ROLLBACK).train()
    trainer = tiny.build(Ramped, tmp_path, callbacks=[blow_up(5), heard := Listens()], **ROLLBACK)
    trainer.train(resume_from_checkpoint=True)
    assert {verdict for _, verdict in heard.checkpoints} == {"verified"}
    (rollback,) = faults.events(tmp_path, "rollback")
    assert (rollback["checkpoint"], int(trainer.seen.count)) == ("checkpoint-4", 14 - rollback["steps_lost"])


def test_state_that_could_not_be_loaded_is_refused_at_once(tmp_path):
    trainer, odd = tiny.ours(tmp_path), Tally()
    odd.count = np.zeros(2)
    with pytest.raises(ConfigError, match="'odd' could not be loaded with weights_only=True.*numpy"):
        trainer.register_state("odd", odd)
    with pytest.raises(ConfigError, match="state_dict and load_state_dict"):
        trainer.register_state("odd", {})
    trainer.register_state("taken", Tally())
    with pytest.raises(ConfigError, match="already registered"):
        trainer.register_state("taken", Tally())


def test_state_that_turns_unloadable_costs_no_checkpoint_and_is_named(tmp_path):
    trainer, odd = tiny.ours(tmp_path, save_steps=2, max_steps=4), Tally()
    trainer.register_state("odd", odd)
    trainer.register_state("gone", Tally())
    trainer.add_callback(faults.At("on_step_end", 1, lambda **_: setattr(odd, "count", np.zeros(2))))
    with pytest.raises(CheckpointError, match="'odd' can't be saved"):
        trainer.train()
    assert (len(faults.events(tmp_path, "unsaved_state")), faults.checkpoints(tmp_path)) == (1, [2])
    with pytest.raises(CheckpointError, match="checkpoint-2 lacks the registered state 'odd'"):
        tiny.ours(tmp_path).train(resume_from_checkpoint=True)
    resumed = tiny.ours(tmp_path, accept_findings=["unsaved_state"])
    resumed.register_state("odd", Tally())
    resumed.train(resume_from_checkpoint=True)
    gone, afresh = (event["message"] for event in faults.events(tmp_path, "inexact_resume"))
    assert "'gone' is in the checkpoint" in gone and "'odd' is not in the checkpoint" in afresh


def test_a_hook_whose_guard_is_off_says_so(tmp_path):
    trainer = tiny.build(Ramped, tmp_path, disabled_guards=["checkpoints", "preflight"])
    trainer.add_preflight_check(faults.boom)
    trainer.train()
    assert len(faults.events(tmp_path, "unused_hook")) == 2


def test_added_checks_warn_and_change_no_weight(tmp_path):
    def is_small(trainer):
        return f"Only {len(trainer.train_dataset)} rows."

    trainer = tiny.ours(tmp_path, model=tiny.model(attention_dropout=0.2))
    for check in (is_small, lambda _: None, lambda _: torch.rand(()) < 2):
        trainer.add_preflight_check(check)
    trainer.train()
    found = [(one["finding"], one["message"]) for one in faults.events(tmp_path, "preflight_finding")]
    assert ("is_small", "Only 24 rows.") in found
    assert tiny.same_weights(trainer, tiny.trained(tiny.stock(tmp_path / "s", model=tiny.model(attention_dropout=0.2))))


@pytest.mark.parametrize(
    ("check", "error"), [(lambda _: faults.boom(), faults.Boom), (lambda _: False, PreflightError)]
)
def test_an_added_check_refuses_before_step_one(tmp_path, check, error):
    trainer = tiny.ours(tmp_path)
    trainer.add_preflight_check(check)
    with pytest.raises(error):
        trainer.train()
    assert (trainer.state.global_step, faults.status(tmp_path)["error"]["type"]) == (0, error.__name__)


class Listens(TrainerCallback):
    def __init__(self):
        self.checkpoints, self.events, self.threads = [], [], set()

    def on_checkpoint_committed(self, args, state, control, checkpoint, model, **_):
        self.checkpoints.append((Path(checkpoint).name, verify.examine(Path(checkpoint)).verdict))
        self.threads.add(threading.current_thread())
        random.random(), torch.rand(())

    def on_intervention(self, args, state, control, event, model, **_):
        self.events.append(event)
        self.threads.add(threading.current_thread())


@pytest.mark.parametrize("background", [False, True])
def test_each_commit_is_announced_once_while_it_is_there(tmp_path, background):
    options = {"save_steps": 1, "save_total_limit": 1, "background_save": background, "callbacks": [heard := Listens()]}
    trainer = tiny.trained(tiny.ours(tmp_path, model=tiny.model(attention_dropout=0.2), **options))
    assert heard.checkpoints == [(f"checkpoint-{step}", "verified") for step in range(1, 7)]
    assert (heard.events, heard.threads) == ([], {threading.current_thread()})
    assert tiny.same_weights(trainer, tiny.trained(tiny.stock(tmp_path / "s", model=tiny.model(attention_dropout=0.2))))


def test_a_commit_is_announced_before_the_next_save(tmp_path):
    heard, so_far = Listens(), []
    wait = faults.At(
        "on_step_begin", 3, lambda **_: [one.join() for one in threading.enumerate() if "commit" in one.name]
    )
    look = faults.At("on_step_begin", 4, lambda **_: so_far.extend(heard.checkpoints))
    tiny.ours(tmp_path, save_steps=3, callbacks=[heard, wait, look]).train()
    assert so_far == [("checkpoint-3", "verified")]


def test_interventions_are_the_rows_of_the_file_and_come_before_the_error(tmp_path):
    trainer = tiny.ours(tmp_path, save_steps=2, max_bad_steps=2, callbacks=[heard := Listens()])
    with pytest.raises(DivergedError):
        faults.poison_loss(fail_saves(trainer, [2], DISK_FULL[0]), [4, 5]).train()
    assert heard.events == faults.events(tmp_path, "save_failed") + faults.events(tmp_path, "step_skipped")
    assert [name for name, _ in heard.checkpoints] == ["checkpoint-4", "checkpoint-5"]


def test_a_signals_checkpoint_is_announced_and_a_failing_listener_costs_nothing(tmp_path):
    failing = faults.At("on_checkpoint_committed", 3, faults.boom)
    stop = faults.At("on_step_begin", 2, faults.send(signal.SIGUSR1))
    with pytest.raises(SystemExit):
        tiny.ours(tmp_path, callbacks=[failing, heard := Listens(), stop]).train()
    assert heard.checkpoints == [("checkpoint-3", "verified")]
    assert len(faults.events(tmp_path, "callback_error")) == 1


def test_a_listener_can_stop_the_run_or_fail_it_unless_it_is_a_tracker(tmp_path):
    def run(name, listener):
        return tiny.trained(faults.poison_loss(tiny.ours(tmp_path / name, callbacks=[listener]), [2]))

    assert run("stops", faults.At("on_intervention", 2, faults.pause)).state.global_step == 2
    with pytest.raises(faults.Boom):
        run("fails", faults.At("on_intervention", 2, faults.boom))
    assert faults.checkpoints(tmp_path / "fails") == [2]
    pages = type("Pages", (Flaky,), {"on_intervention": lambda *_, **__: faults.boom()})
    assert run("tracker", board(tmp_path, pages)).state.global_step == 6
