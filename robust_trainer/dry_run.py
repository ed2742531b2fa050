"""The dry run behind ``robust-trainer check``: a few real steps in a scratch folder, and the plan that they imply.

It changes the trainer's weights, so the trainer is of no use afterwards.
"""

import contextlib
import math
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from .attempt import DryRunOver
from .checkpoints.foresight import refuse_as_a_resume_would
from .compat import reporting
from .compat.adapter import Batch
from .compat.hooks import Hook, Original
from .compat.overrides import Call
from .compat.preparation import evaluation_sets, evaluation_strategy, groups_by_length
from .guards.learning import UPDATES
from .guards.rehearsal import Rehearsal
from .mixin import session_of
from .step.pieces import is_joined, pass_cost
from .step.rehearsal import row_lengths

STEPS = UPDATES + 1  # So that the findings on the first updates are made too.
_SIMULATED_BATCHES = 2000
_EVALUATED_BATCHES = 2


@dataclass
class RunPlan:
    """What the whole run will take. None is a figure that can't be known."""

    steps: int
    tokens: int | None
    longest_row: int | None
    memory_bytes: int  # The peak of one rank: on its GPU, or else in host memory.
    seconds: float  # Of training and evaluation.
    disk_bytes: int  # Of the checkpoints and the final model, at their most.


def dry_run(trainer: Trainer) -> RunPlan:
    """Raises what the run's start would. Nothing is saved, tracked, mirrored or pushed."""
    for callback in list(trainer.callback_handler.callbacks):
        if reporting.is_tracker(callback) or isinstance(callback, PrinterCallback | ProgressCallback):
            trainer.remove_callback(callback)
    meter = _Meter(trainer)
    trainer.add_callback(meter)
    session = session_of(trainer)
    if session.options.enabled("checkpoints"):
        refuse_as_a_resume_would(session)
    with (
        _scratch_folder(trainer),
        session.adapter.attach(Hook.TRAINING_STEP, meter.note_batch),
        contextlib.suppress(DryRunOver),
    ):
        trainer.train(resume_from_checkpoint=False)
    return meter.plan()


@contextlib.contextmanager
def _scratch_folder(trainer: Trainer) -> Iterator[None]:
    """Inside ``output_dir``, so that it is the run's own disk that is tried."""
    run_dir = Path(trainer.args.output_dir)
    scratch = run_dir / "_check"
    trainer.args.output_dir = str(scratch)
    try:
        yield
    finally:
        trainer.args.output_dir = str(run_dir)
        if trainer.args.should_save:
            shutil.rmtree(scratch, ignore_errors=True)
            with contextlib.suppress(OSError):  # Only if it is empty.
                run_dir.rmdir()


