"""A resumed run ends with the weights of an unbroken stock run, wherever it was broken off."""

import functools
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
import trl

from robust_trainer import RobustSFTTrainer
from tests import faults, tiny
from tests.guards.test_steps import with_scaler
from tests.test_trainer import stream

STEPS = 9


class NoisyCollator:
    """Draws from all three global generators and from one of its own, and counts its calls."""

    def __init__(self):
        self.own = random.Random(5)
        self.calls = 0
        self.fail_at = None

    def __call__(self, rows):
        self.calls += 1
        if self.calls == self.fail_at:
            raise faults.Boom
        ids = torch.tensor([(list(row["input_ids"]) * 2)[:5] for row in rows])
        draws = [random.randrange(26), np.random.randint(26), int(torch.randint(26, ())), self.own.randrange(26)]
        ids[:, 1:] = (ids[:, 1:] + torch.tensor(draws)) % 26 + 6
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def evaluated(strategy):
    return {"eval_dataset": tiny.rows(4), "eval_strategy": strategy, "eval_steps": 2}


SETUPS = {
    "later epochs": lambda: {"train_dataset": tiny.rows(8)},
    "lora, even accumulation": lambda: {"peft_config": tiny.lora(), "gradient_accumulation_steps": 3},
    "uneven accumulation": lambda: {"train_dataset": tiny.rows(15), "gradient_accumulation_steps": 3},
    "unread last batches": lambda: {"train_dataset": tiny.rows(13), "gradient_accumulation_steps": 4},
    "random collator": lambda: {
        "train_dataset": tiny.rows(14),
        "gradient_accumulation_steps": 2,
        "data_collator": NoisyCollator(),
    },
    "workers": lambda: {"train_dataset": tiny.rows(10), "data_collator": NoisyCollator(), "dataloader_num_workers": 2},
    "persistent workers": lambda: {
        "train_dataset": tiny.rows(10),
        "data_collator": NoisyCollator(),
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
    },
    "stream": lambda: {**stream(), "gradient_accumulation_steps": 3},
    "grouped by length": lambda: {
        "train_dataset": tiny.rows(10),
        **({"group_by_length": True} if tiny.TRANSFORMERS < (5, 0) else {"train_sampling_strategy": "group_by_length"}),
    },
    "evaluation by epoch": lambda: {"train_dataset": tiny.rows(6), **evaluated("epoch")},
    "saves by epoch": lambda: {
        "train_dataset": tiny.rows(10),
        "gradient_accumulation_steps": 2,
        "save_strategy": "epoch",
        **evaluated("epoch"),
    },
}


def build(kind, folder, setup=dict, **options):
    defaults = {"model": tiny.model(attention_dropout=0.2), "max_steps": STEPS, "save_steps": 1}
    return kind(folder, **{**defaults, **setup(), **options})


MARKS = {
    **dict.fromkeys(["uneven accumulation", "unread last batches"], pytest.mark.contract),
    **dict.fromkeys(["random collator", "persistent workers", "stream", "saves by epoch"], pytest.mark.versioned),
}


@pytest.mark.parametrize("setup", [pytest.param(name, marks=MARKS.get(name, ())) for name in SETUPS])
@pytest.mark.slow
def test_from_every_checkpoint(tmp_path, setup):
    stock = tiny.trained(build(tiny.stock, tmp_path / "stock", SETUPS[setup]))
    whole = tiny.trained(build(tiny.ours, tmp_path / "whole", SETUPS[setup]))
    assert tiny.same_weights(whole, stock)
    saved = faults.checkpoints(tmp_path / "whole")
    assert len(saved) >= 3
    stride = 3 if "workers" in setup else 1
    for step in saved[::stride]:
        resumed = build(tiny.ours, tmp_path / f"from{step}", SETUPS[setup], save_steps=100)
        resumed.train(resume_from_checkpoint=str(tmp_path / f"whole/checkpoint-{step}"))
        assert tiny.same_weights(resumed, stock), f"from step {step}"
        logged = [(entry["step"], entry["epoch"], "eval_loss" in entry) for entry in resumed.state.log_history]
        assert logged == [(entry["step"], entry["epoch"], "eval_loss" in entry) for entry in stock.state.log_history]


