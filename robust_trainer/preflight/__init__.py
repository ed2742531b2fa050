"""What can be known before step 1. Nothing here changes the run."""

from collections.abc import Callable, Sequence

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import Trainer

from .. import randomness
from ..engines.tensors import uncompiled
from .adapters import check_targets, check_tied_head
from .findings import CannotJudge, Findings
from .model import check_best_metric, check_generation_config, check_reloads, check_weights

Check = Callable[[Findings, Trainer, torch.nn.Module], None]
AddedCheck = Callable[[Trainer], str | bool | None]

CHECKS = {
    "weights": check_weights,
    "architecture": check_reloads,
    "adapter targets": check_targets,
    "tied head": check_tied_head,
    "generation config": check_generation_config,
    "best metric": check_best_metric,
}


def examine(trainer: Trainer, more: Sequence[Check]) -> Findings:
    """Judge a constructed trainer. Raises nothing: a refusal is a note of level ``error``."""
    found = Findings()
    with randomness.preserved(), found.checking("run"):
        if trainer.model is None:
            raise CannotJudge("model_init has not built this trial's model yet.")
        model = uncompiled(extract_model_from_parallel(trainer.model))
        for what, check in [*CHECKS.items(), *(("data", check) for check in more)]:
            with found.checking(what):
                check(found, trainer, model)
    return found


def run_added(found: Findings, trainer: Trainer, checks: Sequence[AddedCheck]) -> Exception | None:
    """The user's own checks. Returns the first error that one raised, which is to come out unchanged."""
    for check in checks:
        name = getattr(check, "__name__", type(check).__name__)
        try:
            with randomness.preserved():
                answer = check(trainer)
            if isinstance(answer, str) and answer:
                found.add(name, "warning", answer)
            elif answer not in (None, "") and not answer:
                found.add(name, "error", f"Your preflight check {name} returned {answer}.")
        except Exception as error:
            found.add(name, "error", f"Your preflight check {name} raised {type(error).__name__}: {error}.")
            return error
    return None
