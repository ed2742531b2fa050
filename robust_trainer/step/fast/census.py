"""Lists the code that lies between a batch and its gradient, to tell whose it is and when it changes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from ...compat.libraries import is_from_libraries
from ...compat.overrides import assigned_on

WHOLE_MODEL = "the model"
EVERY_MODULE = "every module"
BEFORE_FORWARD = "_forward_pre_hooks"
AFTER_FORWARD = "_forward_hooks"
ON_GRADIENT = "_backward_hooks"
MODULE_HOOKS = (BEFORE_FORWARD, AFTER_FORWARD, "_backward_pre_hooks", ON_GRADIENT)
_WEIGHT_HOOKS = (ON_GRADIENT, "_post_accumulate_grad_hooks")
_ASSIGNED_ON_MODULES = ("forward", "_old_forward", "loss_function", "_loss_function")
_MODULE_SWITCHES = ("gradient_checkpointing", "_active_adapter", "_disable_adapters")
_TRAINER_METHODS = ("compute_loss", "_prepare_inputs", "_prepare_input")
_TRAINER_ATTRIBUTES = ("compute_loss_func", "label_smoother")


@dataclass(frozen=True)
class Code:
    """One callable on the way from a batch to its gradient: what holds it, and under which name."""

    place: str
    slot: str
    function: Any
    # The module or weight that has it as a hook, if it can be told from one call whether that hook changes anything.
    hooked: Any = field(default=None, compare=False)

    @property
    def is_in_model(self) -> bool:
        """Whether it computes a part of the model, rather than the loss from what the model gives."""
        return self.slot in ("forward", "_old_forward", "__call__") or self.place == EVERY_MODULE

    def __str__(self) -> str:
        if not self.slot.endswith("hooks"):
            return f"the {self.slot.lstrip('_')} of {self.place}"
        return f"the hook {getattr(self.function, '__name__', type(self.function).__name__)} on {self.place}"


@dataclass
class Census:
    """The code of a run's loss path. Two are equal unless a loss, a forward, a hook or an adapter has changed."""

    code: list[Code] = field(default_factory=list)
    modules: list[object] = field(default_factory=list)  # The class and the switches of each.

    def foreign(self) -> list[Code]:
        """What comes from no library. This is the dear part, so it isn't asked in every step."""
        return [code for code in self.code if not is_from_libraries(code.function)]


def take(trainer: Trainer) -> Census:
    """One walk over the modules, which calls nothing and touches no tensor's values."""
    census = Census([*_of_trainer(trainer), *_of_every_module()])
    classes = set()
    gets_labels = True
    for name, module in trainer.model_wrapped.named_modules():
        place = WHOLE_MODEL if gets_labels else name
        attributes = vars(module)
        kind = type(module)
        census.modules += (kind, *map(attributes.get, _MODULE_SWITCHES))
        if kind not in classes:
            classes.add(kind)
            census.code += [Code(kind.__name__, slot, getattr(kind, slot)) for slot in ("forward", "__call__")]
        census.code += [Code(place, slot, attributes[slot]) for slot in _ASSIGNED_ON_MODULES if attributes.get(slot)]
        census.code += _hooks_of(module, place, gets_labels)
        gets_labels = gets_labels and not isinstance(module, PreTrainedModel)
    return census


def _of_trainer(trainer: Trainer) -> Iterator[Code]:
    classes = type(trainer).__mro__
    for name in _TRAINER_METHODS:
        yield from (Code("the trainer", name, vars(kind)[name]) for kind in classes if name in vars(kind))
        if method := assigned_on(trainer, name):
            yield Code("the trainer", name, method)
    for name in _TRAINER_ATTRIBUTES:
        if (function := getattr(trainer, name, None)) is not None:
            yield Code("the trainer", name, function)
    # A training_step that comes before ours is given whole micro-batches. One that comes after is given our passes.
    steps = [vars(kind)["training_step"] for kind in classes if "training_step" in vars(kind)]
    for step in itertools.dropwhile(lambda step: not getattr(step, "__module__", "").startswith("robust_"), steps):
        yield Code("a base class of the trainer", "training_step", step)


def _of_every_module() -> Iterator[Code]:
    for slot in MODULE_HOOKS:
        hooks = getattr(torch.nn.modules.module, f"_global{slot}", {})
        yield from (Code(EVERY_MODULE, slot, hook) for hook in hooks.values())


def _hooks_of(module: torch.nn.Module, place: str, gets_labels: bool) -> Iterator[Code]:
    attributes = vars(module)
    for slot in MODULE_HOOKS:
        for hook in attributes[slot].values():
            # Regrouped rows give the model no labels, so a hook that would edit its loss finds none, and keeps still.
            sees_loss = gets_labels and slot != BEFORE_FORWARD
            yield Code(place, slot, hook, None if sees_loss else module)
    for name, weight in attributes["_parameters"].items():
        for slot in _WEIGHT_HOOKS:
            if hooks := getattr(weight, slot, None):
                hooked = weight if slot == ON_GRADIENT else None
                yield from (Code(f"{place}.{name}", slot, hook, hooked) for hook in hooks.values())