@pytest.mark.versioned
def test_stock_is_not_exact_with_a_random_collator(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    whole = tiny.trained(build(tiny.stock, tmp_path, SETUPS["random collator"]))
    resumed = build(tiny.stock, tmp_path / "again", SETUPS["random collator"])
    if tiny.TRANSFORMERS >= (4, 50):
        monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    assert not tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)


def failing_metrics(on_call):
    calls = []

    def compute_metrics(_):
        calls.append(None)
        if len(calls) == on_call:
            raise faults.Boom
        return {"calls": 0}

    return compute_metrics


def fail_in_collator(trainer):
    trainer.data_collator.fail_at = 13


BREAKS = {
    "mid-accumulation": lambda trainer: trainer.add_callback(faults.At("on_substep_end", 4, faults.boom)),
    "step end": lambda trainer: trainer.add_callback(faults.At("on_step_end", 4, faults.boom)),
    "logging": lambda trainer: trainer.add_callback(faults.At("on_log", 3, faults.boom)),
    "evaluation": lambda trainer: setattr(trainer, "compute_metrics", failing_metrics(2)),
    "after evaluation": lambda trainer: trainer.add_callback(faults.At("on_evaluate", 4, faults.boom)),
    "on_save": lambda trainer: trainer.add_callback(faults.At("on_save", 6, faults.boom)),
    "epoch end": lambda trainer: trainer.add_callback(faults.At("on_epoch_end", [3, 4], faults.boom)),
    "collator": fail_in_collator,
}


@pytest.mark.versioned
@pytest.mark.parametrize("where", BREAKS)
def test_an_exception_saves_the_last_completed_step(tmp_path, where):
    def make(kind, name):
        options = {"save_steps": 6, "logging_steps": 3, "compute_metrics": failing_metrics(0), **evaluated("steps")}
        return build(kind, tmp_path / name, SETUPS["random collator"], **options)

    stock = make(tiny.stock, "stock")
    expected = stock.train()
    broken = make(tiny.ours, "run")
    BREAKS[where](broken)
    with pytest.raises(faults.Boom):
        broken.train(resume_from_checkpoint=True)
    status = faults.status(tmp_path / "run")
    assert (status["state"], status["error"]["type"]) == ("failed", "Boom")
    assert status["last_checkpoint"] == f"checkpoint-{broken.state.global_step}"

    resumed = make(tiny.ours, "run")
    output = resumed.train(resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, stock)
    assert output.training_loss == output.metrics["train_loss"] == pytest.approx(expected.training_loss, rel=1e-5)
    rows = faults.log_rows(tmp_path / "run")
    assert [row["current_steps"] for row in rows] == [entry["step"] for entry in stock.state.log_history]
    for row, entry in zip(rows, stock.state.log_history, strict=True):
        for name in {"loss", "eval_loss", "num_tokens", "mean_token_accuracy", "grad_norm"} & set(entry):
            assert row[name] == pytest.approx(entry[name], abs=2e-4), name


@pytest.mark.versioned
def test_the_same_trainer_can_try_again(tmp_path):
    stock = tiny.trained(build(tiny.stock, tmp_path / "stock", neftune_noise_alpha=5.0))
    failure = faults.At("on_step_begin", 4, faults.boom)
    trainer = build(tiny.ours, tmp_path / "run", neftune_noise_alpha=5.0, save_steps=100, callbacks=[failure])
    with pytest.raises(faults.Boom):
        trainer.train()
    trainer.remove_callback(failure)
    assert tiny.same_weights(tiny.trained(trainer, resume_from_checkpoint=True), stock)


def mixture_of_experts():
    torch.manual_seed(0)
    shape = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**shape, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def lora_with_free_norms():
    from peft import get_peft_model

    model = get_peft_model(tiny.model(), tiny.lora())
    model.base_model.model.model.norm.weight.requires_grad_(True)
    return model


def prompt_encoder():
    from peft import PromptEncoderConfig, get_peft_model

    config = PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8)
    return get_peft_model(tiny.model(), config)


