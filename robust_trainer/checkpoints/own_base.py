"""Protects a checkpoint of ``output_dir`` that is the base of the run's adapter, which is worthless without it."""

from pathlib import Path

from transformers import Trainer

from ..engines.tensors import unwrapped
from ..errors import ConfigError, agreed
from ..storage.base import step_of


def name_in(run_dir: Path, trainer: Trainer) -> str | None:
    """Which of the folder's checkpoints the adapter's base was loaded from, if any."""
    model = unwrapped(trainer.model)
    base = Path(getattr(getattr(model, "config", None), "name_or_path", None) or "").resolve()
    is_a_checkpoint_here = base.parent == run_dir.resolve() and step_of(base.name) is not None
    return base.name if hasattr(model, "peft_config") and is_a_checkpoint_here else None


def why_it_must_stay(name: str) -> str:
    return (
        f"{name} is the base of this run's adapter, and the run's own {name} would take its place. Choose another "
        "output_dir, or load the base from a copy outside it"
    )


def require_no_clash(name: str, trainer: Trainer) -> None:
    """Stop now if a save is sure to need that name. Call it once the trainer's state has the schedule."""
    state = trainer.state
    strategy = trainer.args.save_strategy
    step = step_of(name) or 0
    if strategy == "no" or not state.global_step < step <= state.max_steps:
        return
    is_scheduled = strategy == "steps" and state.save_steps > 0 and step % state.save_steps == 0
    if is_scheduled or step == state.max_steps:
        raise agreed(ConfigError(f"{why_it_must_stay(name)}."))
