"""The table of findings: each thing that can be wrong with a run's data, model or settings, and what is done about it.

It imports no torch, so that the report and the manual can read it.
"""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from .errors import ConfigError, PreflightError, RobustTrainerError

EVALUATION_PREFIX = "eval_"
UNCHECKED_PREFIX = "unchecked_"
PREFLIGHT_EVENT = "preflight_finding"
_SURELY_A_TYPO = 0.8  # On difflib's scale of likeness.


class Policy(Enum):
    """What is done about a finding."""

    NOTE = "note"  # It is said, and leaves the verdict alone.
    WARN = "warn"  # It is said, and keeps the verdict from "yes".
    STOP = "stop"  # The run ends with an error.
    CURE = "cure"  # It is put right and said, and leaves the verdict alone. If that can't be done, it is a stop.


class Reach(Enum):
    """Which resumed runs a stop or a cure applies to. In the others it is a warning. A fresh run gets all."""

    EVERY_RUN = auto()
    NEW_RUNS = auto()  # Not those that stock or release 0.1 began.
    FROM_STEP_1 = auto()  # A cure that changes what is learned: only the runs whose checkpoint records it.


@dataclass(frozen=True)
class Finding:
    """One row of the table. Its policy is the most that is done: a case that is mild or uncertain only warns."""

    policy: Policy
    guard: str  # That looks for it.
    meaning: str
    event: str = "finding"  # Its kind in events.jsonl.
    cure: str = ""  # What is done about it, as a sentence.
    reach: Reach = Reach.EVERY_RUN
    error: type[RobustTrainerError] = PreflightError  # What a stop raises.


def _in_preflight(policy: Policy, meaning: str, cure: str = "", reach: Reach = Reach.EVERY_RUN) -> Finding:
    return Finding(policy, "preflight", meaning, PREFLIGHT_EVENT, cure, reach)


FINDINGS = {
    # The rows.
    "no_labels": _in_preflight(Policy.STOP, "No row has a label to learn from."),
    "token_ids": _in_preflight(Policy.STOP, "A token id lies outside the embedding."),
    "template_fails": _in_preflight(Policy.STOP, "The chat template raises an error on the data."),
    "answers_dropped": _in_preflight(Policy.STOP, "The chat template renders no answer at all."),
    "answers_lost": _in_preflight(Policy.WARN, "Rows reach max_length before their answer starts."),
    "answers_cut": _in_preflight(Policy.WARN, "Rows lose tokens to max_length."),
    "rows_uncut": _in_preflight(Policy.WARN, "Rows exceed max_length, which this trl doesn't apply."),
    "rows_dropped": _in_preflight(Policy.WARN, "trl removed rows whose labels are all masked."),
    "rows_without_labels": _in_preflight(Policy.WARN, "Some rows reach the model with nothing to learn."),
    "rows_leak": _in_preflight(Policy.WARN, "Rows share a sequence and attend to each other."),
    "masks_lost": _in_preflight(Policy.WARN, "Tokens are trained on that the rows' own labels or masks leave out."),
    "double_bos": _in_preflight(Policy.WARN, "Rows start with two BOS tokens."),
    "eos_never_trained": _in_preflight(Policy.WARN, "No label is a stop token, so the model won't learn to stop."),
    "eval_overlap": _in_preflight(Policy.WARN, "Evaluation rows are also trained on."),
    # The conversations.
    "answer_not_rendered": _in_preflight(Policy.WARN, "The chat template leaves out an answer or its reasoning."),
    "answer_not_labelled": _in_preflight(Policy.WARN, "An answer is in the batch, but not wholly among the labels."),
    "tool_calls_dropped": _in_preflight(Policy.WARN, "The rendered text lacks tool calls or their definitions."),
    "weight_ignored": _in_preflight(Policy.WARN, "An answer with weight 0 is trained on."),
    "prompt_differs": _in_preflight(Policy.WARN, "An answer is trained after other text than the generation prompt."),
    "prompt_merges": _in_preflight(Policy.WARN, "Most answers are trained after other tokens than their prompt has."),
    "unknown_roles": _in_preflight(Policy.WARN, "The chat template leaves out a turn, or doesn't know its role."),
    "empty_answers": _in_preflight(Policy.WARN, "Rows have a blank answer, or none."),
    # The model and the arguments.
    "nothing_trainable": _in_preflight(Policy.STOP, "Every parameter is frozen."),
    "fp16_weights": _in_preflight(Policy.STOP, "fp16=True meets trainable float16 weights."),
    "generation_config": _in_preflight(Policy.STOP, "The model's generation config can't be saved."),
    "best_metric": _in_preflight(Policy.STOP, "Evaluation won't give metric_for_best_model."),
    "target_unmatched": _in_preflight(Policy.WARN, "The adapter's config names a layer that the model lacks."),
    "tied_head_parted": _in_preflight(Policy.WARN, "The adapter trains a tied head apart from the embeddings."),
    "end_unlearnable": _in_preflight(Policy.WARN, "The frozen head's row for the end of a turn is untrained."),
    "not_reloadable": _in_preflight(Policy.WARN, "The model has trainable tensors that its config wouldn't build."),
    # Tips, and what preflight left out.
    "padding": _in_preflight(Policy.NOTE, "Over a third of the work is padding."),
    "fast_steps": _in_preflight(Policy.NOTE, "fast_steps should be at least 1.3x as fast."),
    "unchecked": _in_preflight(Policy.NOTE, "A check could not be made. The name goes on to say which."),
    # The updates.
    "no_gradient": Finding(Policy.WARN, "steps", "Trainable tensors get no gradient, or only zeros."),
    "not_moved": Finding(Policy.WARN, "steps", "Trainable tensors are not changed by the optimizer."),
    "updates_round_away": Finding(Policy.WARN, "steps", "Most updates are too small for the weights' 16-bit type."),
    "long_warm_up": Finding(Policy.WARN, "steps", "The warm-up has more steps than the run."),
    "no_learning_rate": Finding(Policy.WARN, "steps", "The learning rate was 0 throughout."),
    "no_update": Finding(Policy.WARN, "steps", "The run ended while the fp16 scaler was still skipping every step."),
    # The scale of the loss.
    "inflated_loss": Finding(Policy.WARN, "loss_scaling", "Accumulation multiplies a loss that ignores the count."),
    "stock_scale_wrong": Finding(
        Policy.WARN, "loss_scaling", "This transformers scales the gradient wrongly under accumulation.", "loss_scaling"
    ),
    "loss_scale_unconfirmed": Finding(
        Policy.WARN, "loss_scaling", "Your compute_loss may count a mean once for each micro-batch.", "loss_scaling"
    ),
    "backward_scale_unconfirmed": Finding(
        Policy.WARN, "loss_scaling", "Your training_step calls backward with a loss of unknown scale.", "loss_scaling"
    ),
    # What is saved.
    "best_is_worst": Finding(Policy.WARN, "checkpoints", "greater_is_better=True is set for a loss."),
    "best_unsaved": Finding(Policy.WARN, "checkpoints", "A step that was not saved scored best."),
    "last_not_evaluated": Finding(Policy.WARN, "checkpoints", "Training went on after the last and best evaluation."),
    "unsaved_weights": Finding(
        Policy.WARN, "checkpoints", "peft loads a checkpoint without some trained tensors.", "unsaved_weights"
    ),
    "unresumable": Finding(
        Policy.WARN, "checkpoints", "A checkpoint holds an object that torch refuses to unpickle.", "unresumable"
    ),
    "base_stop_tokens": Finding(
        Policy.WARN, "checkpoints", "An adapter's turns end in a token at which its base goes on.", "base_stop_tokens"
    ),
}


