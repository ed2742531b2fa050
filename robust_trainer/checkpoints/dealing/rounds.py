"""Reads the micro-batches that accelerate would have given a run's first ranks.

A *round* is one micro-batch of each of them. Each is collated in pieces, which have the present batch size.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard, prepare_data_loader
from accelerate.utils import broadcast_object_list, gather_object, synchronize_rng_states
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler

from ...compat.adapter import Batch
from ...errors import CheckpointError, agreed
from .geometry import Deal

_OPTIONS_OF_A_LOADER = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator",
    "prefetch_factor", "persistent_workers", "in_order",
)  # fmt: skip
_OPTIONS_OF_A_DEAL = ("split_batches", "dispatch_batches", "even_batches", "use_seedable_sampler")


class Piece(NamedTuple):
    """A micro-batch of the present size, and how many rows it has."""

    batch: Batch
    rows: int


Round = dict[int, list[Piece]]  # The pieces of each first rank that this rank takes any from.


@dataclass
class _PieceCollator:
    """Collates one of the first ranks' micro-batches as pieces of ``size`` rows."""

    collate: Callable[[list[Any]], Batch]
    size: int

    def __call__(self, rows: list[Any]) -> list[Piece]:
        parts = [rows[start : start + self.size] for start in range(0, len(rows), self.size)]
        return [Piece(self.collate(part), len(part)) for part in parts]


class Rounds:
    """The rounds of an epoch, for the first ranks in ``ranks``. Each way in which accelerate deals has a subclass.

    ``plain`` is the loader before accelerate had it, and ``prepared`` has what it made of that for each of those ranks.
    """

    def __init__(self, plain: DataLoader, prepared: dict[int, Any], deal: Deal, accelerator: Accelerator) -> None:
        self.plain = plain
        self.prepared = prepared
        self.ranks = list(prepared)
        self.stocks = prepared[self.ranks[0]]
        self.first = deal.first
        self.accelerator = accelerator
        self.collate = _PieceCollator(plain.collate_fn, deal.now.batch_size)
        self.readers = self._readers()

    def _readers(self) -> list[DataLoader]:
        raise NotImplementedError

    def _read(self) -> Iterator[Round]:
        raise NotImplementedError

    def _reader(self, dataset: Any, **options: Any) -> DataLoader:
        kept = {name: getattr(self.plain, name) for name in _OPTIONS_OF_A_LOADER if hasattr(self.plain, name)}
        return DataLoader(dataset, **kept, **options)

    def _divided(self, rows: list[Any], size: int) -> Round:
        return {rank: self.collate(rows[rank * size : (rank + 1) * size]) for rank in self.ranks}

    def __len__(self) -> int:
        return len(self.stocks)

    def set_epoch(self, epoch: int) -> None:
        for loader in self.prepared.values():
            loader.set_epoch(epoch)

    def starting_at(self, skipped: int) -> Iterator[Round]:
        return itertools.islice(self._read(), skipped, None)


class _FirstIndices:
    """The batch sampler that gives each of some first ranks' indices in turn."""

    def __init__(self, shards: list[Any]) -> None:
        self._shards = shards
        self.skipped = 0

    def __iter__(self) -> Iterator[list[int]]:
        of_ranks: list[Iterable[list[int]]] = self._shards
        if isinstance(shard := self._shards[0], BatchSamplerShard):
            # They share one sampler, which would give each of them another order.
            drawn = list(shard.batch_sampler)
            of_ranks = [_dealt_from(drawn, one) for one in self._shards]
        for batches in itertools.islice(zip(*of_ranks, strict=False), self.skipped, None):
            yield from batches


@dataclass
class _Drawn:
    """The batches that a batch sampler has given in this epoch, which can be read again."""

    batches: list[list[int]]
    batch_size: int
    drop_last: bool

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self.batches)  # accelerate fills up the last one in place.


def _dealt_from(batches: list[list[int]], shard: BatchSamplerShard) -> BatchSamplerShard:
    drawn = _Drawn(batches, shard.batch_size, shard.drop_last)
    return BatchSamplerShard(drawn, shard.num_processes, shard.process_index, shard.split_batches, shard.even_batches)


class _Indexed(Rounds):
    """The rounds of a dataset with indices, of which each rank read its own."""

    def _readers(self) -> list[DataLoader]:
        self._indices = _FirstIndices([loader.batch_sampler for loader in self.prepared.values()])
        return [self._reader(self.plain.dataset, batch_sampler=self._indices, collate_fn=self.collate)]

    def starting_at(self, skipped: int) -> Iterator[Round]:
        self._indices.skipped = skipped
        return self._read()

    def _read(self) -> Iterator[Round]:
        if (generator := self.stocks.synchronized_generator) is not None:
            synchronize_rng_states(["generator"], generator)
        if isinstance(self.plain.sampler, LengthGroupedSampler):  # It draws from what dropout on a CPU moves too.
            synchronize_rng_states(["torch"])
        batches = iter(self.readers[0])
        while found := dict(zip(self.ranks, batches, strict=False)):
            yield found


