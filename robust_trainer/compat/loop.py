"""How upstream's training loop counts epochs and batches, and how to enter it at a place of our choice."""

import contextlib
import logging
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from . import versions
from .attacher import Attacher
from .hooks import Hook


class StepInEpoch(int):
    """A ``global_step`` from which upstream derives "start in this epoch, and skip nothing".

    Upstream finds its place as ``global_step // steps_per_epoch`` and ``global_step % steps_per_epoch``, which is
    wrong for streams and uneven epochs. Its own skipping also bypasses our loader, so we skip instead.
    """

    epoch = 0

    def __floordiv__(self, _: object) -> int:
        return self.epoch

    def __mod__(self, _: object) -> int:
        return 0


def length_of_rest(batches: int, done: int) -> int:
    """The length that makes a resumed epoch end its last step where the unbroken one did."""
    return batches if versions.STEPS_SPAN_EPOCHS else max(batches - done, 0)


def ends_step(trained: int, resumed_at: int, batches: int | None, accumulation: int) -> bool:
    """Whether the unbroken run surely steps once ``trained`` batches of an epoch are done."""
    return (trained - resumed_at) % accumulation == 0 or (trained == batches and not versions.STEPS_SPAN_EPOCHS)


def batches_read_per_epoch(trainer: Trainer, loader: Sized) -> int:
    if not versions.LAST_WINDOW_COUNTS_ROWS:
        return len(loader)
    return batches_read(len(loader), trainer.args.gradient_accumulation_steps, trainer.num_examples(loader))


def batches_read(batches: int, accumulation: int, rows: int) -> int:
    """How many of an epoch's batches upstream gets to."""
    if not versions.LAST_WINDOW_COUNTS_ROWS:
        return batches
    return min(batches, batches // accumulation * accumulation + (rows % accumulation or accumulation))


def resumes_inside_windows(adapter: Attacher) -> bool:
    """Whether a step can end between two batches that were fetched, and had their tokens counted, together."""
    return adapter.require(Hook.WINDOW) and bool(versions.STEPS_SPAN_EPOCHS)


def step_boundaries_survive_resume(trainer: Trainer, batches: int) -> bool:
    """With an epoch shorter than a step, old stacks place steps by a counter that a resume can't restore."""
    steps = trainer.args.gradient_accumulation_steps
    return not (versions.STEPS_SPAN_EPOCHS and batches < steps and steps % batches)


@contextlib.contextmanager
def empty_epoch_expected(adapter: Attacher) -> Iterator[None]:
    """Silences upstream's warning of an empty epoch.

    A run saved after an epoch's last batch re-enters that epoch only to end it.
    """

    def keep(record: logging.LogRecord) -> bool:
        return "single sample in your epoch_iterator" not in str(record.msg)

    upstream = logging.getLogger("transformers.trainer")
    adapter.register(Hook.LOG_FILTER, keep, upstream)
    try:
        yield
    finally:
        upstream.removeFilter(keep)


def numpy_state_allowed() -> contextlib.AbstractContextManager[object]:
    """Let restricted unpickling read the NumPy array in stock's RNG file, as either NumPy major wrote it."""
    if not versions.TORCH_RESTRICTS_UNPICKLING:
        return contextlib.nullcontext()
    rebuild: Any = np.zeros(0).__reduce__()[0]
    names = [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    return torch.serialization.safe_globals([*names, np.ndarray, np.dtype, type(np.dtype(np.uint32))])
