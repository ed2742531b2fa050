"""What trl's preference and reinforcement trainers keep outside their checkpoints, under each release's names."""

import re
from typing import cast

import datasets
import torch
from transformers import Trainer

from .attacher import Attacher

# The columns in which trl stores the reference model's log-probabilities.
REFERENCE_COLUMN = re.compile(r"ref(erence)?_(\w+_)?logps")


def reference_model(trainer: Trainer) -> torch.nn.Module | None:
    model = getattr(trainer, "ref_model", None)
    return model if isinstance(model, torch.nn.Module) else None


def first_reference_update(trainer: Trainer) -> int | None:
    """The step after which the reference model first moves towards the trained one, if it ever does."""
    is_moved = reference_model(trainer) is not None and getattr(trainer.args, "sync_ref_model", False)
    return trainer.args.ref_model_sync_steps if is_moved else None


def precomputes_late(trainer: Trainer) -> bool:
    """Whether the reference's log-probabilities are computed when a loader is first built, and not at the start."""
    return getattr(trainer, "precompute_ref_log_probs", False) and hasattr(trainer, "_precomputed_train_ref_log_probs")


def precompute_for_training(adapter: Attacher) -> None:
    if not adapter.trainer._precomputed_train_ref_log_probs:
        cast(type[Trainer], adapter.base).get_train_dataloader(adapter.trainer)


def precomputed_for_evaluation(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The reference's columns of the evaluation set, once the first evaluation has added them."""
    rows = trainer.eval_dataset
    if not (getattr(trainer, "_precomputed_eval_ref_log_probs", False) and isinstance(rows, datasets.Dataset)):
        return {}
    names = filter(REFERENCE_COLUMN.fullmatch, rows.column_names)
    return {name: torch.tensor(list(rows.with_format(None)[name])) for name in names}


def restore_for_evaluation(trainer: Trainer, columns: dict[str, torch.Tensor]) -> None:
    if trainer._precomputed_eval_ref_log_probs:
        return
    for name, values in columns.items():
        trainer.eval_dataset = trainer.eval_dataset.add_column(name, values.numpy())
    trainer._precomputed_eval_ref_log_probs = True


def micro_batches_per_generation(trainer: Trainer) -> int:
    """How many micro-batches train on the completions that were generated together. They are kept only in memory."""
    if not hasattr(trainer, "_buffered_inputs"):
        return 1
    args = trainer.args
    batches = getattr(args, "steps_per_generation", None) or args.gradient_accumulation_steps
    return batches * getattr(trainer, "num_iterations", 1)
