"""What is known of an optimizer by the code of its ``step``, and by what it holds."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping

import torch

SCALAR_STATE = {"step", "mu_product", "eta", "mu"}
_ELEMENTWISE = {
    f"torch.optim.{name}" for name in ("adam", "adamw", "adamax", "adagrad", "nadam", "radam", "rmsprop", "sgd")
}
_KEEPS_SMALL_UPDATES = re.compile("kahan|stochastic|master|compensat")
_DEEPEST_SEARCH = 3


def _home(optimizer: torch.optim.Optimizer) -> tuple[str, str]:
    """The module and the class whose ``step`` it runs."""
    home = next(cls for cls in type(optimizer).__mro__ if "step" in vars(cls))
    # torch gives every subclass its own profiled copy of step, which names the module that it came from.
    return vars(home)["step"].__module__, home.__name__


def mirrors_parameters(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its state is known to have its parameter's dtype. Others may keep 8-bit moments or master weights."""
    module, name = _home(optimizer)
    return module.startswith("torch.optim.") or (module, name) == ("transformers.optimization", "AdamW")


def steps_each_tensor_alone(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is known to keep nothing across tensors, so that a step may be taken a few tensors at a time."""
    module, _ = _home(optimizer)
    return module.startswith(("torch.optim.", "transformers.optimization", "bitsandbytes.optim."))


def steps_each_element_alone(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step may even be taken a few rows at a time."""
    module, name = _home(optimizer)
    return module in _ELEMENTWISE or (module, name) == ("transformers.optimization", "AdamW")


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., object] | None:
    """Its class's ``step``, without torch's calls of the hooks. None if it has no such calls."""
    step = type(optimizer).step
    return inspect.unwrap(step, stop=lambda inner: not hasattr(inner, "hooked")) if hasattr(step, "hooked") else None


def keeps_small_updates(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has master weights, Kahan summation or stochastic rounding of its own."""
    first_state = next((state for state in optimizer.state.values() if isinstance(state, Mapping)), {})
    options = {**vars(optimizer), **optimizer.param_groups[0], **first_state}
    switches = {name: value for name, value in options.items() if _KEEPS_SMALL_UPDATES.search(str(name))}
    if switches:
        # optimi's kahan_sum=None turns itself on for 16-bit weights.
        return any(
            value is not False and (value is not None or name == "kahan_sum") for name, value in switches.items()
        )
    # Before the first update it has no state, but its code has the names.
    code = getattr(inspect.unwrap(type(optimizer).step), "__code__", None)
    words = [*code.co_names, *code.co_consts] if code else []
    return any(_KEEPS_SMALL_UPDATES.search(word) for word in words if isinstance(word, str) and word.isidentifier())


def reaches_weights_otherwise(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it knows its weights by another way than its groups and its state, as a wrapper of optimizers does."""
    addresses = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    others = [value for name, value in vars(optimizer).items() if name not in ("param_groups", "state")]
    for value in _contents(others, _DEEPEST_SEARCH):
        is_address = type(value) is int and value in addresses
        if is_address or id(value) in addresses or isinstance(value, torch.optim.Optimizer | torch.nn.Module):
            return True
    return False


def _contents(value: object, depth: int) -> Iterator[object]:
    yield value
    if isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    if depth and isinstance(value, list | tuple | set):
        for item in value:
            yield from _contents(item, depth - 1)
