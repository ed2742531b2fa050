"""Lets overrides written for any stack run on the installed one, by matching parameters by name."""

import functools
import inspect
import itertools
import time
from typing import Any, NamedTuple

from transformers import TrainerCallback

from .attacher import Attacher, Wrapper
from .hooks import Hook, Original

# The union of upstream's signatures, in positional order.
PARAMETERS = {
    "compute_loss": ("model", "inputs", "return_outputs", "num_items_in_batch"),
    "training_step": ("model", "inputs", "num_items_in_batch"),
    "get_batch_samples": ("epoch_iterator", "num_batches", "device"),
    "create_optimizer": ("model",),
    "log": ("logs", "start_time"),
    "_save_checkpoint": ("model", "trial", "metrics"),
    "_maybe_log_save_evaluate": (
        "tr_loss", "grad_norm", "model", "trial", "epoch", "ignore_keys_for_eval", "start_time", "learning_rate",
    ),
}  # fmt: skip

_NOT_THE_USERS = ("robust_trainer", "trl", "transformers")

# Methods that some supported stack calls and another doesn't.
_COME_AND_GO = (
    "get_batch_samples", "prediction_loop", "set_initial_training_values", "_activate_neftune", "_deactivate_neftune",
    "_create_model_from_path", "_determine_best_metric", "_evaluate", "_get_dataloader", "_get_num_items_in_batch",
    "_nested_gather", "_prepare_non_packed_dataloader", "_prepare_packed_dataloader", "_prepare_peft_model",
    "_rotate_checkpoints", "_run_epoch", "_sorted_checkpoints", "_clip_grad_norm",
)  # fmt: skip


class Call(NamedTuple):
    """One call to an overridable method, readable by parameter name however it was spelled."""

    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]

    @property
    def values(self) -> dict[str, Any]:
        return dict(zip(PARAMETERS[self.method], self.args, strict=False)) | self.kwargs

    def get(self, name: str) -> Any:
        index = PARAMETERS[self.method].index(name)
        return self.args[index] if index < len(self.args) else self.kwargs.get(name)

    def changed(self, name: str, value: object) -> "Call":
        index = PARAMETERS[self.method].index(name)
        if index < len(self.args):
            return Call(self.method, (*self.args[:index], value, *self.args[index + 1 :]), self.kwargs)
        return Call(self.method, self.args, {**self.kwargs, name: value})

    def to(self, function: Original) -> Any:
        return function(*self.args, **self.kwargs)


def overrides(instance: object, *names: str) -> list[Original]:
    """The user's own versions of these methods: in any class of theirs, or assigned on the instance."""
    classes = [cls for cls in type(instance).__mro__ if cls.__module__.partition(".")[0] not in _NOT_THE_USERS]
    found = [vars(cls)[name] for cls in classes for name in names if name in vars(cls)]
    return found + [method for name in names if (method := assigned_on(instance, name)) is not None]


def assigned_on(instance: object, name: str) -> Original | None:
    method = getattr(instance, "__dict__", {}).get(name)
    while isinstance(method, Wrapper):
        method = method.original if method.was_assigned else None
    return method if callable(method) else None


def handles(callback: TrainerCallback, event: str) -> bool:
    method = getattr(callback, event, None)
    return getattr(method, "__func__", method) is not getattr(TrainerCallback, event, None)


def any_handles(callbacks: list[TrainerCallback], event: str) -> bool:
    return any(map(handles, callbacks, itertools.repeat(event)))


def never_called(adapter: Attacher) -> list[str]:
    return [name for name in _COME_AND_GO if overrides(adapter.trainer, name) and not hasattr(adapter.base, name)]


@functools.cache
def _parameters_of(function: Original) -> tuple[inspect.Parameter, ...]:
    return tuple(inspect.signature(function).parameters.values())


def parameters(method: Original) -> tuple[inspect.Parameter, ...]:
    if inspect.ismethod(method):
        return _parameters_of(method.__func__)[1:]
    return tuple(inspect.signature(method).parameters.values())


@functools.cache
def installed_parameters(base: type, method: str) -> tuple[str, ...]:
    """What upstream takes, seen through the classes that only forward ``*args, **kwargs``."""
    for cls in base.__mro__:
        found = _parameters_of(vars(cls)[method])[1:] if method in vars(cls) else None
        if found is not None and all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in found):
            return tuple(parameter.name for parameter in found)
    return ()


