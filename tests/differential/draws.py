"""From a seed to a combination of options, habits and faults, and from that to stock's trainer or ours."""

import dataclasses
import inspect
import random
from pathlib import Path

import numpy as np
import torch
import trl
from transformers import EarlyStoppingCallback, TrainerCallback

from tests import tiny
from tests.checkpoints.test_exact_resume import NoisyCollator, with_own_sampler

NOTE = "note.txt"
OVERRIDES = ("compute_loss", "training_step", "log", "create_optimizer", "_save_checkpoint", "_get_train_sampler")
NOISY_EVENTS = ("on_epoch_begin", "on_step_begin", "on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end")


@dataclasses.dataclass
class Draw:
    """``faults`` are kinds. Their moments are drawn later, from those that the unbroken run turns out to have."""

    seed: int
    rows: int = 12
    batch: int = 2
    accumulation: int = 1
    steps: int = -1
    epochs: float = 3.0
    logging_steps: int = 1
    saves: int | str = "no"
    evaluation: int | str = "no"
    limit: int | None = None
    best: bool = False
    patience: int = 0
    background: bool = False
    optimizer: str = "adamw_torch"
    scheduler: str = "linear"
    warmup: int = 0
    clips: bool = True
    bfloat16: bool = False
    lora: bool = False
    dropout: bool = False
    packing: bool = False
    stream: bool = False
    random_collator: bool = False
    workers: int = 0
    persistent: bool = False
    overrides: tuple[str, ...] = ()
    draws_in: str = ""
    writes_on_save: bool = False
    registers: bool = False
    faults: tuple[str, ...] = ()

    def __str__(self):
        shown = [field.name for field in dataclasses.fields(self)[1:-1] if getattr(self, field.name) != field.default]
        return " ".join(f"{name}={getattr(self, name)}" for name in shown)

    @property
    def rounds(self):
        """Whether batches get cut into pieces, which a resume goes on doing also after a shortage that stopped it."""
        return bool({"memory recovered", "memory exhausted"} & set(self.faults))


def draw(seed):
    dice = random.Random(seed)
    pick, one = dice.choice, Draw(seed)

    def chance(probability):
        return dice.random() < probability

    one.batch, one.accumulation = pick([1, 2, 2, 3]), pick([1, 1, 2, 2, 3])
    per_step, per_epoch = one.batch * one.accumulation, dice.randint(2, 4)
    one.rows = per_step * per_epoch + pick([0, dice.randrange(per_step), dice.randrange(per_step)])
    one.stream = chance(0.15)
    if one.stream or chance(0.6):
        one.steps = dice.randint(6, 8)
    else:
        one.epochs = pick([1.5, 2.0] if per_epoch == 4 else [2.0, 2.5, 3.0])
    one.logging_steps = pick([1, 1, 2, 3])
    one.saves, one.limit = pick([1, 2, 2, 3, 3, "epoch", "epoch", "no"]), pick([None, 1, 2])
    one.evaluation = pick(["no", "no", 2, 3, "epoch"])
    if one.saves != "no" and chance(0.3):
        one.best, one.evaluation, one.patience = True, one.saves, pick([0, 1, 2])
    one.background = chance(0.25)
    one.optimizer = pick(["adamw_torch", "adamw_torch", "sgd", "adafactor"])
    one.scheduler, one.warmup = pick(["linear", "cosine", "constant_with_warmup", "polynomial"]), pick([0, 0, 2])
    one.clips, one.bfloat16, one.lora, one.dropout = chance(0.8), chance(0.2), chance(0.3), chance(0.6)
    one.random_collator = chance(0.3)
    one.packing = chance(0.2) and not one.random_collator and not one.stream
    if chance(0.06):
        one.workers, one.persistent = 1 if one.stream else pick([1, 2]), chance(0.5)
    if one.persistent:  # Rare and slow, so make the weights feel every generator.
        one.dropout, one.random_collator, one.packing = True, True, False
    one.overrides = tuple(name for name in OVERRIDES[: -1 if one.stream else None] if chance(0.12))
    one.draws_in = pick(NOISY_EVENTS) if chance(0.3) else ""
    one.writes_on_save, one.registers = chance(0.15), chance(0.25)

    disk = ["disk full"] if one.saves != "no" else []
    if disk and not one.best and one.draws_in != "on_save":  # A save that is lost can't be the best, or call on_save.
        disk.append("disk full once")
    families = [["kill"], ["sigterm"], ["exception"], ["memory"], *([["kill in save"], disk] if disk else [])]
    kinds = [pick(pick(families)) for _ in range(dice.randint(1, 3))]
    shortages = ["memory recovered", "memory recovered", "memory exhausted", "memory in update"]
    if "compute_loss" in one.overrides:
        shortages = ["memory, own loss", "memory in update"]
    one.faults = tuple(pick(shortages) if kind == "memory" else kind for kind in kinds)
    if one.rounds:  # Nothing that draws other noise for pieces, or that magnifies a rounding error.
        one.optimizer, one.patience = "sgd", 0
        one.dropout = one.bfloat16 = one.best = one.packing = False
    if one.packing:  # Before transformers 4.47, an epoch shorter than a step is not exact.
        one.rows = one.rows * 5 // 2
    return one


