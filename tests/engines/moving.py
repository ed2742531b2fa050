"""Runs that move between numbers of ranks, beside stock's unbroken run. One launch takes a leg of several cases."""

import functools
import json
from collections import defaultdict

import datasets
import torch
from safetensors.torch import load_file

from robust_trainer.engines.shards import read_shards
from tests import faults, processes, tiny
from tests.engines.engine import build, rank

STEPS = 8
WIDTH = 14


def tokens(count, padded=False):
    """Rows that all differ, with from 3 to 11 labels."""
    found = []
    for row in range(count):
        ids = [6 + (row + place * (1 + row // 26)) % 26 for place in range(3 + row * 5 % 9)] + [1]
        found.append({"input_ids": ids + [0] * (WIDTH - len(ids)) * padded})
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


def dealing(**options):
    return {"accelerator_config": options}


def files(count):
    stream = datasets.Dataset.from_list(tokens(count)).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=5)
    return {"train_dataset": stream, **dealing(dispatch_batches=False)}


def trainer_for(kind, engine, folder, case, **more):
    options = {"model": tiny.model(), "data_collator": collate, "max_steps": STEPS, "save_steps": STEPS}
    options |= {"weight_decay": 0.5, "adam_epsilon": 1e-4, "warmup_steps": 1, **case(), **more}
    own_class = options.pop("classes", {}).get(kind)
    if "lora" in engine:
        kind = functools.partial(with_plain_adapter, kind)
    data = options.pop("train_dataset")  # Not every trl takes every kind.
    trainer = build(functools.partial(tiny.build, own_class) if own_class else kind, engine, folder, **options)
    trainer.train_dataset = data
    return trainer


def with_plain_adapter(kind, folder, **options):
    return kind(folder, **{**options, "peft_config": tiny.lora(lora_dropout=0.0)})


def train_noting_rows(trainer, folder, **options):
    seen = []

    def note(module, args, kwargs):
        if module.training:  # Or it is a trial.
            ids = kwargs.get("input_ids", args[0] if args else None)
            seen.append((trainer.state.global_step + 1, [[token for token in row if token] for row in ids.tolist()]))

    body = next(module for module in trainer.model.modules() if type(module).__name__ == "LlamaModel")
    body.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train(**options)
    with (folder / f"rows-{rank()}.jsonl").open("a") as file:
        file.writelines(json.dumps(batch) + "\n" for batch in seen)


def leg(engine, folder, cases, until, with_control):
    for name, case in cases.items():
        if with_control:
            control = folder / name / "stock"
            train_noting_rows(trainer_for(tiny.stock, engine, control, case), control)
        pause = faults.At("on_step_end", until, faults.pause)
        trainer = trainer_for(tiny.ours, engine, folder / name / "ours", case, callbacks=[pause] * (until < STEPS))
        sizes = (trainer.args.per_device_train_batch_size, trainer.args.gradient_accumulation_steps)
        train_noting_rows(trainer, folder / name / "ours", resume_from_checkpoint=True)
        assert trainer.state.global_step == until, name
        assert sizes == (trainer.args.per_device_train_batch_size, trainer.args.gradient_accumulation_steps)


def move(engine, folder, cases, legs):
    """``legs`` has each launch's ranks and its last step. The first also runs stock from start to end."""
    for number, (ranks, until) in enumerate(legs):
        assert processes.run_ranks(leg, engine, folder, cases, until, number == 0, ranks=ranks) == [0] * ranks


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


def assert_same_run(folder):
    """One step moves a weight by about 1e-3, and another row in it or another weighting by about 1e-4."""
    ours, stock = (folder / name / f"checkpoint-{STEPS}" for name in ("ours", "stock"))
    assert rows_by_step(folder / "ours") == rows_by_step(folder / "stock"), folder.name
    assert (gap := (weights_in(ours) - weights_in(stock)).abs().max()) < 1e-6, (folder.name, gap)
    torch.testing.assert_close(losses_in(ours), losses_in(stock), rtol=0, atol=2e-3, msg=folder.name)


def choices(folder):
    events = faults.events(folder / "ours", "ranks_changed")
    return [(event["world_size"], event["batch_size"], event["accumulation"]) for event in events]
