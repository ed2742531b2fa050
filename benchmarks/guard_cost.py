"""What the guards add to a step, as CPU time on a model so small that the step itself takes a few milliseconds.

Stock, ours and stock again take turns in one process, a run each. A run's figure is the process's CPU time, with its
threads', between two steps that lie far apart, so that neither the start nor the end counts.
"""

import argparse
import logging
import tempfile
import time

import numpy as np
import torch

from tests import faults, tiny

from .turns import build, spread

FIRST = 20
LAST = 320


def seconds_a_step(kind):
    marks = []
    note = faults.At("on_step_begin", [FIRST, LAST], lambda **_: marks.append(time.process_time()))
    options = {
        "model": tiny.model(num_hidden_layers=1),
        "train_dataset": tiny.rows(2 * LAST + 2),
        "max_steps": LAST + 1,
    }
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "gradient_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        build(kind, folder, "cpu", callbacks=[note], save_strategy="no", **options).train()
    return (marks[1] - marks[0]) / (LAST - FIRST)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    rounds = [[seconds_a_step(kind) for kind in ("stock", "ours", "stock")] for _ in range(parser.parse_args().rounds)]
    stock, ours, again = 1000 * np.array(rounds).T
    print(f"Stock's step takes {spread(stock, ' ms')}.")
    print(
        f"The guards add {spread(ours - (stock + again) / 2, ' ms')}, and stock again {spread(again - stock, ' ms')}."
    )


if __name__ == "__main__":
    main()
