"""A hook that upstream has lost, or that is bypassed, is an error that names the guard to disable."""

import ast
import re

import pytest
import transformers
import trl
from transformers.trainer_callback import CallbackHandler

from robust_trainer import ConfigError, RobustSFTTrainer
from robust_trainer.compat.attacher import Wrapper
from robust_trainer.compat.hooks import Hook, Owner
from robust_trainer.mixin import session_of
from tests import faults, tiny

pytestmark = pytest.mark.versioned


@pytest.mark.contract
def test_every_hook_is_there_or_excused(tmp_path):
    adapter = session_of(tiny.trained(tiny.ours(tmp_path))).adapter
    hooks = [hook for hook in Hook if hook.owner is not Owner.GIVEN and hook is not Hook.OLD_DEVICE]
    absent = {hook for hook in hooks if not adapter.require(hook)}
    # require() raises for a hook that is absent without an excuse. An excuse for one that is there would hide its loss.
    assert absent == {hook for hook in hooks if hook.absent_when}
    assert bool(absent) == (tiny.TRANSFORMERS < (5, 15))


@pytest.mark.contract
def test_every_hook_that_a_plain_run_needs_fires(tmp_path):
    def note(**_):
        fired.update(session_of(trainer).adapter.fired)

    fired, watchers = set(), [faults.At(event, range(9), note) for event in ("on_step_end", "on_save", "on_train_end")]
    options = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    tiny.ours(tmp_path, save_steps=2, max_steps=2, **options).train()
    trainer = tiny.ours(tmp_path, save_steps=2, callbacks=watchers, **options)
    trainer.train(resume_from_checkpoint=True)
    adapter = session_of(trainer).adapter
    needed = {hook for hook in adapter.needs if hook.owner is not Owner.GIVEN and adapter.require(hook)}
    assert needed - fired <= {Hook.EVALUATE, Hook.NO_SYNC}  # Upstream calls these under other options.
    assert len(needed) > 20


def without(monkeypatch, name):
    """As if a release had removed the method. The runs here don't reach upstream's own calls of it."""
    for cls in trl.SFTTrainer.__mro__:
        if name in vars(cls):
            monkeypatch.delattr(cls, name)


def skipping_the_instance(owner, name):
    """As if upstream reached that method in a new way, which passes our wrapper by."""

    def look_up(instance, wanted):
        return getattr(type(instance), name).__get__(instance) if wanted == name else plain(instance, wanted)

    plain = type(owner).__getattribute__
    owner.__class__ = type(type(owner).__name__, (type(owner),), {"__getattribute__": look_up})


def guards_to_disable(error):
    return ast.literal_eval(re.search(r"disabled_guards=(\[.*?\])", str(error.value))[1])


@pytest.mark.parametrize(
    ("name", "guard"),
    [("_push_from_checkpoint", "checkpoints"), ("_load_best_model", "checkpoints"), ("prediction_step", "memory")],
)
def test_a_missing_hook_is_refused_before_step_one(tmp_path, monkeypatch, name, guard):
    without(monkeypatch, name)
    with pytest.raises(ConfigError, match=f"{name} is missing, so the {guard} guard can't work") as error:
        tiny.ours(tmp_path, callbacks=[faults.At("on_step_begin", 0, faults.boom)]).train()
    ours = tiny.trained(tiny.ours(tmp_path, disabled_guards=guards_to_disable(error)))
    assert tiny.same_weights(ours, tiny.trained(tiny.stock(tmp_path / "stock")))


def bypassed_optimizer(trainer):
    trainer.add_callback(faults.At("on_train_begin", 0, lambda **_: skipping_the_instance(trainer.optimizer, "step")))


