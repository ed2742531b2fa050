"""A pass that didn't fit in memory, and the errors for when it can't be redone in this process."""

from dataclasses import dataclass, field

from transformers import TrainingArguments

from ..engines import Feature
from ..errors import MemoryExhaustedError
from .culprits import Culprits


@dataclass(frozen=True)
class Shortage:
    """The pass that didn't fit."""

    rows: int
    positions: int
    opening: str
    culprits: Culprits = field(compare=False)
    was_kept: bool = False  # Whether fast_steps kept activations that the user's settings recompute.
    was_regrouped: bool = False  # trl's own loss may hold fewer logits at once than that of fast_steps.

    @property
    def has_no_way_out(self) -> bool:
        return self.rows == 1 and not self.was_kept and not self.was_regrouped


def remedy_for_a_row(args: TrainingArguments) -> str:
    other_way = "use a smaller or quantized model" if args.gradient_checkpointing else "turn on gradient checkpointing"
    return f"Lower max_length or {other_way}."


def single_row(shortage: Shortage, step: int, rank: int, args: TrainingArguments) -> MemoryExhaustedError:
    where = f", and is dataset row {indices[0]}" if (indices := shortage.culprits.indices) else ""
    return MemoryExhaustedError(
        f"A single row of {shortage.positions} tokens doesn't fit in memory (step {step}, rank {rank}). It begins "
        f"{shortage.opening!r}{where}. {remedy_for_a_row(args)} Then run again to resume."
    )


def cannot_be_cut(why: str, step: int, rank: int) -> MemoryExhaustedError:
    return MemoryExhaustedError(
        f"Rank {rank} ran out of memory in step {step}, which can't be redone in pieces: {why}. Lower "
        "per_device_train_batch_size and raise gradient_accumulation_steps to match, or lower max_length; then run "
        "again to resume."
    )


def left_for_the_relaunch(shortage: Shortage, step: int, rank: int, args: TrainingArguments) -> MemoryExhaustedError:
    """For a sharded engine. The error carries the shortage into the status, where the next attempt finds it."""
    if shortage.has_no_way_out:
        return single_row(shortage, step, rank, args)
    error = MemoryExhaustedError(
        f"Rank {rank} ran out of memory on {shortage.rows} rows in step {step}, which can't be redone in this "
        f"process: {Feature.REDO.value}. Run again, or let torchrun's --max-restarts do it: that step is then "
        "taken in smaller pieces."
    )
    vars(error)["_shortage"] = {"step": step, "positions": shortage.positions, **shortage.culprits.details()}
    return error
