"""Runs that move between numbers of ranks, beside stock's unbroken run. One launch takes a leg of several cases.

A case is a function that returns the trainer's options. By default a step is 2 ranks x 2 micro-batches x 2 rows.
"""

import functools
import json
import os
from collections import defaultdict

import datasets
import torch
from safetensors.torch import load_file

from robust_trainer.engines.shards import read_shards
from tests import faults, processes, tiny
from tests.engines.engine import build, rank

STEPS = 8
_WIDTH = 14


def tokens(count, padded=False):
    """Rows that all differ, with from 3 to 11 labels."""
    found = []
    for row in range(count):
        ids = [6 + (row + place * (1 + row // 26)) % 26 for place in range(3 + row * 5 % 9)] + [1]
        found.append({"input_ids": ids + [0] * (_WIDTH - len(ids)) * padded})
    return found


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def table(count):
    return {"train_dataset": datasets.Dataset.from_list(tokens(count))}


class Stream(torch.utils.data.IterableDataset):
    """Each epoch begins one row later than the last, so a resume has to read the past ones again."""

    def __init__(self, count):
        self.rows = tokens(count, padded=True)  # accelerate joins the ranks' batches, which must be equally wide.

    def __iter__(self):
        yield from self.rows
        self.rows = self.rows[1:] + self.rows[:1]


def trainer_for(kind, engine, folder, case, **more):
    """``kinds`` among a case's options has what builds its trainers instead, and ``ours`` has our own options."""
    options = {"data_collator": collate, "max_steps": STEPS, "save_steps": STEPS, "warmup_steps": 1}
    options |= {"model": tiny.model(), "weight_decay": 0.5, "adam_epsilon": 1e-4, **case(), **more}
    own_options = options.pop("ours", {})
    options |= own_options if kind is tiny.ours else {}
    if "lora" in engine:
        options["peft_config"] = tiny.lora(lora_dropout=0.0)
    if kind is tiny.stock:  # Under ZeRO, old stock can't save a logged norm.
        options["callbacks"] = [faults.At("on_log", range(STEPS + 1), _forget_norm)]
    data = options.pop("train_dataset")  # Not every trl takes every kind.
    trainer = build(options.pop("kinds", {}).get(kind, kind), engine, folder, **options)
    trainer.train_dataset = data
    return trainer


def _forget_norm(state, **_):
    state.log_history[-1].pop("grad_norm", None)


def of_class(trainer_class):
    return functools.partial(tiny.build, trainer_class)


def train_noting_rows(trainer, folder, **options):
    def note(module, args, kwargs):
        if module.training:  # Or it is a trial.
            ids = kwargs.get("input_ids", args[0] if args else None)
            rows = [[token for token in row if token] for row in ids.tolist()]
            with (folder / f"rows-{rank()}.jsonl").open("a") as file:
                print(json.dumps([trainer.state.global_step + 1, rows]), file=file)

    folder.mkdir(parents=True, exist_ok=True)
    body = next(module for module in trainer.model.modules() if type(module).__name__ == "LlamaModel")
    body.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(**options)


def go_on(engine, folder, case, until):
    pause = faults.At("on_step_end", until, faults.pause)
    trainer = trainer_for(tiny.ours, engine, folder, case, callbacks=[pause] * (until < STEPS))
    args = trainer.args
    asked = (args.per_device_train_batch_size, args.gradient_accumulation_steps)
    train_noting_rows(trainer, folder, resume_from_checkpoint=True)
    assert trainer.state.global_step == until, folder
    assert (args.per_device_train_batch_size, args.gradient_accumulation_steps) == asked


def leg(engine, folder, cases, stops, with_control, afterwards):
    os.chdir(folder)
    for case in cases:
        if with_control:
            control = folder / case.__name__ / "stock"
            train_noting_rows(trainer_for(tiny.stock, engine, control, case), control)
        for until in stops:
            go_on(engine, folder / case.__name__ / "ours", case, until)
    if afterwards:
        afterwards(engine, folder)


def move(engine, folder, cases, legs, afterwards=None):
    """Each leg is a number of ranks and the steps at which they stop. The first also runs stock from start to end.

    The ranks of each leg then call ``afterwards``.
    """
    for number, (ranks, *stops) in enumerate(legs):
        codes = processes.run_ranks(
            leg, engine, folder, cases, stops, number == 0, afterwards, ranks=ranks, timeout=300
        )
        assert codes == [0] * ranks


def rows_by_step(folder):
    found = defaultdict(set)
    for path in folder.glob("rows-*.jsonl"):
        for step, rows in faults.json_lines(path):
            found[step].update(map(tuple, rows))
    return found


def weights_in(checkpoint):
    whole = next(checkpoint.glob("*model.safetensors"), None)
    named = load_file(whole) if whole else {name: read() for name, read in read_shards(checkpoint, False).items()}
    return torch.cat([named[name].flatten() for name in sorted(named)])


def losses_in(checkpoint):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def assert_same_run(ours, stock, by_rows=True):
    """Another row in one step, or another weighting of its rows, moves some weight by 1e-4 or more."""
    assert not by_rows or rows_by_step(ours) == rows_by_step(stock) != {}
    ends = [folder / f"checkpoint-{STEPS}" for folder in (ours, stock)]
    torch.testing.assert_close(*map(weights_in, ends), rtol=0, atol=1e-6)
    torch.testing.assert_close(*map(losses_in, ends), rtol=0, atol=2e-3)


def choices(folder):
    """The ranks, the micro-batch and the accumulation of each launch that has logged them."""
    events = faults.events(folder, "ranks_changed")
    return [(event["world_size"], event["batch_size"], event["accumulation"]) for event in events]
