"""Applies a learning rate, a weight decay or betas that were changed for a resume, where stock restores the old."""

import weakref
from typing import Any, NamedTuple

import torch

from ..compat.overrides import overrides
from ..engines import Engine
from ..engines.tensors import innermost
from ..formats import Settings

SETTINGS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2")
GROUP_KEYS = ("lr", "initial_lr", "weight_decay", "betas")  # Where an optimizer's groups hold them.
_BUILDERS = ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler", "get_optimizer_cls_and_kwargs")
# A trainer keeps its optimizer for the next train(), where it would look like one that the user has passed.
_built_in_train: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


class NewValue(NamedTuple):
    """A setting's value in the checkpoint, and the one that is asked for now."""

    was: float
    now: float


def note_built(optimizer: torch.optim.Optimizer) -> None:
    """Remember that the trainer has built this optimizer itself."""
    _built_in_train.add(innermost(optimizer))


def given_optimizer(trainer: Any) -> torch.optim.Optimizer | None:
    """Before training: the optimizer that the user has built, if any."""
    optimizer = innermost(trainer.optimizer)
    return None if optimizer is None or optimizer in _built_in_train else optimizer


def follows_arguments(engine: Engine) -> bool:
    """Before training: whether the optimizer and the schedule are stock's, so that we know what each setting does."""
    trainer = engine.trainer
    is_given = given_optimizer(trainer) is not None or getattr(trainer, "optimizer_cls_and_kwargs", None)
    is_stocks = engine.adapter.makes_schedule and not engine.configures_schedule and not overrides(trainer, *_BUILDERS)
    is_hidden = "layerwise" in str(trainer.args.optim).lower()  # Each weight has an optimizer of its own.
    return is_stocks and not is_given and not is_hidden


def as_settings(group: dict[str, Any], rate_key: str = "initial_lr") -> Settings:
    """The values of an optimizer's group, or of its defaults, under the names of the arguments."""
    values = [group.get(rate_key), group.get("weight_decay"), *(group.get("betas") or ())]
    return {name: float(value) for name, value in zip(SETTINGS, values, strict=False) if value is not None}


def changed(was: Settings, now: Settings) -> dict[str, NewValue]:
    shared = [name for name in SETTINGS if name in was and name in now]
    return {name: NewValue(was[name], now[name]) for name in shared if was[name] != now[name]}


def described(changes: dict[str, NewValue], checkpoint: str) -> str:
    return " ".join(f"{name} was {was:g} in {checkpoint} and is now {now:g}." for name, (was, now) in changes.items())


def apply(trainer: Any, changes: dict[str, NewValue]) -> None:
    """Put the new values into stock's optimizer and schedule, which have just been loaded."""
    groups = innermost(trainer.optimizer).param_groups
    if rate := changes.get("learning_rate"):
        _apply_rate(groups, getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler), rate)
    if decay := changes.get("weight_decay"):
        # Stock's first group is the one that decays, and the other has the biases and norms.
        decaying = [group for group in groups if group.get("weight_decay")] or groups[:1]
        for group in decaying:
            group["weight_decay"] = decay.now
    for place, name in enumerate(("adam_beta1", "adam_beta2")):
        for group in groups:
            betas = list(group.get("betas", ()))
            # Some optimizers have no betas, and some take theirs from optim_args.
            if name in changes and betas and betas[place] == changes[name].was:
                betas[place] = changes[name].now
                group["betas"] = tuple(betas)


def _apply_rate(groups: list[dict[str, Any]], schedule: Any, rate: NewValue) -> None:
    def scaled(value: float) -> float:
        return value / rate.was * rate.now if rate.was else rate.now

    if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
        schedule.base_lrs = [scaled(float(base)) for base in schedule.base_lrs]
        for group, base, factor_at in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=False):
            group["initial_lr"] = base
            group["lr"] = base * factor_at(schedule.last_epoch)
    else:  # A schedule that follows a metric goes on from the present rate.
        for group in groups:
            group["lr"] = scaled(group["lr"])
    # The log takes the rate from there.
    schedule.load_state_dict({**schedule.state_dict(), "_last_lr": [group["lr"] for group in groups]})
