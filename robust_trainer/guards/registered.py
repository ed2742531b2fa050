"""The guard that takes a team's own state, given to ``register_state``, wherever the weights go."""

from collections.abc import Mapping
from typing import Any

from ..checkpoints.own_state import copied, is_equal, why_not_loadable
from ..compat.hooks import Handler, Hook, Original
from ..formats import UNSAVED_PART, Part, ResumePoint
from ..session import Session
from .base import Guard

PLAIN = "Use tensors, Python numbers and strings, and lists and dicts of them"


def _set_back(start: Any, now: Any, before_gap: Any, after_gap: Any) -> Any:
    """The state as it was at the step's ``start``, but for the entries that change in a gap between micro-batches.

    A collator or ``on_substep_end`` changes those, and a redo calls neither again.
    """
    if is_equal(before_gap, after_gap):
        return start
    states = (start, now, before_gap, after_gap)
    if not all(isinstance(state, dict) and state.keys() == now.keys() for state in states):
        return now
    return type(now)((key, _set_back(*(state[key] for state in states))) for key in now)


class RegisteredState(Guard):
    """Saves and restores the registered objects. It copies them at each step, for a crash in the next one to save."""

    name = "checkpoints"
    part = "registered"
    _resumed: Part | None = None  # The checkpoint's states, until the first step after it.
    is_restless = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._at_step_start: Part = {}
        # The states that differ across the attempt's first gap between two micro-batches.
        self._before_gap: Part = {}
        self._after_gap: Part | None = None

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.TRAINING_STEP: self._note_state_after} if self.session.passes.recovers else {}

    def _note_state_after(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        loss = training_step(*args, **kwargs)
        if self._after_gap is None and self.trainer.args.gradient_accumulation_steps > 1:
            self._before_gap = self.state_dict()
        return loss

    def on_micro_batch(self) -> None:
        if not self.session.passes.recovers:
            return
        if not self.session.runner.window:
            self._at_step_start = self.state_dict()
        elif self._after_gap is None:
            now = self.state_dict()
            changed = [name for name, state in self._before_gap.items() if not is_equal(state, now[name])]
            self._before_gap = {name: self._before_gap[name] for name in changed}
            self._after_gap = {name: now[name] for name in changed}

    def before_redo(self, seconds_lost: float) -> None:
        """Undo what the step's passes have counted, as they are run again."""
        states = dict(self._at_step_start)
        for name, after_gap in (self._after_gap or {}).items():
            if name in states:
                now = self.session.registered[name].state_dict()
                states[name] = _set_back(states[name], now, self._before_gap[name], after_gap)
        self.load_state_dict(states)

    def state_dict(self) -> Part:
        return {name: copied(stateful.state_dict()) for name, stateful in self.session.registered.items()}

    def load_state_dict(self, saved: Part) -> None:
        for name in saved.keys() & self.session.registered.keys():
            self.session.registered[name].load_state_dict(copied(saved[name]))

    def on_rollback(self, parts: Mapping[str, Part]) -> None:
        self.load_state_dict(parts.get(self.part, {}))

    def on_resume(self, parts: Mapping[str, Part]) -> None:
        self._resumed = parts.get(self.part, {})
        self.load_state_dict(self._resumed)

    def on_registered(self, name: str) -> None:
        if self._resumed and name in self._resumed:
            self.load_state_dict({name: self._resumed[name]})

    def on_step_end(self) -> None:
        self._at_step_start = {}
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
        """Leave out a state that can't be loaded, which would cost the whole checkpoint. The run then stops."""
        for parts in [moment["parts"] for moment in (point, point["closed"]) if moment]:
            states = parts.get(self.part, {})
            for name in list(states):
                if why := why_not_loadable(states[name]):
                    del states[name]
                    parts.setdefault(UNSAVED_PART, {})[name] = why
                    message = (
                        f"The registered state {name!r} can't be saved ({why}). The weights are saved without it, and "
                        f"a resume from there would start it afresh. {PLAIN}."
                    )
                    self.findings.add("unsaved_state", message)
