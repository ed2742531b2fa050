"""The guard that runs before step 1 what would otherwise first run, and fail, hours into the job."""

import pickle
from collections.abc import Mapping
from typing import Any

import datasets
import torch
from accelerate.utils import release_memory

from .. import randomness
from ..compat.adapter import Batch
from ..compat.overrides import overrides
from ..compat.preparation import evaluates, evaluation_sets
from ..engines import Feature
from ..engines.tensors import is_out_of_memory
from ..preflight import child, fork_errors
from ..step import layouts, rehearsal
from ..step.culprits import RowNamer
from ..step.isolation import CannotTry
from ..step.pieces import is_joined
from ..step.rehearsal import Longest
from ..step.shortage import remedy_for_a_row
from ..step.trial import sequences
from .first_batch import FirstBatchGuard
from .replay import Replay

_OWN_BATCHES = ("get_train_dataloader", "get_batch_samples", "_prepare_inputs", "training_step")
_OWN_EVALUATION = ("evaluate", "_evaluate", "get_eval_dataloader", "evaluation_loop", "prediction_step")
_OWN_SAVES = ("_save", "save_model", "_save_checkpoint")
_CONTROL_TOKENS = 8
_EVALUATED_ROWS = 2  # The longest, and one that is padded to it. More would only show a shortage, which stops nothing.


