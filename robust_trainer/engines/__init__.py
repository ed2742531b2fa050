"""Hides what differs between the engines: one process, DDP, FSDP and DeepSpeed. No other code knows an engine."""

from ..compat.adapter import TrainerAdapter
from .base import Engine, Feature, ShardedEngine
from .ddp import Ddp
from .deepspeed import DeepSpeed
from .fsdp import Fsdp

__all__ = ["Engine", "Feature", "engine_of"]


def engine_of(adapter: TrainerAdapter) -> Engine:
    """The engine that the config chooses. It looks at the model only when it is used, by when that is wrapped."""
    trainer = adapter.trainer
    if trainer.is_deepspeed_enabled:
        return DeepSpeed(adapter)
    if trainer.is_fsdp_enabled:
        return Fsdp(adapter)
    return ShardedEngine(adapter) if adapter.splits_model else Ddp(adapter)
