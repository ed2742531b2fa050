"""The engine for FSDP1 and FSDP2, with full or sharded state dicts."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.utils import load_fsdp_optimizer, save_fsdp_optimizer
from peft import PeftModel
from torch.distributed.fsdp import FullyShardedDataParallel

from ..compat.adapter import TrainerAdapter
from ..compat.hooks import Hook, Original
from ..formats import Settings
from .base import Block, Feature, ShardedEngine
from .tensors import innermost, is_flattened

_SHARD_FOLDERS = ("pytorch_model_fsdp_0", "optimizer_0")


@functools.cache
def _background_groups(_world: object) -> list[Any]:
    """Collective. Makes a process group for each background write.

    Each write has collectives, which must mix neither with training's nor with the other write's.
    """
    return [dist.new_group(backend="gloo") for _ in _SHARD_FOLDERS]


class Fsdp(ShardedEngine):
    """The engine for a model under FSDP, which adds up the gradients of further passes by itself."""

    lacks = frozenset({Feature.REDO, Feature.EVALUATION_PIECES, Feature.MID_STEP_SAVE})
    keeps_master_weights = True

    def __init__(self, adapter: TrainerAdapter) -> None:
        super().__init__(adapter)
        self._plugin = self.trainer.accelerator.state.fsdp_plugin
        self._writes: list[Future] = []

    def why_not(self, feature: Feature) -> str | None:
        if feature is not Feature.BACKGROUND_SAVE:
            return super().why_not(feature)
        if self.name != "fsdp-sharded":
            return "a full state dict is gathered by collectives (SHARDED_STATE_DICT is written in the background)"
        if isinstance(getattr(self.trainer.model, "module", self.trainer.model), PeftModel):
            return "an adapter under FSDP is saved by peft's own rules"
        # Before its stager, torch's asynchronous save reads on from tensors that are already on the host.
        if not (hasattr(getattr(dcp, "staging", None), "DefaultStager") and hasattr(self._plugin, "fsdp_version")):
            return "that needs torch 2.9 and accelerate 1.6 under FSDP"
        return None

    def running_pass(self, last: bool) -> Block:
        """With offload, FSDP1 overwrites the gradient of an earlier pass that it has already reduced."""
        model = self.trainer.model_wrapped
        overwrites = getattr(getattr(model, "cpu_offload", None), "offload_params", False)
        return model.no_sync() if overwrites and not last else contextlib.nullcontext()

    def saving_in_background(self, jobs: list[Callable[[], object]]) -> Block:
        """accelerate calls torch's save directly, so this writes the same folders in its place."""

        def save(_stock: Original, folder: str) -> None:
            wait(self._writes)
            states = zip(_SHARD_FOLDERS, self._shards(), _background_groups(dist.group.WORLD), strict=True)
            self._writes = [
                cast(Future, dcp.async_save(state, process_group=group, **self._target(Path(folder, name))))
                for name, state, group in states
            ]
            jobs.extend(write.result for write in self._writes)
            if self.trainer.args.should_save:
                Path(folder).mkdir(parents=True, exist_ok=True)  # The threads above may not have got that far.
                torch.save(self.trainer.lr_scheduler.state_dict(), Path(folder, "scheduler.pt"))

        return self.adapter.attach(Hook.SAVE_OPTIMIZER, save)

    def _target(self, folder: Path) -> dict[str, Any]:
        """The arguments that tell ``async_save`` where to write.

        torch's default stager fails on FSDP1's tensors, and the writer's own doesn't.
        """
        is_old = is_flattened(self.trainer.model)
        return {"storage_writer": dcp.FileSystemWriter(folder)} if is_old else {"checkpoint_id": folder}

    def _shards(self) -> list[dict[str, Any]]:
        """Collective. This rank's shards of the model and of the optimizer."""
        from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_optimizer_state_dict

        model = self.trainer.model
        optimizer = self.trainer.optimizer
        plugin = self._plugin
        if not is_flattened(model):
            return [
                {"model": get_model_state_dict(model)},
                {"optimizer": get_optimizer_state_dict(model, innermost(optimizer))},
            ]
        layout = plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config
        with FullyShardedDataParallel.state_dict_type(model, *layout):
            return [
                {"model": model.state_dict()},
                {"optimizer": FullyShardedDataParallel.optim_state_dict(model, optimizer)},
            ]

    @property
    def name(self) -> str:  # type: ignore[override]
        return "fsdp-sharded" if "SHARDED" in str(self._plugin.state_dict_type) else "fsdp"

    def why_not_load(self, saved: Settings) -> str | None:
        is_left_alone = self.trainer.args.world_size == 1 < saved["world_size"]
        is_fsdp1 = getattr(self._plugin, "fsdp_version", 1) == 1
        if is_left_alone and is_fsdp1 and isinstance(self.trainer.model, PeftModel):
            return "FSDP1 can't save an adapter on a lone rank, so the run needs two or more"
        return super().why_not_load(saved)

    def rejoin_save(self, error: BaseException, args: tuple[object, ...]) -> None:
        # Upstream would have gone on to gather the optimizer, and the other ranks do.
        if any(frame.name == "save_fsdp_model" for frame in traceback.extract_tb(error.__traceback__)):
            trainer = self.trainer
            save_fsdp_optimizer(self._plugin, trainer.accelerator, trainer.optimizer, trainer.model, args[0])

    def loading_weights(self, trainable_names: set[str]) -> Block:
        """Gives an adapter's keys the model's names.

        Under FSDP1, recent peft mistranslates an adapter's keys and loads none.
        """
        model = self.trainer.model

        def load_state_dict(load: Original, saved: dict[str, torch.Tensor], *args: object, **kwargs: object) -> object:
            spellings = {}
            for name in trainable_names:
                for spelling in (name, name.replace(f".{model.active_adapter}.", ".")):
                    spellings[spelling] = name
                    spellings[spelling.removeprefix("base_model.model.")] = name
            return load({spellings.get(key, key): value for key, value in saved.items()}, *args, **kwargs)

        is_affected = is_flattened(model) and isinstance(getattr(model, "module", None), PeftModel)
        return self.adapter.attach(Hook.LOAD_STATE_DICT, load_state_dict) if is_affected else contextlib.nullcontext()

    def loading_optimizer(self) -> Block:
        """Gives a sharded load a template that names all state.

        It fills only what is named, and accelerate's template is empty, or numbered.
        """
        if self.name != "fsdp-sharded":
            return contextlib.nullcontext()
        optimizer = self.trainer.optimizer
        model = self.trainer.model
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
        group["lr"] = group["lr"] * 0  # Not in place: a rate may be a tensor, which is put back below.
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.numel():
                parameter.grad = torch.zeros_like(parameter)
    type(inner).step(inner)
    inner.zero_grad(set_to_none=True)
    for group, rate in zip(inner.param_groups, rates, strict=True):
        group["lr"] = rate
