"""``fast_steps`` beside stock and upstream's best: ``python -m benchmarks.fast [ROW ...]``.

Real tokens a second over whole ``train()`` calls, each in a process of its own, on the same random rows.

The model is SmolLM2-135M in float32, with LoRA on every linear layer, at batch 8 x 4 with trl's gradient
checkpointing. The time includes preflight and the trial. Lengths are log-normal, with sigma 0.72 and a median of 64.
The contenders run one after the other; in the manual's run they ended at the same loss to five decimals, and under
the cap on the address space every pass still kept its activations.
"""

import argparse
import importlib.util
import json
import logging
import math
import os
import re
import resource
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import Dataset
from huggingface_hub import snapshot_download

from tests import faults, processes, tiny

from .turns import REAL_MODEL, build, now

BATCH, ACCUMULATION, MEDIAN, SIGMA, LONGEST, PROMPT = 8, 4, 64, 0.72, 512, 250
SHAPE = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
OPTIONS = {
    "stock": {},
    "fast_steps": {"fast_steps": True},
    "trim_padding": {"trim_padding": True},
    "padding_free": {"padding_free": True, "max_length": None},
    "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
    "liger": {"use_liger_kernel": True},
    "no checkpointing": {"gradient_checkpointing": False},
    "capped": {},
}
PEERS = ["padding_free", "batch_rebalance", "batch_rebalance, no checkpointing"]
ROWS = {
    "alpaca": ["stock", "fast_steps", *PEERS, "trim_padding, capped", "fast_steps, capped"],
    "prompt": ["stock", "fast_steps", *PEERS],
    "equal": ["stock, no checkpointing", "fast_steps, no checkpointing"],
}


def rows(kind, count, seed):
    generator = np.random.default_rng(seed)
    lengths = generator.lognormal(np.log(MEDIAN), SIGMA, count).astype(int).clip(4, LONGEST)
    prompt = generator.integers(100, 40_000, PROMPT * (kind == "prompt")).tolist()
    lengths = [MEDIAN] * count if kind == "equal" else lengths
    return [prompt + generator.integers(100, 40_000, length).tolist() for length in lengths]


def peak(device):
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    return 1024 * int(re.search(r"VmPeak:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def contend(name, ids, given, stocks_peak, folder):
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(os.cpu_count())
    if given.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(given.model).float()
    else:
        model = tiny.model(**SHAPE, max_position_embeddings=8192)
    options = {"model": model, "peft_config": tiny.lora(r=16, lora_dropout=0.0, target_modules="all-linear")}
    options |= {"train_dataset": Dataset.from_dict({"input_ids": ids}), "max_steps": given.steps, "max_length": 1024}
    options |= {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": ACCUMULATION}
    options |= {"gradient_checkpointing": True, "bf16": given.device == "cuda" and torch.cuda.is_bf16_supported()}
    for part in name.split(", "):
        options |= OPTIONS[part]
    trainer = build("ours" if name.startswith(("fast", "trim")) else "stock", folder, given.device, **options)
    if "capped" in name and given.device == "cuda":
        torch.cuda.set_per_process_memory_fraction(stocks_peak / torch.cuda.mem_get_info()[1])
    elif "capped" in name:
        resource.setrlimit(resource.RLIMIT_AS, (stocks_peak, stocks_peak))
    started = now()
    trainer.train()
    found = {
        "seconds": now() - started,
        "peak": peak(given.device),
        "loss": trainer.state.log_history[-1]["train_loss"],
    }
    if name.startswith("fast"):
        found["notes"] = [
            row["message"] for kind in ("speed", "fast_steps", "out_of_memory") for row in faults.events(folder, kind)
        ]
    Path(folder, "found.json").write_text(json.dumps(found))


def measure(kind, given):
    """Returns whether every contender ran."""
    names = [name for name in ROWS[kind] if "rebalance" not in name or "train_sampling_strategy" in tiny.STOCK_FIELDS]
    if kind != "equal" and given.device == "cuda" and importlib.util.find_spec("liger_kernel"):
        names += ["liger", "liger, padding_free, no checkpointing"]
    seconds, tokens, stocks_peak = dict.fromkeys(names, 0.0), 0, 0
    for number in range(given.rounds):
        ids = rows(kind, given.steps * BATCH * ACCUMULATION, seed=number)
        tokens += sum(map(len, ids))
        for name in names[:: -1 if number % 2 else 1]:  # So that drift in the machine hits all alike.
            with tempfile.TemporaryDirectory() as folder:
                job = processes.start(contend, name, ids, given, stocks_peak, Path(folder))
                if any(processes.finish(job, timeout=3600)):
                    print(f"  {kind}, {name}: failed", flush=True)
                    seconds[name] = math.nan
                    continue
                found = json.loads(Path(folder, "found.json").read_text())
            seconds[name] += found["seconds"]
            stocks_peak = found["peak"] if name == "stock" else stocks_peak
            print(
                f"  {kind}, {name}: {found['seconds']:.1f} s, loss {found['loss']:.5f}",
                *found.get("notes", ()),
                flush=True,
            )
    for name in names:
        print(f"{kind}, {name}: {tokens / seconds[name]:.0f} tokens/s, {seconds[names[0]] / seconds[name]:.2f}x stock")
    return not any(map(math.isnan, seconds.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--offline", action="store_true", help="build a model of the same shape from a config")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    given.model = (
        None if given.offline else snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    )
    have_run = [measure(kind, given) for kind in given.rows or ROWS]
    if not all(have_run):
        raise SystemExit("A contender failed.")


if __name__ == "__main__":
    main()
