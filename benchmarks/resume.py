"""From launching Python to the end of the first new step of a late resume. Part of ``benchmarks.speed``.

The time includes verification. The checkpoints are 0.6 GB at step 900, and 6 GB at step 9,000. Ten rounds make 5
launches.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers.trainer_callback import PrinterCallback

from tests import faults, processes, tiny

SIZES = {"0.6 GB, step 900": (1024, 4, 900), "6 GB, step 9,000": (2048, 10, 9000)}


def _build(kind, folder, device, hidden, layers, step):
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 64}
    model = tiny.model(hidden_size=hidden, intermediate_size=hidden * 43 // 16, num_hidden_layers=layers, **heads)
    sizes = {
        "train_dataset": tiny.rows(step * 20 // 9),
        "max_steps": step + 100,
        "save_steps": step,
        "logging_steps": 10,
    }
    trainer = kind(folder, model=model, use_cpu=device == "cpu", optim="adamw_torch_fused", learning_rate=1e-5, **sizes)
    trainer.remove_callback(PrinterCallback)
    return trainer


def _prepare(folder, device, hidden, layers, step):
    """Reaches a late step quickly, by leaving out the passes of all steps but the last."""
    logging.disable(logging.WARNING)
    trainer = _build(tiny.ours, folder, device, hidden, layers, step)
    trainer.args.accept_findings = ["not_moved"]
    real, nothing = trainer.training_step, torch.ones((), device=trainer.args.device)
    trainer.training_step = lambda *args: real(*args) if trainer.state.global_step == step - 1 else nothing
    trainer.add_callback(faults.At("on_step_end", step, faults.pause))
    trainer.train()


def measure(device, rounds):
    from .turns import spread

    for label, size in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            assert processes.finish(processes.start(_prepare, Path(folder), device, *size), timeout=1800) == [0]
            seconds = {"stock": [], "ours": []}
            for number in range(max(rounds // 2, 1)):
                for name in list(seconds)[:: 1 if number % 2 else -1]:
                    started = time.time()
                    command = [sys.executable, "-m", __name__, name, folder, device, *map(str, size)]
                    done = subprocess.run(command, check=True, capture_output=True, text=True)
                    seconds[name].append(float(done.stdout.split()[-1]) - started)
        ratios = [ours / stock for ours, stock in zip(seconds["ours"], seconds["stock"], strict=True)]
        print(f"resume, {label}: stock {spread(seconds['stock'], ' s')}, ours {spread(ratios)}")


def _launch(name, folder, device, *size):
    trainer = _build(getattr(tiny, name), folder, device, *map(int, size))
    trainer.add_callback(
        faults.At("on_step_end", int(size[-1]) + 1, lambda **_: (print(time.time(), flush=True), os._exit(0)))
    )
    trainer.train(resume_from_checkpoint=True)


if __name__ == "__main__":
    _launch(*sys.argv[1:])
