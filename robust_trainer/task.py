"""``Task``: what differs between kinds of trainer, such as SFT and DPO."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from transformers import Trainer

from .compat.adapter import Batch, TrainerAdapter
from .record.events import Events
from .record.findings import Findings

if TYPE_CHECKING:
    from .preflight import Check, Cure
    from .step.rows.table import RowTable

OWN_LOSS = "this trainer has a loss of its own"


class Task:
    """What the guards need to know of a trainer's data and loss.

    These defaults suit any ``Trainer``: no labels are counted, and no batch is cut, as its rows may belong together.
    """

    knows_loss = False  # Whether the loss is a cross-entropy over tokens, which thresholds and scaling may rely on.
    checks: Sequence["Check"] = ()  # Preflight's checks of the data.
    cures: Mapping[str, "Cure"] = {}  # For what those checks find, by the finding's name.
    token_columns: tuple[str, ...] | None = None  # What a resume recognises the rows by. None is every column.

    def constructing(self, adapter: TrainerAdapter) -> contextlib.AbstractContextManager[None]:
        """Is held around stock's ``__init__``."""
        return contextlib.nullcontext()

    def begin(self, trainer: Trainer, findings: Findings, events: Events) -> None:
        """Is called in each ``train()``, once it is known what it resumes from, and before any check."""

    def count_labels(self, inputs: Batch) -> torch.Tensor | None:
        """How many labels a batch has to learn from, if that can be told."""
        return None

    def indices_of(self, trainer: Trainer, rows: list[list[list[int]]]) -> list[int] | None:
        """The places of rows in the user's dataset. Each is given by its tokens, without and with its padding."""
        return None

    def row_table(self, trainer: Trainer, dataset: object) -> "RowTable":
        """The number and the source of each row of one of the trainer's datasets. Asked only if it ``knows_loss``."""
        raise NotImplementedError

    def given_dataset(self, trainer: Trainer) -> object:
        """The training set as the user gave it."""
        return trainer.train_dataset

    def has_other_rows_alone(self) -> bool:
        """Whether the training set is prepared into other rows for one rank than for several."""
        return False

    def why_not_by_rows(self, trainer: Trainer, inputs: Batch) -> str | None:
        """Why this batch can't be cut into its rows."""
        return "this trainer's batches can't be cut"

    def why_not_summed(self, trainer: Trainer) -> str | None:
        """Why the losses of a batch's pieces would not add up to its own."""
        return OWN_LOSS

    def why_not_own_loss(self, trainer: Trainer) -> str | None:
        """Why a cross-entropy of ours can't stand in for the trainer's loss."""
        return OWN_LOSS

    def model_has_own_loss(self, trainer: Trainer) -> bool:
        """Whether the user wrote the model's loss. A short trial may miss a term that is small, or rare."""
        return False