class _OwnStreams(Rounds):
    """The rounds of a stream of which each rank read its own files, or which one rank read alone."""

    def _readers(self) -> list[DataLoader]:
        options = {"batch_size": self.first.batch_size, "drop_last": self.plain.drop_last, "collate_fn": self.collate}
        return [self._reader(loader.dataset, **options) for loader in self.prepared.values()]

    def _read(self) -> Iterator[Round]:
        """Collective."""
        readers = list(map(iter, self.readers))
        while True:
            batches: list[list[Piece]] = [next(reader, []) for reader in readers]
            have_rows = gather_object(list(map(bool, batches)))
            if not any(have_rows):
                return
            if not all(have_rows):
                raise self._refusal()
            yield dict(zip(self.ranks, batches, strict=True))

    def _refusal(self) -> CheckpointError:
        first = self.first.world_size
        message = (
            f"The run can't go on with {self.accelerator.num_processes} ranks: the stream's files give the first "
            f"{first} unequal numbers of batches, so each began its next epoch in another step. Resume on {first}, or "
            "set ignore_data_skip=True to accept that rows are repeated or skipped."
        )
        return agreed(CheckpointError(message))


class _SharedStream(Rounds):
    """The rounds of a stream that every rank read whole, to keep its own rows."""

    def _readers(self) -> list[DataLoader]:
        rows = self.first.batch_size * self.first.world_size
        filled_up = IterableDatasetShard(self.plain.dataset, rows, self.plain.drop_last)
        return [self._reader(filled_up, batch_size=rows, collate_fn=list)]

    def set_epoch(self, epoch: int) -> None:
        filled_up: Any = self.readers[0].dataset
        filled_up.set_epoch(epoch)

    def _read(self) -> Iterator[Round]:
        return (self._divided(rows, self.first.batch_size) for rows in self.readers[0])


class _Dispatched(Rounds):
    """The rounds that rank 0 read and sent to the others, as it does with a stream by default."""

    def _readers(self) -> list[DataLoader]:
        plain = self.plain
        self._batches_per_round = 1 if self.accelerator.split_batches else self.first.world_size
        if isinstance(plain.dataset, IterableDataset):
            return [
                self._reader(plain.dataset, batch_size=plain.batch_size, drop_last=plain.drop_last, collate_fn=list)
            ]
        return [self._reader(plain.dataset, batch_sampler=plain.batch_sampler, collate_fn=list)]

    def __len__(self) -> int:
        rounds, rest = divmod(len(self.readers[0]), self._batches_per_round)
        return rounds + bool(rest and not self.plain.drop_last)

    def _rows_by_round(self) -> Iterator[list[Any]]:
        """Collective."""
        batches = iter(self.readers[0] if self.accelerator.is_main_process else ())
        while True:
            (read,) = broadcast_object_list([list(itertools.islice(batches, self._batches_per_round))])
            if not read or (self.plain.drop_last and len(read) < self._batches_per_round):
                return
            yield [row for batch in read for row in batch]

    def _read(self) -> Iterator[Round]:
        world_size = self.first.world_size
        opening: list[Any] = []
        for rows, following in itertools.pairwise(itertools.chain(self._rows_by_round(), [[]])):
            opening = opening or rows[:world_size]
            size, rest = divmod(len(rows), world_size)
            is_filled_up = bool(rest and not following and not self.plain.drop_last)
            yield self._divided(rows + opening, size + is_filled_up)


def rounds_of(plain: DataLoader, deal: Deal, accelerator: Accelerator) -> Rounds:
    """The rounds that this rank takes its share from. accelerate itself says how it would have dealt them."""
    first = deal.first.world_size
    rank = accelerator.process_index
    lowest = rank * first // deal.now.world_size
    beyond = -(-(rank + 1) * first // deal.now.world_size)
    options = {name: getattr(accelerator, name) for name in _OPTIONS_OF_A_DEAL}
    if "data_seed" in inspect.signature(prepare_data_loader).parameters:
        options["data_seed"] = accelerator.dataloader_config.data_seed
    prepared = {
        one: prepare_data_loader(plain, accelerator.device, first, one, put_on_device=True, **options)
        for one in range(lowest, beyond)
    }
    return _kind_of(prepared[lowest])(plain, prepared, deal, accelerator)


def _kind_of(prepared: Any) -> type[Rounds]:
    if isinstance(prepared, DataLoaderDispatcher):
        return _Dispatched
    if isinstance(prepared.dataset, IterableDatasetShard):
        return _SharedStream
    return _OwnStreams if isinstance(prepared.dataset, IterableDataset) else _Indexed
