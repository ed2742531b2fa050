"""Evaluation neither hides a non-finite loss nor dies of a batch that is too large."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer_pt_utils import nested_concat

from .. import batches, randomness
from ..compat import engines, seams
from ..compat.token_counts import Gathers, restore_running_metrics, running_metrics
from ..errors import MemoryExhaustedError
from ..options import Options
from ..record.events import Events
from .memory import is_out_of_memory, release_memory


class Evaluation:
    def __init__(self, trainer: Any, options: Options, events: Events) -> None:
        self._trainer = trainer
        self._events = events
        self._failed_size = math.inf
        if options.enabled("memory"):
            seams.wrap(trainer, "prediction_step", self._in_pieces)
            seams.wrap(trainer, "evaluation_loop", self._offloaded_if_needed)
        if options.enabled("steps"):
            seams.wrap(trainer, "evaluation_loop", self._unfiltered)

    def _unfiltered(self, evaluation_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with seams.assigned(self._trainer.args, "logging_nan_inf_filter", False):
            output = evaluation_loop(*args, **kwargs)
        name = f"{kwargs.get('metric_key_prefix', 'eval')}_loss"
        if not math.isfinite(loss := (output.metrics or {}).get(name, 0.0)):
            self._events.report(
                "non_finite_evaluation",
                f"{name} is {loss} at step {self._trainer.state.global_step}: at least one batch gave no finite loss. "
                "Look for evaluation rows with no label left after truncation, and for overflow in half precision.",
            )
        return output

    def _offloaded_if_needed(self, evaluation_loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Upstream keeps all logits on the device. Only a lone process can start the loop again without the others."""
        trainer, started = self._trainer, time.monotonic()
        random_state, metrics = randomness.capture(), running_metrics(trainer, "eval")
        try:
            return evaluation_loop(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error) or trainer.args.eval_accumulation_steps or trainer.args.world_size > 1:
                raise
        release_memory()
        randomness.restore(random_state)
        restore_running_metrics(trainer, metrics, "eval")
        trainer.args.eval_accumulation_steps = 1
        message = (
            "Evaluation ran out of memory while collecting its predictions, and is redone with "
            "eval_accumulation_steps=1. preprocess_logits_for_metrics would make them far smaller."
        )
        self._events.report("out_of_memory", message, seconds=time.monotonic() - started)
        return evaluation_loop(*args, **kwargs)

    def _in_pieces(
        self, prediction_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        trainer, gathers = self._trainer, Gathers(self._trainer, "eval")
        shape = getattr(inputs.get("input_ids"), "shape", (0, 0))
        while True:
            started, rows = time.monotonic(), shape[0]
            try:
                if math.prod(shape) < self._failed_size or self._why_not(inputs):
                    with gathers.piece(1.0, last=True), gathers.label_count_shared(inputs, 1):
                        return prediction_step(model, inputs, *args, **kwargs)
                rows = max(int(self._failed_size // 2 // shape[1]), 1)
                return self._joined(lambda part: prediction_step(model, part, *args, **kwargs), inputs, rows, gathers)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if why := self._why_not(inputs) or (rows == 1 and f"a single row of {shape[1]} tokens doesn't fit"):
                    raise MemoryExhaustedError(
                        f"Evaluation ran out of memory, and can't be retried in smaller batches: {why}. Lower "
                        "per_device_eval_batch_size or max_length, then run again to resume."
                    ) from error
            release_memory()
            gathers.restart()
            self._failed_size = rows * shape[1]
            message = (
                f"Evaluation on rank {trainer.args.process_index} ran out of memory on {rows} rows of {shape[1]} "
                "positions, and goes on in smaller batches. Lower per_device_eval_batch_size to avoid the detour."
            )
            self._events.report("out_of_memory", message, this_rank=True, seconds=time.monotonic() - started)

    def _why_not(self, inputs: Any) -> str | None:
        if engines.engine_name(self._trainer) != "plain":
            return "this engine needs every rank to make the same passes"
        return batches.why_not_by_rows(inputs, self._trainer.loss_is_token_mean)

    @staticmethod
    def _joined(predict: Callable[[Any], Any], inputs: Any, rows: int, gathers: Gathers) -> tuple[Any, Any, Any]:
        """What the whole batch would have given: its rows in order, and its loss as a mean over all labels."""
        measures, count = batches.Rows(inputs), len(inputs["input_ids"])
        loss, outputs = None, [None, None]
        for start in range(0, count, rows):
            share = sum(measures.labels[start : start + rows]) / (sum(measures.labels) or 1)
            tokens = sum(measures.tokens[start : start + rows]) / (sum(measures.tokens) or 1)
            piece = batches.Piece(list(range(start, min(start + rows, count))), measures.width, share, tokens)
            with gathers.piece(tokens, last=start + rows >= count), gathers.label_count_shared(inputs, share):
                part, *parts = predict(piece.of(inputs))
            if part is not None:
                loss = (part * share if share else torch.zeros_like(part)) + (0 if loss is None else loss)
            outputs = [new if old is None else nested_concat(old, new) for old, new in zip(outputs, parts, strict=True)]
        return loss, outputs[0], outputs[1]
