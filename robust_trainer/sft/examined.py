"""One dataset under examination, with all that preflight's checks of it share."""

from dataclasses import dataclass

from transformers import PreTrainedModel, Trainer

from ..compat.preparation import Preparation
from .sample import Sample
from .source import Source

_IF_MASKED = "Check the labels or masks in the data, the collator's response template, and that max_length leaves room."


@dataclass
class Examined:
    """The training set or an evaluation set. The earlier checks fill in what the later ones need."""

    trainer: Trainer
    model: PreTrainedModel
    source: Source  # The rows as the user gave them.
    preparation: Preparation  # The rows as trl has made them, and the settings that it did so with.
    given_rows: int | None  # None for a stream.
    kept_rows: int | None
    may_run_user_code: bool = False  # Only in the forked child. Elsewhere only stored columns are read.
    training: "Examined | None" = None  # Of an evaluation set.
    sample: Sample | None = None  # Some rows, as the real collator gives them.
    truncation_remedy: str | None = None  # Set if max_length takes whole answers away.

    @property
    def is_trained_on(self) -> bool:
        return self.preparation.evaluation_set is None

    @property
    def remedy_for_no_labels(self) -> str:
        return self.truncation_remedy or _IF_MASKED