@functools.cache
def _installed_order(base: type, method: str, given: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Those of the given names that upstream passes by position, and those that it passes by keyword."""
    by_keyword = PARAMETERS[method][2:] if method == "compute_loss" else ("learning_rate", "metrics")
    taken = [name for name in installed_parameters(base, method) if name in given]
    return [name for name in taken if name not in by_keyword], [name for name in taken if name in by_keyword]


def installed_call(base: type, method: str, values: dict[str, object]) -> Call:
    """The call that upstream would make with these values."""
    by_position, by_keyword = _installed_order(base, method, tuple(values))
    return Call(method, tuple(map(values.get, by_position)), {name: values[name] for name in by_keyword})


class Overrides:
    """Fits upstream's calls to a subclass's signatures, and hands back to ``super()`` what those had no room for."""

    def __init__(self, adapter: Attacher) -> None:
        self._trainer = adapter.trainer
        self._base = adapter.base
        self._in_progress: dict[str, dict[str, object]] = {}
        # What this stack doesn't pass, for overrides written for one that does.
        self._stand_ins: dict[str, object] = {"start_time": time.time()}
        self._overridden = {method for method in PARAMETERS if overrides(self._trainer, method)}
        for hook in Hook:
            if hook.attribute in self._overridden:
                adapter.attach_lasting(hook, functools.partial(self._enter, hook.attribute))
        if "_save_checkpoint" in self._overridden:
            adapter.attach_lasting(Hook.ON_EVALUATE, self._note_metrics)
            adapter.attach_lasting(Hook.BOUNDARY, self._forget_metrics)

    def _note_metrics(self, on_evaluate: Original, /, *args: object, **kwargs: object) -> object:
        self._stand_ins["metrics"] = kwargs["metrics"] if "metrics" in kwargs else args[3]
        return on_evaluate(*args, **kwargs)

    def _forget_metrics(self, log_save_evaluate: Original, /, *args: object, **kwargs: object) -> object:
        """A save is given the metrics of its own step's evaluation, or none."""
        self._stand_ins.pop("metrics", None)
        try:
            return log_save_evaluate(*args, **kwargs)
        finally:
            self._stand_ins.pop("metrics", None)

    def _enter(self, method: str, override: Original, /, *args: object, **kwargs: object) -> object:
        call = Call(method, args, kwargs)
        outer = self._in_progress.get(method, {})
        self._in_progress[method] = call.values
        try:
            return self._fitted(call, parameters(override)).to(override)
        finally:
            self._in_progress[method] = outer

    def _fitted(self, call: Call, takes: tuple[inspect.Parameter, ...]) -> Call:
        union = PARAMETERS[call.method]
        left = call.values
        if len(call.args) > len(union):
            return call  # The user's own call, to parameters of their own.
        names = {parameter.name for parameter in takes}
        args: list[object] = []
        kwargs: dict[str, object] = {}
        for index, parameter in enumerate(takes):
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += [left.pop(name) for name in union[: len(call.args)] if name in left and name not in names]
            elif parameter.kind is parameter.VAR_KEYWORD:
                kwargs.update(left)
            else:
                renamed = (
                    parameter.kind is not parameter.KEYWORD_ONLY
                    and index < len(call.args)
                    and union[index] not in names
                )
                source = union[index] if renamed and parameter.name not in union else parameter.name
                if source in left:
                    value = left.pop(source)
                elif parameter.name in union:
                    value = self._stand_in(call.method, parameter)
                elif parameter.default is not parameter.empty:
                    value = parameter.default
                else:
                    return call  # Python's own TypeError says it best.
                if parameter.kind is parameter.KEYWORD_ONLY:
                    kwargs[parameter.name] = value
                else:
                    args.append(value)
        return Call(call.method, tuple(args), kwargs | {name: left[name] for name in left if name not in union})

    def _stand_in(self, method: str, wanted: inspect.Parameter) -> object:
        if wanted.name == "device":
            return self._trainer.args.device
        if wanted.name in self._stand_ins and method != "log":
            return self._stand_ins[wanted.name]
        return None if wanted.default is wanted.empty else wanted.default

    def given(self, method: str, name: str, value: object) -> Any:
        """``value``, or if an override passed none, the one that it was called with."""
        return self._in_progress.get(method, {}).get(name) if value is None else value

    def upstream(self, method: str, function: Original) -> Original:
        """``super()``'s method, as one that takes all of ``PARAMETERS``."""
        if method in self._overridden or installed_parameters(self._base, method) != PARAMETERS[method]:
            return functools.partial(self._leave, method, function)
        return function

    def _leave(self, method: str, function: Original, /, *args: object, **kwargs: object) -> object:
        """Calls ``super()``'s method with what it takes, restoring any value that an override didn't pass on."""
        values = Call(method, args, kwargs).values
        if method != "compute_loss":  # Whether a loss gets the token count back is for loss_scaling to decide.
            values = {name: self.given(method, name, value) for name, value in values.items()}
        call = installed_call(self._base, method, values)
        if method in self._overridden:
            call = self._fitted(call, parameters(function))  # A mixin may stand between us and upstream.
        return call.to(function)
