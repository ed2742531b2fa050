"""The guard that spares a fast step upstream's check of each micro-batch's loss, which waits for the device twice."""

import contextlib

from ..compat.hooks import Handler, Hook, Original
from ..session import Session
from .base import Guard
from .steps import Steps


class LossFilter(Guard):
    """Turns ``logging_nan_inf_filter`` off just where upstream reads it. ``Losses`` leaves bad steps out anyway."""

    name = "fast_steps"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._turned_off = contextlib.ExitStack()

    def hold(self) -> contextlib.AbstractContextManager[object]:
        return self._turned_off

    def hooks(self) -> dict[Hook, Handler]:
        steps = self.session.guard(Steps)
        return {Hook.TRAINING_STEP: self._unfiltered} if steps and not steps.inactive_reason() else {}

    def _unfiltered(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        self._turned_off.close()
        loss = training_step(*args, **kwargs)
        self._turned_off.enter_context(self.adapter.assign(Hook.NAN_FILTER, False))
        return loss

    def on_step_end(self) -> None:
        self._turned_off.close()
