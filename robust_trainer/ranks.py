"""How ranks agree: by collectives, each of which is trivial in one process, and by notes in a store.

Our collectives go through ``Ranks``, with two exceptions. ``compat/token_counts.py`` gathers trl's metrics through
accelerate, as trl does. ``engines/`` takes part in those of the engines themselves, in a failed pass and in a save.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import TrainingArguments

_Value = TypeVar("_Value")
# A counter tells whether a note is there: get() would wait for it, check() came with torch 2.3, and compare_set()
# crashes the interpreter on torch 2.0.
_POSTED = "/posted"
_CLAIM_SECONDS = 2.0
_NOTE_EVERY_SECONDS = 0.25


class RankStore:
    """Notes between ranks, in the rendezvous store. Unlike a collective, it serves threads and ranks out of step.

    The store dies with its host, which is just when it is most used, so a lost store reads as empty.
    """

    def __init__(self, store: "dist.Store | None" = None) -> None:
        self._store: Any = store
        self._local: dict[str, Any] = {}
        self._one_at_a_time = threading.Lock()  # torch 2.0's client mixes up the answers to several threads.
        self.is_lost = False

    @property
    def _is_shared(self) -> bool:
        return self._store is not None and not self.is_lost

    @contextlib.contextmanager
    def _may_be_lost(self) -> Iterator[None]:
        try:
            with self._one_at_a_time:
                yield
        except RuntimeError:
            self.is_lost = True

    def post(self, key: str, value: object) -> None:
        self._local[key] = value
        if self._is_shared:
            with self._may_be_lost():
                self._store.set(key, json.dumps(value))
                self._store.add(key + _POSTED, 1)

    def read(self, key: str) -> Any:
        if key not in self._local and self._is_shared:
            with self._may_be_lost():
                if self._store.add(key + _POSTED, 0):
                    self._local[key] = json.loads(self._store.get(key))
        return self._local.get(key)

    def claim(self, key: str, value: _Value) -> _Value:
        """Post unless another rank already has, and return what stands."""
        if key not in self._local and self.add(f"{key}/claims", 1) == 1:
            self.post(key, value)
        deadline = time.monotonic() + _CLAIM_SECONDS  # The first may have died before it could post.
        while self.read(key) is None and self._is_shared and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._local.setdefault(key, value)

    def add(self, key: str, amount: int) -> int:
        if self._is_shared:
            with self._may_be_lost():
                self._local[key] = self._store.add(key, amount) - amount
        self._local[key] = self._local.get(key, 0) + amount
        return int(self._local[key])

    def erase(self, prefix: str, own_keys: list[str]) -> None:
        self._local = {key: value for key, value in list(self._local.items()) if not key.startswith(prefix)}
        if not self._is_shared:
            return
        for key in own_keys:
            with self._may_be_lost():
                self._store.delete_key(key + _POSTED)
                self._store.delete_key(key)


class SharedProgress:
    """Lets ranks wait for another's transfer for as long as it moves, where a collective would time out."""

    def __init__(self, store: RankStore, key: str) -> None:
        self._store = store
        self._key = key
        self._noted_at = 0.0

    def note(self) -> None:
        if time.monotonic() - self._noted_at > _NOTE_EVERY_SECONDS:
            self._noted_at = time.monotonic()
            self._store.add(self._key, 1)

    def while_moving(self, patience: float) -> Iterator[None]:
        """Yields now and then, until no rank has noted anything for that many seconds."""
        seen = None
        since = time.monotonic()
        pause = 0.01
        while time.monotonic() - since <= patience and not self._store.is_lost:
            yield
            time.sleep(pause := min(1.2 * pause, _NOTE_EVERY_SECONDS))
            if (count := self._store.add(self._key, 0)) != seen:
                seen = count
                since = time.monotonic()


class Ranks:
    """One ``train()`` call's view of the job: this rank's place in it, and the collectives."""

    def __init__(self, args: TrainingArguments) -> None:
        """Collective. Learns each rank's owner, and a token for this attempt."""
        together = dist.is_available() and dist.is_initialized() and args.world_size > 1
        self.rank: int = args.process_index if together else 0
        self.size: int = args.world_size if together else 1
        self._device = args.device
        # The owner is the one rank that commits, rotates and keeps the records in this rank's output_dir.
        owner = self.rank - args.local_process_index if together and args.save_on_each_node else 0
        owners, tokens = zip(*self.gather((owner, uuid.uuid4().hex)), strict=True)
        self.owner: int = owner
        self.owners: list[int] = sorted(set(owners))
        self.disk_peers: list[int] = [rank for rank, its_owner in enumerate(owners) if its_owner == owner]
        self.sees_owner = True  # Whether files that the owner writes show up here, as far as is known.
        self.token: str = tokens[0]
        # torchrun's store outlives a restart, so each attempt gets keys of its own.
        store = dist.PrefixStore(self.token, dist.distributed_c10d._get_default_store()) if together else None
        self.store = RankStore(store)

    @property
    def is_owner(self) -> bool:
        return self.rank == self.owner

    def gather(self, value: _Value) -> list[_Value]:
        """Collective. Every rank's value, in rank order. For saves and faults, never for a healthy step."""
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    def first(self, value: _Value) -> _Value | None:
        """Collective. The lowest rank's value that isn't empty."""
        return next(filter(None, self.gather(value)), None)

    def total(self, values: Mapping[str, torch.Tensor | float]) -> dict[str, float]:
        """Collective. Sums numbers and scalar tensors over the ranks, in one all-reduce and one device synchronisation.

        A name must be a tensor on every rank or on none.
        """
        numbers = {}
        tensors = {}
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                tensors[name] = value.to(self._device, torch.float32)
            else:
                numbers[name] = float(value)
        scalars = [value.reshape(()) if value.ndim else value for value in tensors.values()]
        parts = [torch.stack(scalars)] if scalars else []
        if self.size == 1:
            return numbers | dict(zip(tensors, parts[0].tolist() if parts else (), strict=True))
        on_host = torch.tensor(list(numbers.values()), dtype=torch.float32, device="cpu")
        packed = torch.cat([*parts, on_host.to(self._device, non_blocking=True)])
        dist.all_reduce(packed)
        return dict(zip([*tensors, *numbers], packed.tolist(), strict=True))

    def most(self, count: int) -> int:
        """Collective. The largest of the ranks' counts."""
        if self.size == 1:
            return int(count)
        largest = torch.tensor(count, device=self._device)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return int(largest)

    def collectives_started(self) -> int:
        """How many collectives this rank has started. In a hang, the others wait for the rank with the fewest."""
        if self.size == 1:
            return 0
        count = 0
        for group in list(dist.distributed_c10d._world.pg_map):
            with contextlib.suppress(RuntimeError, AttributeError):
                count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        return count
