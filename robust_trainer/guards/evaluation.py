"""The guards of evaluation, which neither hides a non-finite loss nor dies of a batch that is too large."""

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
from ..engines import Feature
from ..engines.tensors import is_out_of_memory
from ..errors import MemoryExhaustedError
from ..session import Session
from ..step.culprits import RowNamer
from ..step.pieces import Piece, Rows, is_joined
from .base import Guard

Prediction = tuple[torch.Tensor | None, object, object]  # A loss, logits and labels.


class EvaluationLoss(Guard):
    """Reports an evaluation loss that is not finite, where transformers 5 would drop the batch."""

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
    """Redoes an evaluation batch that ran out of memory in pieces, with the same loss and metrics."""

    name = "memory"
    lasting = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._failed_size = math.inf  # The fewest positions that memory has run out on.

    def _why_not_cut(self, inputs: Batch) -> str | None:
        task = self.session.task
        return (
            self.session.engine.why_not(Feature.EVALUATION_PIECES)
            or task.why_not_summed(self.trainer)
            or task.why_not_by_rows(self.trainer, inputs)
            or ("its sequences are joined into one row" if is_joined(inputs) else None)
        )

    def _pieces(self, inputs: Batch, shape: tuple[int, ...]) -> list[Piece]:
        """Predictions are joined again, so the rows keep their order and their width."""
        if math.prod(shape) < self._failed_size or self._why_not_cut(inputs):
            return []
        count, width = shape
        measures = Rows(inputs)
        most = max(int(self._failed_size // 2 // width), 1)
        return [measures.part(list(range(count)[start : start + most]), width) for start in range(0, count, most)]

    def hooks(self) -> dict[Hook, Handler]:
        cutting: dict[Hook, Handler] = {Hook.PREDICTION_STEP: self._in_pieces} if self.session.task.knows_loss else {}
        return {**cutting, Hook.EVALUATION_LOOP: self._offloaded_if_needed}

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
            pieces = self._pieces(inputs, shape)
            rows = len(pieces[0].rows) if pieces else shape[0]
            try:
                if pieces:
                    return _joined(lambda part: predict(model, part, *args, **kwargs), inputs, pieces, gathers)
                with gathers.piece(1.0, last=True), gathers.label_count_shared(inputs, 1):
                    return predict(model, inputs, *args, **kwargs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                why = self._why_not_cut(inputs)
                if why := why or (f"a single row of {shape[1]} tokens doesn't fit" if rows == 1 else None):
                    raise MemoryExhaustedError(
                        f"Evaluation ran out of memory, and can't be retried in smaller batches: {why}. Lower "
                        "per_device_eval_batch_size or max_length, then run again to resume."
                    ) from error
            release_memory()
            gathers.restart()
            self._failed_size = rows * shape[1]
            message = (
                f"Evaluation on rank {self.trainer.args.process_index} ran out of memory on {rows} rows of {shape[1]} "
                "positions, and goes on in smaller batches. Lower per_device_eval_batch_size to avoid the detour."
            )
            rows_at_fault = RowNamer(self.session.engine, self.session.task).as_text(inputs)
            details = {"seconds": time.monotonic() - started, **rows_at_fault.details()}
            self.events.record("out_of_memory", message, logging.WARNING, details, this_rank=True)


def _joined(predict: Callable[[Batch], Prediction], inputs: Batch, pieces: list[Piece], gathers: Gathers) -> Prediction:
    """What the whole batch would have given: its rows in order, and its loss as a mean over all labels."""
    loss: torch.Tensor | None = None
    outputs: list[object] = [None, None]
    for piece in pieces:
        share = piece.label_share
        with gathers.piece(piece.token_share, last=piece is pieces[-1]), gathers.label_count_shared(inputs, share):
            part, *parts = predict(piece.of(inputs))
        if part is not None:
            loss = (part * share if share else torch.zeros_like(part)) + (0 if loss is None else loss)
        outputs = [new if old is None else nested_concat(old, new) for old, new in zip(outputs, parts, strict=True)]
    return loss, outputs[0], outputs[1]
