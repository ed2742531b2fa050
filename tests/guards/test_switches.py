"""Each guard meets its fault when it is on, and leaves it alone when it is the only one that is off."""

import contextlib
import signal
import time

import pytest
import torch

from robust_trainer import RobustSFTTrainer
from robust_trainer.guards import GUARDS, NAMES, base, stalls
from tests import faults, tiny
from tests.checkpoints.test_exact_resume import NoisyCollator
from tests.guards.test_loss_scaling import OldMean
from tests.guards.test_optimizer_state import spoil_one_moment
from tests.guards.test_steps import spiked
from tests.guards.test_trackers import NeedsMetadata, board


def survives(trainer, error):
    with contextlib.suppress(error):
        return bool(trainer.train())
    return False


def checkpoints(folder, **off):
    survives(tiny.ours(folder, callbacks=[faults.At("on_step_begin", 3, faults.boom)], **off), faults.Boom)
    return faults.checkpoints(folder) == [3]


def log_file(folder, **off):
    tiny.ours(folder, **off).train()
    return (folder / "trainer_log.jsonl").exists()


def loss_scaling(folder, **off):
    class Scaled(OldMean):
        loss_is_scaled_for_ga = tiny.TRANSFORMERS < (4, 46) or None  # Whichever this stack gets wrong.

    tiny.build(Scaled, folder, gradient_accumulation_steps=2, **off).train()
    return bool(faults.events(folder, "loss_scaling"))


def memory(folder, **off):
    faults.limit_memory(trainer := tiny.ours(folder, **off), 15)
    return survives(trainer, torch.cuda.OutOfMemoryError)


def optimizer_state(folder, **off):
    return survives(tiny.ours(folder, callbacks=[faults.At("on_step_end", 2, spoil_one_moment)], **off), RuntimeError)


def preflight(folder, **off):
    tiny.ours(folder, max_length=8, **off).train()
    return bool(faults.events(folder, "preflight_finding"))


def replay(folder, **off):
    tiny.ours(folder, data_collator=NoisyCollator(), save_steps=5, max_steps=5, **off).train()
    tiny.ours(folder, data_collator=(collator := NoisyCollator()), **off).train(resume_from_checkpoint=True)
    return collator.calls >= 6


def signals(folder, **off):
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        stop = faults.At("on_step_begin", 2, faults.send(signal.SIGUSR1))
        tiny.ours(folder, callbacks=[stop], **off).train()
        return bool(faults.checkpoints(folder))
    finally:
        signal.signal(signal.SIGUSR1, before)


def spikes(folder, **off):
    spiked(tiny.ours, folder, **off).train()
    return bool(faults.events(folder, "spike"))


def stalled(folder, **off):
    tiny.ours(folder, callbacks=[faults.At("on_step_end", 2, lambda **_: time.sleep(2.5))], **off).train()
    return bool(faults.events(folder, "stall"))


def steps(folder, **off):
    return bool(tiny.weights(tiny.trained(faults.poison_gradient(tiny.ours(folder, **off), [3]))).isfinite().all())


def trackers(folder, **off):
    return survives(tiny.ours(folder, callbacks=[board(folder, NeedsMetadata)], **off), TypeError)


def values(folder, **off):
    (trainer := tiny.ours(folder, **off)).log({"mine": torch.ones(2)})
    return isinstance(trainer.state.log_history[-1]["mine"], list)


INTERVENES = {"stalls": stalled} | {name: globals()[name] for name in NAMES if name != "stalls"}


@pytest.mark.parametrize("name", NAMES)
def test_every_guard_can_be_switched_off(tmp_path, monkeypatch, name):
    monkeypatch.setattr(stalls, "REPORT_AFTER_SECONDS", 0.2 if name == "stalls" else 600)
    assert INTERVENES[name](tmp_path / "on")
    assert not INTERVENES[name](tmp_path / "off", disabled_guards=[name])


def test_the_status_says_which_guards_work(tmp_path):
    tiny.ours(tmp_path, disabled_guards="spikes", auto_find_batch_size=True).train()
    report = faults.status(tmp_path)["guards"]
    assert "auto_find_batch_size" in report.pop("memory")
    assert report == {name: "disabled" if name == "spikes" else "active" for name in NAMES if name != "memory"}


def test_guards_can_be_switched_on_a_built_trainer(tmp_path):
    trainer = tiny.ours(tmp_path, disabled_guards=["values"])
    trainer.args.disabled_guards = ["log_file"]
    trainer.train()
    trainer.log({"mine": torch.ones(())})
    assert not (tmp_path / "trainer_log.jsonl").exists()
    assert type(trainer.state.log_history[-1]["mine"]) is float


def test_a_new_guard_is_a_class_and_a_line(tmp_path, monkeypatch):
    class SkipsThird(base.Guard):
        name = "third"

        def check_step(self, stats):
            return base.Skip("third", "it is the third") if stats.step == 3 else None

    monkeypatch.setattr("robust_trainer.mixin.GUARDS", (*GUARDS, SkipsThird))
    reference = tiny.trained(tiny.stock(tmp_path / "stock", callbacks=[faults.skipping([3])]))
    assert tiny.same_weights(tiny.trained(tiny.ours(tmp_path)), reference)


def test_the_overrides_guards_hold_without_super(tmp_path):
    stock = tiny.trl.SFTTrainer

    class Own(RobustSFTTrainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.AdamW(self.model.parameters())
            return self.optimizer

        def _maybe_log_save_evaluate(self, tr_loss, grad_norm, model, trial):
            if self.control.should_log:
                self.state.log_history.append({"grad_norm": grad_norm, "mine": torch.ones(2)})
                assert type(grad_norm) is float
            if self.control.should_save:
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)

        def _save_checkpoint(self, model, trial):
            stock._save_checkpoint(self, model, trial)

    tiny.build(Own, tmp_path, save_steps=3, callbacks=[faults.At("on_step_end", 2, spoil_one_moment)]).train()
    assert len(faults.events(tmp_path, "state_repaired")) == 1
    assert [event["checkpoint"] for event in faults.events(tmp_path, "saved")] == ["checkpoint-3", "checkpoint-6"]


def test_create_optimizer_arms_the_match_by_itself(tmp_path):
    trainer = tiny.ours(tmp_path)
    optimizer = trainer.create_optimizer()
    for _ in range(2):
        trainer.model(torch.tensor([[6, 7]])).logits.sum().backward()
        optimizer.step()
        spoil_one_moment(optimizer)
    optimizer.step()
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("Values", "LogRows"),
        ("Values", "Trackers"),
        ("Stalls", "Trackers"),
        ("FastSteps", "Memory"),
        ("Steps", "Spikes"),
        ("Rollbacks", "Checkpoints"),
        ("Checkpoints", "Signals"),
    ],
)
def test_the_order_that_the_list_of_guards_gives_reasons_for(earlier, later):
    names = [guard.__name__ for guard in GUARDS]
    assert names.index(earlier) < names.index(later)
