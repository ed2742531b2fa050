"""What DDP, FSDP and DeepSpeed each need from the guards."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import load_fsdp_optimizer, save_fsdp_optimizer
from peft import PeftModel
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from . import seams, versions

_WRITERS = ("create_model_card", "save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def engine_name(trainer: Any) -> str:
    """``plain`` is one process or DDP, whose checkpoints are interchangeable."""
    if trainer.is_deepspeed_enabled:
        return f"zero{trainer.accelerator.state.deepspeed_plugin.zero_stage}"
    if trainer.is_fsdp_enabled:
        sharded = "SHARDED" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
        return "fsdp-sharded" if sharded else "fsdp"
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    split = getattr(parallelism, "non_data_parallel_size", 1) > 1
    return "tensor-parallel" if split or getattr(trainer, "is_distributed_loading_by_transformers", False) else "plain"


def local(tensor: Any) -> torch.Tensor:
    """The dense values that this rank holds."""
    if type(tensor) is not torch.Tensor:
        tensor = getattr(tensor, "ds_tensor", tensor).detach()
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def full_size(parameter: torch.Tensor) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def is_flattened(model: torch.nn.Module) -> bool:
    """FSDP1 hides the names and sizes of the parameters that it has wrapped."""
    return any(isinstance(module, FullyShardedDataParallel) for module in model.modules())


def adapter_dtype_kept(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Whenever peft loads a half-precision adapter, it replaces the parameters with float32 ones."""
    casts = (
        isinstance(model, PeftModel) and "autocast_adapter_dtype" in inspect.signature(model.load_adapter).parameters
    )

    def load_adapter(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return load(*args, **{**kwargs, "autocast_adapter_dtype": False})

    return seams.around(model if casts else None, "load_adapter", load_adapter)


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def innermost(optimizer: Any) -> Any:
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    return optimizer


def steps_synchronised(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Keep ``no_sync`` off any micro-batch that ends in an optimizer step."""
    accelerator = trainer.accelerator

    def no_sync(call: Callable[..., Any], model: Any) -> Any:
        return contextlib.nullcontext() if accelerator.sync_gradients else call(model)

    return seams.around(accelerator, "no_sync", no_sync) if versions.UNSYNCHRONISED_STEP else contextlib.nullcontext()


def every_node_writes(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """transformers 5 writes weights on global rank 0 alone, whatever ``save_on_each_node`` says."""
    if not trainer.args.save_on_each_node:
        return contextlib.nullcontext()
    model = trainer.accelerator.unwrap_model(trainer.model)
    return seams.around(model, "should_save_on_this_rank", lambda _, is_main_process: is_main_process)


@contextlib.contextmanager
def write_errors_postponed(trainer: Any, kinds: tuple[type[BaseException], ...]) -> Iterator[None]:
    """A save has collectives between its writes, which a rank whose write failed still has to attend."""
    errors: list[BaseException] = []

    def postpone(write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except kinds as error:
            errors.append(error)
            # Upstream would have gone on to gather FSDP's optimizer, and the other ranks do.
            if any(frame.name == "save_fsdp_model" for frame in traceback.extract_tb(error.__traceback__)):
                plugin = trainer.accelerator.state.fsdp_plugin
                save_fsdp_optimizer(plugin, trainer.accelerator, trainer.optimizer, trainer.model, args[0])

    engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
    writers = [(trainer, name) for name in _WRITERS] + [(trainer.state, "save_to_json")]
    writers += [(getattr(engine, "checkpoint_engine", None), "save"), (engine, "_copy_recovery_script")]
    with contextlib.ExitStack() as stack:
        for owner, name in writers if trainer.args.world_size > 1 else ():
            stack.enter_context(seams.around(owner, name, postpone))
        yield
    if errors:
        raise errors[0]


# DeepSpeed


def deepspeed_gradients(engine: Any) -> list[torch.Tensor]:
    """This rank's share of the reduced gradient, which ZeRO keeps apart from the parameters."""
    zero = engine.optimizer
    if getattr(zero, "cpu_offload", False) or getattr(zero, "offload_optimizer", False):
        # The values are on their way to the host or the disk, but their norms stay, and add up the same.
        return [torch.as_tensor(norm).reshape(1).float() for norm in zero.norm_for_param_grads.values()]
    held = [part for parts in getattr(zero, "averaged_gradients", {}).values() for part in parts or ()]
    held = held or list(getattr(zero, "fp32_groups_gradients_flat", ()))
    return [part for part in held or [one.grad for one in engine.parameters()] if part is not None]


def deepspeed_state_allowed(trainer: Any) -> contextlib.AbstractContextManager[Any]:
    """Let restricted unpickling read the few plain classes that old DeepSpeed keeps in its checkpoints."""
    if not (trainer.is_deepspeed_enabled and versions.TORCH_RESTRICTS_UNPICKLING):
        return contextlib.nullcontext()
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    return torch.serialization.safe_globals([DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address])


def skip_deepspeed_step(zero: Any, step: Callable[[], Any]) -> None:
    """Let it clear its buffers and update its loss scale, with the optimizers inside it idle."""
    if hasattr(zero, "clear_hp_grads"):  # The bf16 optimizer's step asserts that the gradient is sound.
        zero.clear_hp_grads()
        zero.clear_lp_grads()
    elif innermost(zero) is not zero:
        on_device = getattr(zero, "backup_optimizer", None)  # With partial offload.
        with (
            seams.around(innermost(zero), "step", seams.ignore),
            seams.around(on_device, "step", seams.ignore),
            # With offload, DeepSpeed 0.15 marks a bad norm with the integer -1, and then fails on its dtype.
            seams.around(zero, "complete_grad_norm_calculation_for_cpu_offload", lambda norm, *args: norm(*args) * 1.0),
        ):
            step()


# FSDP


def adapter_names_restored(model: Any, names: set[str]) -> contextlib.AbstractContextManager[None]:
    """Under FSDP1, recent peft mistranslates an adapter's keys and loads none. ``names`` are the parameters' own."""

    def load_state_dict(load: Callable[..., Any], saved: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        spellings = {}
        for name in names:
            for spelling in (name, name.replace(f".{model.active_adapter}.", ".")):
                spellings[spelling] = spellings[spelling.removeprefix("base_model.model.")] = name
        return load({spellings.get(key, key): value for key, value in saved.items()}, *args, **kwargs)

    is_affected = is_flattened(model) and isinstance(getattr(model, "module", None), PeftModel)
    return seams.around(model if is_affected else None, "load_state_dict", load_state_dict)


@contextlib.contextmanager
def sharded_optimizer_loadable(trainer: Any) -> Iterator[None]:
    """A sharded load fills only the state that its template names, and accelerate's is empty, or numbered."""
    optimizer, model = trainer.optimizer, trainer.model
    _create_optimizer_state(optimizer)
    asked = False

    def by_name(state_dict: Callable[[], Any]) -> Any:
        nonlocal asked
        if asked:
            return state_dict()
        asked = True
        if is_flattened(model):
            return FullyShardedDataParallel.optim_state_dict(model, optimizer)
        return get_optimizer_state_dict(model, innermost(optimizer))

    names_them = {"get_optimizer_state_dict", "load_sharded_optimizer_state_dict"} & set(
        load_fsdp_optimizer.__code__.co_names
    )
    with seams.around(None if names_them else optimizer, "state_dict", by_name):
        yield


def _create_optimizer_state(optimizer: Any) -> None:
    """A step at rate 0 makes the state and moves no weight."""
    inner = innermost(optimizer)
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


# DDP


def as_ddp(model: Any) -> DistributedDataParallel | None:
    model = uncompiled(model)
    return model if isinstance(model, DistributedDataParallel) else None


class Reduction:
    """Watches one backward pass under DDP, so that a rank that fails in it can still send what the others await."""

    def __init__(self, ddp: DistributedDataParallel, loss: torch.Tensor) -> None:
        self._graph = loss.grad_fn if ddp.find_unused_parameters else None
        trainable = [one for one in ddp.parameters() if one.requires_grad]
        self._before = [(one, one.grad, getattr(one.grad, "_version", 0)) for one in trainable]

    def finish(self) -> None:
        """Feed zeros to every parameter whose gradient never arrived. The sum is wrong, and must be thrown away."""
        waiting = [
            one for one, grad, version in self._before if one.grad is grad and getattr(grad, "_version", 0) == version
        ]
        if self._graph is not None:  # DDP has already excused the parameters outside the graph.
            used = _leaves(self._graph)
            waiting, self._graph = [one for one in waiting if id(one) in used], None
        if waiting:
            torch.stack([one.sum().float() for one in waiting]).sum().mul(0).backward()


def _leaves(root: Any) -> set[int]:
    seen, unvisited = {root}, [root]
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                unvisited.append(node)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@contextlib.contextmanager
def loadable_device(args: Any) -> Iterator[None]:
    """CPU ranks get the device ``cpu:0``, to which ``torch.load`` can't map an optimizer."""
    if args.device.type != "cpu" or args.device.index is None:
        yield
        return
    for name in ("__cached__setup_devices", "_setup_devices"):  # Where each stack caches args.device.
        if name in vars(args):
            with seams.assigned(args, name, torch.device("cpu")):
                yield
            return
    yield
