"""Our speed and memory as ratios to stock's, measured in the same run: ``python -m benchmarks.speed [ROW ...]``.

Contenders run in processes of their own and take turns, so that drift in the machine hits all alike. A figure is a
median, with the least and the most. A second stock process shows the noise.

``guards`` runs all default guards, in rounds of 40 steps of about 0.3 s. Two ranks add one all-reduce.

``saves`` times how long a checkpoint of 0.6 GB holds training up, over 7 saves. Ours includes sync and checksums, on
another thread; stock has neither. ``background_save`` should also take no longer than torch's ``async_save``.

``frequent_saves`` saves that checkpoint every 8 steps of 0.27 s, with no rest, and times from ``on_step_end`` to the
next ``on_step_begin``. Three rounds make 12 saves.
"""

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

from . import padding, preemption, resume
from .turns import build, llama, spread, take_turns


def _small_steps(device, rows, name, folder):
    data = Dataset.from_dict({"text": [" ".join((tiny.LETTERS * 4)[i % 26 :][:63]) + " <eos>" for i in range(2000)]})
    if device == "cpu":
        model = llama(256, 4)
    elif torch.cuda.mem_get_info()[1] > 60e9:  # Three contenders share it, with 14 GB each.
        model = llama(2048, 16)
    else:
        model = llama(1024, 8)
    options = {"model": model, "train_dataset": data, "per_device_train_batch_size": rows, "max_steps": 42}
    return build("ours" if name == "ours" else "stock", folder, device, **options)


def guards(device, rounds):
    for ranks in (1, 2) if device == "cpu" or torch.cuda.device_count() > 1 else (1,):
        make = functools.partial(_small_steps, device, 18 // ranks)
        names = ["stock", "ours", "stock again"]  # Two identical processes differ too, and the last shows by how much.
        runs = [take_turns(make, names[number % 3 :] + names[: number % 3], ranks) for number in range(rounds)]
        step = statistics.median(runs[-1]["stock"]["steps"])
        for name in names[1:]:
            times = [statistics.median(np.divide(run[name]["steps"], run["stock"]["steps"])) for run in runs]
            peaks = [run[name]["peak"] / run["stock"]["peak"] for run in runs]
            print(f"guards, {ranks} rank(s), steps of {step:.2f} s, {name}: time {spread(times)}, peak {spread(peaks)}")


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


def let_the_disk_settle():
    time.sleep(1.5)
    os.sync()
    time.sleep(3)  # On a VM, the pages that the last contender freed are at first far cheaper to write to.


def saves(device, rounds):
    for limit in (None, 1):  # Stock also deletes old checkpoints on the training thread.
        names = ["stock", "ours", "background"] + ["async_save"] * (limit is None)
        found = take_turns(functools.partial(_saving, device, rounds + 1, limit), names, rest=let_the_disk_settle)
        held = {name: found[name]["after_update"] for name in names}
        for name in names:
            ratio = statistics.median(held[name]) / statistics.median(held["stock"])
            print(f"save of 0.6 GB, limit {limit}, {name}: held up {spread(held[name], ' s')}, {ratio:.2f}x stock")


def _saving_often(device, name, folder):
    options = {"model": llama(1024, 4), "max_steps": 4 * 8 + 1, "per_device_train_batch_size": 1, "save_steps": 8}
    return build("ours" if name == "ours" else "stock", folder, device, **options)


def frequent_saves(device, rounds):
    """Whole runs take turns here. A rest between steps would hide any wait for the last commit."""
    names = ["stock", "ours", "stock again"]
    held = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % 3 :] + names[: number % 3]:
            let_the_disk_settle()
            found = take_turns(functools.partial(_saving_often, device), [name])[name]
            held[name] += found["after_update"][6::8]
    step = statistics.median(found["steps"])
    for name in names:
        ratio = statistics.median(held[name]) / statistics.median(held["stock"])
        print(f"0.6 GB every 8 steps of {step:.2f} s, {name}: held up {spread(held[name], ' s')}, {ratio:.2f}x stock")


ROWS = {
    "guards": guards,
    "saves": saves,
    "frequent_saves": frequent_saves,
    "padding": padding.measure,
    "short_padding": functools.partial(padding.measure, median=64, checkpointing=False),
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
