"""The loader of a run that has changed its number of ranks: each step has the rows that the first ranks gave it.

The pieces of as few rounds as come out even stand in a line, rank by rank, and each present rank takes an equal stretch
of it. So a rank reads for few of the first ranks, and old stacks may begin a step between any two lines. Where an
epoch's end leaves a rank short, it gets fillers, which must count for nothing.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from accelerate.utils import send_to_device

from ...compat.adapter import Batch
from .geometry import Deal
from .rounds import Piece, Round, Rounds


@dataclass
class Origin:
    """Where one micro-batch stood among those of the first ranks. A filler has no ``piece``."""

    batch: Batch
    rounds: list[Round]  # Those of its step.
    piece: Piece | None = None
    rank: int = 0
    round: int = 0
    count: object = None  # Its first rank's ``num_items_in_batch``, on a stack where each rank has its own.

    @property
    def siblings(self) -> list[Piece]:
        """The pieces of the micro-batch that it was cut from."""
        return self.rounds[self.round][self.rank]


class DealtLoader:
    """Stands in for the loader that accelerate would prepare. ``on_uneven_end`` hears of a last step with fillers."""

    def __init__(self, rounds: Rounds, deal: Deal, on_uneven_end: Callable[[], None]) -> None:
        self.rounds = rounds
        self._deal = deal
        self._on_uneven_end = on_uneven_end
        self._accelerator = rounds.accelerator
        self._spare: Piece | None = None
        self.dataset = rounds.plain.dataset
        self.batch_size = deal.now.batch_size
        self.origins: dict[int, Origin] = {}  # Of the latest two steps, by their number in the epoch.

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["rounds"].stocks, name)

    def __len__(self) -> int:
        return self._deal.batches_for(len(self.rounds))

    def set_epoch(self, epoch: int) -> None:
        self.rounds.set_epoch(epoch)

    def __iter__(self) -> Iterator[Batch]:
        return self.starting_at(0)

    def starting_at(self, skipped: int) -> Iterator[Batch]:
        """The epoch's micro-batches without the first ``skipped``."""
        steps, rest = divmod(skipped, self._deal.now.accumulation)
        return itertools.islice(self._batches(steps), rest, None)

    def _batches(self, first_step: int) -> Iterator[Batch]:
        deal = self._deal
        per_line = next(filter(deal.divides, itertools.count(1)))
        self.origins = {}
        rounds = _read_ahead(self.rounds.starting_at(first_step * deal.first.accumulation))
        for start in itertools.count(first_step * deal.now.accumulation, deal.now.accumulation):
            if not (of_step := list(itertools.islice(rounds, deal.first.accumulation))):
                return
            if not deal.divides(len(of_step)):
                self._on_uneven_end()
            lines = [range(len(of_step))[number:][:per_line] for number in range(0, len(of_step), per_line)]
            share = [origin for numbers in lines for origin in self._share_of(of_step, numbers)]
            recent = {number: one for number, one in self.origins.items() if number >= start - deal.now.accumulation}
            self.origins = recent | dict(enumerate(share, start))
            yield from (origin.batch for origin in share)

    def _share_of(self, rounds: list[Round], numbers: range) -> list[Origin]:
        """This rank's micro-batches from the line that those of the step's rounds make."""
        deal = self._deal
        rank = self._accelerator.process_index
        line = list(itertools.product(range(deal.first.world_size), numbers, range(deal.pieces)))
        stretch = line[rank * len(line) // deal.now.world_size : (rank + 1) * len(line) // deal.now.world_size]
        share = []
        for first_rank, number, place in stretch:
            pieces = rounds[number].get(first_rank, [])
            if place < len(pieces):  # An epoch's last micro-batch may be short.
                share.append(Origin(self._on_device(pieces[place]), rounds, pieces[place], first_rank, number))
        self._spare = next((piece for one in rounds for pieces in one.values() for piece in pieces), self._spare)
        missing = deal.batches_for(len(numbers)) - len(share)
        return share + [Origin(self._on_device(copy.deepcopy(self._spare)), rounds) for _ in range(missing)]

    def _on_device(self, piece: Piece | None) -> Batch:
        assert piece is not None, "the epoch has no rows for this rank"
        # A BatchEncoding would move in place, and overrides take things out of a batch.
        return send_to_device(copy.copy(piece.batch), self._accelerator.device)


def _read_ahead(rounds: Iterator[Round]) -> Iterator[Round]:
    """Reads one round early, as accelerate does, so that a dataset has seen its end once its last round is given."""
    return (current for current, _ in itertools.pairwise(itertools.chain(rounds, [{}])))
