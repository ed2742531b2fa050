"""The table of findings: each thing that can be wrong with a run's data, model or settings, and what is done about it.

It imports no torch, so that the report and the manual can read it.
"""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from .errors import (
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    MemoryExhaustedError,
    PreflightError,
    RobustTrainerError,
)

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


def _in_preflight(policy: Policy, meaning: str) -> Finding:
    return Finding(policy, "preflight", meaning, PREFLIGHT_EVENT)


def _stop_if_severe(meaning: str) -> Finding:
    """One of preflight's that release 0.1 only warned of."""
    return Finding(Policy.STOP, "preflight", meaning, PREFLIGHT_EVENT, reach=Reach.NEW_RUNS)


def _cured_at_the_start(meaning: str, cure: str, guard: str = "preflight", event: str = PREFLIGHT_EVENT) -> Finding:
    return Finding(Policy.CURE, guard, meaning, event, cure, Reach.FROM_STEP_1)


def _stop_of_a_resume(meaning: str) -> Finding:
    """A refused resume has trained nothing, so it is recorded with preflight's findings."""
    return Finding(Policy.STOP, "checkpoints", meaning, PREFLIGHT_EVENT, error=CheckpointError)


FINDINGS = {
    # The rows.
    "no_labels": _in_preflight(Policy.STOP, "No row has a label to learn from."),
    "token_ids": _in_preflight(Policy.STOP, "A token id lies outside the embedding."),
    "template_fails": _in_preflight(Policy.STOP, "The chat template raises an error on the data."),
    "answers_dropped": _in_preflight(Policy.STOP, "The chat template renders no answer at all."),
    "answers_lost": _stop_if_severe("Rows reach max_length before their answer starts."),
    "rows_dropped": _stop_if_severe("trl removed rows whose labels are all masked."),
    "rows_without_labels": _stop_if_severe("Rows reach the model with nothing to learn."),
    "eval_overlap": _stop_if_severe("Evaluation rows are also trained on."),
    "answers_cut": _in_preflight(Policy.WARN, "Rows lose tokens to max_length."),
    "rows_uncut": _cured_at_the_start("Rows exceed max_length, which this trl doesn't apply.", "They are cut."),
    "bad_rows": Finding(Policy.STOP, "steps", "Over 1% of the rows can't be read or collated.", error=DataError),
    "masks_lost": _cured_at_the_start(
        "Tokens are trained on that the rows' own labels or masks leave out.", "The masks are laid over the labels."
    ),
    "double_bos": _cured_at_the_start(
        "Rows start with two BOS tokens.", "The one that the tokenizer added is dropped."
    ),
    "eos_never_trained": _cured_at_the_start(
        "No label is a stop token, so the model won't learn to stop.",
        "Only the padding is masked, and no row's own EOS.",
    ),
    # The conversations.
    "answer_not_rendered": _stop_if_severe("The chat template leaves out an answer or its reasoning."),
    "tool_calls_dropped": _stop_if_severe("The rendered text lacks tool calls or their definitions."),
    "weight_ignored": _cured_at_the_start("An answer with weight 0 is trained on.", "That answer is masked."),
    "not_as_served": _cured_at_the_start(
        "trl's masks for assistant_only_loss may not be those of the served prompts.",
        "The saved template gives each answer its prompt. That is done without a message.",
    ),
    "calls_garbled": _cured_at_the_start(
        "The chat template would get padded nulls, or arguments of a type that it garbles.",
        "It gets what was meant. That is done without a message.",
    ),
    "answer_not_labelled": _in_preflight(Policy.WARN, "An answer is in the batch, but not wholly among the labels."),
    "prompt_differs": _in_preflight(Policy.WARN, "An answer is trained after other text than the generation prompt."),
    "prompt_merges": _in_preflight(Policy.WARN, "Most answers are trained after other tokens than their prompt has."),
    "unknown_roles": _in_preflight(Policy.WARN, "The chat template leaves out a turn, or doesn't know its role."),
    "empty_answers": _in_preflight(Policy.WARN, "Rows have a blank answer, or none."),
    # The model and the arguments.
    "nothing_trainable": _in_preflight(Policy.STOP, "Every parameter is frozen."),
    "fp16_weights": _in_preflight(Policy.STOP, "fp16=True meets trainable float16 weights."),
    "generation_config": _in_preflight(Policy.STOP, "The model's generation config can't be saved."),
    "best_metric": _in_preflight(Policy.STOP, "Evaluation won't give metric_for_best_model."),
    "target_unmatched": _stop_if_severe("The adapter's config names a layer that the model lacks."),
    "end_unlearnable": _stop_if_severe("The frozen head's row for the end of a turn is untrained."),
    "tied_head_parted": _cured_at_the_start(
        "The adapter trains a tied head apart from the embeddings.",
        "The model and its config are untied when the adapter is merged.",
    ),
    "not_reloadable": _in_preflight(Policy.WARN, "The model has trainable tensors that its config wouldn't build."),
    # The audit and the rehearsal.
    "rows_leak": _cured_at_the_start(
        "Rows share a sequence and see each other.", "They are run without a cache, or as padded rows."
    ),
    "padding_leaks": _cured_at_the_start("Padding changes what a row computes.", "Rows are padded on the right."),
    "head_bypassed": _stop_if_severe("trl's loss leaves out a part of the model's head."),
    "save_fails": _stop_if_severe("The config, the tokenizer or the arguments can't be saved."),
    "evaluation_fails": _stop_if_severe("The model fails on an evaluation batch."),
    "row_fails": _stop_if_severe("The model fails on the longest row."),
    "row_too_large": Finding(
        Policy.STOP,
        "preflight",
        "The longest row, or its batch if that can't be cut, doesn't fit in memory.",
        PREFLIGHT_EVENT,
        reach=Reach.NEW_RUNS,
        error=MemoryExhaustedError,
    ),
    # Tips, and what was left out.
    "padding": _in_preflight(Policy.NOTE, "Over a third of the work is padding."),
    "fast_steps": _in_preflight(Policy.NOTE, "fast_steps should be at least 1.3x as fast."),
    "mean_of_means": _in_preflight(Policy.NOTE, "Micro-batches or ranks count alike, however many labels they have."),
    "unchecked": _in_preflight(Policy.NOTE, "A check could not be made. The name goes on to say which."),
    # The updates.
    "no_gradient": _cured_at_the_start(
        "Trainable tensors get no gradient.",
        "Where reentrant checkpointing cuts them off, the embeddings' output requires a gradient.",
        "steps",
        "finding",
    ),
    "router_loss_cut": _cured_at_the_start(
        "Reentrant checkpointing leaves a router's auxiliary loss without a gradient.",
        "Layers are recomputed with use_reentrant=False.",
        "steps",
        "finding",
    ),
    "updates_round_away": _cured_at_the_start(
        "Most updates are too small for the weights' 16-bit type.",
        "Each update is made in float32 and rounded stochastically.",
        "steps",
        "finding",
    ),
    "not_moved": Finding(
        Policy.STOP, "steps", "Trainable tensors are not changed by the optimizer.", reach=Reach.NEW_RUNS
    ),
    "often_skipped": Finding(
        Policy.STOP,
        "steps",
        "Over a quarter of the recent steps were skipped.",
        reach=Reach.NEW_RUNS,
        error=DivergedError,
    ),
    "long_warm_up": Finding(Policy.WARN, "steps", "The warm-up has more steps than the run."),
    "no_learning_rate": Finding(Policy.WARN, "steps", "The learning rate was 0 throughout."),
    "no_update": Finding(Policy.WARN, "steps", "The run ended while the fp16 scaler was still skipping every step."),
    # The scale of the loss.
    "inflated_loss": _cured_at_the_start(
        "The loss, or a term of it, counts once for each micro-batch or rank.",
        "It counts once for the step.",
        "loss_scaling",
        "finding",
    ),
    "stock_scale_wrong": _cured_at_the_start(
        "This transformers scales the gradient wrongly under accumulation.",
        "The scale is corrected.",
        "loss_scaling",
        "loss_scaling",
    ),
    "loss_scale_unconfirmed": Finding(
        Policy.WARN, "loss_scaling", "Your compute_loss may count a mean once for each micro-batch.", "loss_scaling"
    ),
    "backward_scale_unconfirmed": Finding(
        Policy.WARN, "loss_scaling", "Your training_step calls backward with a loss of unknown scale.", "loss_scaling"
    ),
    # What is saved.
    "best_is_worst": _cured_at_the_start(
        "The highest value of a loss or an error rate is taken for the best.", "The lowest is.", "checkpoints"
    ),
    "best_unsaved": Finding(
        Policy.CURE,
        "checkpoints",
        "A step that would not be saved scores best.",
        cure="It is saved.",
        reach=Reach.NEW_RUNS,
    ),
    "last_not_evaluated": Finding(
        Policy.CURE,
        "checkpoints",
        "The last step would be no candidate for the best.",
        cure="It is evaluated.",
        reach=Reach.NEW_RUNS,
    ),
    "unsaved_weights": Finding(
        Policy.CURE,
        "checkpoints",
        "peft would load a checkpoint without some trained tensors.",
        "unsaved_weights",
        cure="They are added to the adapter's file.",
    ),
    "unsaved_state": Finding(
        Policy.STOP, "checkpoints", "Registered state can't be saved.", "unsaved_state", error=CheckpointError
    ),
    "unresumable": Finding(
        Policy.WARN, "checkpoints", "A checkpoint holds an object that torch refuses to unpickle.", "unresumable"
    ),
    "base_stop_tokens": Finding(
        Policy.WARN, "checkpoints", "An adapter's turns end in a token at which its base goes on.", "base_stop_tokens"
    ),
    # A resume.
    "base_changed": _stop_of_a_resume("The base model is another than the checkpoint's."),
    "data_changed": _stop_of_a_resume("Over half of the rows are others than the checkpoint's."),
    "model_changed": _stop_of_a_resume("A changed setting would make the loaded weights compute something else."),
    "rate_changed": Finding(
        Policy.CURE,
        "checkpoints",
        "Stock would keep the checkpoint's learning rate, decay or betas.",
        PREFLIGHT_EVENT,
        cure="The new values apply.",
        error=CheckpointError,
    ),
    "own_signal_handler": Finding(
        Policy.CURE,
        "signals",
        "The script handles a SIGUSR1 or SIGHUP that would end the run.",
        cure="The step is saved, the handler is called, and the run goes on.",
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