BYPASSES = {
    "step": (bypassed_optimizer, "steps", 1),
    **{
        name: (lambda trainer, name=name: skipping_the_instance(trainer, name), guard, step)
        for name, guard, step in [
            ("training_step", "memory", 1),
            ("_maybe_log_save_evaluate", "signals", 1),
            ("get_train_dataloader", "checkpoints", 0),
            ("_save_checkpoint", "checkpoints", 2),
            ("_get_output_dir", "checkpoints", 2),
        ]
    },
    **{
        name: (lambda trainer, name=name: skipping_the_instance(trainer.callback_handler, name), guard, step)
        for name, guard, step in [
            ("on_train_begin", "stalls", 0),
            ("on_epoch_begin", "checkpoints", 0),
            ("on_step_end", "checkpoints", 1),
            ("call_event", "trackers", 0),
            ("on_train_end", "steps", 6),
        ]
    },
}


@pytest.mark.parametrize("name", BYPASSES)
def test_a_hook_that_never_fires_stops_the_run_and_its_remedy_works(tmp_path, name):
    bypass, guard, step = BYPASSES[name]
    bypass(trainer := tiny.ours(tmp_path / "lost", save_steps=2))
    with pytest.raises(ConfigError, match=f"hook on {name} was not.*the {guard} guard") as error:
        trainer.train()
    assert trainer.state.global_step == step
    assert faults.status(tmp_path / "lost")["state"] == "failed"
    bypass(trainer := tiny.ours(tmp_path / "off", save_steps=2, disabled_guards=guards_to_disable(error)))
    assert tiny.same_weights(tiny.trained(trainer), tiny.trained(tiny.stock(tmp_path / "stock")))


def test_a_hook_that_is_lost_in_mid_run(tmp_path):
    trainer = tiny.ours(tmp_path)
    trainer.add_callback(faults.At("on_step_end", 3, lambda **_: skipping_the_instance(trainer, "training_step")))
    with pytest.raises(ConfigError, match="training_step was not called"):
        trainer.train()
    assert trainer.state.global_step == 4


@pytest.mark.skipif(tiny.TRANSFORMERS != (5, 5), reason="only this stack relies on the epoch's length alone")
def test_a_resumed_epoch_that_steps_elsewhere_is_refused(tmp_path):
    class Recounts(RobustSFTTrainer):
        def _run_epoch(self, **values):
            super()._run_epoch(**{**values, "steps_in_epoch": 8})

    options = {"train_dataset": tiny.rows(16), "gradient_accumulation_steps": 3, "save_steps": 1}
    tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 1, faults.pause)], **options).train()
    with pytest.raises(ConfigError, match="took no step after batch 8"):
        tiny.build(Recounts, tmp_path, **options).train(resume_from_checkpoint=True)
    assert faults.checkpoints(tmp_path) == [1, 2]


def test_a_callback_may_replace_the_optimizer_and_the_guards_follow(tmp_path):
    def replace(model, **_):
        trainer.optimizer = transformers.Adafactor(model.parameters(), lr=1e-3, relative_step=False)

    trainer = tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 2, replace)])
    assert tiny.weights(tiny.trained(faults.poison_gradient(trainer, [4]))).isfinite().all()


def test_lasting_hooks_follow_a_replaced_callback_handler(tmp_path):
    trainer = tiny.ours(tmp_path)
    trainer.callback_handler = CallbackHandler(trainer.callback_handler.callbacks, trainer.model, None, None, None)
    trainer.train()
    assert [row["current_steps"] for row in faults.log_rows(tmp_path)] == [1, 2, 3, 4, 5, 6, 6]


def test_train_leaves_only_the_lasting_hooks_and_the_users_own(tmp_path):
    def wrap(**_):
        step = trainer.training_step
        trainer.training_step = wrappers["own"] = lambda *args: step(*args)

    wrappers, trainer = {}, tiny.ours(tmp_path, save_steps=2, callbacks=[faults.At("on_step_end", 2, wrap)])
    before = set(vars(trainer.callback_handler))
    trainer.train()
    assert trainer.training_step is wrappers["own"]
    assert set(vars(trainer.callback_handler)) == before
    assert not {"get_train_dataloader", "_maybe_log_save_evaluate", "log"} & set(vars(trainer))
    assert not isinstance(trainer.optimizer.step, Wrapper)
