"""The calls of the guards at each point of upstream's loop, and the check that no point has gone missing."""

import contextlib
from collections.abc import Callable

from .compat.hooks import Due, Handler, Hook, Original, Owner
from .compat.overrides import Call
from .guards.base import Boundary, Guard
from .phase import Phase
from .session import Session
from .step.runner import UPDATE_HOOKS

_UPDATE = (Guard.flags, Guard.check_step, Guard.before_update)
_BOUNDARY = (Guard.before_log_save_evaluate, Guard.after_log_save_evaluate, Guard.on_boundary_end)
# A hook is attached only for the guards that define one of its points. The other hooks serve every guard's events.
_POINTS_OF = {
    Hook.EPOCH_BEGIN: (Guard.on_epoch_begin,),
    **dict.fromkeys((Hook.STEP_BEGIN, Hook.TRAINING_STEP), (Guard.on_micro_batch, *_UPDATE)),
    Hook.BOUNDARY: _BOUNDARY,
    Hook.EPOCH_END: _BOUNDARY,
    Hook.ON_PREDICTION_STEP: (Guard.on_prediction_step,),
    **dict.fromkeys(UPDATE_HOOKS, _UPDATE),
}


def _hooks_needed_by(guard: Guard) -> list[Hook]:
    """Those through which the points that it defines are called."""
    own = {point for points in _POINTS_OF.values() for point in points if guard.defines(point.__name__)}
    shared = [Hook.TRAIN_BEGIN, Hook.STEP_END, Hook.LOG, Hook.TRAIN_END]
    return shared + [hook for hook, points in _POINTS_OF.items() if own.intersection(points)]


