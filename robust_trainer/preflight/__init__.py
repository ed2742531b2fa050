"""The checks of a run's model, arguments and data that are made before step 1. Only a cure changes the run."""

from collections.abc import Callable, Sequence

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import Trainer

from .. import randomness
from ..engines.tensors import uncompiled
from ..findings import Found, Policy
from .adapters import check_targets, check_tied_head, untie_for_merging
from .model import check_best_metric, check_generation_config, check_graph, check_reloads, check_weights, join_graph
from .result import CannotJudge, PreflightResult, printable

Check = Callable[[PreflightResult, Trainer, torch.nn.Module], None]
Cure = Callable[[Trainer], bool]  # Puts a finding right, in the training process. Returns whether it could act.
OwnCheck = Callable[[Trainer], str | bool | None]  # What add_preflight_check takes.

CHECKS = {
    "weights": check_weights,
    "gradient checkpointing": check_graph,
    "architecture": check_reloads,
    "adapter targets": check_targets,
    "tied head": check_tied_head,
    "generation config": check_generation_config,
    "best metric": check_best_metric,
}
# For what those checks find, by the finding's name.
CURES: dict[str, Cure] = {"no_gradient": join_graph, "tied_head_parted": untie_for_merging}


def examine(trainer: Trainer, data_checks: Sequence[Check], is_confirming: bool = False) -> PreflightResult:
    """Judge a constructed trainer. It raises nothing: a stop is one of the findings.

    ``is_confirming`` is for a run that would stop otherwise, as the user's data code then keeps what it has read.
    """
    result = PreflightResult(is_confirming=is_confirming)
    with randomness.preserved(), result.checking("run"):
        if trainer.model is None:
            raise CannotJudge("model_init has not built this trial's model yet.")
        model = uncompiled(extract_model_from_parallel(trainer.model))
        for what, check in [*CHECKS.items(), *(("data", check) for check in data_checks)]:
            with result.checking(what):
                check(result, trainer, model)
    return result


def name_of(check: OwnCheck) -> str:
    """The name under which a user's own check is reported and accepted."""
    return getattr(check, "__name__", type(check).__name__)


def run_own(check: OwnCheck, trainer: Trainer) -> list[Found]:
    """Call a user's own check, which warns by returning a message and stops the run by returning False."""
    name = name_of(check)
    with randomness.preserved():
        answer = check(trainer)
    if isinstance(answer, str):
        return [Found(name, printable(answer), Policy.WARN)] if answer else []
    if answer is None or answer:
        return []
    return [Found(name, f"Your preflight check {name} returned {answer}.", Policy.STOP)]
