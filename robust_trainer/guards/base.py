"""The base of every guard: the points at which the session calls it. Each does nothing by default."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch

from ..compat.hooks import Handler, Hook
from ..compat.overrides import Call
from ..formats import Part, ResumePoint
from ..record.findings import Findings
from ..session import Session
from ..step.runner import Skip, StepStats


@dataclass
class Boundary:
    """One call of ``_maybe_log_save_evaluate``, after a step or an epoch. A guard may replace ``call``."""

    call: Call
    ends_epoch: bool
    logs: bool
    is_busy: bool  # Whether anything happens in it that a resume point has to take in.


class Guard:
    """One defence of a run, which overrides the points that it needs.

    It is built anew for each ``train()``, unless it is ``lasting``. One that is disabled is never built.
    """

    name: ClassVar[str]  # The value of disabled_guards that turns it off, or the option that turns it on.
    serves: ClassVar[tuple[str, ...]] = ()  # For one that several of those need: any of them keeps it on.
    part: ClassVar[str | None] = None  # Its key in the resume file, if that isn't its name. Guards may share one.
    lasting: ClassVar[bool] = False  # Whether it guards evaluate() and log() too.
    # Whether its state may change elsewhere than in before_update or at an epoch's end. If so, it is taken at every
    # step. If not, it is still the last step's when a failure calls for it.
    is_restless: ClassVar[bool] = False

    def __init__(self, session: Session) -> None:
        self.session = session
        self.trainer = session.trainer
        self.adapter = session.adapter
        self.events = session.events

    @property
    def findings(self) -> Findings:
        return self.session.findings

    @classmethod
    def switches(cls) -> tuple[str, ...]:
        return cls.serves or (cls.name,)

    @classmethod
    def defines(cls, point: str) -> bool:
        return getattr(cls, point) is not getattr(Guard, point)

    def inactive_reason(self) -> str | None:
        """Why it can't work in this set-up, for ``status.json`` and ``robust-trainer check``."""
        return None

    def hooks(self) -> dict[Hook, Handler]:
        """Rows of the hook table to attach, for what the points below don't reach."""
        return {}

    def leave(self, *points: Callable[..., object]) -> None:
        """Spares later steps the calls of these points, at which it has no more to do. A few may still come."""
        self.session.guards.leaving += [(self, point.__name__) for point in points]

    def shielded(self, callback: object) -> object:
        """What is called in a callback's place, for the methods that we add to callbacks."""
        return callback

    # The start of train().

    def hold(self) -> contextlib.AbstractContextManager[object]:
        """Entered before anything is written, and left last."""
        return contextlib.nullcontext()

    def choose_start(self, request: bool | str) -> bool | str:
        return request

    def before_train(self) -> None:
        """The place to refuse the run, which leaves the folder to the run that had it."""

    def on_start(self) -> None:
        """Nothing has refused, and upstream's ``train`` is next."""

    def on_train_begin(self) -> None:
        """Before the callbacks. ``auto_find_batch_size`` begins more than once."""

    def on_epoch_begin(self) -> None:
        """After the callbacks."""

    def on_replayed_batch(self) -> None: ...

    # A step.

    def on_micro_batch(self) -> None: ...

    def flags(self) -> Mapping[str, bool | torch.Tensor]:
        """These ride on the step's all-reduce, so every rank must give the same keys."""
        return {}

    def before_redo(self, seconds_lost: float) -> None: ...

    def check_step(self, stats: StepStats) -> Skip | None:
        """The first veto stands, and later guards are not asked. It leaves the guard's saved state as it is."""
        return None

    def before_update(self, stats: StepStats, skip: Skip | None) -> None: ...

    def on_step_end(self) -> None:
        """After the callbacks, even if one has raised. So it is no place for a collective."""

    # After a step or an epoch.

    def before_log_save_evaluate(self, boundary: Boundary) -> None: ...

    def on_log(self, logs: dict[str, float], is_final: bool) -> None:
        """For the loop's own rows: a step's, and the last."""

    def on_prediction_step(self) -> None: ...

    def after_log_save_evaluate(self, boundary: Boundary) -> None:
        """The last chance to save."""

    def on_boundary_end(self, boundary: Boundary) -> None: ...

    def before_commit(self, point: ResumePoint) -> None: ...

    def on_resume(self, parts: Mapping[str, Part]) -> None:
        """After the callbacks of the epoch that a resume re-enters, which the unbroken run did not call again."""

    def on_rollback(self, parts: Mapping[str, Part]) -> None:
        """The weights are those of an earlier checkpoint, which was saved with these parts."""

    # The end, and what runs beside the loop.

    def on_train_end(self) -> None:
        """Before the callbacks."""

    def before_exit(self, interrupted: bool) -> None:
        """After the last save, if training had begun and all ranks have got here."""

    def after_failure(self, interrupted: bool) -> None: ...

    def on_poll(self) -> None:
        """On the watchdog's thread, about twice a second."""

    def state_dict(self) -> Part:
        """It is never changed afterwards, and must load with ``weights_only=True``."""
        return {}

    def load_state_dict(self, saved: Part) -> None:
        """``saved`` is empty if the checkpoint is stock's, or this guard was off."""
