"""Counts a step's floating-point operations, under stock and ``fast_steps``, for models that take no tree-shaped mask.

The step has 32 rows behind a 250-token prompt, as in ``benchmarks.fast``, without gradient checkpointing. The models
are shrunk to a width of 256, with eager attention and experts so that every product is counted. The mixtures of experts
have their routers' loss on, and the windows are 128 tokens. Both updates are compared.
"""

import argparse
import logging
import tempfile

import torch
import transformers
import trl
from torch.utils.flop_counter import FlopCounterMode

from tests import faults, tiny

from .architectures import shrunk
from .fast import ACCUMULATION, BATCH, token_rows
from .turns import build

KINDS = ("qwen3_moe", "gpt_oss", "gemma3_text", "qwen3_5_text")
LARGER = {"hidden_size": 256, "intermediate_size": 896, "moe_intermediate_size": 448, "vocab_size": 512}
LARGER |= {"sliding_window": 128}


def model_of(kind):
    config_class = transformers.CONFIG_MAPPING[kind]
    settings = shrunk(config_class())
    settings |= {name: size for name, size in LARGER.items() if getattr(config_class(), name, None)}
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_config(config_class(**settings), **eager).float()


def counted(kind, contender, **options):
    """The operations of the second step, and the update of both."""
    counter = FlopCounterMode(display=False)
    counting = [
        faults.At("on_step_begin", 1, lambda **_: counter.__enter__() and None),
        faults.At("on_step_end", 2, lambda **_: counter.__exit__(None, None, None)),
    ]
    options |= {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": ACCUMULATION, "max_steps": 2}
    options |= {"train_dataset": token_rows("prompt", 512), "max_length": 1024, "save_strategy": "no"}
    options |= {"model": model_of(kind), "optim": "sgd", "learning_rate": 0.1, "gradient_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(contender, folder, "cpu", callbacks=counting, **options)
        start = tiny.weights(trainer)
        return tiny.weights(tiny.trained(trainer)) - start, counter.get_total_flops()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE", help=f"default: {', '.join(KINDS)}")
    logging.disable(logging.INFO)
    trl.trainer.utils._use_triton = lambda device: True  # Its head then scores only the labels, as on a GPU.
    for kind in parser.parse_args().kinds or KINDS:
        stocks_update, stocks = counted(kind, "stock")
        update, ours = counted(kind, "ours", fast_steps=True)
        gap = (update - stocks_update).norm() / stocks_update.norm()
        print(f"{kind}: {stocks / ours:.2f}x fewer operations; the update is {gap:.1e} from stock's", flush=True)


if __name__ == "__main__":
    main()
