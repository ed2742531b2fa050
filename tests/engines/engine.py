"""Real engines on CPU ranks. The libraries assume a GPU in places; those patches live here, never in the package."""

import contextlib
import importlib.util
import os
import shutil

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState

from tests import tiny

WRAPPERS = {
    "ddp": "DistributedDataParallel",
    "fsdp1": "FullyShardedDataParallel",
    "fsdp2": "FSDP",
    "zero2": "DeepSpeedEngine",
    "zero3": "DeepSpeedEngine",
}
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
if HAS_DEEPSPEED:
    ENGINES = ["zero2", "zero3"]
elif tiny.TORCH < (2, 2):  # Its FSDP runs on CUDA only.
    ENGINES = ["ddp"]
elif tiny.TRANSFORMERS >= (5, 0):
    ENGINES = ["ddp", "ddp-lora", "fsdp1", "fsdp1-sharded", "fsdp1-lora", "fsdp2", "fsdp2-sharded", "fsdp2-lora"]
elif tiny.TRANSFORMERS >= (4, 57):
    ENGINES = ["ddp", "fsdp1-sharded", "fsdp2-sharded"]
else:
    ENGINES = ["ddp", "fsdp1"]


def needs(engine, transformers_version=None):
    wrong_stack = transformers_version not in (None, tiny.TRANSFORMERS)
    return pytest.mark.skipif(engine not in ENGINES or wrong_stack, reason="runs on another stack")


def rank():
    return int(os.environ["RANK"])


def _fsdp(version, sharded, lora, offload):
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    if not hasattr(AcceleratorState, "plain_init"):
        AcceleratorState.plain_init = AcceleratorState.__init__

    def as_fsdp(state, *args, fsdp_plugin=None, **kwargs):  # accelerate gives CPU ranks DDP, whatever is asked.
        state.plain_init(*args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            PartialState._shared_state["distributed_type"] = state.distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state._mixed_precision)
            if version == 1 and fsdp_plugin.optim_state_dict_config is not None:
                fsdp_plugin.optim_state_dict_config.offload_to_cpu = False

    AcceleratorState.__init__ = as_fsdp
    # FSDP1 expects a move to the CPU to copy, and pinned memory and streams to exist.
    FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    if offload:
        torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
        torch.cpu.Stream.synchronize = lambda _: None
    layout = "SHARDED_STATE_DICT" if sharded else "FULL_STATE_DICT"
    if tiny.TRANSFORMERS >= (5, 0):
        return {
            "fsdp": True,
            "fsdp_config": {"version": version, "state_dict_type": layout, "sync_module_states": False},
        }
    os.environ.update(FSDP_VERSION=str(version), FSDP_STATE_DICT_TYPE=layout)
    if version == 2:
        os.environ["FSDP_RESHARD_AFTER_FORWARD"] = "true"
    return {"fsdp": "full_shard auto_wrap" + " offload" * offload, "fsdp_config": {"sync_module_states": "false"}}


def _zero(stage, offload):
    from tests.deepspeed_ready import deepspeed

    if not hasattr(PartialState, "_prepare_backend"):
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    elif not hasattr(PartialState, "any_backend"):  # use_cpu turns DeepSpeed off, and without it gloo isn't chosen.
        PartialState.any_backend = PartialState._prepare_backend
        PartialState._prepare_backend = lambda state, _cpu=False, *rest, **options: state.any_backend(
            True, *rest, **options
        )
    from_trainer = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    zero = {"stage": stage, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    zero |= {"offload_optimizer": {"device": "cpu"}} if offload else {}
    config = {**dict.fromkeys(from_trainer, "auto"), "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    return {"use_cpu": False, "deepspeed": config}


def build(kind, engine, folder, **options):
    """``engine`` is a key of ``WRAPPERS``, with any of ``-sharded``, ``-lora``, ``-offload`` and ``-ungathered``."""
    name, *traits = engine.split("-")
    if not hasattr(torch.cpu, "set_device"):  # accelerate calls it for CPU ranks, and torch has it from 2.2.
        torch.cpu.set_device = lambda _: None
    defaults = {"train_dataset": tiny.rows(32), "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
    if name != "ddp":
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        if os.environ["WORLD_SIZE"] == "1" and not torch.distributed.is_initialized():  # accelerate would on a GPU.
            torch.distributed.init_process_group("gloo")
        traits = [trait in traits for trait in ("sharded", "lora", "offload")]
        defaults |= _fsdp(int(name[-1]), *traits) if name.startswith("fsdp") else _zero(int(name[-1]), traits[-1])
    if "ungathered" in engine:
        defaults["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = False
        defaults["deepspeed"]["scheduler"] = {"type": "WarmupLR", "params": {}}  # torch's trips over an empty group.
    if name.startswith("zero") and options.get("save_on_each_node"):
        defaults["deepspeed"]["checkpoint"] = {"use_node_local_storage": True}
    if "lora" in engine:
        defaults["peft_config"] = tiny.lora()
    if name.startswith("zero"):  # Or an earlier trainer's config would have the new model built partitioned.
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    trainer = kind(folder, **{"model": tiny.model(attention_dropout=0.1), **defaults, **options})

    class IsThatEngine(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            if name == "ddp" and os.environ["WORLD_SIZE"] == "1":  # A lone process has no wrapper and no group.
                return
            assert type(trainer.model_wrapped).__name__.startswith(WRAPPERS[name])
            assert args.world_size == torch.distributed.get_world_size() == int(os.environ["WORLD_SIZE"])
            assert not name.startswith("zero") or trainer.model_wrapped.zero_optimization_stage() == int(name[-1])

    trainer.add_callback(IsThatEngine())
    return trainer


def held(trainer):
    """The weights that this rank holds: all of them, or its shard."""
    for module in trainer.model.modules():
        getattr(module, "reshard", int)()
    shards = [getattr(parameter, "ds_tensor", parameter).detach() for parameter in trainer.model.parameters()]
    return torch.cat([(one.to_local() if hasattr(one, "to_local") else one).flatten().float() for one in shards])


def keep(trainer, folder, name):
    torch.save(held(trainer), folder / f"{name}-{rank()}.pt")


def kept(folder, name):
    return [torch.load(path) for path in sorted(folder.glob(f"{name}-*.pt"))]


def same(ones, others):
    return len(ones) == len(others) > 0 and all(map(torch.equal, ones, others))


def on_rank(number, action):
    return lambda **kwargs: action(**kwargs) if rank() == number else None


def forget(folder, *steps):
    for step in steps:
        shutil.rmtree(folder / f"checkpoint-{step}")
