"""A drop-in ``SFTTrainer``: a run finishes with the right weights, or stops, says why and loses nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import (
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    MemoryExhaustedError,
    PreflightError,
    RobustTrainerError,
)

if TYPE_CHECKING:
    from .collator import DataCollatorForCompletionOnlyLM
    from .config import RobustSFTConfig
    from .config_mixin import RobustConfigMixin
    from .data import load_sft_dataset
    from .mixin import RobustTrainerMixin
    from .trainer import RobustSFTTrainer

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DataCollatorForCompletionOnlyLM",
    "DataError",
    "DivergedError",
    "MemoryExhaustedError",
    "PreflightError",
    "RobustConfigMixin",
    "RobustSFTConfig",
    "RobustSFTTrainer",
    "RobustTrainerError",
    "RobustTrainerMixin",
    "load_sft_dataset",
]

# Imported on first use, so that reading a run's folder does not wait for torch.
_HOMES = {
    "DataCollatorForCompletionOnlyLM": ".collator",
    "RobustConfigMixin": ".config_mixin",
    "RobustSFTConfig": ".config",
    "RobustSFTTrainer": ".trainer",
    "RobustTrainerMixin": ".mixin",
    "load_sft_dataset": ".data",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