def tied():
    return tiny.model(tie_word_embeddings=True)


@pytest.mark.versioned
@pytest.mark.parametrize("model", [mixture_of_experts, lora_with_free_norms, prompt_encoder, tied])
def test_every_trainable_weight_is_restored(tmp_path, model):
    try:
        stock = tiny.trained(build(tiny.stock, tmp_path / "stock", model=model(), max_steps=4, save_steps=100))
    except (RuntimeError, TypeError, AttributeError):
        if model is not prompt_encoder:
            raise
        pytest.skip("this trl can't train a prompt encoder")
    build(tiny.ours, tmp_path / "run", model=model(), max_steps=4, save_steps=2).train()
    shutil.rmtree(tmp_path / "run/checkpoint-4")
    resumed = build(tiny.ours, tmp_path / "run", model=model(), max_steps=4, save_steps=2)
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=True), stock)
    assert bool(faults.events(tmp_path / "run", "unsaved_weights")) == (model is lora_with_free_norms)


@pytest.mark.versioned
@pytest.mark.skipif(tiny.TRANSFORMERS < (5, 0), reason="older stacks save under the names that they hold")
def test_stock_leaves_renamed_weights_unloaded(tmp_path):
    options = {"max_steps": 4, "save_steps": 2}
    whole = tiny.trained(build(tiny.stock, tmp_path, model=mixture_of_experts(), **options))
    resumed = build(tiny.stock, tmp_path / "again", model=mixture_of_experts(), **options)
    assert not tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)


class OwnOrder(torch.utils.data.Sampler):
    """A sampler with a random generator of its own."""

    def __init__(self, rows):
        self.rows = rows
        self.own = random.Random(1)

    def __len__(self):
        return self.rows

    def __iter__(self):
        return iter(self.own.sample(range(self.rows), self.rows))


def with_own_sampler(base):
    return type("OwnSampler", (base,), {"_get_train_sampler": lambda self, *_: OwnOrder(len(self.train_dataset))})


def half_precision_adapter():
    from peft import get_peft_model

    return get_peft_model(tiny.model(), tiny.lora()).to(torch.bfloat16)


def scaled(kind):
    return lambda folder, **options: with_scaler(kind(folder, **options), 2.0**22)


def stop_epoch(control, **_):
    control.should_epoch_stop = True


ODD_RUNS = {
    "own sampler": (
        lambda cls: functools.partial(tiny.build, with_own_sampler(cls)),
        lambda: {"train_dataset": tiny.rows(6)},
    ),
    "bf16 adapter": (lambda cls: functools.partial(tiny.build, cls), lambda: {"model": half_precision_adapter()}),
    "fp16 scaler": (lambda cls: scaled(functools.partial(tiny.build, cls)), dict),
    "epoch cut short": (
        lambda cls: functools.partial(tiny.build, cls),
        lambda: {"train_dataset": tiny.rows(8), "callbacks": [faults.At("on_step_end", 7, stop_epoch)]},
    ),
}


@pytest.mark.versioned
@pytest.mark.parametrize("case", ODD_RUNS)
def test_state_that_stock_does_not_restore(tmp_path, case):
    kind, setup = ODD_RUNS[case]
    stock = tiny.trained(build(kind(trl.SFTTrainer), tmp_path / "stock", setup, save_steps=100))
    build(kind(RobustSFTTrainer), tmp_path / "run", setup, save_steps=7).train()
    shutil.rmtree(tmp_path / "run/checkpoint-9")
    resumed = tiny.trained(build(kind(RobustSFTTrainer), tmp_path / "run", setup), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, stock)


@pytest.mark.versioned
def test_a_callback_that_also_fails_in_the_last_save_does_not_cost_it(tmp_path):
    callbacks = [faults.At("on_step_begin", 3, faults.boom), faults.At("on_save", 3, faults.boom)]
    with pytest.raises(faults.Boom):
        tiny.ours(tmp_path, callbacks=callbacks).train()
    assert faults.status(tmp_path)["last_checkpoint"] == "checkpoint-3"