class Dispatcher:
    """Attaches the hooks of one ``train()``, and calls the guards from them. The handlers stand in a run's order."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._guards = session.guards
        self._trainer = session.trainer
        self._adapter = session.adapter
        self._first_step = -1
        self._checked_step = -1
        self.stop_was_asked = False
        self._epoch_has_batches = False
        self._batches_since_check = False
        self._rows: list[tuple[Hook, Handler]] = []
        self._attached = contextlib.ExitStack()
        self._is_displaced: Callable[[], bool] = lambda: False
        self._on_micro_batch = self._guards.at(Guard.on_micro_batch)
        self._on_step_end = self._guards.at(Guard.on_step_end)
        self._before_log_save_evaluate = self._guards.at(Guard.before_log_save_evaluate)
        self._on_log = self._guards.at(Guard.on_log)
        self._on_prediction_step = self._guards.at(Guard.on_prediction_step)
        self._after_log_save_evaluate = self._guards.at(Guard.after_log_save_evaluate)
        self._on_boundary_end = self._guards.at(Guard.on_boundary_end)

    def attach(self) -> None:
        """Attach every hook that a guard needs, and make sure that upstream has those that are attached later."""
        session = self._session
        adapter = self._adapter
        adapter.needs.clear()
        adapter.fired.clear()
        for guard in self._guards:
            for hook in [*guard.hooks(), *_hooks_needed_by(guard)]:
                adapter.need(hook, session.wanted_by(type(guard)))
        for hook in Hook:  # So that what a save would miss is missed before step 1.
            if hook.owner in (Owner.TRAINER, Owner.STATE) and any(map(session.options.enabled, hook.needed_by)):
                adapter.require(hook)
        passing = [guard for guard in self._guards if not guard.lasting]
        self._rows = [row for guard in reversed(passing) for row in guard.hooks().items()]
        self._rows += [(hook, handler) for hook, handler in self._points().items() if hook in adapter.needs]
        self._attach_rows()

    def detach(self) -> None:
        self._session.runner.close_window()
        self._session.runner.detach()
        self._attached.close()

    def _attach_rows(self) -> None:
        for hook, handler in self._rows:
            self._attached.enter_context(self._adapter.attach(hook, handler))
        self._is_displaced = self._adapter.watch(hook for hook, _ in self._rows)

    def _keep_attached(self) -> None:
        """A callback may assign a method on the instance, which then goes behind our hooks as if it had been there."""
        if self._is_displaced():
            self._attached.close()
            self._attach_rows()

    def _points(self) -> dict[Hook, Handler]:
        return {
            Hook.TRAIN_BEGIN: self._train_begin,
            Hook.EPOCH_BEGIN: self._epoch_begin,
            Hook.STEP_BEGIN: self._call,
            Hook.TRAINING_STEP: self._micro_batch,
            Hook.STEP_END: self._step_end,
            Hook.BOUNDARY: self._boundary,
            Hook.LOG: self._log,
            Hook.ON_PREDICTION_STEP: self._prediction_step,
            Hook.EPOCH_END: self._epoch_end,
            Hook.TRAIN_END: self._train_end,
        }

    def check_all_fired(self) -> None:
        """A run that had nothing left to train may never have entered an epoch."""
        self._check_hooks(Due.TRAIN_BEGIN if self._trainer.state.global_step == self._first_step else Due.TRAIN_END)

    def _check_hooks(self, moment: Due) -> None:
        """The hooks of a step are due once ``global_step`` has moved on."""
        step = int(self._trainer.state.global_step)
        if self._checked_step not in (-1, step):
            self._adapter.check_fired(max(moment, Due.EACH_STEP))
            self._adapter.step_checked()
            self._batches_since_check = False
        else:
            self._adapter.check_fired(moment, steps=False)
        self._checked_step = step

    def _call(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        self._trainer.control = callbacks(*args, **kwargs)
        self._keep_attached()
        return self._trainer.control

    def _train_begin(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        session = self._session
        state = self._trainer.state
        self._checked_step = -1
        self._check_hooks(Due.TRAIN_BEGIN)
        session.runner.close_window()
        self._guards.call_back()
        session.phase = Phase.TRAINING
        self._first_step = int(state.global_step)
        session.events.step = self._first_step
        for point in self._guards.at(Guard.on_train_begin):
            point()
        session.status.write(step=state.global_step, max_steps=state.max_steps)
        self._call(callbacks, *args, **kwargs)
        self._checked_step = int(self._trainer.state.global_step)  # A callback may number the steps anew.
        return session.deliver()

    def _epoch_begin(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        self._session.phase = Phase.TRAINING
        self._call(callbacks, *args, **kwargs)
        for point in self._guards.at(Guard.on_epoch_begin):
            point()
        return self._trainer.control

    def _micro_batch(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        session = self._session
        if session.phase is Phase.EPOCH_END:
            session.phase = Phase.TRAINING
        if session.phase is Phase.TRAINING and not session.runner.window:
            if not self._batches_since_check:
                self._checked_step = -1  # Whatever global_step says, no step has been taken.
            self._check_hooks(Due.FIRST_BATCH)
            self._adapter.fired.add(Hook.TRAINING_STEP)  # This call is the next step's.
        self._epoch_has_batches = True
        self._batches_since_check = True
        for point in self._on_micro_batch:
            point()
        if Hook.CLIP not in self._adapter.needs:
            return training_step(*args, **kwargs)
        return session.runner.micro_batch(training_step, Call("training_step", args, kwargs))

    def _step_end(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        session = self._session
        session.runner.close_window()
        session.phase = Phase.UPDATE
        session.events.step = self._trainer.state.global_step
        session.status.fields["step"] = session.events.step
        try:
            self._call(callbacks, *args, **kwargs)
            session.deliver()
        finally:
            for point in self._on_step_end:
                point()
            session.phase = Phase.TRAINING
        if self._guards.leaving:
            self._guards.let_leave()
        return self._trainer.control

    def _boundary(self, log_save_evaluate: Original, /, *args: object, **kwargs: object) -> object:
        session = self._session
        control = self._trainer.control
        self._check_hooks(Due.TRAIN_BEGIN)
        is_busy = control.should_log or control.should_evaluate or control.should_save
        outer = session.phase
        session.phase = Phase.BOUNDARY
        call = Call("_maybe_log_save_evaluate", args, kwargs)
        boundary = Boundary(call, outer is Phase.EPOCH_END, control.should_log, is_busy)
        for point in self._before_log_save_evaluate:
            point(boundary)
        result = boundary.call.to(log_save_evaluate)
        for point in self._after_log_save_evaluate:
            point(boundary)
        boundary.is_busy |= bool(session.events.notices)
        session.deliver()
        for point in self._on_boundary_end:
            point(boundary)
        # After an epoch without a batch, it is upstream that asks for the stop.
        if self._trainer.control.should_training_stop and (self._epoch_has_batches or not boundary.ends_epoch):
            self.stop_was_asked = True
        self._epoch_has_batches &= not boundary.ends_epoch
        session.tick()
        self._keep_attached()
        session.phase = outer
        return result

    def _log(self, log: Original, logs: dict[str, float], *args: object, **kwargs: object) -> object:
        is_final = "train_loss" in logs and "train_runtime" in logs
        if is_final or ("loss" in logs and self._session.phase is Phase.BOUNDARY):
            for point in self._on_log:
                point(logs, is_final)
            logs.update({f"interventions/{kind}": n for kind, n in self._session.events.interventions().items()})
        return log(logs, *args, **kwargs)

    def _prediction_step(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        for point in self._on_prediction_step:
            point()
        return callbacks(*args, **kwargs)

    def _epoch_end(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        self._session.phase = Phase.EPOCH_END
        return callbacks(*args, **kwargs)

    def _train_end(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        for point in self._guards.at(Guard.on_train_end):
            point()
        self._session.deliver()
        return callbacks(*args, **kwargs)
