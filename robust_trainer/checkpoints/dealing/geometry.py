"""Chooses the micro-batch and the accumulation with which another number of ranks takes the same steps."""

import math
from typing import NamedTuple

from transformers import Trainer

from ...compat import loop, versions
from ...errors import CheckpointError, agreed
from ...formats import Dealt, Settings

_ORDERS_FOR_ANY_BATCH = ("random", "sequential")


class Geometry(NamedTuple):
    """How a step's rows are divided. ``batch_size`` is the rows of one micro-batch on one rank."""

    batch_size: int
    accumulation: int
    world_size: int

    @property
    def rows(self) -> int:
        return self.batch_size * self.accumulation * self.world_size


class Deal(NamedTuple):
    """The geometry that a run began with, which still decides its steps' rows, and the one that trains them now."""

    first: Geometry
    now: Geometry
    record: Dealt
    is_optional: bool  # The user has worked out the geometry, and stock's loader would find the place too.

    @property
    def pieces(self) -> int:
        """Into how many micro-batches one of the first ranks' is cut."""
        return self.first.batch_size // self.now.batch_size

    def batches_for(self, rounds: int) -> int:
        """How many micro-batches a rank now needs for what was that many on each of the first ranks."""
        return -(-rounds * self.now.accumulation // self.first.accumulation)

    def divides(self, rounds: int) -> bool:
        """Whether those come out even, so that no rank is left without rows."""
        return rounds * self.now.accumulation % self.first.accumulation == 0


def splits_batches(trainer: Trainer) -> bool:
    return bool(trainer.accelerator.split_batches)


def choose(trainer: Trainer, was: Settings, checkpoint: str) -> Deal | None:
    """The deal for a resume. None if the ranks are as they were, or if the user has changed the step itself."""
    args = trainer.args
    world_size = args.world_size
    if was["world_size"] == world_size and "dealt" not in was:
        return None
    record = was.get("dealt") or _record_of(was, splits_batches(trainer))
    first = Geometry(record["batch_size"], record["accumulation"], record["world_size"])
    asked = args.train_batch_size * args.gradient_accumulation_steps
    is_by_hand = asked * world_size == first.rows and not splits_batches(trainer)
    if not is_by_hand and asked != record["asked"]:
        return None
    has_fixed_order = was["data"]["rows"] is not None and was["row_order"] in _ORDERS_FOR_ANY_BATCH
    is_optional = is_by_hand and has_fixed_order and "dealt" not in was
    is_known_to_fit = is_by_hand or world_size == first.world_size
    largest = args.train_batch_size if is_known_to_fit else min(args.train_batch_size, was["batch_size"])
    rounds = _rounds_per_epoch(was, first)

    def best_on(ranks: int) -> Deal | None:
        deals = [
            Deal(first, now, {**record, "asked": asked}, is_optional) for now in _geometries(first, ranks, largest)
        ]
        if rounds is not None:
            return next((deal for deal in deals if _keeps_steps(deal, rounds, was["data"]["rows"])), None)
        even = [deal for deal in deals if versions.STREAMS_END_IN_MID_STEP and deal.divides(1)]
        # A step that spans epochs can leave a checkpoint after any micro-batch.
        return next(iter(even if versions.STEPS_SPAN_EPOCHS else even or deals), None)

    deal = best_on(world_size)
    if is_optional and (deal is None or deal.now.batch_size != args.train_batch_size):
        return None
    if deal is None:
        counts = [ranks for ranks in range(1, first.rows + 1) if best_on(ranks)]
        raise _refusal(checkpoint, first, world_size, counts)
    return deal


def _record_of(was: Settings, is_split: bool) -> Dealt:
    return {
        "batch_size": was["batch_size"] // (was["world_size"] if is_split else 1),
        "accumulation": was["accumulation"],
        "world_size": was["world_size"],
        "asked": was["batch_size"] * was["accumulation"],
        "counts_all_ranks": bool(was.get("others", {}).get("average_tokens_across_devices")),
    }


def _geometries(first: Geometry, world_size: int, largest: int) -> list[Geometry]:
    """Those whose micro-batches are equal parts of the first ones, from the largest down."""
    if first.rows % world_size:
        return []
    rows_per_rank = first.rows // world_size
    common = math.gcd(first.batch_size, rows_per_rank)
    sizes = [size for size in range(min(common, largest), 0, -1) if common % size == 0]
    return [Geometry(size, rows_per_rank // size, world_size) for size in sizes]


def _rounds_per_epoch(was: Settings, first: Geometry) -> int | None:
    if (rows := was["data"]["rows"]) is None:
        return None
    rounds = rows / (first.batch_size * first.world_size)
    return math.floor(rounds) if was["drop_last"] else math.ceil(rounds)


def _keeps_steps(deal: Deal, rounds: int, rows: int) -> bool:
    """Whether upstream ends an epoch as it did. Old stacks go by the count of micro-batches, not of steps."""
    if deal.now == deal.first or not (versions.STEPS_SPAN_EPOCHS or versions.LAST_WINDOW_COUNTS_ROWS):
        return True
    epochs = [(rounds, deal.first.accumulation), (deal.batches_for(rounds), deal.now.accumulation)]
    return deal.divides(rounds) and all(loop.batches_read(batches, steps, rows) == batches for batches, steps in epochs)


def _refusal(checkpoint: str, first: Geometry, world_size: int, counts: list[int]) -> CheckpointError:
    why = f"a step's {first.rows} rows can't be divided among them"
    if first.rows % world_size == 0:
        why = "an epoch's last step may not be full, and before 4.52 transformers would end it at another row"
    message = (
        f"{checkpoint} can't be resumed on {world_size} ranks: {why}. These numbers of ranks can take the same steps: "
        f"{', '.join(map(str, counts))}. Or set ignore_data_skip=True to accept that rows are repeated or skipped."
    )
    return agreed(CheckpointError(message))