class Curriculum(TrainerCallback):
    """State that moves the weights, and that only ``register_state`` carries over."""

    level = 0

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]

    def on_train_begin(self, args, state, control, model, **_):
        last = [parameter for parameter in model.parameters() if parameter.requires_grad][-1]
        last.register_hook(lambda grad: grad * (1 + self.level / 4))

    def on_step_end(self, args, state, control, **_):
        self.level += 1


def callback(**handlers):
    """It handles no other event, because a mere ``on_save`` switches ``background_save`` off."""
    return type("Habit", (TrainerCallback,), {event: staticmethod(handle) for event, handle in handlers.items()})()


def draw_numbers(*_, **__):
    random.random(), np.random.rand(), torch.rand(())


def write_note(args, state, *_, **__):
    Path(args.output_dir, f"checkpoint-{state.global_step}", NOTE).write_text(f"step {state.global_step}")


def subclass(base, names):
    """Overrides with the installed stack's signatures, so that the same bodies run on stock."""
    base = with_own_sampler(base) if "_get_train_sampler" in names else base

    def compute_loss(self, *args, **kwargs):
        result = base.compute_loss(self, *args, **kwargs)
        return (result[0] * 1.5, *result[1:]) if isinstance(result, tuple) else result * 1.5

    def training_step(self, *args, **kwargs):
        return base.training_step(self, *args, **kwargs)

    def log(self, logs, *args, **kwargs):
        return base.log(self, {**logs, "twice": 2 * self.state.global_step}, *args, **kwargs)

    def create_optimizer(self, *args, **kwargs):
        if self.optimizer is None:
            trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self.optimizer = torch.optim.SGD(trainable, lr=self.args.learning_rate, momentum=0.9)
        return self.optimizer

    def _save_checkpoint(self, *args, **kwargs):
        base._save_checkpoint(self, *args, **kwargs)
        write_note(self.args, self.state)

    bodies = {}
    for body in (compute_loss, training_step, log, create_optimizer, _save_checkpoint):
        if body.__name__ in names:
            body.__signature__ = inspect.signature(getattr(trl.SFTTrainer, body.__name__))
            bodies[body.__name__] = body
    return type("Custom", (base,), bodies) if bodies else base


def _data(one):
    rows = tiny.rows(one.rows)
    if not one.stream:
        return {"train_dataset": rows}
    if tiny.TRANSFORMERS < (4, 46):  # That trl can't tokenise a stream.
        words = tiny.tokenizer()
        rows = rows.map(lambda row: words(row["text"]), remove_columns=["text"])
        return {"train_dataset": rows.to_iterable_dataset(), "dataset_text_field": "text"}
    return {"train_dataset": rows.to_iterable_dataset()}


def _schedule(prefix, every):
    if isinstance(every, str):
        return {f"{prefix}_strategy": every}
    return {f"{prefix}_strategy": "steps", f"{prefix}_steps": every}


def build(one, base, folder):
    model = tiny.model(num_hidden_layers=1, attention_dropout=0.2 * one.dropout)
    options = {
        "model": model.to(torch.bfloat16) if one.bfloat16 else model,
        "per_device_train_batch_size": one.batch,
        "gradient_accumulation_steps": one.accumulation,
        "max_steps": one.steps,
        "num_train_epochs": one.epochs,
        "logging_steps": one.logging_steps,
        "save_total_limit": one.limit,
        "load_best_model_at_end": one.best,
        "optim": one.optimizer,
        # With a best model, high enough that the evaluation loss also rises.
        "learning_rate": (0.3 if one.optimizer == "sgd" else 0.01) * (20 if one.best else 1),
        "lr_scheduler_type": one.scheduler,
        "warmup_steps": one.warmup,
        "max_grad_norm": float(one.clips),
        "dataloader_num_workers": one.workers,
        "dataloader_persistent_workers": one.persistent,
        **_data(one),
        **_schedule("save", one.saves),
        **_schedule("eval", one.evaluation),
    }
    if one.evaluation != "no":
        options |= {"eval_dataset": tiny.rows(6), "per_device_eval_batch_size": 3}
    if one.lora:
        options["peft_config"] = tiny.lora(lora_dropout=0.1 * one.dropout)
    if one.packing:
        options |= {"packing": True, "max_length": 14}
    if one.random_collator:
        options["data_collator"] = NoisyCollator()
    if one.background and base is not trl.SFTTrainer:
        options["background_save"] = True
    trainer = tiny.build(subclass(base, one.overrides), folder, **options)
    if one.best:  # Older stacks don't evaluate the last step, and the run is to be stock's in every event.
        trainer.args.accept_findings = ["last_not_evaluated"]
    if one.patience:
        trainer.add_callback(EarlyStoppingCallback(one.patience))
    if one.draws_in:
        trainer.add_callback(callback(**{one.draws_in: draw_numbers}))
    if one.writes_on_save:
        trainer.add_callback(callback(on_save=write_note))
    if one.registers:
        trainer.add_callback(curriculum := Curriculum())
        if base is not trl.SFTTrainer:
            trainer.register_state("curriculum", curriculum)
    return trainer
