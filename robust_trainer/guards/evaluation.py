"""Evaluation neither hides a non-finite loss nor dies of a batch that is too large."""

import functools
import logging
import math
import time
from collections.abc import Callable

import torch
from accelerate.utils import release_memory
from transformers.trainer_pt_utils import nested_concat

from .. import randomness
from ..compat.adapter import Batch
from ..compat.hooks import Handler, Hook, Original
from ..compat.token_counts import Gathers
from ..engines.tensors import is_out_of_memory
from ..errors import MemoryExhaustedError
from ..step import culprits
from ..step.plan import Pass, StepPlanner
from .base import Guard

Prediction = tuple[torch.Tensor | None, object, object]  # A loss, logits and labels.


class EvaluationLoss(Guard):
    """transformers 5 would drop a batch whose loss is not finite."""

    name = "steps"
    lasting = True

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.EVALUATION_LOOP: self._unfiltered}

    def _unfiltered(self, evaluation_loop: Original, /, *args: object, **kwargs: object) -> object:
        with self.adapter.assign(Hook.NAN_FILTER, False):
            output = evaluation_loop(*args, **kwargs)
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if not math.isfinite(loss := (output.metrics or {}).get(name, 0.0)):
            self.events.report(
                "non_finite_evaluation",
                f"{name} is {loss} at step {self.trainer.state.global_step}: at least one batch gave no finite loss. "
                "Look for evaluation rows with no label left after truncation, and for overflow in half precision.",
            )
        return output


class EvaluationMemory(Guard):
    """Cuts a batch by rows, and keeps its loss and metrics."""

    name = "memory"
    lasting = True

    @functools.cached_property
    def _planner(self) -> StepPlanner:
        return StepPlanner(self.session)

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.PREDICTION_STEP: self._in_pieces, Hook.EVALUATION_LOOP: self._offloaded_if_needed}

    def _offloaded_if_needed(self, evaluation_loop: Original, /, *args: object, **kwargs: object) -> object:
        """Upstream keeps all logits on the device. Only a lone process can start the loop again without the others."""
        settings = self.trainer.args
        started = time.monotonic()
        random_state = randomness.capture()
        metrics = self.adapter.running_metrics("eval")
        try:
            return evaluation_loop(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error) or settings.eval_accumulation_steps or settings.world_size > 1:
                raise
        release_memory()
        randomness.restore(random_state)
        self.adapter.restore_running_metrics(metrics, "eval")
        settings.eval_accumulation_steps = 1
        message = (
            "Evaluation ran out of memory while collecting its predictions, and is redone with "
            "eval_accumulation_steps=1. preprocess_logits_for_metrics would make them far smaller."
        )
        self.events.report("out_of_memory", message, seconds=time.monotonic() - started, rows=[], texts=[])
        return evaluation_loop(*args, **kwargs)

    def _in_pieces(
        self, predict: Original, model: object, inputs: Batch, *args: object, **kwargs: object
    ) -> Prediction:
        gathers = Gathers(self.adapter, "eval")
        shape = getattr(inputs.get("input_ids"), "shape", (0, 0))
        while True:
            started = time.monotonic()
            passes = self._planner.plan_evaluation(inputs)
            rows = len(passes[0].rows) if passes else shape[0]
            try:
                if passes:
                    return _joined(lambda part: predict(model, part, *args, **kwargs), inputs, passes, gathers)
                with gathers.piece(1.0, last=True), gathers.label_count_shared(inputs, 1):
                    return predict(model, inputs, *args, **kwargs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                why = self._planner.why_not_evaluated_in_pieces(inputs)
                if why := why or (f"a single row of {shape[1]} tokens doesn't fit" if rows == 1 else None):
                    raise MemoryExhaustedError(
                        f"Evaluation ran out of memory, and can't be retried in smaller batches: {why}. Lower "
                        "per_device_eval_batch_size or max_length, then run again to resume."
                    ) from error
            release_memory()
            gathers.restart()
            self._planner.failed_size = rows * shape[1]
            message = (
                f"Evaluation on rank {self.trainer.args.process_index} ran out of memory on {rows} rows of {shape[1]} "
                "positions, and goes on in smaller batches. Lower per_device_eval_batch_size to avoid the detour."
            )
            details = {"seconds": time.monotonic() - started, **culprits.as_text(self.session, inputs).details()}
            self.events.record("out_of_memory", message, logging.WARNING, details, this_rank=True)


def _joined(predict: Callable[[Batch], Prediction], inputs: Batch, passes: list[Pass], gathers: Gathers) -> Prediction:
    """What the whole batch would have given: its rows in order, and its loss as a mean over all labels."""
    loss: torch.Tensor | None = None
    outputs: list[object] = [None, None]
    for piece in passes:
        share = piece.label_share
        with gathers.piece(piece.token_share, last=piece is passes[-1]), gathers.label_count_shared(inputs, share):
            part, *parts = predict(piece.of(inputs))
        if part is not None:
            loss = (part * share if share else torch.zeros_like(part)) + (0 if loss is None else loss)
        outputs = [new if old is None else nested_concat(old, new) for old, new in zip(outputs, parts, strict=True)]
    return loss, outputs[0], outputs[1]
