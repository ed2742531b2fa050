"""``fast_steps`` beside stock and upstream's best: ``python -m benchmarks.fast [WORK ...]``.

Each contender has a process of its own, and they take turns, one step each. A round is one step of each, after one
that warms up. Every step has the same 32 rows, as batch 8 x 4 with trl's gradient checkpointing, in a new order.
Upstream's best is its fastest contender by the median. trl's head scores only the labels, as it does on a GPU.

The model has Llama 3 8B's proportions, with two layers, and LoRA on every linear layer. Lengths are the quantiles of a
log-normal, with sigma 0.72 and a median of 64. The subclass's own loss is a focal loss on the whole logits.
"""

import argparse
import functools
import importlib.util
import re
import resource
import statistics
from pathlib import Path

import numpy as np
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from robust_trainer import RobustSFTTrainer
from robust_trainer.step.fast import check
from tests import tiny

from .turns import build, spread, take_turns

BATCH = 8
ACCUMULATION = 4
ROWS = BATCH * ACCUMULATION
MEDIAN = 64
SIGMA = 0.72
PROMPT = 250
ANSWERS = 4
WIDTHS = {"cpu": 768, "cuda": 4096}
FORGETS_REASONING = (
    "{% for m in messages %}{{ m.role[0] }} {% if loop.last and m.reasoning_content %}{{ m.reasoning_content }} "
    "{% endif %}{{ m.content }} <eos> {% endfor %}{% if add_generation_prompt %}a {% endif %}"
)
OPTIONS = {
    "stock": {},
    "fast_steps": {"fast_steps": True},
    "padding_free": {"padding_free": True, "max_length": None},
    "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
    "liger": {"use_liger_kernel": True},
    "no checkpointing": {"gradient_checkpointing": False},
    "every other layer": {"gradient_checkpointing_kwargs": {"every_n_layers": 2}},
    "no trees": {},  # What compaction would give if it were the only way to share prefixes.
    "capped": {},  # At stock's peak memory.
}
PEERS = [
    "batch_rebalance, no checkpointing",
    "batch_rebalance, every other layer",
    "padding_free, no checkpointing",
]
WORK = {
    "alpaca": ["stock", "fast_steps", "fast_steps, capped", *PEERS],
    "alpaca-own": ["stock", "fast_steps", "fast_steps, capped", *PEERS],
    "prompt": ["stock", "fast_steps", "fast_steps, no trees", *PEERS],
    "prompt-own": ["stock", "fast_steps", *PEERS],
    "chats": ["stock", "fast_steps", "fast_steps, no trees", *PEERS],
    "equal": ["stock, no checkpointing", "fast_steps, no checkpointing"],
    "equal-own": ["stock, no checkpointing", "fast_steps, no checkpointing"],
}


def model_of(width):
    shape = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": width * 2}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
    return tiny.model(**shape, **heads, num_hidden_layers=2, max_position_embeddings=8192)


def lengths(count, median):
    normal = statistics.NormalDist(np.log(median), SIGMA)
    ascending = [round(np.exp(normal.inv_cdf((place + 0.5) / count))) for place in range(count)]
    return np.random.default_rng(median).permutation(ascending).tolist()


def token_rows(work, vocabulary):
    draw = functools.partial(np.random.default_rng(0).integers, 6, vocabulary)
    prompt = draw(PROMPT * work.startswith("prompt")).tolist()
    widths = [MEDIAN] * ROWS if work.startswith("equal") else lengths(ROWS, MEDIAN)
    return Dataset.from_dict({"input_ids": [prompt + draw(width).tolist() for width in widths]})


def chats():
    """Each has the same system prompt, and four questions with reasoned answers."""
    generator = np.random.default_rng(0)

    def text(length):
        return " ".join(generator.choice(list(tiny.LETTERS), length))

    system = {"role": "system", "content": text(PROMPT), "reasoning_content": ""}
    turns = []
    for question, reasoning, answer in zip(lengths(ROWS, 16), lengths(ROWS, 33), lengths(ROWS, 32), strict=True):
        turns.append({"role": "user", "content": text(question), "reasoning_content": ""})
        turns.append({"role": "assistant", "content": text(answer), "reasoning_content": text(reasoning)})
    return [[system, *turns[start : start + 2 * ANSWERS]] for start in range(0, len(turns), 2 * ANSWERS)]