class _Meter(TrainerCallback):
    """Times the first steps, ends the run after them, and works out the rest from the lengths of the rows."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._session = session_of(trainer)
        self._batches: list[Batch] = []  # Of the present step.
        self._began = 0.0
        self._steps: list[tuple[float, float]] = []  # The seconds and the work of each.
        self._are_rows_padded = True
        self._evaluation_seconds = 0.0

    def note_batch(self, training_step: Original, /, *args: object, **kwargs: object) -> object:
        if not self._batches:
            self._began = time.perf_counter()  # After the audit and the rehearsal.
        self._batches.append(Call("training_step", args, kwargs).get("inputs"))
        return training_step(*args, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        _wait_for(args.device)
        options = self._session.options
        self._are_rows_padded = not (is_joined(self._batches[0]) or options.trim_padding or options.fast_steps)
        self._steps.append((time.perf_counter() - self._began, sum(map(self._work_of, self._batches))))
        for flag in ("should_log", "should_evaluate", "should_save"):
            setattr(control, flag, False)
        if state.global_step >= min(STEPS, state.max_steps):
            if rehearsal := self._session.guard(Rehearsal):  # Again, now beside the optimizer's state.
                rehearsal.run_longest(self._batches[0], args.eval_batch_size)
            self._session.findings.enforce(self._session.ranks)
            self._evaluation_seconds = self._time_evaluation()
            raise DryRunOver
        self._batches = []

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        control.should_evaluate = False
        control.should_save = False

    def _work_of(self, batch: Batch) -> float:
        """In positions, with the cost of a pass."""
        is_by_mask = not self._are_rows_padded and "attention_mask" in batch
        positions = int(batch["attention_mask"].sum()) if is_by_mask else batch["input_ids"].numel()
        return positions + pass_cost(self._trainer)

    def _time_evaluation(self) -> float:
        """The seconds of one evaluation, going by its first batches."""
        trainer = self._trainer
        seconds = 0.0
        if evaluation_strategy(trainer.args) == "no":
            return seconds
        trainer.model_wrapped.eval()
        for rows in evaluation_sets(trainer.eval_dataset).values():
            loader = trainer.get_eval_dataloader(rows)
            began = time.perf_counter()
            tried = [batch for _, batch in zip(range(_EVALUATED_BATCHES), loader, strict=False)]
            for batch in tried:
                trainer.prediction_step(trainer.model_wrapped, batch, prediction_loss_only=True)
            _wait_for(trainer.args.device)
            with contextlib.suppress(TypeError, ZeroDivisionError):  # A stream has no length.
                seconds += (time.perf_counter() - began) * len(loader) / len(tried)
        return seconds

    def plan(self) -> RunPlan:
        trainer = self._trainer
        args = trainer.args
        steps = trainer.state.max_steps
        timed = self._steps[1:] or self._steps  # The first also builds the optimizer's state, and may compile.
        seconds = sum(its_seconds for its_seconds, _ in timed)
        work = sum(its_work for _, its_work in timed)
        whole_work = work / len(timed) * steps
        tokens = None
        longest = None
        if (lengths := row_lengths(trainer.train_dataset)) is not None:
            lengths = lengths.clip(max=getattr(trainer.data_collator, "max_length", None) or lengths.max())
            epochs = self._epochs(len(lengths))
            tokens = round(int(lengths.sum()) * epochs)
            longest = int(lengths.max())
            batches = math.ceil(len(lengths) / (args.train_batch_size * args.world_size)) * epochs
            whole_work = batches * (self._positions_in_a_batch(lengths) + pass_cost(trainer))
        evaluating = self._evaluation_seconds * self._times(evaluation_strategy(args), trainer.state.eval_steps)
        total = round(seconds / work * whole_work + evaluating, 1)
        return RunPlan(steps, tokens, longest, _peak_bytes(args.device), total, self._disk_bytes())

    def _epochs(self, rows: int) -> float:
        args = self._trainer.args
        if args.max_steps <= 0:
            return args.num_train_epochs
        batches = math.ceil(rows / (args.train_batch_size * args.world_size))
        return args.max_steps / math.ceil(batches / args.gradient_accumulation_steps)

    def _positions_in_a_batch(self, lengths: np.ndarray) -> float:
        size = min(self._trainer.args.train_batch_size, len(lengths))
        if not self._are_rows_padded or groups_by_length(self._trainer.args):
            return size * float(lengths.mean())
        batches = np.random.default_rng(0).choice(lengths, (_SIMULATED_BATCHES, size))
        return size * float(batches.max(1).mean())

    def _times(self, strategy: str, every: float | None) -> int:
        """How often something happens that is done by steps or by epochs. It is done at the end too."""
        state = self._trainer.state
        if strategy == "no":
            return 0
        if strategy == "steps" and every:
            return math.ceil(state.max_steps / every)
        return math.ceil(state.num_train_epochs)

    def _disk_bytes(self) -> int:
        args = self._trainer.args
        self._session.index_weights()
        weights = self._session.weights
        is_at_evaluations = args.save_strategy == "best"
        strategy = evaluation_strategy(args) if is_at_evaluations else args.save_strategy
        saves = self._times(
            strategy, self._trainer.state.eval_steps if is_at_evaluations else self._trainer.state.save_steps
        )
        if args.save_total_limit:  # A new one is written before the oldest goes, and the best is kept beside the last.
            saves = min(saves, max(args.save_total_limit, 2 if args.load_best_model_at_end else 1) + 1)
        return saves * weights.checkpoint_bytes(args.save_only_model) + weights.saved_bytes


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
