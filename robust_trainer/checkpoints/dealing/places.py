"""Translates a resume point's place in the data, which is counted in micro-batches, to another accumulation."""

from ...formats import EpochStart, ResumePoint
from ..loader import position_at


def renumbered(point: ResumePoint, was: int, now: int, per_epoch: int | None) -> ResumePoint:
    """The point for steps of ``now`` micro-batches instead of ``was``. ``per_epoch`` is None for a stream."""

    def scaled(batches: int) -> int:
        needed = -(-batches * now // was)
        return min(needed, per_epoch or needed)  # An epoch's last step may have had fillers.

    position = point["position"]
    trained = scaled(position["trained"])
    past: list[EpochStart] = [{**start, "fetched": scaled(start["fetched"])} for start in position["starts"][:-1]]
    closed = point["closed"]
    return {
        **point,
        "closed": closed and {**closed, "trained": scaled(closed["trained"])},
        "position": {**position_at(position["epoch"], trained), "starts": past + position["starts"][-1:]},
    }
