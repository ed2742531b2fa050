"""Tracks where training stands in the data, and leads a resume back to exactly that place.

A loader runs ahead of training, and its sampler, workers and collator may all draw random numbers. So the position
holds the random state at each epoch's start and before each of the last few fetches, and a resume repeats those
fetches under the same states. ``StateJournal`` does the same for registered state.
"""

import io
import itertools
import logging
import lzma
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import skip_first_batches

from .. import randomness
from ..compat import loop
from ..compat.adapter import Batch, TrainerAdapter
from ..compat.hooks import Original
from ..compat.overrides import overrides
from ..errors import ConfigError, agreed
from ..formats import EpochStart, Part, Position, RandomState
from ..record.events import Events
from .dealing.dealt_loader import DealtLoader
from .state_journal import OPENING, StateJournal

LOADER_METHODS = ("get_train_dataloader", "_get_dataloader", "_get_train_sampler")
_ANNOUNCE_REPLAY_FROM = 1000


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def packed(position: Position) -> Position:
    """Compress a position for saving. Every past epoch has a whole random state, mostly like its neighbour's."""
    if len(position["starts"]) < 3:
        return position
    torch.save(position["starts"][:-1], buffer := io.BytesIO())
    past = torch.frombuffer(bytearray(lzma.compress(buffer.getvalue(), preset=1)), dtype=torch.uint8)
    return {**position, "starts": position["starts"][-1:], "past": past}


def unpacked(position: Position) -> Position:
    if "past" in position:
        past = io.BytesIO(lzma.decompress(position.pop("past").numpy().tobytes()))
        position["starts"] = [*torch.load(past, weights_only=True), *position["starts"]]
    return position


def _misled(what: str) -> ConfigError:
    way_out = "Use a supported version, or leave resuming to stock with disabled_guards=['checkpoints']."
    return agreed(ConfigError(f"The checkpoints guard can't resume exactly on this transformers: {what}. {way_out}"))


def position_at(epoch: int, trained: int) -> Position:
    """A position known only by its counts, as in stock's checkpoints."""
    return {"epoch": epoch, "trained": trained, "window": trained, "fetched": trained, "starts": [], "trail": {}}


