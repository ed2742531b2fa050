"""What must hold on a device. Each case is a function of a folder, and needs a process of its own.

``test_gpu.py`` runs them on CUDA, and ``test_stand_in.py`` on the stand-in.
"""

import pytest
import torch
from accelerate import dispatch_model
from datasets import Dataset

from robust_trainer.dry_run import dry_run
from robust_trainer.guards.values import plain_json
from robust_trainer.step import wide_update
from tests import faults, tiny

STEPS = 4


def model(**options):
    """With dropout, which draws from the device's generator, and with an attention whose backward is deterministic."""
    return tiny.model(**{"attention_dropout": 0.1, "attn_implementation": "eager", **options})


def build(kind, folder, **options):
    if kind is tiny.stock:
        options.pop("background_save", None)
    if "model" not in options:
        options["model"] = model()
    trainer = kind(folder, **{"use_cpu": False, "max_steps": STEPS, **options})
    assert trainer.args.device.type == "cuda"
    return trainer


def weights(trainer):
    return torch.cat([parameter.detach().cpu().flatten().float() for parameter in trainer.model.parameters()])


def update_of(trainer, **options):
    before = weights(trainer)
    return weights(tiny.trained(trainer, **options)) - before


def assert_same_weights(one, other):
    assert torch.equal(weights(one), weights(other))


def assert_near(update, expected, tolerance):
    assert (update - expected).norm() < tolerance * expected.norm()


def left_unchecked(folder):
    """The checks before step 1 turn their own errors into notes, so a mix of devices in one would go unseen."""
    rows = faults.json_lines(folder / "_robust/events.jsonl")
    return [row["message"] for row in rows if row.get("finding", "").startswith("unchecked")]


def stocks_weights_through_a_pause_and_a_failure(folder, **options):
    """The failure comes after the step has drawn its dropout, so the save must wind the device's generator back."""
    options |= {"save_steps": 2, "gradient_accumulation_steps": 2}
    stock = tiny.trained(build(tiny.stock, folder / "stock", **options))
    run = folder / "ours"
    build(tiny.ours, run, callbacks=[faults.At("on_step_end", 2, faults.pause)], **options).train()
    assert not faults.findings(run) and not left_unchecked(run)
    failing = build(tiny.ours, run, callbacks=[faults.At("on_substep_end", 3, faults.boom)], **options)
    with pytest.raises(faults.Boom):
        failing.train(resume_from_checkpoint=True)
    assert faults.checkpoints(run) == [2, 3]
    assert_same_weights(tiny.trained(build(tiny.ours, run, **options), resume_from_checkpoint=True), stock)
    assert not faults.events(run, "background_save")  # That would say why a save was made in the foreground.


def a_nan_step_and_a_rollback(folder, **options):
    """Step 1 is skipped. Step 3 is undone, with the two skips that follow it."""
    options |= {"max_steps": 6}
    stock = tiny.trained(build(tiny.stock, folder / "stock", callbacks=[faults.skipping([1, 3, 4, 5])], **options))
    ours = build(tiny.ours, folder / "ours", save_steps=2, max_bad_steps=2, max_rollbacks=1, **options)
    assert_same_weights(tiny.trained(faults.poison_loss(ours, [1, 4, 5])), stock)
    assert faults.events(folder / "ours", "step_skipped")[0]["rows"]
    assert [event["checkpoint"] for event in faults.events(folder / "ours", "rollback")] == ["checkpoint-2"]
    assert plain_json(torch.ones(2, device="cuda", dtype=torch.float16), pytest.fail) == [1.0, 1.0]


def optimizer_state_left_on_the_host(folder):
    def move(optimizer, **_):
        for state in optimizer.state.values():
            state.update({name: value.cpu() for name, value in state.items()})

    options = {"optim": "adamw_torch_fused", "max_steps": 2}
    stock = tiny.trained(build(tiny.stock, folder / "stock", **options))
    ours = build(tiny.ours, folder / "ours", callbacks=[faults.At("on_step_end", 1, move)], **options)
    assert_same_weights(tiny.trained(ours), stock)
    assert faults.events(folder / "ours", "state_repaired")


def a_shortage(folder, rows, width, limit_memory):
    """``limit_memory`` leaves too little for the whole batch in a layer of that width."""

    def update(name):
        texts = Dataset.from_dict({"text": [" ".join((tiny.LETTERS * 4)[row % 26 :][:63]) for row in range(rows)]})
        net = model(intermediate_size=width, num_hidden_layers=1, attention_dropout=0.0)
        options = {"per_device_train_batch_size": rows, "max_steps": 1, "optim": "sgd", "learning_rate": 0.5}
        return update_of(build(tiny.ours, folder / name, model=net, train_dataset=texts, **options))

    expected = update("free")
    limit_memory()
    assert_near(update("limited"), expected, 1e-5)
    assert faults.events(folder / "limited", "out_of_memory")


