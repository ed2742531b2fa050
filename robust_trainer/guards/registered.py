"""The guard that takes a team's own state, given to ``register_state``, wherever the weights go."""

import copy
import io
import logging
from collections import OrderedDict
from typing import Any

import torch

from ..formats import Part, ResumePoint
from .base import Guard

PLAIN = "Use tensors, Python numbers and strings, and lists and dicts of them"


def why_not_loadable(state: object) -> str | None:
    try:
        torch.save(state, buffer := io.BytesIO())
        buffer.seek(0)
        torch.load(buffer, "cpu", weights_only=True)
    except Exception as error:  # Pickling fails in as many ways as there are objects.
        return str(error).rpartition("WeightsUnpickler error:")[2].strip().split(" was not")[0][:200]
    return None


def _copied(value: Any) -> Any:
    """``deepcopy`` refuses a tensor that is part of a graph."""
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _copied(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


class RegisteredState(Guard):
    """Saves and restores the registered objects. It copies them at each step, for a crash in the next one to save."""

    name = "checkpoints"
    part = "registered"
    _resumed: Part | None = None  # The checkpoint's states, until the first step after it.

    def state_dict(self) -> Part:
        return {name: _copied(stateful.state_dict()) for name, stateful in self.session.registered.items()}

    def load_state_dict(self, saved: Part) -> None:
        for name in saved.keys() & self.session.registered.keys():
            self.session.registered[name].load_state_dict(_copied(saved[name]))

    def on_rollback(self, parts: dict[str, Part]) -> None:
        self.load_state_dict(parts.get(self.part, {}))

    def on_resume(self, parts: dict[str, Part]) -> None:
        self._resumed = parts.get(self.part, {})
        self.load_state_dict(self._resumed)

    def on_registered(self, name: str) -> None:
        if self._resumed and name in self._resumed:
            self.load_state_dict({name: self._resumed[name]})

    def on_step_end(self) -> None:
        saved = self._resumed
        self._resumed = None
        if saved is None:
            return
        for name in sorted(saved.keys() ^ self.session.registered.keys()):
            if name in self.session.registered:
                what = "is not in the checkpoint, so it starts afresh. Check its name, if it was registered before"
            else:
                what = "is in the checkpoint, but is no longer registered, so it is dropped. Call register_state"
            self.events.report("inexact_resume", f"The registered state {name!r} {what}.")

    def before_commit(self, point: ResumePoint) -> None:
        """A resume file that can't be loaded would cost the whole checkpoint."""
        for states in [moment["parts"].get(self.part, {}) for moment in (point, point["closed"]) if moment]:
            for name in list(states):
                if why := why_not_loadable(states[name]):
                    del states[name]
                    message = f"The registered state {name!r} is left out of checkpoints ({why}). {PLAIN}."
                    self.events.once("unsaved_state", message, logging.ERROR, key=name, this_rank=True)