class ResumableLoader:
    """Stands in for the training loader, which it leaves to do all the work.

    ``replays`` says whether a resume has to read every earlier batch again, and ``on_replayed`` hears of each.
    """

    def __init__(
        self,
        loader: Any,
        adapter: TrainerAdapter,
        events: Events,
        resume_at: Position | None,
        journal: StateJournal,
        replays: Callable[[], bool],
        on_replayed: Callable[[], None],
    ) -> None:
        self.loader = loader
        self._adapter = adapter
        self._trainer = adapter.trainer
        self._events = events
        self._journal = journal
        self._on_replayed = on_replayed
        self._replays = replays
        self._collator = self._trainer.data_collator
        self._at: Position = (
            position_at(0, 0) if resume_at is None else {**resume_at, "trail": dict(resume_at["trail"])}
        )
        self._resumed_at = self._at["trained"]
        self._accumulation = self._trainer.args.gradient_accumulation_steps
        self._in_epoch = False
        self._entered = False
        self._already_trained = 0
        self._random_state: RandomState | None = None
        self.resuming = resume_at is not None
        self.nothing_left = False
        self.epoch_was_stopped = False
        self.has_trained = False
        self.step_is_pending = False

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["loader"], name)

    def __len__(self) -> int:
        return self.length_of_rest if self.resuming and self._entered else len(self.loader)

    @property
    def batches(self) -> int | None:
        return length_of(self.loader)

    @property
    def length_of_rest(self) -> int:
        return loop.length_of_rest(len(self.loader), self._at["trained"])

    @property
    def epoch(self) -> int:
        return self._at["epoch"]

    @property
    def epochs_done(self) -> float:
        args = self._trainer.args
        return self.epoch + self._at["trained"] / (self.batches or args.max_steps * args.gradient_accumulation_steps)

    def position(self) -> Position:
        return {**self._at, "trail": dict(self._at["trail"])}

    def begin_loop(self) -> None:
        """Note that upstream has worked out the run's length, so a resumed epoch may now show what is left of it."""
        self._entered = True

    def begin_epoch(self) -> None:
        self._in_epoch = True

    def end_epoch(self) -> None:
        self._check_stepped()
        self._in_epoch = False
        self.resuming = False

    def set_epoch(self, epoch: int) -> None:
        if not self.resuming:
            self._at["epoch"] = epoch
        elif epoch != self.epoch:
            raise _misled(f"it went on in epoch {epoch} instead of {self.epoch}")
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(epoch)

    def count_trained(self) -> None:
        self._check_stepped()
        self._at["trained"] += 1
        self.has_trained = True
        if self.resuming and self._accumulation == self._trainer.args.gradient_accumulation_steps:
            self.step_is_pending = loop.ends_step(
                self._at["trained"], self._resumed_at, self.batches, self._accumulation
            )

    def _check_stepped(self) -> None:
        """Raise if a pending step wasn't taken: upstream may count a resumed epoch's batches in a new way."""
        if self.step_is_pending:
            raise _misled(f"it took no step after batch {self._at['trained']}, where the unbroken run takes one")

    def continue_with(self, random_state: RandomState) -> None:
        self._random_state = random_state

    def __iter__(self) -> Iterator[Batch]:
        if not self._in_epoch:
            # transformers 4.38 opens the loader once per past epoch, which our replay does properly.
            return iter(()) if self.resuming and self._random_state else iter(self.loader)
        if self.nothing_left:
            return iter(())
        if self.resuming:
            batches = self._resumed()
            return iter(()) if self.epoch_was_stopped else batches
        start: EpochStart = {
            "epoch": self.epoch,
            "random": randomness.capture(self._collator),
            "sampler": _sampler_state(self.loader),
        }
        earlier = self._at["starts"] if self._replays_past_epochs() else []
        earlier = [*earlier[:-1], {**earlier[-1], "fetched": self._at["fetched"]}] if earlier else []
        self._at = {**position_at(self.epoch, 0), "starts": [*earlier, start]}
        self._journal.note_opening(self.epoch)
        return self._tracked(iter(self.loader))

    def _tracked(self, batches: Iterator[Batch], limit: int | None = None) -> Iterator[Batch]:
        at = self._at
        remembered = self._trainer.args.gradient_accumulation_steps + 2
        is_replayed_whole = self._may_hold_state()
        while limit is None or at["fetched"] < limit:
            self._journal.note_fetch(self.epoch, at["fetched"], is_replayed_whole)
            at["trail"][at["fetched"]] = randomness.capture(self._collator)
            at["trail"].pop(at["fetched"] - remembered, None)
            try:
                batch = next(batches)
            except StopIteration:
                return
            self._journal.note_fetched()
            at["fetched"] += 1
            yield batch

    def fetch_window(self, get_batch_samples: Original, /, *args: object, **kwargs: object) -> object:
        self._at["window"] = self._at["fetched"]
        batches, count = get_batch_samples(*args, **kwargs)
        if self._already_trained and self._random_state:
            batches = batches[self._already_trained :]
            self._already_trained = 0
            randomness.restore(self._random_state, self._collator)
        self._journal.end_replay()
        return batches, count

    def _resumed(self) -> Iterator[Batch]:
        at = self._at
        random_state = self._random_state or randomness.capture(self._collator)
        inside_window = loop.resumes_inside_windows(self._adapter) and at["fetched"] > at["trained"]
        first = at["window"] if inside_window else at["trained"]
        self._journal.begin_replay(has_same_batches=bool(at["trail"]))
        batches = self._replay(first)
        if inside_window:  # The window is fetched again, which ends the replay.
            self._journal.go_back(self.epoch, first)
        else:
            self._journal.end_replay()
        randomness.restore(at["trail"][first] if inside_window else random_state, self._collator)
        at["fetched"] = first
        self._already_trained = at["trained"] - first
        return self._tracked(batches, self.batches and loop.batches_read_per_epoch(self._trainer, self.loader))

    def _replay(self, count: int) -> Iterator[Batch]:
        """An iterator of this epoch that has already given ``count`` batches."""
        at = self._at
        loader = self.loader
        if not at["starts"]:
            at["starts"] = [
                {"epoch": self.epoch, "random": randomness.capture(self._collator), "sampler": {"epoch": self.epoch}}
            ]
        *earlier, current = at["starts"]
        skipped = 0 if self._may_hold_state() else max(count - 2, 0)
        if (total := count - skipped + sum(start["fetched"] for start in earlier)) >= _ANNOUNCE_REPLAY_FROM:
            self._events.report(
                "replay",
                f"Reading {total:,} batches again without training, because the dataset or collator may hold state. "
                "If neither does, disabled_guards=['replay'] skips that.",
                logging.INFO,
            )
        for start in earlier:
            self._rewind(start)
            for index, _ in enumerate(itertools.islice(loader, start["fetched"])):
                self._on_replayed()
                self._journal.go_back(start["epoch"], index + 1)
        self._rewind(current)
        if isinstance(loader, DealtLoader):
            loader = loader.starting_at(skipped)
        elif skipped:
            loader = skip_first_batches(loader, skipped)
            loader.iteration = self.epoch  # Old accelerate forgets it, and would shuffle as for epoch 0.
        batches = iter(loader)
        for index in range(skipped, count):
            if index > skipped and index in at["trail"]:
                randomness.restore(at["trail"][index], self._collator)
            if index == count - 1:
                self._journal.go_to_last_fetch(self.epoch, index)
            else:
                self._journal.go_back(self.epoch, index)
            next(batches, None)
            self._on_replayed()
        return batches

    def _rewind(self, start: EpochStart) -> None:
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(start["epoch"])
        self._journal.go_back(start["epoch"], OPENING)
        _restore_sampler(self.loader, start["sampler"])
        randomness.restore(start["random"], self._collator)

    def _may_hold_state(self) -> bool:
        is_plain = isinstance(self.loader, torch.utils.data.DataLoader | DealtLoader)
        return not is_plain or getattr(self.loader, "persistent_workers", False) or self._replays()

    def _replays_past_epochs(self) -> bool:
        """Whether state may outlive an epoch. Workers that end with their epoch take all of it with them."""
        forgets = getattr(self.loader, "num_workers", 0) and not getattr(self.loader, "persistent_workers", False)
        return self._may_hold_state() and (bool(overrides(self._trainer, *LOADER_METHODS)) or not forgets)


def _sampler(loader: object) -> Any:
    found = loader
    while (inner := getattr(found, "batch_sampler", None)) is not None or (
        inner := getattr(found, "sampler", None)
    ) is not None:
        found = inner
    return None if found is loader else found


def _sampler_state(loader: object) -> Part:
    sampler = _sampler(loader)
    state = {name: value for name in ("epoch", "initial_seed") if type(value := getattr(sampler, name, None)) is int}
    generator = getattr(sampler, "generator", None)
    # One with an initial_seed seeds its generator from that and the epoch.
    matters = isinstance(generator, torch.Generator) and not {"epoch", "initial_seed"} <= state.keys()
    return state | ({"generator": sampler.generator.get_state()} if matters else {})


def _restore_sampler(loader: object, state: Part) -> None:
    sampler = _sampler(loader)
    for name, value in state.items():
        held = getattr(sampler, name, None)
        if isinstance(held, torch.Generator):
            held.set_state(value)
        elif type(held) is int:
            setattr(sampler, name, value)
