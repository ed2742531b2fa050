"""``fast_steps`` changes nothing that a cure, a rollback or a way of checkpointing does."""

import types
from pathlib import Path

import pytest
import torch
import transformers

from tests import faults, tiny
from tests.preflight.cases import needs
from tests.step.test_audit import ROWS, experts, needs_count
from tests.step.test_fast import mixing_without_a_mask


def assert_same_with_and_without(folder, net, script=lambda trainer: None, **options):
    """Returns the cures, which must be the same too."""
    options = {"train_dataset": ROWS, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.0, **options}
    options = {"gradient_accumulation_steps": 2, "max_steps": 2, **options}
    updates = []
    for name, is_fast in (("plain", False), ("fast", True)):
        trainer = tiny.ours(folder / name, model=net(), fast_steps=is_fast, **options)
        start = tiny.weights(trainer)
        script(trainer)
        updates.append(tiny.weights(tiny.trained(trainer)) - start)
    assert (updates[1] - updates[0]).norm() < 1e-5 * updates[0].norm()
    assert faults.cures(folder / "fast") == faults.cures(folder / "plain")
    return faults.cures(folder / "fast")


@needs("packing_strategy")
def test_joined_rows_that_leak(tmp_path):
    joining = {"padding_free": True, "max_length": None}
    assert assert_same_with_and_without(tmp_path, mixing_without_a_mask, **joining) == ["rows_leak"]


def test_padding_on_the_left_that_leaks(tmp_path):
    def net():
        mixing = mixing_without_a_mask()
        torch.nn.init.normal_(mixing.get_input_embeddings().weight, std=0.02)  # A pad token of zeros leaks nothing.
        return mixing

    words = tiny.tokenizer(padding_side="left")
    padding = {"tokenizer": words, "data_collator": transformers.DataCollatorForLanguageModeling(words, mlm=False)}
    assert assert_same_with_and_without(tmp_path, net, **padding) == ["padding_leaks"]


@needs_count
@pytest.mark.skipif(tiny.TRL >= (1, 7), reason="this trl computes the loss itself")
@pytest.mark.parametrize("disabled", [[], ["preflight"]])
def test_an_architecture_whose_loss_ignores_the_count(tmp_path, disabled):
    def mean(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def net():
        model = tiny.model()
        model.loss_function = types.FunctionType(mean.__code__, {"__name__": "transformers.loss.new", "torch": torch})
        return model

    assert assert_same_with_and_without(tmp_path, net, disabled_guards=disabled) == ["inflated_loss"]


@needs_count
def test_a_routers_loss_under_reentrant_checkpointing(tmp_path):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    assert_same_with_and_without(tmp_path, experts, **reentrant)


def test_a_rollback(tmp_path):
    def spoil(model, args, **_):
        if not faults.events(Path(args.output_dir), "rollback"):
            model.lm_head.weight.data.fill_(torch.nan)

    def script(trainer):
        trainer.add_callback(faults.At("on_step_end", 2, spoil))

    assert_same_with_and_without(tmp_path, tiny.model, script, save_steps=1, max_steps=4, max_rollbacks=1)
    assert faults.events(tmp_path / "fast", "rollback") and faults.events(tmp_path / "fast", "speed")


def test_a_skipped_step_leaves_the_logs_and_the_config_as_they_are_without_it(tmp_path):
    def run(folder, **options):
        trainer = faults.poison_loss(tiny.ours(folder, max_steps=4, logging_steps=3, **options), [2])
        history = tiny.trained(trainer).state.log_history
        assert trainer.args.logging_nan_inf_filter
        return [history[0]["loss"], history[-1]["train_loss"]]

    assert run(tmp_path / "fast", fast_steps=True) == pytest.approx(run(tmp_path / "plain"), rel=1e-5)
