"""FSDP1 and FSDP2, with full or sharded state dicts."""

import contextlib
import traceback

import torch
from accelerate.utils import load_fsdp_optimizer, save_fsdp_optimizer
from peft import PeftModel
from torch.distributed.fsdp import FullyShardedDataParallel

from ..compat.adapter import TrainerAdapter
from ..compat.hooks import Hook, Original
from .base import Block, Feature, ShardedEngine
from .tensors import innermost, is_flattened


class Fsdp(ShardedEngine):
    """It needs help only in saving and loading."""

    lacks = ShardedEngine.lacks - {Feature.RESHARD}
    keeps_master_weights = True

    def __init__(self, adapter: TrainerAdapter) -> None:
        super().__init__(adapter)
        self._plugin = self.trainer.accelerator.state.fsdp_plugin

    @property
    def name(self) -> str:  # type: ignore[override]
        return "fsdp-sharded" if "SHARDED" in str(self._plugin.state_dict_type) else "fsdp"

    def rejoin_save(self, error: BaseException, args: tuple[object, ...]) -> None:
        # Upstream would have gone on to gather the optimizer, and the other ranks do.
        if any(frame.name == "save_fsdp_model" for frame in traceback.extract_tb(error.__traceback__)):
            trainer = self.trainer
            save_fsdp_optimizer(self._plugin, trainer.accelerator, trainer.optimizer, trainer.model, args[0])

    def loading_weights(self, trainable_names: set[str]) -> Block:
        """Under FSDP1, recent peft mistranslates an adapter's keys and loads none."""
        model = self.trainer.model

        def load_state_dict(load: Original, saved: dict[str, torch.Tensor], *args: object, **kwargs: object) -> object:
            spellings = {}
            for name in trainable_names:
                for spelling in (name, name.replace(f".{model.active_adapter}.", ".")):
                    spellings[spelling] = spellings[spelling.removeprefix("base_model.model.")] = name
            return load({spellings.get(key, key): value for key, value in saved.items()}, *args, **kwargs)

        is_affected = is_flattened(model) and isinstance(getattr(model, "module", None), PeftModel)
        return self.adapter.attach(Hook.LOAD_STATE_DICT, load_state_dict) if is_affected else contextlib.nullcontext()

    def loading_optimizer(self) -> Block:
        """A sharded load fills only the state that its template names, and accelerate's is empty, or numbered."""
        if self.name != "fsdp-sharded":
            return contextlib.nullcontext()
        optimizer, model = self.trainer.optimizer, self.trainer.model
        _create_state(innermost(optimizer))
        if {"get_optimizer_state_dict", "load_sharded_optimizer_state_dict"} & {*load_fsdp_optimizer.__code__.co_names}:
            return contextlib.nullcontext()

        def by_name(_state_dict: Original) -> object:
            attachment.close()  # Only the first call asks for the template, and the functions below make the next.
            if is_flattened(model):
                return FullyShardedDataParallel.optim_state_dict(model, optimizer)
            from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict  # As new as FSDP2 is.

            return get_optimizer_state_dict(model, innermost(optimizer))

        attachment = self.adapter.attach(Hook.OPTIMIZER_STATE, by_name)
        return attachment


def _create_state(inner: torch.optim.Optimizer) -> None:
    """A step at rate 0 makes the state and moves no weight."""
    if inner.state:
        return
    rates = [group["lr"] for group in inner.param_groups]
    for group in inner.param_groups:
        group["lr"] = group["lr"] * 0
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.numel():
                parameter.grad = torch.zeros_like(parameter)
    type(inner).step(inner)
    inner.zero_grad(set_to_none=True)
    for group, rate in zip(inner.param_groups, rates, strict=True):
        group["lr"] = rate