class Rehearsal(FirstBatchGuard):
    """Tries a save's small files, the longest training batch, and a batch of each evaluation set."""

    part = "rehearsal"

    def examine(self, inputs: Batch, count: object) -> None:
        if self.session.ranks.is_owner and not overrides(self.trainer, *_OWN_SAVES):
            self._save()
        self.run_longest(inputs, min(self.trainer.args.eval_batch_size, _EVALUATED_ROWS))

    def _save(self) -> None:
        if why := rehearsal.why_not_saved(self.adapter):
            will_save = self.trainer.args.save_strategy != "no"
            message = f"{why}, so the first save would fail. Keep only plain values in it."
            self.findings.add("save_fails", message, certain=will_save)

    def run_longest(self, inputs: Batch, evaluated_rows: int) -> None:
        """Each rank by itself. ``inputs`` is a batch of the run, to tell a row's fault from the rehearsal's own."""
        if not self.session.task.knows_loss:  # The status says so.
            return
        try:
            if why := self._why_no_passes(inputs):
                raise CannotTry(why)
            training, of_sets = self._collated(evaluated_rows)
            if training.error:
                raise CannotTry(training.error)
            if rehearsal.row_lengths(self.trainer.train_dataset) is None:
                self.leave_out("longest row", "the dataset doesn't store its tokens")
            else:
                self._train_on(training, inputs)
            for name, longest in of_sets.items():
                self._evaluate_on(name, longest, inputs)
        except Exception as error:
            self.leave_out("longest row", error)

    def _why_no_passes(self, inputs: Batch) -> str | None:
        if self.session.engine.is_sharded:
            return "under a sharded engine, a rank that failed in a pass would leave the others waiting"
        if overrides(self.trainer, *_OWN_BATCHES):
            return "your trainer makes its own batches or steps"
        if not layouts.is_text(inputs) or self.session.task.count_labels(inputs) is None:
            return "the batches are not text with its labels"
        if self.trainer.args.n_gpu > 1:
            return "DataParallel spreads each batch over several devices"
        return None if _has_rows(self.trainer.train_dataset) else "a stream can't be searched"

    def _collated(self, evaluated_rows: int) -> tuple[Longest, dict[str, Longest]]:
        """A dataset or a collator that may hold state is called in a forked child."""
        trainer = self.trainer
        is_evaluated = evaluates(trainer.args) and not overrides(trainer, *_OWN_EVALUATION)
        sets = evaluation_sets(trainer.eval_dataset if is_evaluated else None)
        sets = {name: rows for name, rows in sets.items() if _has_rows(rows)}

        def of_set(name: str) -> Longest:
            full = rehearsal.collate_longest(self.adapter, sets[name], trainer.args.eval_batch_size)
            if full.error or evaluated_rows == trainer.args.eval_batch_size:
                return full
            return rehearsal.collate_longest(self.adapter, sets[name], evaluated_rows)

        def collate() -> tuple[Longest, dict[str, Longest]]:
            of_sets = {name: of_set(name) for name in sets}
            return rehearsal.collate_longest(self.adapter, trainer.train_dataset, self.adapter.batch_size), of_sets

        are_tables = all(getattr(rows, "format", {}).get("type", "custom") != "custom" for rows in sets.values())
        if Replay(self.session).is_needed() or not are_tables:
            training, of_sets = pickle.loads(child.run(lambda: pickle.dumps(fork_errors.refused(collate))))
            with randomness.preserved():  # An error would stop the run, so it must show in this process too.
                return training, of_sets | {name: of_set(name) for name in sets if of_sets[name].error}
        with randomness.preserved():
            return collate()

    @property
    def _has_own_loss(self) -> bool:
        return bool(overrides(self.trainer, "compute_loss") or getattr(self.trainer, "compute_loss_func", None))

    def _failure(self, batch: Batch, backward: bool) -> Exception | None:
        self.session.tick()
        error = rehearsal.failure_of(self.session.engine, batch, backward, self._has_own_loss)
        if error is not None and is_out_of_memory(error):
            release_memory()
        return error

    def _require_control(self, inputs: Batch) -> None:
        """If a few tokens of the first batch fail too, the fault is the rehearsal's, or step 1 will raise it."""
        ids = sequences(inputs)[0]["input_ids"][:, :_CONTROL_TOKENS]
        error = self._failure({"input_ids": ids, "attention_mask": ids.new_ones(ids.shape), "labels": ids}, False)
        # After a device-side assertion every pass fails, so that proves nothing.
        if error is not None and "device-side assert" not in str(error):
            raise error

    def _train_on(self, longest: Longest, inputs: Batch) -> None:
        # fast_steps fits each pass to the free memory, so stock's pass could need far more than the run ever does.
        is_fast = self.session.options.fast_steps
        batch = longest.alone if is_fast else longest.batch
        # DDP's static graph would take this backward pass for its first.
        backward = not (is_fast or self.session.engine.why_not(Feature.PIECES))
        if (error := self._failure(batch, backward)) is None:
            return
        self._require_control(inputs)
        row = self._described(longest.alone)
        if is_out_of_memory(error):
            self._judge_shortage(longest, row, backward)
        elif not (self._has_own_loss and longest.batch.keys() - rehearsal.MODEL_KEYS):
            remedy = "Lower max_length, or take that row out."
            if is_joined(longest.batch):
                remedy += " If the model can't take rows that share a sequence, turn off packing and padding_free."
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            message = f"The model fails on the longest row ({row}) with {cause}. {remedy}"
            self.findings.add("row_fails", message, certain=self._meets_every_row())

    def _judge_shortage(self, longest: Longest, row: str, backward: bool) -> None:
        """A batch that doesn't fit is no fault if the memory guard can take it in pieces."""
        session = self.session
        args = self.trainer.args
        if self._has_own_loss or session.options.fast_steps or getattr(args, "activation_offloading", False):
            raise CannotTry("memory ran out, but the run's own passes may need less")
        remedy = remedy_for_a_row(args)
        why = session.passes.planner.why_not_cut(longest.batch) if session.passes.recovers else None
        if why:
            remedy = "Lower per_device_train_batch_size and raise gradient_accumulation_steps to match."
            message = f"The batch of the longest row ({row}) doesn't fit in memory, and can't be cut: {why}. {remedy}"
        elif session.passes.recovers and len(sequences(longest.alone)) == 1 and self._failure(longest.alone, backward):
            message = f"A single row ({row}) doesn't fit in memory. {remedy}"
        else:
            return
        self.findings.add("row_too_large", message, certain=self._meets_every_row())

    def _meets_every_row(self) -> bool:
        args = self.trainer.args
        rows_per_step = self.adapter.batch_size * args.gradient_accumulation_steps * self.session.ranks.size
        is_by_epochs = args.max_steps <= 0 and args.num_train_epochs >= 1
        return is_by_epochs or self.trainer.state.max_steps * rows_per_step >= len(self.trainer.train_dataset)

    def _described(self, alone: Batch) -> str:
        culprits = RowNamer(self.session.engine, self.session.task).in_batch(alone)
        number = f"dataset row {culprits.indices[0]}, " if culprits.indices else ""
        return f"{number}{alone['input_ids'].numel():,} tokens"

    def _evaluate_on(self, name: str, longest: Longest, inputs: Batch) -> None:
        cause = longest.error
        if cause is None and isinstance(longest.batch, Mapping) and "labels" in longest.batch:
            error = self._failure(longest.batch, backward=False)
            lacks_inputs = self._has_own_loss and longest.batch.keys() - rehearsal.MODEL_KEYS
            if error is None or is_out_of_memory(error) or lacks_inputs:  # Evaluation takes large batches in pieces.
                return
            self._require_control(inputs)
            cause = f"{type(error).__name__}: {str(error)[:300]}"
        if cause:
            state = self.trainer.state
            is_reached = self.trainer.args.eval_steps is None or (state.eval_steps or 0) <= state.max_steps
            which = f"the evaluation set {name!r}" if name else "the evaluation set"
            message = f"The first evaluation would fail on the longest rows of {which} ({cause}). Mend or shorten them."
            self.findings.add("evaluation_fails", message, certain=is_reached)


def _has_rows(dataset: Any) -> bool:
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset | datasets.IterableDataset)
    return not is_stream and hasattr(dataset, "__len__") and len(dataset) > 0
