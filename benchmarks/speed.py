"""Our speed and memory as ratios to stock's, measured in the same run: ``python -m benchmarks.speed [ROW ...]``."""

import argparse
import functools
import os
import statistics
import time

import numpy as np
import torch
import transformers
from datasets import Dataset

from tests import faults, tiny

from . import preemption, resume
from .turns import build, llama, spread, take_turns

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _small_steps(device, rows, name, folder):
    data = Dataset.from_dict({"text": [" ".join((tiny.LETTERS * 4)[i % 26 :][:63]) + " <eos>" for i in range(2000)]})
    model = llama(256, 4) if device == "cpu" else llama(2048, 16)
    return build(name, folder, device, model=model, train_dataset=data, per_device_train_batch_size=rows, max_steps=42)


def guards(device, rounds):
    for ranks in (1, 2) if device == "cpu" or torch.cuda.device_count() > 1 else (1,):
        make, times, peaks = functools.partial(_small_steps, device, 12 // ranks), [], []
        for number in range(rounds):
            found = take_turns(make, ["stock", "ours"][:: 1 if number % 2 else -1], ranks)
            pairs = zip(found["ours"]["steps"], found["stock"]["steps"], strict=True)
            times.append(statistics.median(ours / stock for ours, stock in pairs))
            peaks.append(found["ours"]["peak"] / found["stock"]["peak"])
        step = statistics.median(found["stock"]["steps"])
        print(f"guards, {ranks} rank(s), steps of {step:.2f} s: time {spread(times)}, peak memory {spread(peaks)}")


def _async_save(trainer, folder):
    import torch.distributed.checkpoint as dcp

    writes = []

    def save(state, **_):
        while writes:
            writes.pop().result()
        content = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
        writes.append(dcp.async_save(content, checkpoint_id=folder / str(state.global_step % 2), no_dist=True))

    return faults.At("on_step_end", range(99), save)


def _saving(device, saves, limit, name, folder):
    options = {"model": llama(1024, 4), "max_steps": saves + 2, "per_device_train_batch_size": 1}
    if name == "async_save":
        trainer = build("stock", folder, device, **options)
        trainer.add_callback(_async_save(trainer, folder))
        return trainer
    options |= {
        "save_steps": 1,
        "save_total_limit": limit,
        **({"background_save": True} if name == "background" else {}),
    }
    return build("stock" if name == "stock" else "ours", folder, device, **options)


def _let_the_disk_settle():
    time.sleep(1.5)
    os.sync()


def saves(device, rounds):
    for limit in (None, 1):  # Stock also deletes old checkpoints on the training thread.
        names = ["stock", "ours", "background"] + ["async_save"] * (limit is None)
        found = take_turns(functools.partial(_saving, device, rounds + 1, limit), names, rest=_let_the_disk_settle)
        held = {name: found[name]["after_update"] for name in names}
        for name in names:
            ratio = statistics.median(held[name]) / statistics.median(held["stock"])
            print(f"save of 0.6 GB, limit {limit}, {name}: held up {spread(held[name], ' s')}, {ratio:.2f}x stock")


def _padded(device, path, steps, median, checkpointing, name, folder):
    generator = np.random.default_rng(0)
    lengths = generator.lognormal(np.log(median), 0.72, 8 * (steps + 2)).astype(int).clip(4, 1024)
    rows = Dataset.from_dict({"input_ids": [generator.integers(100, 40_000, length).tolist() for length in lengths]})
    options = {
        "stock": {},
        "trim_padding": {"trim_padding": True},
        "padding_free": {"padding_free": True, "max_length": None},
        # It regroups the micro-batches of a step, so it is given four of them.
        "batch_rebalance": {
            "train_sampling_strategy": "batch_rebalance",
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 4,
        },
    }[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(path).float()
    shared = {"tokenizer": transformers.AutoTokenizer.from_pretrained(path), "train_dataset": rows, "logging_steps": 1}
    shared["gradient_checkpointing"] = checkpointing
    options = {"model": model, "per_device_train_batch_size": 8, "max_steps": steps + 2, **shared, **options}
    trainer = build("ours" if name == "trim_padding" else "stock", folder, device, **options)
    trainer.extra = []
    trainer.add_callback(
        faults.At("on_step_end", range(99), lambda **_: trainer.extra.append(trainer._total_train_tokens))
    )
    return trainer


def padding(device, rounds, median=128, checkpointing=True):
    from huggingface_hub import snapshot_download

    path = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    names = ["stock", "trim_padding", "padding_free"] + ["batch_rebalance"] * (
        "train_sampling_strategy" in tiny.STOCK_FIELDS
    )
    found = take_turns(functools.partial(_padded, device, path, rounds + 1, median, checkpointing), names)
    tokens = {name: np.diff(found[name]["extra"])[:-1] for name in names}
    rates = {name: tokens[name].sum() / sum(found[name]["steps"]) for name in names}
    for name in names:
        by_step = tokens[name] / found[name]["steps"] / (tokens["stock"] / found["stock"]["steps"])
        print(
            f"padding, median {median} tokens, {name}: {rates[name]:.0f} tokens/s, "
            f"{rates[name] / rates['stock']:.2f}x stock; by step {spread(by_step)}"
        )


ROWS = {
    "guards": guards,
    "saves": saves,
    "padding": padding,
    "short_padding": functools.partial(padding, median=64, checkpointing=False),
    "resume": resume.measure,
    "preemption": preemption.measure,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=6)
    given = parser.parse_args()
    print(f"{given.device}, {os.cpu_count()} cores, transformers {transformers.__version__}; median (least to most)")
    for row in given.rows or ROWS:
        ROWS[row](given.device, given.rounds)


if __name__ == "__main__":
    main()
