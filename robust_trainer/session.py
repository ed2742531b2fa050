"""A trainer's guards and what they share. It builds them and runs ``train()`` between them, and decides nothing."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from . import randomness, watchdog
from .checkpoints import choose
from .checkpoints.weights import WeightIndex
from .compat import versions
from .compat.adapter import TrainerAdapter
from .compat.hooks import Hook, Owner
from .compat.overrides import Overrides
from .dispatch import Dispatcher, hooks_needed_by
from .endings import Ending, write_report
from .engines import Engine, engine_of
from .engines.tensors import is_flattened, uncompiled
from .errors import ConfigError
from .formats import Part
from .guards import GUARDS, NAMES
from .guards.base import Guard
from .guards.preflight import Preflight
from .guards.registered import Stateful
from .guards.trackers import Trackers, call_only
from .options import Options
from .phase import Phase
from .preflight import AddedCheck, Check
from .ranks import Ranks
from .record.events import Events
from .record.log_file import LogFile
from .record.status import StatusFile
from .step.plan import BatchRules
from .step.runner import StepRunner
from .storage import storage_at

_Guard = TypeVar("_Guard", bound=Guard)


class Session:
    """Lasts as long as its trainer, but for the ranks, the status and the runner, which last for one ``train()``."""

    ranks: Ranks
    status: StatusFile
    runner: StepRunner
    start: bool | str = False  # What was asked for, until the guards have chosen what upstream is to resume from.
    trial: object = None
    has_own_stops = False  # Whether the trained turns end in a token at which an adapter's base doesn't stop.
    ignore_keys_for_eval: list[str] | None = None

    def __init__(self, trainer: Trainer, args: TrainingArguments, rules: BatchRules, checks: Sequence[Check]) -> None:
        self.trainer = trainer
        self.rules = rules
        self.checks = checks
        self.adapter = TrainerAdapter(trainer)
        self.overrides = Overrides(self.adapter)
        self.events = Events()
        self.events.speaks = args.should_save
        self.storage = storage_at(Path(args.output_dir))
        self.log_file = LogFile(self.storage.path, self.events)
        self.weights = WeightIndex(torch.nn.Module())
        self.registered: dict[str, Stateful] = {}
        self.added_checks: list[AddedCheck] = []
        self.phase = Phase.IDLE
        self.ticks = 0
        self.guards: list[Guard] = []
        self._engine: Engine | None = None
        self._choose_guards(args, training=False)

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or engine_of(self.adapter)
        return self._engine

    def guard(self, kind: type[_Guard]) -> _Guard | None:
        """None if it is disabled, or works only during ``train()``."""
        for guard in self.guards:
            if type(guard) is kind:
                return guard
        return None

    def tick(self) -> None:
        """Tells the stalls guard that work is advancing."""
        self.ticks += 1

    def index_weights(self) -> None:
        # A search releases the model between trials, and upstream's train() builds the next.
        if self.trainer.model is not None and not is_flattened(self.trainer.model):
            self.weights = WeightIndex(uncompiled(self.trainer.model))

    def state_dict(self) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for guard in self.guards:
            if state := guard.state_dict():
                parts.setdefault(guard.part or guard.name, {}).update(state)
        return parts

    def load_state_dict(self, parts: dict[str, Part]) -> None:
        for guard in self.guards:
            guard.load_state_dict(parts.get(guard.part or guard.name, {}))

    def deliver(self) -> object:
        """Call our own callback methods for what has happened since the last time. Returns the control."""
        trainer = self.trainer
        trackers = self.guard(Trackers)
        while self.events.notices:
            method, key, value = self.events.notices.popleft()
            for callback in [one for one in trainer.callback_handler.callbacks if hasattr(one, method)]:
                # Bound here, because upstream's dispatch has a parameter called event too.
                bound = partial(getattr(trackers.shielded(callback) if trackers else callback, method), **{key: value})
                call = call_only(trainer.callback_handler, [SimpleNamespace(**{method: bound})])
                try:
                    with randomness.preserved():  # When a commit ends varies, and the weights must not vary with it.
                        trainer.control = call(method, trainer.args, trainer.state, trainer.control)
                except Exception as error:
                    if self.phase is not Phase.ENDING:
                        raise
                    message = f"A callback's {method} failed while the run was ending: {error!r}. Mend the callback."
                    self.events.report("callback_error", message, this_rank=True)
        return trainer.control

    def _wanted_by(self, kind: type[Guard]) -> list[str]:
        return [switch for switch in kind.switches() if self.options.enabled(switch)]

    def _choose_guards(self, args: TrainingArguments, training: bool) -> None:
        """The options are read again each time, as a script may change them on a built trainer."""
        self.options = Options.of(args, NAMES)
        self.log_file.writes = args.should_save and self.options.enabled("log_file")
        lasting = {type(guard): guard for guard in self.guards if guard.lasting}
        kinds = [kind for kind in GUARDS if self._wanted_by(kind) and (training or kind.lasting)]
        self.guards = [lasting.get(kind) or kind(self) for kind in kinds]
        for guard in set(lasting.values()) - set(self.guards):
            for row in guard.hooks().items():
                self.adapter.detach_lasting(*row)
        for guard in reversed(self.guards):
            for hook, handler in guard.hooks().items() if guard.lasting and type(guard) not in lasting else ():
                self.adapter.need(hook, self._wanted_by(type(guard)))
                self.adapter.attach_lasting(hook, handler)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        if self.phase is not Phase.IDLE:
            raise ConfigError("This trainer is already training. Wait until train() has returned, or build another.")
        self._choose_guards(self.trainer.args, training=True)
        try:
            self.phase = Phase.PREPARING
            self.start = False
            self._engine = None
            self.ranks = Ranks(self.trainer.args)
            self.runner = StepRunner(self)
            yield
        finally:
            self.phase = Phase.IDLE
            self.trial = None
            self.guards = [guard for guard in self.guards if guard.lasting]
            for name in ("ranks", "status", "runner", "_rows", "_attached", "_is_displaced"):
                vars(self).pop(name, None)

    def guard_report(self) -> dict[str, str]:
        """Each guard's name, with ``active``, ``disabled``, or why it can't work here."""
        reasons = {guard.name: reason for guard in self.guards if (reason := guard.inactive_reason())}
        return {name: reasons.get(name, "active") if self.options.enabled(name) else "disabled" for name in NAMES}

    def check(self) -> dict[str, str]:
        """Preflight without training. Returns the report of the guards."""
        with self._attempt():
            Preflight(self).before_train()
            return self.guard_report()

    def train(self, upstream: Callable[[object], TrainOutput], resume: object, trial: object) -> TrainOutput:
        with self._attempt(), contextlib.ExitStack() as held:
            if self.options.plot_loss:
                from .record import report

                report.require_plotting()
            self.trial = trial
            self.storage = storage_at(self.adapter.run_dir(trial))
            if not self.guards:  # Then the run and its files are stock's.
                self._warn_of_unused_hooks()
                output = upstream(resume)
                if self.ranks.is_owner:
                    write_report(self, verifies=True)
                return output
            self.start = choose.requested(resume, self.trainer.args)
            for guard in self.guards:
                held.enter_context(guard.hold())
            self.status = StatusFile(self.storage.path, self.ranks.is_owner)
            self.status.write(
                world_size=self.ranks.size, versions=versions.stack_versions(), guards=self.guard_report()
            )
            self.events.speaks = self.ranks.is_owner
            self.events.step = 0
            held.enter_context(watchdog.watched(self))
            ending = Ending(self)
            dispatcher = Dispatcher(self)
            held.callback(ending.close_records)
            attached = held.enter_context(contextlib.ExitStack())
            try:
                self._prepare(attached, dispatcher)
                output = upstream(self.start or None)
                dispatcher.check_all_fired()
                self.deliver()
                output = ending.finished(output, dispatcher.stop_was_asked)
            except BaseException as error:
                self._open_records(fresh=False)
                ending.early(error)
                if not ending.signals.agreed:
                    raise
        if stop := ending.signals.agreed:
            raise ending.signals.exit(stop)
        return output

    def _prepare(self, attached: contextlib.ExitStack, dispatcher: Dispatcher) -> None:
        for guard in self.guards:
            self.start = guard.choose_start(self.start)
        for guard in self.guards:
            guard.before_train()
        self._attach(attached, dispatcher)
        self._open_records(fresh=not self.start)
        self._warn_of_unused_hooks()
        self.log_file.run_dir = self.storage.path
        if not self.start:
            self.log_file.start_afresh()
            self.status.write(step=0, last_checkpoint=None, best_checkpoint=None, run=None)
        for guard in self.guards:
            guard.on_start()
        self.phase = Phase.TRAINING

    def _attach(self, stack: contextlib.ExitStack, dispatcher: Dispatcher) -> None:
        adapter = self.adapter
        adapter.needs.clear()
        adapter.fired.clear()
        for guard in self.guards:
            for hook in [*guard.hooks(), *hooks_needed_by(guard)]:
                adapter.need(hook, self._wanted_by(type(guard)))
        for hook in Hook:  # So that what a save would miss is missed before step 1.
            if hook.owner in (Owner.TRAINER, Owner.STATE) and any(map(self.options.enabled, hook.needed_by)):
                adapter.require(hook)
        rows = [row for guard in reversed(self.guards) if not guard.lasting for row in guard.hooks().items()]
        self._rows = [*rows, *(row for row in dispatcher.hooks().items() if row[0] in adapter.needs)]
        self._attached = stack.enter_context(contextlib.ExitStack())
        stack.callback(self.runner.close_window)
        self.keep_attached(afresh=True)

    def keep_attached(self, afresh: bool = False) -> None:
        """A callback may assign a method on the instance, which then goes behind our hooks as if it had been there."""
        if afresh or self._is_displaced():
            self._attached.close()
            for row in self._rows:
                self._attached.enter_context(self.adapter.attach(*row))
            self._is_displaced: Callable[[], bool] = self.adapter.watch(hook for hook, _ in self._rows)

    def _open_records(self, fresh: bool) -> None:
        if not self.events.is_open:
            self.events.open(self.storage.path, self.status.fields["attempt"], fresh, self.status.fields["versions"])

    def _warn_of_unused_hooks(self) -> None:
        for name, given in (("checkpoints", self.registered), ("preflight", self.added_checks)):
            if given and not self.options.enabled(name):
                message = f"What you added to the {name} guard has no effect, as it is in disabled_guards."
                self.events.once("unused_hook", message)