def chat_options(is_ours):
    options = {"tokenizer": tiny.tokenizer(chat_template=FORGETS_REASONING)}
    if is_ours:
        options |= {"train_dataset": Dataset.from_dict({"messages": chats()}), "assistant_only_loss": True}
        return options | {"per_device_train_batch_size": BATCH // ANSWERS}
    rows = [{"prompt": chat[:at], "completion": [chat[at]]} for chat in chats() for at in range(2, len(chat), 2)]
    return options | {"train_dataset": Dataset.from_list(rows)}


def focal_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    labels = inputs.pop("labels")[:, 1:]
    logits = model(**inputs, use_cache=False).logits[:, :-1]
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return ((1 - (-losses).exp()) * losses).sum() / num_items_in_batch


def peak(device):
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    return 1024 * int(re.search(r"VmPeak:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def cap(device, limit):
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    else:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


class Peak(TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_train_end(self, args, *_, **__):
        self.trainer.extra = peak(args.device.type)


def contender(work, device, steps, stocks_peak, name, folder):
    is_ours = name.startswith("fast_steps")
    trl.trainer.utils._use_triton = lambda device: True  # It decides only which positions the head scores.
    if "no trees" in name:
        check.why_not_shared = lambda adapter: "the benchmark leaves them out"
    model = model_of(WIDTHS[device])
    options = {"model": model, "peft_config": tiny.lora(r=8, lora_dropout=0.0, target_modules="all-linear")}
    options |= {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": ACCUMULATION, "max_length": 2048}
    options |= {"gradient_checkpointing": True, "bf16": device == "cuda" and torch.cuda.is_bf16_supported()}
    options |= {"max_steps": steps, "save_strategy": "no"}
    options |= (
        chat_options(is_ours) if work == "chats" else {"train_dataset": token_rows(work, model.config.vocab_size)}
    )
    for part in name.split(", "):
        options |= OPTIONS[part]
    base = RobustSFTTrainer if is_ours else trl.SFTTrainer
    trainer = build(
        type("Team", (base,), {"compute_loss": focal_loss}) if "own" in work else base, folder, device, **options
    )
    trainer.add_callback(Peak(trainer))
    if "capped" in name:
        cap(device, stocks_peak)
    return trainer


def measure(work, device, rounds):
    names = [name for name in WORK[work] if "rebalance" not in name or "train_sampling_strategy" in tiny.STOCK_FIELDS]
    if work in ("alpaca", "prompt") and device == "cuda" and importlib.util.find_spec("liger_kernel"):
        names.append("liger, padding_free, no checkpointing")
    stocks_peak = None
    if any("capped" in name for name in names):
        stocks_peak = take_turns(functools.partial(contender, work, device, 2, None), ["stock"])["stock"]["extra"]
    found = take_turns(functools.partial(contender, work, device, rounds + 2, stocks_peak), names)
    steps = {name: np.array(found[name]["steps"]) for name in names}
    stock = names[0]
    print(f"{work}, {stock}: steps of {spread(steps[stock], ' s')}")
    for name in names[1:]:
        memory = found[name]["extra"] / found[stock]["extra"]
        print(f"{work}, {name}: {spread(steps[stock] / steps[name])} stock's speed, {memory:.2f}x its peak memory")
    if peers := [name for name in names[1:] if not name.startswith("fast_steps")]:
        best = min(peers, key=lambda name: np.median(steps[name]))
        print(
            f"{work}, fast_steps over upstream's best ({best}): {spread(steps[best] / steps['fast_steps'])}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", metavar="WORK", help=f"any of {', '.join(WORK)} (default: all)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for work in given.work or WORK:
        measure(work, given.device, given.rounds)


if __name__ == "__main__":
    main()
