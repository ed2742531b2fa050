"""Tensors, models and optimizers, seen through whatever an engine has wrapped them in."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft import PeftModel
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import PreTrainedModel

COMPILED = "_orig_mod"
_WRAPPERS = (COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_SAMPLED = 2048
_SYMPTOMS = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")


def local(tensor: Any) -> torch.Tensor:
    """The dense values that this rank holds."""
    if type(tensor) is not torch.Tensor:
        tensor = getattr(tensor, "ds_tensor", tensor).detach()
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def spread_sample(weight: torch.Tensor) -> torch.Tensor:
    """A copy of a few thousand of this rank's values, from all over the tensor."""
    flat = local(weight).detach().reshape(-1)
    return flat[:: max(len(flat) // _SAMPLED, 1) | 1].clone()


def whole(norm: torch.Tensor | float) -> torch.Tensor:
    if type(norm) is torch.Tensor:
        return norm
    return norm.full_tensor() if hasattr(norm, "full_tensor") else torch.as_tensor(norm)


def full_size(parameter: torch.Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def norms(gradients: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    """One norm per tensor. Half precision is summed in float32, where it can't overflow."""
    groups = defaultdict(list)
    for index, values in enumerate(map(local, gradients)):
        groups[values.device, values.dtype].append((index, values))
    found: dict[int, torch.Tensor] = {}
    for (_, dtype), group in groups.items():
        indices, tensors = zip(*group, strict=True)
        if dtype is torch.float16:
            results = [torch.linalg.vector_norm(values, dtype=torch.float32) for values in tensors]
        else:
            results = list(torch._foreach_norm(tensors))
        found.update(zip(indices, results, strict=True))
    return [found[index] for index in sorted(found)]


def steps_on_its_gradient(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "_post_accumulate_grad_hooks", None))


def is_flattened(model: torch.nn.Module) -> bool:
    """Whether FSDP1 has wrapped the model, which hides the names and sizes of its parameters."""
    return any(isinstance(module, FullyShardedDataParallel) for module in model.modules())


def with_base_model(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The model, and the one inside it if it has an adapter. A script may assign things on either."""
    return [model, model.get_base_model()] if isinstance(model, PeftModel) else [model]


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    # A module raises for what it lacks, which is slow for something that each step asks.
    return model if isinstance(model, PreTrainedModel) else getattr(model, COMPILED, model)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside the wrappers of DDP, FSDP1 and ``torch.compile``.

    Unlike accelerate's function, this changes nothing.
    """
    while isinstance(model := uncompiled(model), FullyShardedDataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def compiled_children(model: torch.nn.Module) -> list[tuple[torch.nn.Module, str, torch.nn.Module]]:
    """Each wrapper that ``torch.compile`` has made of a layer, with its parent and its name there."""
    children = ((parent, name, child) for parent in model.modules() for name, child in parent.named_children())
    return [place for place in children if COMPILED in dict(place[2].named_children())]


def is_compiled(model: torch.nn.Module) -> bool:
    modules = model.named_modules()
    return any(name.endswith(COMPILED) or getattr(module, "_compiled_call_impl", None) for name, module in modules)


@contextlib.contextmanager
def in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Inside, the model is in eval mode.

    Each module gets its own mode back, as a script may keep some in eval mode while it trains.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def innermost(optimizer: Any) -> torch.optim.Optimizer:
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(symptom in str(error) for symptom in _SYMPTOMS)


def has_new_head(model: torch.nn.Module) -> bool:
    """Whether it is an adapter for a classifier, whose head peft trains in a copy."""
    configs = getattr(model, "peft_config", {}).values()
    return any(config.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") for config in configs)


def active_adapters(model: Any) -> list[str]:
    """The names of a peft model's active adapters.

    For a learned prompt, older peft hands out transformers' method of that name.
    """
    return list(active) if isinstance(active := model.active_adapters, list) else [model.active_adapter]
