"""The one planner, which turns a step's rows into passes whose gradients add up to theirs."""

import logging
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from transformers import Trainer

from ..compat.adapter import Batch
from ..engines import Feature

if TYPE_CHECKING:
    from ..session import Session

IGNORED = -100


class BatchRules:
    """What a kind of trainer allows. By default no labels are counted and nothing is cut, as rows may be paired."""

    def count_labels(self, inputs: Batch) -> torch.Tensor | None:
        return None

    def why_not_by_rows(self, trainer: Trainer, inputs: Batch) -> str | None:
        return "this trainer's batches can't be cut"

    def why_not_summed(self, trainer: Trainer) -> str | None:
        """Why the losses of a batch's pieces would not add up to its own."""
        return None


@dataclass(frozen=True)
class Pass:
    """Some rows of a micro-batch, trimmed to ``width``, and their shares of its labels and tokens."""

    rows: list[int]
    width: int
    label_share: float
    token_share: float

    @property
    def size(self) -> int:
        return len(self.rows) * self.width

    def of(self, inputs: Batch) -> Batch:
        shape = inputs["input_ids"].shape

        def cut(value: object) -> object:
            if not isinstance(value, torch.Tensor) or value.shape[:1] != shape[:1]:
                return value
            return value[self.rows, : self.width].contiguous() if value.shape[:2] == shape else value[self.rows]

        return {name: cut(value) for name, value in inputs.items()}


def updates_in_backward(trainer: Trainer) -> bool:
    return any(word in str(trainer.args.optim).lower() for word in ("lomo", "layerwise"))


class StepPlanner:
    """An empty plan means that the micro-batch goes through as stock would send it."""

    def __init__(self, session: "Session") -> None:
        self._session, self._trainer = session, session.trainer
        self._pass_cost: float | None = None
        self.failed_size = math.inf  # The fewest positions that memory has run out on.

    def why_not_cut(self, inputs: Batch) -> str | None:
        trainer, rules = self._trainer, self._session.rules
        return (
            self._session.engine.why_not(Feature.PIECES)
            or ("this optimizer updates during the backward pass" if updates_in_backward(trainer) else None)
            or rules.why_not_summed(trainer)
            or rules.why_not_by_rows(trainer, inputs)
        )

    def _why_not_trimmed(self) -> str | None:
        """Why the padded length itself changes the result."""
        config = getattr(self._trainer.model, "config", None)
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        if self._trainer.neftune_noise_alpha:
            return "NEFTune scales its noise by the padded length"
        if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):
            return "this model's position embedding depends on the padded length"
        return None

    def plan(self, inputs: Batch) -> list[Pass]:
        trainer, wants_trim = self._trainer, self._session.options.trim_padding
        if not wants_trim and self.failed_size == math.inf:
            return []
        if why := self.why_not_cut(inputs):
            return self._untrimmed(why)
        too_big, why = inputs["input_ids"].numel() >= self.failed_size, self._why_not_trimmed()
        if not too_big and (why or not wants_trim):
            return self._untrimmed(why)
        rows = Rows(inputs)
        if rows.left_padded and not too_big:
            return self._untrimmed("the batch is padded on the left")
        if wants_trim and self._pass_cost is None:
            self._pass_cost = _pass_cost(trainer)
            if any(isinstance(module, torch.nn.Dropout) and module.p for module in trainer.model.modules()):
                message = "With trim_padding, dropout draws other masks than stock would, at the same rate."
                self._session.events.once("trim_padding", message, logging.INFO)
        passes = rows.cut(
            trim=why is None,
            multiple=getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1,
            limit=self.failed_size // 2 if too_big else math.inf,
            cost=self._pass_cost or 1e9,
        )
        return [] if passes[0].size == inputs["input_ids"].numel() else passes

    def _untrimmed(self, why: str | None) -> list[Pass]:
        if why and self._session.options.trim_padding:
            self._session.events.once("trim_padding", f"trim_padding leaves batches as they are when {why}.")
        return []

    def plan_evaluation(self, inputs: Batch) -> list[Pass]:
        """Predictions are joined again, so the rows keep their order and their width."""
        shape = getattr(inputs.get("input_ids"), "shape", (0, 0))
        if math.prod(shape) < self.failed_size or self.why_not_evaluated_in_pieces(inputs):
            return []
        measures, most = Rows(inputs), max(int(self.failed_size // 2 // shape[1]), 1)
        return [measures.part(list(range(shape[0])[at : at + most]), shape[1]) for at in range(0, shape[0], most)]

    def why_not_evaluated_in_pieces(self, inputs: Batch) -> str | None:
        why = self._session.engine.why_not(Feature.EVALUATION_PIECES)
        rules = self._session.rules
        return why or rules.why_not_summed(self._trainer) or rules.why_not_by_rows(self._trainer, inputs)


def _pass_cost(trainer: Trainer) -> float:
    """What one more pass costs, in positions.

    On a GPU that is reading the weights once more (about 300 positions) and launching each layer's kernels (about
    1 ms a layer, in which 150 TFLOP/s do 2.5e10 multiply-adds at 6 FLOP per weight and position).
    """
    if trainer.args.device.type == "cpu":
        return 32
    layers = getattr(getattr(trainer.model, "config", None), "num_hidden_layers", 1)
    return 300 + 2.5e10 * layers / sum(parameter.numel() for parameter in trainer.model.parameters())


class Rows:
    """The measures of a batch's rows, fetched from the device at once."""

    def __init__(self, inputs: Batch) -> None:
        labelled = inputs["labels"] != IGNORED
        mask = inputs.get("attention_mask")
        real = torch.ones_like(labelled) if mask is None else mask != 0
        self.width = real.shape[1]
        ends = ((real | labelled) * torch.arange(1, self.width + 1, device=real.device)).amax(1)
        measures = torch.stack([ends, labelled[:, 1:].sum(1), real.sum(1), real[:, 0].long()]).tolist()
        self.ends, self.labels, self.tokens, starts = measures
        self.left_padded = not all(starts)

    def cut(self, *, trim: bool, multiple: int = 1, limit: float = math.inf, cost: float = 1e9) -> list[Pass]:
        """The cheapest length-sorted pieces of at most ``limit`` positions, a single row being always allowed."""
        widths = [min(-(-end // multiple) * multiple, self.width) if trim else self.width for end in self.ends]
        order = sorted(range(len(widths)), key=lambda row: -widths[row])
        # A mean over no labels is NaN, so such rows share a piece with others. Short of memory, they are left out.
        if limit < math.inf or not any(self.labels):
            order = [row for row in order if self.labels[row]] or order[-1:]
        best: list[tuple[float, list[list[int]]]] = [(0.0, [])]
        for stop in range(1, len(order) + 1):
            options: list[tuple[float, list[list[int]]]] = [(math.inf, [])]
            for start in range(stop):
                rows = order[start:stop]
                size = len(rows) * widths[rows[0]]
                if (size <= limit or len(rows) == 1) and (len(order) == 1 or any(self.labels[row] for row in rows)):
                    options.append((best[start][0] + cost + size, [*best[start][1], rows]))
            best.append(min(options, key=lambda option: option[0]))
        return [self.part(rows, max(widths[rows[0]], min(2, self.width)), 1.0) for rows in best[-1][1]]

    def part(self, rows: list[int], width: int, share_of_no_labels: float = 0.0) -> Pass:
        labels = sum(self.labels[row] for row in rows) / sum(self.labels) if any(self.labels) else share_of_no_labels
        return Pass(rows, width, labels, sum(self.tokens[row] for row in rows) / (sum(self.tokens) or 1))