class Mixing(torch.nn.Module):
    """A layer that adds up the earlier positions, whatever row they belong to."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return self.inner(hidden + hidden.cumsum(1) / 4)


def the_audit_cures_left_padding_in_training_and_evaluation(folder):
    def run(side):
        net = model(initializer_range=0.2, attention_dropout=0.0)
        net.model.layers[0].mlp = Mixing(net.model.layers[0].mlp)
        options = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "per_device_train_batch_size": 4}
        options |= {"eval_dataset": tiny.rows(3), "eval_strategy": "steps", "per_device_eval_batch_size": 2}
        trainer = build(tiny.ours, folder / side, model=net, data_collator=padding_on(side), **options)
        update = update_of(trainer)
        assert not left_unchecked(folder / side)
        return update, next(row["eval_token_loss"] for row in trainer.state.log_history if "eval_loss" in row)

    right_update, right_loss = run("right")
    left_update, left_loss = run("left")
    assert (faults.cures(folder / "right"), faults.cures(folder / "left")) == ([], ["padding_leaks"])
    assert_near(left_update, right_update, 1e-4)
    assert left_loss == pytest.approx(right_loss, rel=1e-4)


def padding_on(side):
    words = tiny.tokenizer(padding_side=side)

    def collate(rows):
        batch = dict(words.pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt"))
        is_first = batch["attention_mask"].cumsum(1) <= 1  # Or it would be predicted from the padding.
        return batch | {"labels": batch["input_ids"].masked_fill(is_first | (batch["attention_mask"] == 0), -100)}

    return collate


def small_updates_of_16_bit_weights(folder):
    wide_update.PORTION_SIZE = 256  # So that large weights are updated a few rows at a time, as a real model's are.
    options = {"learning_rate": 1e-5, "optim": "adamw_torch_fused", "save_steps": 1, "max_steps": 2}

    def narrow():
        return model(num_hidden_layers=1).bfloat16()

    right = update_of(build(tiny.stock, folder / "stock", model=narrow().float(), **options))
    whole = build(tiny.ours, folder / "whole", model=narrow(), **options)
    assert float(update_of(whole) @ right / (right @ right)) == pytest.approx(1, abs=0.25)
    assert faults.cures(folder / "whole") == ["updates_round_away"]
    resumed = build(tiny.ours, folder / "resumed", model=narrow(), **options)
    assert_same_weights(tiny.trained(resumed, resume_from_checkpoint=str(folder / "whole/checkpoint-1")), whole)


def behind_a_prompt():
    """Rows of many lengths that begin alike."""
    prompt = " ".join(tiny.LETTERS)
    return Dataset.from_dict({"text": [f"{prompt} {text}" for text in tiny.texts(8)]})


def fast_steps(folder, bf16=False):
    options = {"train_dataset": behind_a_prompt(), "max_steps": 1, "optim": "sgd", "learning_rate": 0.5, "bf16": bf16}
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    options |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    expected = update_of(build(tiny.stock, folder / "stock", model=tiny.model(), **options))
    update = update_of(build(tiny.ours, folder / "ours", model=tiny.model(), fast_steps=True, **options))
    assert_near(update, expected, 0.05 if bf16 else 1e-4)
    (speed,) = faults.events(folder / "ours", "speed")
    assert speed["positions"] < speed["stock_positions"]


def a_dry_run_of_an_adapter_on_a_published_model(folder):
    options = {"peft_config": tiny.lora(), "eval_dataset": tiny.held_out(), "eval_strategy": "steps", "max_steps": 12}
    plan = dry_run(build(tiny.ours, folder / "run", model=tiny.published(folder / "base"), **options))
    assert (plan.steps, plan.longest_row) == (12, 13)
    assert 0 < plan.memory_bytes == torch.cuda.max_memory_reserved()


def a_model_on_two_devices(folder):
    """As ``device_map="auto"`` deals it out: the head is not where the batch is."""

    def split(heads_device=1):
        parts = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
        parts |= {"model.layers.1": 1, "model.norm": 1, "lm_head": heads_device}
        net = model()
        return dispatch_model(net, {name: parts[name] for name, _ in net.named_modules() if name in parts})

    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "save_steps": 1}
    if tiny.TRL >= (1, 20):
        with pytest.raises(RuntimeError, match="same device"):
            build(tiny.stock, folder / "fails", model=split(), **options).train()
    expected = update_of(build(tiny.stock, folder / "stock", model=split(heads_device=0), **options))
    ours = build(tiny.ours, folder / "ours", model=split(), eval_dataset=tiny.held_out(), **options)
    assert_near(update_of(ours), expected, 1e-3)
    assert not left_unchecked(folder / "ours")
    assert "eval_token_loss" in ours.evaluate()
    resumed = build(tiny.ours, folder / "resumed", model=split(), **options)
    assert_same_weights(tiny.trained(resumed, resume_from_checkpoint=str(folder / "ours/checkpoint-1")), ours)


ON_ONE_DEVICE = [
    a_nan_step_and_a_rollback,
    optimizer_state_left_on_the_host,
    the_audit_cures_left_padding_in_training_and_evaluation,
    small_updates_of_16_bit_weights,
    fast_steps,
    a_dry_run_of_an_adapter_on_a_published_model,
]
