"""``Session``: a trainer's guards, and all that they share. It decides nothing."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

import torch
from transformers import Trainer, TrainingArguments

from . import randomness
from .checkpoints.weights import WeightIndex
from .compat.adapter import TrainerAdapter
from .compat.overrides import Overrides
from .compat.reporting import call_only
from .engines import Engine, engine_of
from .engines.tensors import is_flattened, uncompiled
from .errors import ConfigError
from .formats import Part
from .options import Options
from .phase import Phase
from .preflight import OwnCheck
from .ranks import Ranks
from .record.events import Events
from .record.findings import Findings
from .record.log_file import LogFile
from .record.status import StatusFile
from .roster import Roster
from .step.culprits import RowNamer
from .step.passes import PassRunner
from .step.pieces import PiecePlanner
from .step.runner import StepRunner
from .storage import storage_at
from .storage.base import Storage
from .task import Task

if TYPE_CHECKING:
    from .guards.base import Guard

_Guard = TypeVar("_Guard", bound="Guard")


@runtime_checkable
class Stateful(Protocol):
    """What ``register_state`` takes."""

    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def names_of(kinds: Sequence[type["Guard"]]) -> list[str]:
    """The names by which these guards can be disabled. The others are turned on by an option."""
    return sorted({name for kind in kinds for name in kind.switches() if not hasattr(Options, name)})


class Session:
    """The guards of one trainer, and what they share. ``kinds`` are all guards that there are, in their order."""

    # These come from the config.
    options: Options
    findings: Findings
    storage: Storage
    log_file: LogFile

    # These last for one attempt.
    ranks: Ranks
    status: StatusFile
    runner: StepRunner
    passes: PassRunner

    def __init__(self, trainer: Trainer, task: Task, kinds: Sequence[type["Guard"]]) -> None:
        self.trainer = trainer
        self.task = task
        self.adapter = TrainerAdapter(trainer)
        self.overrides = Overrides(self.adapter)
        self.events = Events()
        self.weights = WeightIndex(torch.nn.Module())
        self.registered: dict[str, Stateful] = {}
        self.own_checks: list[OwnCheck] = []
        self.cured: dict[str, str] = {}  # What preflight has put right in this trainer for good, and had found.
        self.cured_evaluation = contextlib.ExitStack()  # The hook with which the audit's cures outlast train().
        self.phase = Phase.IDLE
        self.ticks = 0
        self.start: bool | str = False  # What was asked for, until the guards have chosen what to resume from.
        self.trial: object = None  # Of a hyperparameter search.
        self.ignore_keys_for_eval: list[str] | None = None
        self.has_own_stops = False  # Whether the trained turns end in a token at which an adapter's base doesn't stop.
        self.guards: Roster[Guard] = Roster()
        self.last_guard_report: dict[str, str] = {}  # As of the last train().
        self._kinds = kinds
        self._engine: Engine | None = None

    def configure(self, args: TrainingArguments) -> None:
        """Reads the config and builds the lasting guards. Call it once, as soon as there is a config."""
        self.options = Options.of(args, names_of(self._kinds))
        self.events.speaks = args.should_save
        self.findings = Findings(self.events, self.options.accept_findings)
        self.storage = storage_at(Path(args.output_dir))
        self.log_file = LogFile(self.storage.path, self.events)
        self._build_guards(args, training=False)

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or engine_of(self.adapter)
        return self._engine

    def guard(self, kind: type[_Guard]) -> _Guard | None:
        """The guard of that class. None if it is disabled, or works only during ``train()``."""
        return self.guards.by_kind.get(kind)

    def wanted_by(self, kind: type["Guard"]) -> list[str]:
        """The enabled guard names and options that turn a guard on."""
        return [switch for switch in kind.switches() if self.options.enabled(switch)]

    def guard_report(self) -> dict[str, str]:
        """Each guard's name, with ``active``, ``disabled``, or why it can't work here."""
        reasons = {guard.name: reason for guard in self.guards if (reason := guard.inactive_reason())}
        enabled = self.options.enabled
        states = {name: reasons.get(name, "active") if enabled(name) else "disabled" for name in names_of(self._kinds)}
        # An option is listed only if it can't work.
        return states | {name: reason for name, reason in reasons.items() if name not in states}

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Collective. Inside, all guards are built, and so is all that lasts for one ``train()``."""
        if self.phase is not Phase.IDLE:
            raise ConfigError("This trainer is already training. Wait until train() has returned, or build another.")
        args = self.trainer.args
        self.options = Options.of(args, names_of(self._kinds))  # A script may change them on a built trainer.
        self.findings = Findings(self.events, self.options.accept_findings)
        self._build_guards(args, training=True)
        try:
            self.phase = Phase.PREPARING
            self.start = False
            self._engine = None
            self.ranks = Ranks(args)
            self._build_runners()
            yield
        finally:
            self.phase = Phase.IDLE
            self.trial = None
            self.guards = Roster(guard for guard in self.guards if guard.lasting)
            for name in ("ranks", "status", "runner", "passes"):
                vars(self).pop(name, None)

    def _build_guards(self, args: TrainingArguments, training: bool) -> None:
        """Lasting guards are kept, and attach their hooks for good. The others are built anew, and only to train."""
        self.log_file.writes = args.should_save and self.options.enabled("log_file")
        kept = {type(guard): guard for guard in self.guards if guard.lasting}
        kinds = [kind for kind in self._kinds if self.wanted_by(kind) and (training or kind.lasting)]
        self.guards = Roster(kept.get(kind) or kind(self) for kind in kinds)
        for disabled in set(kept.values()) - set(self.guards):
            for hook, handler in disabled.hooks().items():
                self.adapter.detach(hook, handler)
        new = [guard for guard in self.guards if guard.lasting and type(guard) not in kept]
        for guard in reversed(new):
            for hook, handler in guard.hooks().items():
                self.adapter.need(hook, self.wanted_by(type(guard)))
                self.adapter.attach_lasting(hook, handler)

    def _build_runners(self) -> None:
        namer = RowNamer(self.engine, self.task)
        planner = PiecePlanner(self.engine, self.task, self.options, self.events)
        # auto_find_batch_size needs to see a shortage itself.
        recovers = self.options.enabled("memory") and not self.trainer.args.auto_find_batch_size
        recovers = recovers and self.task.knows_loss
        self.passes = PassRunner(self.engine, self.ranks, planner, namer, recovers, self.tick)
        self.runner = StepRunner(self.engine, self.ranks, self.task, namer, self.guards, loop=self)

    def tick(self) -> None:
        """Tells the stalls guard that work is advancing."""
        self.ticks += 1

    def index_weights(self) -> None:
        # A search releases the model between trials, and upstream's train() builds the next.
        if self.trainer.model is not None and not is_flattened(self.trainer.model):
            self.weights = WeightIndex(uncompiled(self.trainer.model))

    def state_of(self, guards: Iterable["Guard"]) -> dict[str, Part]:
        """The state of these guards, as a resume file holds it. Those that share a part's name are joined."""
        parts: dict[str, Part] = {}
        for guard in guards:
            if state := guard.state_dict():
                parts.setdefault(guard.part or guard.name, {}).update(state)
        return parts

    def load_state_dict(self, parts: Mapping[str, Part]) -> None:
        for guard in self.guards:
            guard.load_state_dict(parts.get(guard.part or guard.name, {}))

    def deliver(self) -> object:
        """Call our own callback methods for what has happened since the last time. Returns the control."""
        while self.events.notices:
            method, keyword, value = self.events.notices.popleft()
            for callback in list(self.trainer.callback_handler.callbacks):
                if hasattr(callback, method):
                    self._notify(callback, method, {keyword: value})
        return self.trainer.control

    def _notify(self, callback: object, method: str, keywords: dict[str, object]) -> None:
        trainer = self.trainer
        for guard in self.guards:
            callback = guard.shielded(callback)
        # Bound here, because upstream's dispatch has a parameter called event too.
        listener = SimpleNamespace(**{method: partial(getattr(callback, method), **keywords)})
        call = call_only(trainer.callback_handler, [listener])
        try:
            with randomness.preserved():  # When a commit ends varies, and the weights must not vary with it.
                trainer.control = call(method, trainer.args, trainer.state, trainer.control)
        except Exception as error:
            if self.phase is not Phase.ENDING:
                raise
            message = f"A callback's {method} failed while the run was ending: {error!r}. Mend the callback."
            self.events.report("callback_error", message, this_rank=True)
