"""Trials in training mode, and what a model shows there that comparing short rows would miss."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from ... import randomness
from ...engines import Engine
from ...engines.tensors import unwrapped
from ..isolation import gathering_nothing, modules_restored
from ..trial import trial_mode
from .census import BEFORE_FORWARD


@contextlib.contextmanager
def as_in_training(engine: Engine, with_gradient: bool) -> Iterator[torch.nn.Module]:
    """``trial_mode``, but the layers do all that they do in training except dropout."""
    model = engine.trainer.model
    with contextlib.ExitStack() as stack:
        to_call = stack.enter_context(trial_mode(engine, with_gradient))
        stack.enter_context(gathering_nothing(engine.adapter))
        if not engine.is_sharded:  # Such an engine keeps its own state in the modules.
            stack.enter_context(modules_restored(model))
        for module in model.modules():
            module.training = True
            for attributes, name in _dropout_rates(module):
                stack.callback(attributes.__setitem__, name, attributes[name])
                attributes[name] = 0.0
        yield to_call


def _dropout_rates(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a module keeps them. Attention kernels take a number, so there is no one function to stand in for."""
    attributes = vars(module)
    if "Dropout" in type(module).__name__ and "p" in attributes:
        yield attributes, "p"
    for table in (attributes, getattr(attributes.get("config"), "__dict__", {})):
        yield from ((table, name) for name, rate in table.items() if "drop" in name and isinstance(rate, float))


def with_dropout(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The modules that have a rate. A config's doesn't count, as it may be that of another head."""
    for module in model.modules():
        if any(table[name] for table, name in _dropout_rates(module) if table is vars(module)):
            yield module


@dataclass
class Habits:
    """What a model does in each pass besides computing its tokens."""

    draws_noise: bool = False  # Other than dropout.
    briefs_layers: bool = False  # Whether it tells its layers something about each row, as aLoRA tells where to act.


def habits_of(engine: Engine, ids: torch.Tensor) -> Habits:
    """Collective under a sharded engine. A model that fails here has none, and fails the trial that follows."""
    inner: Any = unwrapped(engine.trainer.model)
    hook_counts = []

    def count_hooks(*_: object) -> None:
        hook_counts.append(sum(len(vars(module)[BEFORE_FORWARD]) for module in inner.modules()))

    with contextlib.suppress(Exception), as_in_training(engine, with_gradient=False) as model:
        before = randomness.capture()
        with inner.get_input_embeddings().register_forward_hook(count_hooks):
            first = model(input_ids=ids, use_cache=False).logits
        count_hooks()
        has_drawn = not _is_same_state(before, randomness.capture())
        second = model(input_ids=ids, use_cache=False).logits
        # Either alone proves nothing: some models draw and use nothing, and some kernels add in any order.
        return Habits(has_drawn and not torch.equal(first, second), hook_counts[0] > hook_counts[-1])
    return Habits()


def _is_same_state(one: object, other: object) -> bool:
    pairs = zip(tree_flatten(one)[0], tree_flatten(other)[0], strict=False)
    return all(torch.equal(ours, theirs) if torch.is_tensor(ours) else ours == theirs for ours, theirs in pairs)
