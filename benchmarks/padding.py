"""Real tokens a second on rows of uneven length, with each way to avoid padding. Part of ``benchmarks.speed``.

The model is SmolLM2-135M, at batch 8 with gradient checkpointing. Lengths are log-normal, with sigma 0.72 and a
median of 128, cut at 512. ``short_padding`` has a median of 64 and no gradient checkpointing. The six timed batches
are evenly spaced by their share of padding among 6,000 random ones; a figure is their total rate, and the brackets
span them. ``batch_rebalance`` draws its own batches from the same rows.
"""

import functools

import numpy as np
import torch
import transformers
from datasets import Dataset
from huggingface_hub import snapshot_download

from tests import faults, tiny

from .turns import REAL_MODEL, build, spread, take_turns

BATCH, SIGMA, LONGEST = 8, 0.72, 512
CONTENDERS = {
    "stock": {},
    "trim_padding": {"trim_padding": True},
    "padding_free": {"padding_free": True, "max_length": None},
    # It regroups the micro-batches of a step, so it is given four of them.
    "batch_rebalance": {
        "train_sampling_strategy": "batch_rebalance",
        "per_device_train_batch_size": BATCH // 4,
        "gradient_accumulation_steps": 4,
    },
}


def _rows(median, steps):
    """A few random batches can have any amount of padding, so these are evenly spaced among many, by theirs."""
    generator = np.random.default_rng(0)
    drawn = generator.lognormal(np.log(median), SIGMA, (1000 * steps, BATCH)).astype(int).clip(4, LONGEST)
    chosen = drawn[np.argsort(drawn.max(1) / drawn.sum(1), kind="stable")[500::1000]]
    untimed = [median] * BATCH
    lengths = [*untimed, *chosen.ravel(), *untimed]
    return Dataset.from_dict({"input_ids": [generator.integers(100, 40_000, length).tolist() for length in lengths]})


def _make(device, path, steps, median, checkpointing, name, folder):
    model, rows = transformers.AutoModelForCausalLM.from_pretrained(path).float(), _rows(median, steps)
    options = {
        "model": model,
        "tokenizer": transformers.AutoTokenizer.from_pretrained(path),
        "train_dataset": rows,
        "per_device_train_batch_size": BATCH,
        "max_steps": steps + 2,
        "logging_steps": 1,
        "gradient_checkpointing": checkpointing,
    }
    trainer = build("ours" if name == "trim_padding" else "stock", folder, device, **options | CONTENDERS[name])
    if name != "batch_rebalance":
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(rows)
    positions, trainer.extra = [], []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: positions.append(ids[0].numel()))

    def count(**_):
        trainer.extra.append((trainer._total_train_tokens, sum(positions)))

    trainer.add_callback(faults.At("on_step_end", range(steps + 3), count))
    return trainer


def measure(device, rounds, median=128, checkpointing=True):
    path = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    names = [name for name in CONTENDERS if name != "batch_rebalance" or "train_sampling_strategy" in tiny.STOCK_FIELDS]
    found = take_turns(functools.partial(_make, device, path, rounds, median, checkpointing), names)
    rates, by_step = {}, {}
    for name in names:
        tokens, positions = np.diff(found[name]["extra"], axis=0)[:-1].T
        rates[name] = tokens.sum() / sum(found[name]["steps"])
        by_step[name] = tokens / found[name]["steps"]
        print(
            f"padding, median {median} tokens, {name}: {positions.sum() / tokens.sum():.2f} positions a token, "
            f"{rates[name]:.0f} tokens/s, {rates[name] / rates['stock']:.2f}x stock; "
            f"by step {spread(by_step[name] / by_step['stock'])}"
        )
