"""How upstream's training loop counts epochs and batches, and how to enter it at a place of our choice."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from trl import SFTTrainer

from . import versions

FETCHES_WINDOWS = hasattr(SFTTrainer, "get_batch_samples")


class StepInEpoch(int):
    """A ``global_step`` from which upstream derives "start in this epoch, and skip nothing".

    Upstream finds its place as ``global_step // steps_per_epoch`` and ``global_step % steps_per_epoch``, which is
    wrong for streams and uneven epochs. Its own skipping also bypasses our loader, so we skip instead.
    """

    epoch = 0

    def __floordiv__(self, _: Any) -> int:
        return self.epoch

    def __mod__(self, _: Any) -> int:
        return 0


def length_of_rest(batches: int, done: int) -> int:
    """The length that makes a resumed epoch end its last step where the unbroken one did."""
    return batches if versions.STEPS_SPAN_EPOCHS else max(batches - done, 0)


def batches_read_per_epoch(trainer: Any, loader: Any) -> int:
    steps = trainer.args.gradient_accumulation_steps
    if not versions.LAST_WINDOW_COUNTS_ROWS:
        return len(loader)
    return min(len(loader), len(loader) // steps * steps + (trainer.num_examples(loader) % steps or steps))


def resumes_inside_windows() -> bool:
    """Whether a step can end between two batches that were fetched, and had their tokens counted, together."""
    return FETCHES_WINDOWS and bool(versions.STEPS_SPAN_EPOCHS)


def step_boundaries_survive_resume(trainer: Any, batches: int) -> bool:
    """With an epoch shorter than a step, old stacks place steps by a counter that a resume can't restore."""
    steps = trainer.args.gradient_accumulation_steps
    return not (versions.STEPS_SPAN_EPOCHS and batches < steps and steps % batches)


@contextlib.contextmanager
def empty_epoch_expected() -> Iterator[None]:
    """A run saved after an epoch's last batch re-enters that epoch only to end it, which upstream warns about."""

    def keep(record: logging.LogRecord) -> bool:
        return "single sample in your epoch_iterator" not in str(record.msg)

    upstream = logging.getLogger("transformers.trainer")
    upstream.addFilter(keep)
    try:
        yield
    finally:
        upstream.removeFilter(keep)


def numpy_state_allowed() -> contextlib.AbstractContextManager[Any]:
    """Let restricted unpickling read the NumPy array in stock's RNG file, as either NumPy major wrote it."""
    if not versions.TORCH_RESTRICTS_UNPICKLING:
        return contextlib.nullcontext()
    rebuild: Any = np.zeros(0).__reduce__()[0]
    names = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    return torch.serialization.safe_globals([*names, np.ndarray, np.dtype, type(np.dtype(np.uint32))])