def row_of(name: str) -> Finding | None:
    """The table's row for a name, or None for a user's own check. An evaluation set's finding has its plain name's."""
    plain = name if name in FINDINGS else name.removeprefix(EVALUATION_PREFIX)
    return FINDINGS.get("unchecked" if plain.startswith(UNCHECKED_PREFIX) else plain)


def is_accepted(name: str, accepted: Collection[str]) -> bool:
    """Whether ``accept_findings`` covers a name. A plain name covers the evaluation sets too."""
    return name in accepted or name.removeprefix(EVALUATION_PREFIX) in accepted


@dataclass(frozen=True)
class Found:
    """One case of a finding in a run: its name, what was seen and what to do, and the policy that holds for it."""

    name: str
    message: str
    policy: Policy
    event: str = PREFLIGHT_EVENT

    @property
    def acts(self) -> bool:
        """Whether it changes the run, by a stop or a cure."""
        return self.policy in (Policy.STOP, Policy.CURE)

    @classmethod
    def of(cls, name: str, message: str, *, certain: bool = True, intended: bool = False) -> "Found":
        """By the table. What is not ``certain`` is at most a warning, and what is plainly ``intended`` is a note."""
        row = row_of(name)
        if row is None:
            return cls(name, message, Policy.WARN, "finding")
        if intended or row.policy is Policy.NOTE:
            return cls(name, message, Policy.NOTE, row.event)
        return cls(name, message, row.policy if certain else Policy.WARN, row.event)


def line_to_accept(names: Iterable[str]) -> str:
    """The setting that accepts these findings, as it is written in Python."""
    return "accept_findings=[{}]".format(", ".join(f'"{name}"' for name in dict.fromkeys(names)))


def check_accepted(names: Iterable[str], own_checks: Collection[str] | None) -> None:
    """Refuses a name in ``accept_findings`` that is neither in the table nor one of the user's own checks.

    Those are added after the config is built. Until they are known, only a near miss of a known name is refused.
    """
    for name in names:
        if row_of(name) or name in (own_checks or ()):
            continue
        known = [*FINDINGS, *(own_checks or ())]
        if name.startswith(EVALUATION_PREFIX):
            known += [EVALUATION_PREFIX + plain for plain, row in FINDINGS.items() if row.event == PREFLIGHT_EVENT]
        cutoff = _SURELY_A_TYPO if own_checks is None else 0
        if nearest := difflib.get_close_matches(name, known, n=1, cutoff=cutoff):
            raise ConfigError(f"accept_findings names {name!r}, which is no finding. Did you mean {nearest[0]!r}?")
