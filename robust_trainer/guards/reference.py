"""The guards that take the reference of a trainer like DPO, and the generations of one like GRPO, through a resume."""

from collections.abc import Mapping
from pathlib import Path

import datasets
import torch
from safetensors.torch import load_file, save_file

from ..checkpoints import any_data, other_run, weights
from ..compat import alignment
from ..compat.hooks import Handler, Hook, Original
from ..engines.tensors import plain_name, unwrapped
from ..formats import Part
from ..session import Session
from ..storage.base import step_of
from .base import Guard
from .checkpoints import Checkpoints

REFERENCE_FILE = "robust_reference.safetensors"
_SAMPLED_TENSORS = 16


class FixedReference(Guard):
    """Stops a resume whose reference model is another than the run began with."""

    name = "checkpoints"
    part = "reference"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._samples: dict[str, list[float]] = {}
        self._is_rounded = False

    def before_train(self) -> None:
        reference = alignment.reference_model(self.trainer)
        if reference is None or alignment.first_reference_update(self.trainer) or self.session.engine.is_sharded:
            return
        held = _weights_of(reference)
        names = [name for name, weight in held.items() if weight.is_floating_point() and not weight.is_meta]
        sampled = names[:: max(len(names) // _SAMPLED_TENSORS, 1) | 1]
        self._samples = {name: weights.sample_of(held[name]) for name in sampled}
        self._is_rounded = any(held[name].element_size() < 4 for name in sampled)

    def state_dict(self) -> Part:
        return {"samples": self._samples, "is_rounded": self._is_rounded} if self._samples else {}

    def on_resume(self, parts: Mapping[str, Part]) -> None:
        if not any(self.session.ranks.gather(self._differs_from(parts.get(self.part, {})))):
            return
        message = (
            f"The reference model has other weights than {_start_of(self.session).name} was trained against. Give "
            "the same ref_model, or with none the model that the run began from."
        )
        self.findings.add("base_changed", message)
        self.findings.enforce(self.session.ranks)

    def _differs_from(self, saved: Part) -> bool:
        was = saved.get("samples", {})
        are_both_rounded = self._is_rounded and saved.get("is_rounded", False)
        shared = was.keys() & self._samples.keys()
        return any(other_run.values_differ(was[name], self._samples[name], are_both_rounded) for name in shared)


class MovingReference(Guard):
    """Saves the reference model that ``sync_ref_model`` moves, which stock would set back to its start."""

    name = "checkpoints"
    part = "moving_reference"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._first_update = alignment.first_reference_update(self.trainer)

    def before_train(self) -> None:
        if not (self._first_update and self.session.start):
            return
        checkpoint = _start_of(self.session)
        has_moved = (step_of(checkpoint.name) or self._first_update) >= self._first_update
        if has_moved and not (checkpoint / REFERENCE_FILE).is_file():
            message = (
                f"{checkpoint.name} lacks the reference model that sync_ref_model had moved, as stock and sharded "
                "engines don't save it. It would be set back to its start. Load these weights in a new run."
            )
            self.findings.add("unsaved_state", message)
        self.findings.enforce(self.session.ranks)

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.SAVE_OPTIMIZER: self._save} if self._first_update else {}

    def _save(self, save_optimizer: Original, output_dir: str) -> None:
        save_optimizer(output_dir)
        if self.session.engine.is_sharded:
            message = "A sharded reference model is not saved, so a resume with sync_ref_model will stop and say so."
            self.events.once("inexact_resume", message)
        elif self.trainer.args.should_save:
            held = {name: weight.detach().contiguous() for name, weight in self._weights().items()}
            save_file(held, Path(output_dir, REFERENCE_FILE))

    def state_dict(self) -> Part:
        return {"step": int(self.trainer.state.global_step)} if self._first_update else {}

    def on_train_begin(self) -> None:
        if self._first_update and self.session.start:
            self._load(_start_of(self.session))

    def on_rollback(self, parts: Mapping[str, Part]) -> None:
        if self._first_update and self.part in parts:
            self._load(self.session.storage.path / f"checkpoint-{parts[self.part]['step']}")

    def _load(self, checkpoint: Path) -> None:
        if not (checkpoint / REFERENCE_FILE).is_file():
            return
        saved = load_file(checkpoint / REFERENCE_FILE)
        with torch.no_grad():
            for name, weight in self._weights().items():
                weight.copy_(saved[name])

    def _weights(self) -> dict[str, torch.Tensor]:
        return _weights_of(self.trainer.ref_model)


class PrecomputedReference(Guard):
    """Keeps the reference's log-probabilities the unbroken run's, where trl computes them only once it needs them.

    Without a reference model trl takes the trained one, which on a resume already has the checkpoint's weights.
    """

    name = "checkpoints"
    part = "precomputed"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._is_needed = alignment.precomputes_late(self.trainer)
        self._of_evaluation: Part = {}

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.LOAD_WEIGHTS: self._precompute_first} if self._is_needed else {}

    def _precompute_first(self, load: Original, /, *args: object, **kwargs: object) -> object:
        alignment.precompute_for_training(self.adapter)
        return load(*args, **kwargs)

    def state_dict(self) -> Part:
        is_due = self._is_needed and not self._of_evaluation
        if is_due and (columns := alignment.precomputed_for_evaluation(self.trainer)):
            self._of_evaluation = {"columns": columns, "rows": self._evaluation_rows()}
        return self._of_evaluation

    def load_state_dict(self, saved: Part) -> None:
        if saved and self._is_needed and saved["rows"] == self._evaluation_rows():
            alignment.restore_for_evaluation(self.trainer, saved["columns"])

    def _evaluation_rows(self) -> Part:
        rows = self.trainer.eval_dataset
        return any_data.describe_table(rows, rows.column_names) if isinstance(rows, datasets.Dataset) else {}


class Generations(Guard):
    """Says when a resume has lost completions that the next steps would have trained on."""

    name = "checkpoints"

    def on_resume(self, parts: Mapping[str, Part]) -> None:
        checkpoints = self.session.guard(Checkpoints)
        together = alignment.micro_batches_per_generation(self.trainer)
        if checkpoints is None or not checkpoints.batches_trained % together:
            return
        if self.trainer.state.global_step < self.trainer.state.max_steps:
            message = (
                f"This resume is not exact. Completions are generated for {together} micro-batches at a time and are "
                "not saved, so the rest of these are generated anew. To avoid that, make save_steps times "
                f"gradient_accumulation_steps a multiple of {together}."
            )
            self.events.once("inexact_resume", message)


def _start_of(session: Session) -> Path:
    """The checkpoint that the run resumes from."""
    return Path(str(session.start))


def _weights_of(reference: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {plain_name(name): weight for name, weight in unwrapped(reference).named_parameters()}
