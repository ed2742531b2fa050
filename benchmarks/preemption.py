"""Useful steps per hour under real kills and signals. Part of ``benchmarks.speed``.

Each step is padded with sleep to half a second, as when the host waits for an accelerator. That also lets every
contender run at the same time, against the same seeded schedule.

The run has 660 steps and a real signal every 150 to 250, which makes about three preemptions. A figure is a share of
an unbroken run's rate, without start-up.
"""

import logging
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import transformers

from tests import faults, processes, tiny

from .turns import build, llama

STEP_SECONDS = 0.5
INTERVALS = (5, 10, 20)


def _attempt(kind, folder, device, steps, options):
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    began = [0.0]
    callbacks = [
        faults.At("on_train_begin", range(steps + 1), lambda **_: (folder / "began").write_text(str(time.time()))),
        faults.At("on_step_begin", range(steps + 1), lambda **_: began.__setitem__(0, time.time())),
        faults.At(
            "on_step_end", range(steps + 1), lambda **_: time.sleep(max(began[0] + STEP_SECONDS - time.time(), 0))
        ),
    ]
    sizes = {
        "model": llama(256, 2),
        "per_device_train_batch_size": 1,
        "train_dataset": tiny.rows(steps),
        "max_steps": steps,
    }
    trainer = build(kind, folder, device, callbacks=callbacks, save_total_limit=2, **sizes, **options)
    trainer.train(resume_from_checkpoint=kind == "ours" or bool(faults.checkpoints(folder)))
    if trainer.state.global_step >= steps:
        (folder / "done").touch()


def _seconds(kind, number, device, steps, options):
    """Training time until the run is done, or None if a restart fails."""
    schedule, total = random.Random(0), 0.0
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        while not (folder / "done").exists():
            (folder / "began").write_text("")
            process = processes.start(_attempt, kind, folder, device, steps, options)
            processes.wait_for(lambda process=process: (folder / "began").read_text() or not process.is_alive(), 600)
            if not (began := (folder / "began").read_text()):
                return None
            process.join(schedule.uniform(150, 250) * STEP_SECONDS if number else None)
            if process.is_alive():
                os.kill(process.pid, number)
            process.join()
            total += time.time() - float(began)
    return total


def measure(device, rounds):
    contenders = {"unbroken": ("stock", None, {}), "notice, ours": ("ours", signal.SIGTERM, {"save_steps": 200})}
    if "enable_jit_checkpoint" in tiny.STOCK_FIELDS:
        options = {"save_steps": 200, "enable_jit_checkpoint": True}
        contenders["notice, stock with enable_jit_checkpoint"] = ("stock", signal.SIGTERM, options)
    for every in INTERVALS:
        contenders[f"no notice, stock, saving every {every}"] = ("stock", signal.SIGKILL, {"save_steps": every})
        options = {"save_steps": every, "background_save": True}
        contenders[f"no notice, ours, saving every {every}"] = ("ours", signal.SIGKILL, options)
    processes.run(int)  # Starts the fork server before the threads need it.
    with ThreadPoolExecutor(len(contenders)) as pool:
        jobs = {
            name: pool.submit(_seconds, kind, number, device, 110 * rounds, options)
            for name, (kind, number, options) in contenders.items()
        }
    unbroken = jobs.pop("unbroken").result()
    for name, job in jobs.items():
        print(
            f"preemption, {name}: "
            + (f"{unbroken / job.result():.1%} of an unbroken run" if job.result() else "a restart failed")
        )
