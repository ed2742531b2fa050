"""The mixin that guards any of upstream's trainers: ``train()``, all versions' signatures, and the public hooks."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from . import attempt
from .checkpoints import reloadable, whole_adapter
from .checkpoints.own_state import why_not_loadable
from .checkpoints.push import push_safely
from .checkpoints.save_model import save_model
from .checkpoints.stored_args import pickled_without_secrets
from .compat import overrides, split_models, versions
from .compat.adapter import Batch
from .compat.attacher import Watched, unhooked
from .compat.bases import Inherited, require_in_front
from .compat.hooks import Hook, Original
from .engines.tensors import unwrapped
from .errors import ConfigError, DivergedError
from .guards import GUARDS
from .guards.checkpoints import Checkpoints
from .guards.fast import FastSteps
from .guards.loss_scaling import LossScaling
from .guards.memory import Memory
from .guards.registered import PLAIN, RegisteredState
from .phase import Phase
from .preflight import OwnCheck
from .record import report_place
from .session import Session, Stateful
from .task import Task

_Base: Any = object  # The class that follows in a trainer's bases is upstream's.
_SESSION = "_RobustTrainerMixin__session"


def session_of(trainer: Trainer) -> Session:
    if _SESSION not in vars(trainer):
        raise ConfigError(f"{type(trainer).__name__} is not built yet. Call super().__init__() first.")
    return vars(trainer)[_SESSION]


def _config_among(*arguments: object) -> TrainingArguments | None:
    return next((argument for argument in arguments if isinstance(argument, TrainingArguments)), None)


def _keep_secrets_from_own_saves(session: Session) -> None:
    """An override that never calls ``super()`` may pickle the config as stock does."""

    def save(override: Original, /, *args: object, **kwargs: object) -> object:
        with pickled_without_secrets(session.adapter):
            return override(*args, **kwargs)

    for hook in (Hook.SAVE_MODEL, Hook.SAVE_CHECKPOINT):
        if overrides.overrides(session.trainer, "_save", hook.attribute):
            session.adapter.attach_lasting(hook, save)


class RobustTrainerMixin(_Base):
    """Adds the guards to the trainer that follows it in a class's bases, and takes that trainer's arguments."""

    # All of its state is in one attribute, which no subclass can name by accident.

    #: Whether your ``compute_loss`` is already scaled for gradient accumulation. ``None`` finds out.
    loss_is_scaled_for_ga: bool | None = Inherited()  # type: ignore[assignment]
    #: Set to ``True`` if your own loss is a mean over label tokens, so that batches may be cut into pieces.
    loss_is_token_mean: bool = False

    callback_handler: Any = Watched(lambda trainer, _: session_of(trainer).adapter.callback_handler_replaced())
    state: Any = Watched(lambda trainer, state: session_of(trainer).adapter.state_replaced(state))

    def __init_subclass__(cls, **kwargs: object) -> None:
        require_in_front(RobustTrainerMixin, Trainer, cls)
        super().__init_subclass__(**kwargs)

    def __init__(self, *args: object, _task: Task | None = None, **kwargs: object) -> None:
        if not isinstance(self, Trainer):
            name = type(self).__name__
            raise ConfigError(
                f"{name} has no trainer among its bases. Write class {name}(RobustTrainerMixin, Trainer)."
            )
        session = Session(self, _task or Task(), GUARDS)
        self.__session = session
        config = _config_among(kwargs.get("args"), *args, *kwargs.values())
        with contextlib.ExitStack() as stack:
            if config is not None:  # A wrong option is refused before the data is prepared.
                session.configure(config)
            stack.enter_context(session.task.constructing(session.adapter))
            if getattr(config, "enable_jit_checkpoint", False) and session.options.enabled("signals"):
                stack.enter_context(session.adapter.assign(Hook.JIT_CHECKPOINT, False, config))  # We take over.
            super().__init__(*args, **kwargs)
        if config is None:  # The base class has made its own.
            session.configure(self.args)
        _keep_secrets_from_own_saves(session)
        split_models.bring_outputs_back(session.adapter)
        if newer := versions.newer_than_tested():
            message = f"{', '.join(newer)} is newer than this release was tested with. Report anything amiss."
            session.events.once("untested_stack", message)
        for name in overrides.never_called(session.adapter):
            message = f"{type(self).__name__}.{name} is never called by this transformers and trl. Move its work."
            session.events.once("unused_override", message)

    def __getstate__(self) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The hooks are bound to this trainer, so a copy or a pickle leaves them out and gets a session of its own."""
        state = unhooked(self)
        session = self.__session
        del state[_SESSION]
        if "callback_handler" in state:  # trl sends a half-built trainer to the workers that prepare its data.
            handler = object.__new__(type(self.callback_handler))
            state["callback_handler"] = handler
            vars(handler).update(unhooked(self.callback_handler))
        return state, (session.task, session.registered, session.own_checks)

    def __setstate__(self, saved: tuple[dict[str, Any], tuple[Any, ...]]) -> None:
        state, (task, registered, own_checks) = saved
        self.__dict__.update(state)
        session = Session(self, task, GUARDS)
        self.__session = session
        if "args" in state:
            session.configure(self.args)
        session.registered = dict(registered)
        session.own_checks = list(own_checks)
        _keep_secrets_from_own_saves(session)

    @property
    def processing_class(self) -> PreTrainedTokenizerBase:
        """The tokenizer or processor, under today's name."""
        return vars(self).get("processing_class")

    @processing_class.setter
    def processing_class(self, value: PreTrainedTokenizerBase) -> None:
        self.__dict__["processing_class"] = value

    #: The same object, under 2024's name.
    tokenizer = processing_class

    def register_state(self, name: str, obj: Stateful) -> None:
        """Save ``obj.state_dict()`` in each checkpoint, as of its step, and load it on a resume or a rollback."""
        session = session_of(self)
        if not isinstance(name, str) or not isinstance(obj, Stateful):
            raise ConfigError("register_state takes a name, and an object with state_dict and load_state_dict.")
        # on_train_begin may build its object anew for each train().
        if session.registered.get(name, obj) is not obj and session.phase is Phase.IDLE:
            raise ConfigError(f"Another object is already registered as {name!r}. Choose another name.")
        if why := why_not_loadable(obj.state_dict()):
            raise ConfigError(f"The state of {name!r} could not be loaded with weights_only=True ({why}). {PLAIN}.")
        session.registered[name] = obj
        if guard := session.guard(RegisteredState):
            guard.on_registered(name)

    def add_preflight_check(self, check: OwnCheck) -> None:
        """Call ``check(trainer)`` before step 1. It refuses the run by raising, and warns by returning a message."""
        if not callable(check):
            raise ConfigError("add_preflight_check takes a function of the trainer. Pass it without calling it.")
        session_of(self).own_checks.append(check)

    def train(
        self,
        resume_from_checkpoint: bool | str | Path | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
        **kwargs: object,
    ) -> TrainOutput:
        """Train. ``resume_from_checkpoint=True`` is always right: it starts afresh when there is nothing to resume.

        SIGTERM, SIGUSR1 and SIGHUP raise ``SystemExit``, and Ctrl-C ``KeyboardInterrupt``, once the step is saved.
        If the script has its own handler for SIGUSR1 or SIGHUP, that is called instead, and the run goes on.
        """
        if len(overrides.parameters(super().train)) == 0:
            raise ConfigError(
                f"{self.__session.adapter.base.__name__} has a training loop of its own, which the guards can't "
                "follow. Use it without RobustTrainerMixin."
            )
        upstream = functools.partial(super().train, trial=trial, ignore_keys_for_eval=ignore_keys_for_eval, **kwargs)
        self.__session.ignore_keys_for_eval = ignore_keys_for_eval
        try:
            return attempt.train(self.__session, upstream, resume_from_checkpoint, trial)
        except DivergedError:
            if trial is None or self.hp_search_backend is None:
                raise
            self.objective = math.nan  # The search takes that for a failed trial, and goes on to the next.
            return TrainOutput(self.state.global_step, math.nan, {})

    def training_step(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: object = None) -> torch.Tensor:
        """The forward and backward pass over one micro-batch."""
        session = self.__session
        count = session.overrides.given("training_step", "num_items_in_batch", num_items_in_batch)
        count = count.to(self.accelerator.device) if torch.is_tensor(count) else count
        scaling = session.guard(LossScaling)
        upstream = session.overrides.upstream("training_step", super().training_step)

        def one_pass(batch: Batch, label_share: float) -> torch.Tensor:
            step = functools.partial(upstream, model, batch, count)
            return scaling.step(step, count, label_share) if scaling else step()

        if session.guard(Memory) is None or not session.task.knows_loss:  # Then there are only stock's passes.
            return one_pass(inputs, label_share=1.0)
        if fast := session.guard(FastSteps):
            return session.passes.run(one_pass, fast.plan(inputs, count))
        return session.passes.run_whole(one_pass, inputs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device | None = None
    ) -> tuple[list[Batch], object]:
        """The micro-batches of one step, and their number of labels."""
        upstream = getattr(super(), "get_batch_samples", None)
        if upstream is None:
            return [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)], None
        if not hasattr(Trainer, "get_batch_samples"):  # Then it is an old DPOTrainer's, which generates text.
            return upstream(epoch_iterator, num_batches)
        upstream = self.__session.overrides.upstream("get_batch_samples", upstream)
        return upstream(epoch_iterator, num_batches, device or self.args.device)

    def log(self, logs: dict[str, object], start_time: float | None = None) -> None:
        """Log any values. They become plain JSON, and a row of ``trainer_log.jsonl``."""
        self.__session.overrides.upstream("log", super().log)(logs, start_time)

    def create_optimizer(self, model: torch.nn.Module | None = None) -> torch.optim.Optimizer:
        return self.__session.overrides.upstream("create_optimizer", super().create_optimizer)(model)

    def _maybe_log_save_evaluate(
        self,
        tr_loss: torch.Tensor,
        grad_norm: object,
        model: torch.nn.Module,
        trial: object,
        epoch: float,
        ignore_keys_for_eval: list[str] | None,
        start_time: float | None = None,
        learning_rate: float | None = None,
    ) -> None:
        upstream = self.__session.overrides.upstream("_maybe_log_save_evaluate", super()._maybe_log_save_evaluate)
        upstream(tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate=learning_rate)

    def _save_checkpoint(self, model: torch.nn.Module, trial: object, metrics: dict[str, float] | None = None) -> None:
        session = self.__session
        upstream = session.overrides.upstream("_save_checkpoint", super()._save_checkpoint)
        write = functools.partial(upstream, model, trial, metrics=metrics)
        if checkpoints := session.guard(Checkpoints):
            checkpoints.saver.writer.stage(write)  # Out of sight until it is whole.
        else:
            write()

    def _save(self, output_dir: str | None = None, state_dict: dict[str, torch.Tensor] | None = None) -> None:
        session = self.__session
        target = Path(self.args.output_dir if output_dir is None else output_dir)
        upstream = super()._save

        def stock(folder: str | None, state: reloadable.State) -> None:
            with pickled_without_secrets(session.adapter):
                upstream(folder, state_dict=state)

        if not session.options.enabled("checkpoints"):
            return stock(output_dir, state_dict)
        save = functools.partial(
            reloadable.save,
            session.engine,
            session.events,
            stock,
            state=state_dict,
            has_own_stops=session.has_own_stops,
        )
        if session.storage.is_staged(target):
            save(str(target))
            if session.engine.is_sharded and state_dict and self.args.should_save:  # Only here are the weights whole.
                beyond = whole_adapter.gathered_beyond(session.weights, state_dict)
                whole_adapter.complete(unwrapped(self.model), beyond, target, session.findings)
            return None
        session.index_weights()
        save_model(session.engine, session.weights, session.events, save, target, state_dict)

    def push_to_hub(self, *args: object, **kwargs: object) -> Any:
        """Stock's push, without the config's secrets and without ``report.html``."""
        return push_safely(self.__session.adapter, functools.partial(super().push_to_hub, *args, **kwargs))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        push = functools.partial(super()._push_from_checkpoint, checkpoint_folder)
        push_safely(self.__session.adapter, push, Path(checkpoint_folder))

    def _finish_current_push(self) -> None:
        super()._finish_current_push()
        report_place.put_back_if_done(Path(self.args.output_dir))  # The upload's own thread may be a moment late.

    def end(self) -> None:
        """Release the trackers and the process group, as transformers 5's ``Trainer.end`` does."""
        getattr(super(), "end", self.accelerator.end_training)()
