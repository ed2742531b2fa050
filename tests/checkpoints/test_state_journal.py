"""Registered state that the data changes, or that steers the data, leaves a resume exact."""

import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from robust_trainer import RobustSFTTrainer
from tests import faults, tiny


class Counter(TrainerCallback):
    def __init__(self, per_step=0, ballast=0):
        self.count = 0
        self.per_step = per_step
        self.ballast = torch.zeros(ballast)

    def state_dict(self):
        return {"count": self.count, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.count = state["count"]

    def on_step_end(self, args, state, control, **_):
        self.count += self.per_step


def tokens(number):
    return [6 + (number + place * place) % 26 for place in range(6)]


def stacked(rows):
    ids = torch.tensor([list(row["input_ids"])[:5] for row in rows])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.clone()}


def collating(trainer, counter, per_batch):
    def collate(rows):
        counter.count += per_batch
        batch = stacked(rows)
        batch["labels"][:, 1 + counter.count % 4] = -100
        return batch

    trainer.data_collator = collate


def counting_collator(trainer, counter):
    collating(trainer, counter, per_batch=1)


def steered_collator(trainer, counter):
    collating(trainer, counter, per_batch=0)


def steered_sampler(trainer, counter):
    """Each epoch's order depends on the level at its start."""

    class Order:
        def __len__(self):
            return 10

        def __iter__(self):
            return iter([(counter.count + 3 * place) % 10 for place in range(10)])

    trainer._get_train_sampler = lambda *_: Order()


def steered_stream(trainer, counter):
    """Which rows are passed over depends on the level at each of them."""

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"input_ids": tokens(number)} for number in range(500) if number % (2 + counter.count))

    trainer.train_dataset = Stream()


def build(base, folder, steer, counter, **options):
    trainer = tiny.build(base, folder, model=tiny.model(num_hidden_layers=1), max_steps=7, save_steps=100, **options)
    trainer.train_dataset = Dataset.from_dict({"input_ids": [tokens(number) for number in range(10)]})
    trainer.data_collator = stacked
    steer(trainer, counter)
    trainer.add_callback(counter)
    if base is RobustSFTTrainer:
        trainer.register_state("counter", counter)
    return trainer


def resumed(folder, make, pauses):
    for step in pauses:
        trainer = make(RobustSFTTrainer, folder)
        trainer.add_callback(faults.At("on_step_end", step, faults.pause))
        trainer.train(resume_from_checkpoint=True)
    return tiny.trained(make(RobustSFTTrainer, folder), resume_from_checkpoint=True)


EVALUATED = {"eval_dataset": tiny.rows(2), "eval_strategy": "steps", "eval_steps": 1}
WORKERS = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
CASES = {
    "a collator counts": (counting_collator, 0, {"gradient_accumulation_steps": 2}),
    "evaluation advances a collator": (counting_collator, 0, EVALUATED),
    "a level steers the collator": (steered_collator, 1, {"gradient_accumulation_steps": 2}),
    "a level steers the sampler": (steered_sampler, 1, {"gradient_accumulation_steps": 2}),
    "a level steers a stream": (steered_stream, 1, {}),
    "workers copy the collator": (counting_collator, 1, WORKERS),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=pytest.mark.versioned) for case in CASES])
def test_two_resumes_end_at_stocks_weights(tmp_path, case):
    steer, per_step, options = CASES[case]

    def make(base, folder):
        return build(base, folder, steer, Counter(per_step), **options)

    stock = tiny.trained(make(trl.SFTTrainer, tmp_path / "stock"))
    assert tiny.same_weights(resumed(tmp_path / "run", make, pauses=[2, 4]), stock)
    assert not faults.events(tmp_path / "run", "inexact_resume")


def test_a_registered_collator_needs_no_replay(tmp_path):
    def make(base, folder):
        options = {"disabled_guards": ["replay"]} if base is RobustSFTTrainer else {}
        return build(base, folder, counting_collator, Counter(), **options)

    stock = tiny.trained(make(trl.SFTTrainer, tmp_path / "stock"))
    assert tiny.same_weights(resumed(tmp_path / "run", make, pauses=[3]), stock)


@pytest.mark.parametrize("steer", [counting_collator, lambda *_: None], ids=["changed by the loader", "apart"])
def test_a_large_state_is_named_only_if_the_loader_changes_it(tmp_path, steer):
    def make(base, folder):
        return build(base, folder, steer, Counter(per_step=1, ballast=1_100_000))

    resumed(tmp_path, make, pauses=[3])
    assert len(faults.events(tmp_path, "inexact_resume")) == (steer is counting_collator)
