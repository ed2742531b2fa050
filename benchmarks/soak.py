"""Kills a run at random moments and runs it again, beside stock: ``python -m benchmarks.soak``.

A tiny run is killed at 200 seeded moments, a quarter of them with SIGTERM. It saves every 2 steps, so many kills land
in a save. After a restart that fails, the run starts over.
"""

import argparse
import logging
import os
import random
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import torch

from tests import faults, processes, tiny

from .turns import build

STEPS = 40


def _attempt(kind, folder, options):
    logging.disable(logging.CRITICAL)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def note(state, **_):
        os.write(os.open(folder / "steps", os.O_WRONLY | os.O_APPEND | os.O_CREAT), f"{state.global_step}\n".encode())

    sizes = {
        "max_steps": STEPS,
        "save_steps": 2,
        "save_total_limit": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
    }
    callbacks = [faults.At("on_step_end", range(STEPS + 9), note)]
    trainer = build(
        kind, folder, "cpu", model=tiny.model(attention_dropout=0.1), callbacks=callbacks, **sizes, **options
    )
    (folder / "ready").touch()
    trainer.train(resume_from_checkpoint=kind == "ours" or bool(faults.checkpoints(folder)))
    torch.save(tiny.weights(trainer), folder / "weights.pt")


def soak(kind, kills, folder, expected):
    schedule, tally = random.Random(0), Counter()
    while tally["kills"] < kills or folder.exists():
        folder.mkdir(exist_ok=True)
        (folder / "ready").unlink(missing_ok=True)
        (folder / "steps").write_text("0\n")
        number = signal.SIGTERM if schedule.random() < 0.25 else signal.SIGKILL
        background = schedule.random() < 0.5 and kind == "ours"
        process = processes.start(_attempt, kind, folder, {"background_save": True} if background else {})
        processes.wait_for((folder / "ready").exists)
        process.join(schedule.uniform(0, 0.6) if tally["kills"] < kills else None)
        if process.is_alive():
            os.kill(process.pid, number)
        (code,) = processes.finish(process)
        if code in (-number, 128 + number):
            tally["kills"] += 1
            if number == signal.SIGTERM:
                reached = int((folder / "steps").read_text().split()[-1])
                tally["of them SIGTERM"] += 1
                tally["steps lost to SIGTERM"] += max(reached - max(faults.checkpoints(folder), default=0), 0)
            continue
        if code == 0:
            tally["runs finished"] += 1
            tally["with other weights"] += not torch.equal(torch.load(folder / "weights.pt"), expected)
        tally["unrecoverable restarts"] += code != 0
        shutil.rmtree(folder)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        assert processes.run(_attempt, "stock", folder, {}) == 0
        for kind in ("ours", "stock"):
            tally = soak(kind, kills, folder / kind, torch.load(folder / "weights.pt"))
            print(f"{kind}: " + ", ".join(f"{count} {what}" for what, count in tally.items()), flush=True)


if __name__ == "__main__":
    main()
