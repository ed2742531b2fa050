"""Runs contenders in processes of their own, one step each in turn, so that drift in the machine hits all alike."""

import functools
import json
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import TrainerCallback
from transformers.trainer_callback import PrinterCallback

from tests import processes, tiny

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KINDS = {"stock": tiny.stock, "ours": tiny.ours}


def llama(hidden, layers):
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 64}
    return tiny.model(hidden_size=hidden, intermediate_size=hidden * 43 // 16, num_hidden_layers=layers, **heads)


def build(kind, folder, device, **options):
    """With the installed stack's own default optimizer, and quiet. ``kind`` is a class, or one of ``KINDS``."""
    optimizer = tiny.STOCK_CONFIG.__dataclass_fields__["optim"].default
    defaults = {"use_cpu": device == "cpu", "optim": optimizer, "learning_rate": 1e-5, "logging_steps": 10}
    make = KINDS.get(kind) or functools.partial(tiny.build, kind)
    trainer = make(folder, **{**defaults, **options})
    trainer.remove_callback(PrinterCallback)
    return trainer


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Turns(TrainerCallback):
    """Times a whole step, and the part of it after the update, in which saves happen."""

    def __init__(self, mine, following, rest):
        self.mine, self.following, self.rest = mine, following, rest
        self.started = self.updated = None
        self.steps, self.after_update = [], []

    def on_step_begin(self, *args, **kwargs):
        if self.started is not None:
            self.steps.append(now() - self.started)
            self.after_update.append(now() - self.updated)
            self.rest()
            self.following.release()
        self.mine.acquire()
        self.started = now()

    def on_step_end(self, *args, **kwargs):
        self.updated = now()

    def on_train_end(self, *args, **kwargs):
        self.following.release()


def _contend(make, name, batons, place, folder, threads, rest):
    import logging

    import transformers

    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    rank = int(os.environ.get("RANK", 0))
    turns = Turns(batons[rank][place], batons[rank][(place + 1) % len(batons[rank])], rest)
    trainer = make(name, folder / name)
    trainer.callback_handler.callbacks.insert(0, turns)
    trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else peak
    # The first step warms up, and the last has no end that a callback sees.
    found = {"steps": turns.steps[1:], "after_update": turns.after_update[1:], "peak": peak}
    (folder / f"{name}-{rank}.json").write_text(json.dumps({**found, "extra": getattr(trainer, "extra", None)}))


def take_turns(make, names, ranks=1, rest=int):
    """``make(name, folder)`` builds a contender's trainer. Returns each one's timings on rank 0."""
    batons = [[processes.CONTEXT.Semaphore(int(place == 0)) for place in range(len(names))] for _ in range(ranks)]
    with tempfile.TemporaryDirectory() as temporary:
        folder, started = Path(temporary), []
        for place, name in enumerate(names):
            job = (_contend, make, name, batons, place, folder, max(os.cpu_count() // ranks, 1), rest)
            started += [processes.start(*job)] if ranks == 1 else processes.start_ranks(*job, ranks=ranks)
        if any(processes.finish(*started, timeout=3600)):
            raise SystemExit("A contender failed.")
        return {name: json.loads((folder / f"{name}-0.json").read_text()) for name in names}


def spread(values, unit="x"):
    return f"{statistics.median(values):.3f}{unit} ({min(values):.3f} to {max(values):.3f})"
