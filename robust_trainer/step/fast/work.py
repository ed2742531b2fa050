"""Counts what the passes of ``fast_steps`` have computed, beside what stock's would have."""

import logging
import math
import operator
from dataclasses import replace
from typing import NamedTuple

from ...compat.adapter import Batch
from ...record.events import Events
from .planner import RegroupedStep
from .regroup import Costs


class Work(NamedTuple):
    """The positions of some regrouped or compacted passes, and their cost by the cost model."""

    stocks_positions: int = 0
    positions: int = 0
    stocks_cost: float = 0.0
    cost: float = 0.0

    def plus(self, other: "Work") -> "Work":
        return Work(*map(operator.add, self, other))

    def report(self, events: Events) -> None:
        gain = self.stocks_cost / self.cost
        message = (
            f"fast_steps computed {self.positions:,} positions where stock computes {self.stocks_positions:,}. "
            f"By its cost model, those passes were {gain:.1f}x as fast."
        )
        details = {"positions": self.positions, "stock_positions": self.stocks_positions, "gain": gain}
        events.record("speed", message, logging.INFO, details)


def of_regrouped(window: list[Batch], step: RegroupedStep, costs: Costs, stock_recomputes: bool) -> Work:
    as_stock = replace(costs, kept=0 if stock_recomputes else math.inf)
    stocks_ids = [batch["input_ids"] for batch in window]
    groups = [(planned.group, costs if planned.keeps_activations else as_stock) for planned in step.planned]
    return Work(
        stocks_positions=sum(ids.numel() for ids in stocks_ids),
        positions=sum(group.distinct or group.size for group, _ in groups),
        stocks_cost=sum(as_stock.of(ids.numel(), ids.shape[1]) for ids in stocks_ids),
        cost=sum(its_costs.total([group]) for group, its_costs in groups),
    )


def of_compacted(rows: int, width: int, distinct: int | None, costs: Costs) -> Work:
    size = rows * width
    return Work(size, distinct or size, costs.of(size, width), costs.of(size, width, distinct))


def of_trimming(inputs: Batch, pieces: list[Batch], costs: Costs) -> Work:
    """What stock computes in a micro-batch beyond its pieces."""
    whole = inputs["input_ids"]
    parts = [piece["input_ids"] for piece in pieces]
    return Work(
        stocks_positions=whole.numel() - sum(ids.numel() for ids in parts),
        stocks_cost=costs.of(whole.numel(), whole.shape[1]) - sum(costs.of(ids.numel(), ids.shape[1]) for ids in parts),
    )
