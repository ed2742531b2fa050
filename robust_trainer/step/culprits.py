"""Names the rows that caused a fault, as indices into the user's dataset and as text."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .. import randomness
from ..compat.adapter import Batch
from ..compat.recomputation import checkpointed
from ..engines import Engine
from ..task import Task
from .fast.memory_model import keeping_activations
from .pieces import IGNORED
from .trial import sequences_by_row, trial_mode

_MOST_ROWS = 1000
_MOST_TEXTS = 8
_MOST_TRIED = 64
_TEXT_LENGTH = 400


@dataclass
class Culprits:
    """The rows that may be at fault. ``indices`` is None where the data has none."""

    indices: list[int] | None = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    is_narrowed: bool = False  # Whether other rows were cleared.

    def details(self) -> dict[str, Sequence[object]]:
        """The keys of an event."""
        rows = self.texts[:_MOST_TRIED] if self.indices is None else self.indices[:_MOST_ROWS]
        return {"rows": rows, "texts": self.texts[:_MOST_TEXTS]}

    @property
    def numbers(self) -> str:
        """The first few indices, as a phrase."""
        indices = self.indices or []
        more = f" and {len(indices) - 8} more" if len(indices) > 8 else ""
        return f"dataset rows {', '.join(map(str, indices[:8]))}{more}"

    def __str__(self) -> str:
        if not self.indices:
            return f"the batch begins {self.texts[0][:120]!r}" if self.texts else "its rows are unknown"
        return f"{self.numbers}, among them {self.texts[0][:120]!r}"

    @classmethod
    def joined(cls, of_ranks: list["Culprits"]) -> "Culprits":
        """Those of all ranks, or of the ranks that have narrowed theirs down."""
        parts = [part for part in of_ranks if part.is_narrowed] or of_ranks
        has_indices = all(part.indices is not None for part in parts)
        indices = sorted({index for part in parts for index in part.indices or ()}) if has_indices else None
        return cls(indices, [text for part in parts for text in part.texts], parts[0].is_narrowed)


@dataclass
class _Sequence:
    """One sequence of a batch."""

    inputs: dict[str, torch.Tensor]  # As a batch of its own, without padding.
    padded: list[int]  # The whole row of the batch that it is in.

    @property
    def ids(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist()


def _under_plain_names(batch: Batch) -> Batch:
    """A preference trainer's batch may have its tokens only under names like ``prompt_input_ids``."""
    if not isinstance(batch, Mapping) or "input_ids" in batch:
        return batch
    name = next((name for name in batch if "input_ids" in str(name)), "input_ids")
    return {"input_ids": batch.get(name), "attention_mask": batch.get(name.replace("input_ids", "attention_mask"))}


def _sequences(batch: Batch) -> list[_Sequence]:
    batch = _under_plain_names(batch)
    found = []
    for row, in_row in enumerate(sequences_by_row(batch)):
        padded = batch["input_ids"][row].tolist()
        found += [_Sequence(inputs, padded) for inputs in in_row]
    return found


class RowNamer:
    """Finds this rank's culprits. It never raises, as the fault that is being reported matters more."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self._engine = engine
        self._task = task

    def as_text(self, batch: Batch) -> Culprits:
        """For rows that are not the training set's."""
        return Culprits(None, self._texts(_sequences(batch)))

    def among(self, rows: list[list[int]]) -> Culprits:
        sequences = [_Sequence({"input_ids": torch.tensor([ids])}, ids) for ids in rows]
        return self._described(sequences, is_narrowed=False)

    def in_batch(self, batch: Batch) -> Culprits:
        return self._described(_sequences(batch), is_narrowed=False)

    def in_step(
        self, batches: list[Batch], spoiled: list[Batch], is_guilty: Callable[[float], bool] | None
    ) -> Culprits:
        """``spoiled`` are the micro-batches that are known to be at fault, and ``is_guilty`` judges one row's loss."""
        suspects = [sequence for batch in spoiled or batches for sequence in _sequences(batch)]
        guilty = []
        if is_guilty and not self._engine.is_sharded and len(suspects) <= _MOST_TRIED:
            with contextlib.suppress(Exception):
                if not any(self._task.why_not_by_rows(self._engine.trainer, batch) for batch in batches):
                    guilty = self._tried(suspects, is_guilty)
        return self._described(guilty or suspects, is_narrowed=bool(guilty or spoiled))

    def _tried(self, suspects: list[_Sequence], is_guilty: Callable[[float], bool]) -> list[_Sequence]:
        """Each goes through the bare model alone, without a gradient, so no override, metric or other rank sees it."""
        device = self._engine.trainer.args.device
        guilty = []
        layers = checkpointed(self._engine.trainer.model)  # With them, aLoRA would wait for a backward pass.
        with trial_mode(self._engine, with_gradient=False) as model, keeping_activations(layers):
            for suspect in suspects:
                inputs = {
                    name: values.to(device)
                    for name, values in suspect.inputs.items()
                    if name in ("input_ids", "labels")
                }
                has_labels = (inputs["labels"][:, 1:] != IGNORED).any()
                if has_labels and is_guilty(float(model(**inputs, use_cache=False).loss)):
                    guilty.append(suspect)
        return guilty

    def _described(self, sequences: list[_Sequence], is_narrowed: bool) -> Culprits:
        indices = None
        with contextlib.suppress(Exception), randomness.preserved():
            spellings = [[sequence.ids, sequence.padded] for sequence in sequences]
            indices = self._task.indices_of(self._engine.trainer, spellings) if sequences else []
        return Culprits(indices, self._texts(sequences), is_narrowed)

    def _texts(self, sequences: list[_Sequence]) -> list[str]:
        half = _TEXT_LENGTH // 2
        texts = [self._engine.adapter.decoded(sequence.ids) for sequence in sequences[:_MOST_TRIED]]
        return [text if len(text) <= _TEXT_LENGTH else f"{text[:half]} ... {text[-half:]}" for text in texts]
