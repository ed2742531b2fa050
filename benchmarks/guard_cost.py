"""What the guards add to a step, as CPU time on a model so small that the step itself takes a few milliseconds.

Stock, ours and stock again run in processes of their own. They take turns of ten steps with one log, so that drift in
the machine hits all alike. A turn's figure is its process's CPU time, with that of its threads. A round is a new set
of processes, and its figure is the mean over their turns.
"""

import argparse
import logging
import tempfile
import time

import numpy as np
import torch

from tests import faults, processes, tiny

from .turns import build, spread

KINDS = ("stock", "ours", "stock")
STEPS_A_TURN = 10
TURNS = 40
WARM_UP_TURNS = 2


def contend(kind, mine, following, marks):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    starts = range(0, TURNS * STEPS_A_TURN + 1, STEPS_A_TURN)

    def wait_for_turn(state, **_):
        if state.global_step:
            following.release()
        mine.acquire()
        marks[state.global_step // STEPS_A_TURN] = time.process_time()

    options = {
        "model": tiny.model(num_hidden_layers=1),
        "train_dataset": tiny.rows(2 * starts.stop + 2),
        "max_steps": starts.stop,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "gradient_checkpointing": False,
        "logging_steps": STEPS_A_TURN,
        "save_strategy": "no",
        "callbacks": [faults.At("on_step_begin", starts, wait_for_turn)],
    }
    with tempfile.TemporaryDirectory() as folder:
        build(kind, folder, "cpu", **options).train()
    following.release()


def milliseconds_a_step():
    """One round's figure for each of ``KINDS``."""
    batons = [processes.CONTEXT.Semaphore(int(place == 0)) for place in range(len(KINDS))]
    marks = [processes.CONTEXT.Array("d", TURNS + 1) for _ in KINDS]
    seats = zip(KINDS, batons, [*batons[1:], batons[0]], marks, strict=True)
    if any(processes.finish(*(processes.start(contend, *seat) for seat in seats), timeout=600)):
        raise SystemExit("A contender failed.")
    return [1000 * np.diff(its_marks[WARM_UP_TURNS:]).mean() / STEPS_A_TURN for its_marks in marks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    stock, ours, again = np.array([milliseconds_a_step() for _ in range(parser.parse_args().rounds)]).T
    print(f"Stock's step takes {spread(stock, ' ms')}.")
    print(f"The guards add {spread(ours - (stock + again) / 2, ' ms')}.")
    print(f"Stock again adds {spread(again - stock, ' ms')}.")


if __name__ == "__main__":
    main()
