"""From a draw to stock's trainer or ours."""

import inspect
import random
from functools import partial
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
import trl
from datasets import Dataset
from transformers import EarlyStoppingCallback, TrainerCallback

from tests import faults, tiny
from tests.checkpoints.test_exact_resume import NoisyCollator, with_own_sampler
from tests.preflight.cases import tokenizer_with_bos

NOTE = "note.txt"
BAD_STEPS = 2  # In a row, which calls for a rollback.


def last_trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad][-1]


class Curriculum(TrainerCallback):
    """State that moves the weights, and that only ``register_state`` carries over."""

    level = 0
    batches = 0

    def state_dict(self):
        return {"level": self.level, "batches": self.batches}

    def load_state_dict(self, state):
        self.level, self.batches = state["level"], state["batches"]

    def on_train_begin(self, args, state, control, model, **_):
        last_trainable(model).register_hook(lambda grad: grad * (1 + self.level / 4))

    def on_step_end(self, args, state, control, **_):
        self.level += 1


class Steered:
    """A collator that masks a position, which the curriculum's level or its count of batches chooses."""

    def __init__(self, collate, curriculum, counts):
        self.collate, self.curriculum, self.counts = collate, curriculum, counts

    def __call__(self, rows):
        batch = self.collate(rows)
        self.curriculum.batches += self.counts
        batch["labels"][:, 1 + (self.curriculum.level + self.curriculum.batches) % 3] = -100
        return batch


def poison(trainer, first_step):
    """The gradient is NaN in enough steps to call for a rollback."""
    steps = range(first_step, first_step + BAD_STEPS)

    def spoil(grad):
        return grad * float("nan") if faults.in_steps(trainer, steps) else grad

    trainer.add_callback(
        callback(on_train_begin=lambda *_, model, **__: last_trainable(model).register_hook(spoil) and None)
    )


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


def _tokenizer(one):
    if one.cure == "double_bos":
        return tokenizer_with_bos()
    return tiny.tokenizer(pad_token="<eos>" if one.cure == "eos_never_trained" else "<pad>")


def _data(one):
    start = "<bos> " * (one.cure == "double_bos") + " ".join(tiny.LETTERS * one.fast)
    rows = Dataset.from_dict({"text": [f"{start} {text}".strip() for text in tiny.texts(one.rows)]})
    if one.watches and not one.packing:
        rows = rows.add_column("source", ["ab"[number % 2] for number in range(one.rows)])
    if not one.stream:
        return {"train_dataset": rows}
    if tiny.TRANSFORMERS < (4, 46):  # That trl can't tokenise a stream.
        words = _tokenizer(one)
        rows = rows.map(lambda row: words(row["text"]), remove_columns=["text"])
        return {"train_dataset": rows.to_iterable_dataset(), "dataset_text_field": "text"}
    return {"train_dataset": rows.to_iterable_dataset()}


def publish_base(one, folder):
    """Few positions keep an export's sample answers short."""
    shape = {"num_hidden_layers": 1, "max_position_embeddings": 64 if one.fast else 32}
    model = tiny.model(**shape, attention_dropout=0.2 * one.dropout, tie_word_embeddings=one.cure == "tied_head_parted")
    model.to(torch.bfloat16 if one.bfloat16 else torch.float32).save_pretrained(folder)


def _model(one, base_folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base_folder, torch_dtype="auto").train()
    if not one.lora:
        return {"model": model}
    parted = {"modules_to_save": ["embed_tokens", "lm_head"]} if one.cure == "tied_head_parted" else {}
    adapter = tiny.lora(lora_dropout=0.1 * one.dropout, **parted)
    if one.cure != "unsaved_weights":
        return {"model": model, "peft_config": adapter, **(tiny.WHOLE_LOGITS if parted else {})}
    model = peft.get_peft_model(model, adapter)
    model.base_model.model.model.norm.weight.requires_grad_(True)
    return {"model": model}


def _learning_rate(one):
    if one.cure == "updates_round_away":
        return 1e-5
    # With a best model, high enough that the evaluation loss also rises.
    return (0.3 if one.optimizer == "sgd" else 0.01) * (20 if one.best else 1)


def _our_options(one, scratch):
    options = {"background_save": one.background, "fast_steps": one.fast, "sample_prompts": ["a b"] * one.watches}
    if one.mirror:
        options["checkpoint_mirror"] = (scratch / "mirror").as_uri()
    if one.rolls_back:
        options |= {"max_rollbacks": 1, "max_bad_steps": BAD_STEPS}
    return {name: value for name, value in options.items() if value}


def _schedule(prefix, every):
    if isinstance(every, str):
        return {f"{prefix}_strategy": every}
    return {f"{prefix}_strategy": "steps", f"{prefix}_steps": every}


def build(one, base, scratch, cures=True):
    """It trains the model in ``scratch/base``, into ``scratch/run``."""
    options = {
        **_model(one, scratch / "base"),
        "tokenizer": _tokenizer(one),
        "use_cpu": not one.device,
        "per_device_train_batch_size": one.batch,
        "gradient_accumulation_steps": one.accumulation,
        "max_steps": one.steps,
        "num_train_epochs": one.epochs,
        "logging_steps": one.logging_steps,
        "save_total_limit": one.limit,
        "load_best_model_at_end": one.best,
        "optim": one.optimizer,
        "learning_rate": _learning_rate(one),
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
    if one.packing:
        options |= {"packing": True, "max_length": 14}
    if one.random_collator:
        options["data_collator"] = NoisyCollator()
    if one.cure == "eos_never_trained":
        options["data_collator"] = transformers.DataCollatorForLanguageModeling(options["tokenizer"], mlm=False)
    if base is not trl.SFTTrainer:
        options |= _our_options(one, scratch)
    trainer = tiny.build(subclass(base, one.overrides), scratch / "run", **options)
    if one.cure == "eos_never_trained":  # That collator can't pad the labels that a new trl adds.
        trainer.train_dataset = trainer.train_dataset.select_columns(["input_ids"])
        trainer.eval_dataset = trainer.eval_dataset and trainer.eval_dataset.select_columns(["input_ids"])
    # Older stacks don't evaluate the last step, and the run is to be stock's in every event. Few rows overlap a lot.
    intended = ["last_not_evaluated", "eval_overlap"] if one.best else []
    trainer.args.accept_findings = intended if cures or not one.cure else [*intended, one.cure]
    if one.patience:
        trainer.add_callback(EarlyStoppingCallback(one.patience))
    if one.draws_in:
        trainer.add_callback(callback(**{one.draws_in: draw_numbers}))
    if one.writes_on_save:
        trainer.add_callback(callback(on_save=write_note))
    if one.registers:
        trainer.add_callback(curriculum := Curriculum())
        if one.steers:
            trainer.data_collator = Steered(trainer.data_collator, curriculum, one.steers == "by count")
        if base is not trl.SFTTrainer:
            trainer.register_state("curriculum", curriculum)
    return trainer


def skip_as_a_rollback_did(trainer, back_to, at_step):
    """The control for a rollback: the steps that it gave up change neither the weights nor the curriculum."""
    last_update = min(back_to, at_step - BAD_STEPS)
    trainer.add_callback(faults.skipping(range(last_update + 1, at_step + 1)))
    trainer.args.accept_findings = [*trainer.args.accept_findings, "not_moved"]  # They may be the first three.
    for curriculum in trainer.callback_handler.callbacks[:]:
        if isinstance(curriculum, Curriculum):
            trainer.add_callback(faults.At("on_step_end", at_step, partial(_set_level, curriculum, back_to)))


def _set_level(curriculum, level, **_):
    curriculum.level = level
