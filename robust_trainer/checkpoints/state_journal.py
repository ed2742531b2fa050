"""Notes the registered state under which each batch is made, so that a resume makes the same batches again.

A collator, a dataset or a sampler may read a registered object, as with a curriculum, or be one. The loader runs ahead
of training, so the state in a checkpoint is not the one that its next batch was made under.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..formats import Journal, JournalEntry, Part
from ..record.events import Events
from .own_state import copied, is_equal, why_not_loadable

OPENING = -1  # In place of a fetch's number: the moment at which an epoch's iterator is made.
LIMIT_BYTES = 4_000_000  # For one object's state, and for the changes that are kept.
_BYTES_OF_A_VALUE = 64
_BYTES_OF_AN_ENTRY = 1000


def _size(value: object) -> float:
    """Estimate a state's bytes. Comparing a tensor on a device would wait for that, so it counts as endless."""
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() if value.device.type == "cpu" else math.inf
    return _BYTES_OF_A_VALUE


def _size_of_entry(entry: JournalEntry) -> float:
    return _BYTES_OF_AN_ENTRY + _size(entry["states"])


def loadable(journal: Journal) -> Journal | None:
    """Return the journal, unless it holds a value that would make the whole resume file unreadable."""
    return None if why_not_loadable(journal) else journal


class StateJournal:
    """The states of the registered objects at the loader's fetches, and their return during a replay.

    A replay repeats what the fetches themselves do to an object. So beside each epoch's opening and the last few
    fetches, only the changes that came from outside, such as a callback's, are kept.
    """

    def __init__(self, registered: Mapping[str, Any], events: Events, recent_fetches: int) -> None:
        self._registered = registered
        self._events = events
        self._recent_fetches = recent_fetches
        self._changes: tuple[JournalEntry, ...] = ()
        self._recent: tuple[JournalEntry, ...] = ()
        self._bytes = 0.0
        self._too_large: set[str] = set()
        self._after_fetch: Part = {}
        # These last for a replay.
        self._before_replay: Part | None = None
        self._by_place: dict[tuple[int, int], Part] = {}

    def saved(self) -> Journal | None:
        return {"changes": self._changes, "recent": self._recent} if self._changes or self._recent else None

    def load(self, journal: Journal | None) -> None:
        self._keep(journal["changes"] if journal else ())
        self._recent = journal["recent"] if journal else ()

    def _keep(self, changes: tuple[JournalEntry, ...]) -> None:
        self._changes = changes
        self._bytes = sum(map(_size_of_entry, changes))

    def _add(self, entry: JournalEntry) -> None:
        self._changes += (entry,)
        self._bytes += _size_of_entry(entry)

    def _states(self) -> Part:
        """Copy the states that are small enough to be copied at every fetch."""
        states = {}
        for name, stateful in self._registered.items():
            if name in self._too_large:
                continue
            state = stateful.state_dict()
            if _size(state) > LIMIT_BYTES:
                self._too_large.add(name)
            else:
                states[name] = copied(state)
        return states

    def note_opening(self, epoch: int) -> None:
        if self._bytes > LIMIT_BYTES / 2:
            self._keep(self._changes[:1])  # Persistent workers copy the objects once, at the first opening.
        self._recent = ()
        self._after_fetch = self._states()
        if self._after_fetch:
            self._add({"epoch": epoch, "fetch": OPENING, "states": self._after_fetch})

    def note_fetch(self, epoch: int, fetch: int, is_replayed_whole: bool) -> None:
        """Note the states before a fetch. Earlier ones matter only if a resume reads every batch again."""
        if not (states := self._states()):
            return
        entry: JournalEntry = {"epoch": epoch, "fetch": fetch, "states": states}
        self._recent = (*self._recent[-self._recent_fetches :], entry)
        if is_replayed_whole and self._bytes < LIMIT_BYTES:
            changed = {
                name: state for name, state in states.items() if not is_equal(state, self._after_fetch.get(name))
            }
            if changed:
                self._add({**entry, "states": changed})

    def note_fetched(self) -> None:
        self._after_fetch = self._states()

    def begin_replay(self, has_same_batches: bool) -> None:
        if not has_same_batches:  # The fetches are numbered anew.
            self._keep(tuple(entry for entry in self._changes if entry["fetch"] == OPENING))
            self._recent = ()
        self._before_replay = {name: copied(stateful.state_dict()) for name, stateful in self._registered.items()}
        self._by_place = {(entry["epoch"], entry["fetch"]): entry["states"] for entry in self._changes + self._recent}

    def go_back(self, epoch: int, fetch: int) -> None:
        """Give the objects the states that they had before this fetch."""
        states = self._by_place.get((epoch, fetch), {})
        if fetch == OPENING:  # A stream's state_dict may not show a position that it was told to begin at.
            for name in states.keys() & self._registered.keys():
                self._registered[name].load_state_dict(copied(states[name]))
        else:
            self._load_differing(states)

    def go_to_last_fetch(self, epoch: int, fetch: int) -> None:
        """As ``go_back``, for the fetch that makes the next batch. For lack of a note, take the checkpoint's state."""
        self._load_differing({**(self._before_replay or {}), **self._by_place.get((epoch, fetch), {})})

    def end_replay(self) -> None:
        """Return the objects to the states that they had before the replay."""
        if self._before_replay is None:
            return
        followed = {name for states in self._by_place.values() for name in states}
        for name in sorted(self._load_differing(self._before_replay) - followed):
            message = (
                f"The loader changes the registered state {name!r}, which was not noted for each batch: the checkpoint "
                f"is from release 0.1, or the state is on a GPU or over {LIMIT_BYTES // 10**6} MB. So the resume may "
                "not be exact."
            )
            self._events.report("inexact_resume", message)
        self._before_replay = None
        self._by_place = {}

    def _load_differing(self, states: Part) -> set[str]:
        """Load the states that the objects don't have already, as a load may reset more. Returns their names."""
        known = states.keys() & self._registered.keys()
        differing = {name for name in known if not is_equal(self._registered[name].state_dict(), states[name])}
        for name in differing:
            self._registered[name].load_state_dict(copied(states[name]))
        return differing
