"""Cuts one micro-batch into pieces whose gradients add up to its own: to trim its padding, or to fit in memory."""

import logging
import math
from dataclasses import dataclass

import torch
from transformers import Trainer

from ..compat.adapter import Batch
from ..engines import Engine, Feature
from ..engines.tensors import full_size
from ..options import Options
from ..record.events import Events
from ..task import Task
from .fast.regroup import AROUND_COMPACTED

IGNORED = -100
BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")  # Of a joined row's sequences.


@dataclass(frozen=True)
class Piece:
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


@dataclass(frozen=True)
class Span(Piece):
    """Some sequences of a packed or padding-free batch: ``width`` positions from ``start``, counted over all rows."""

    start: int = 0

    def of(self, inputs: Batch) -> Batch:
        shape = inputs["input_ids"].shape
        end = self.start + self.width
        part = {
            name: value.reshape(1, -1)[:, self.start : end] if getattr(value, "shape", ()) == shape else value
            for name, value in inputs.items()
        }
        is_first = part["position_ids"][0] == 0
        is_first[0] = True  # A packed row may begin in the middle of a sequence.
        starts = is_first.nonzero().flatten()
        bounds = torch.cat([starts, starts.new_tensor([len(is_first)])]).int()
        worked_out = dict(zip(BOUNDS, (bounds, bounds, *[int(bounds.diff().max())] * 2), strict=True))
        worked_out["seq_idx"] = is_first[None].cumsum(1).int() - 1
        return part | {name: value for name, value in worked_out.items() if name in inputs}


def is_joined(inputs: Batch) -> bool:
    """Whether the batch's rows hold several sequences each, as under packing and ``padding_free``."""
    is_unmasked = "position_ids" in inputs and "attention_mask" not in inputs
    return is_unmasked and (len(inputs["input_ids"]) == 1 or BOUNDS[0] in inputs)


def two_tokens_of(inputs: Batch) -> Piece:
    """The least that a model can run on. FlashAttention trusts a joined row's offsets, so they are cut too."""
    kind = Span if is_joined(inputs) else Piece
    return kind(rows=[0], width=2, label_share=1.0, token_share=1.0)


def count_sequences(inputs: Batch) -> int:
    return len(spans(inputs, 0)) if is_joined(inputs) else len(inputs["input_ids"])


def spans(inputs: Batch, limit: float) -> list[Piece]:
    """Neighbouring sequences of at most ``limit`` positions, a single one being always allowed."""
    _, width = inputs["input_ids"].shape
    is_first = inputs["position_ids"].flatten() == 0
    total = len(is_first)
    starts = sorted({0, *is_first.nonzero().flatten().tolist()})
    before = [0, *((inputs["labels"].flatten() != IGNORED) & ~is_first).cumsum(0).tolist()]
    groups: list[tuple[int, int]] = []
    for start, end in zip(starts, [*starts[1:], total], strict=True):
        # A mean over no labels is NaN, so a sequence without any, such as the padding, stays with its neighbour.
        joins = start % width and (end - groups[-1][0] <= limit or before[end] == before[start])
        groups.append((groups.pop()[0] if joins else start, end))
    groups = [(start, end) for start, end in groups if before[end] > before[start]] or groups[-1:]
    shares = [(before[end] - before[start]) / before[-1] if before[-1] else 1.0 for start, end in groups]
    return [
        Span([0], end - start, share, (end - start) / total, start)
        for (start, end), share in zip(groups, shares, strict=True)
    ]


def updates_in_backward(trainer: Trainer) -> bool:
    return any(word in str(trainer.args.optim).lower() for word in ("lomo", "layerwise"))


class PiecePlanner:
    """Chooses the pieces of each micro-batch, and remembers the size that memory has run out on."""

    def __init__(self, engine: Engine, task: Task, options: Options, events: Events) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._task = task
        self._options = options
        self._events = events
        self._pass_cost: float | None = None
        self.trims = options.trim_padding  # fast_steps turns it on once a trial has shown that to be harmless.
        self.shares_prefixes = False  # Whether fast_steps compacts each piece, and so computes its common start once.
        self.unpacks = False  # Whether the batches were packed, and the audit has made padded rows of them.
        self.failed_size = math.inf  # The fewest positions that memory has run out on.

    def note_failure(self, positions: int) -> None:
        self.failed_size = min(self.failed_size, positions)

    @property
    def may_cut(self) -> bool:
        return self.trims or self.unpacks or self.failed_size < math.inf

    def limit(self, positions: float) -> float:
        """The largest piece of a batch of that size. Where a shortage costs a relaunch, the margin is wider."""
        if self.failed_size < math.inf and self._engine.why_not(Feature.REDO):
            return self.failed_size // 4 if positions > self.failed_size // 4 else math.inf
        return self.failed_size // 2 if positions >= self.failed_size else math.inf

    def why_not_cut(self, inputs: Batch) -> str | None:
        trainer = self._trainer
        return (
            self._engine.why_not(Feature.PIECES)
            or ("this optimizer updates during the backward pass" if updates_in_backward(trainer) else None)
            or self._task.why_not_summed(trainer)
            or self._task.why_not_by_rows(trainer, inputs)
        )

    def why_not_trimmed(self) -> str | None:
        """Why the padded length itself changes the result."""
        config = getattr(self._trainer.model, "config", None)
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        if self._trainer.neftune_noise_alpha:
            return "NEFTune scales its noise by the padded length"
        if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):
            return "this model's position embedding depends on the padded length"
        return None

    def plan(self, inputs: Batch) -> list[Piece]:
        """The pieces of a micro-batch, or none if it goes through as stock would send it."""
        trainer = self._trainer
        wants_trim = self.trims
        if not self.may_cut:
            return []
        if why := self.why_not_cut(inputs):
            return self._untrimmed(why)
        limit = self.limit(inputs["input_ids"].numel())
        if self.unpacks and "attention_mask" in inputs:  # No piece is larger than the packed batch was.
            limit = min(limit, int(inputs["attention_mask"].sum()))
        why = self.why_not_trimmed()
        too_big = limit < math.inf
        if not too_big and (why or not wants_trim):
            return self._untrimmed(why)
        if is_joined(inputs):  # It has no padding to trim.
            pieces = spans(inputs, limit) if too_big else []
            return pieces if pieces and pieces[0].size < inputs["input_ids"].numel() else []
        rows = Rows(inputs)
        if rows.left_padded and not too_big:
            return self._untrimmed("the batch is padded on the left")
        if wants_trim and self._pass_cost is None:
            self._pass_cost = pass_cost(trainer)
            self.announce_dropout("fast_steps" if self._options.fast_steps else "trim_padding")
        cost = self._pass_cost or (pass_cost(trainer) if self.unpacks else 1e9)
        if self.shares_prefixes:  # Padding then costs little, and each further piece costs that start again.
            cost = (cost + rows.common_start) / AROUND_COMPACTED
        pieces = rows.cut(trim=why is None, multiple=width_multiple(trainer), limit=limit, cost=cost)
        return [] if pieces[0].size == inputs["input_ids"].numel() else pieces

    def announce_dropout(self, option: str) -> None:
        modules = list(self._trainer.model.modules())
        rates = [module.p for module in modules if isinstance(module, torch.nn.Dropout)]
        if any([*rates, *(vars(module).get("attention_dropout") for module in modules)]):
            message = f"With {option}, dropout draws other masks than stock would, at the same rate."
            self._events.once(option, message, logging.INFO)

    def _untrimmed(self, why: str | None) -> list[Piece]:
        if why and self._options.trim_padding:
            self._events.once("trim_padding", f"trim_padding leaves batches as they are when {why}.")
        return []


def width_multiple(trainer: Trainer) -> int:
    return getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1


def pass_cost(trainer: Trainer) -> float:
    """What one more pass costs, in positions.

    On a GPU that is reading the weights once more (about 300 positions) and launching each layer's kernels (about
    1 ms a layer, in which 150 TFLOP/s do 2.5e10 multiply-adds at 6 FLOP per weight and position).
    """
    if trainer.args.device.type == "cpu":
        return 32
    layers = getattr(getattr(trainer.model, "config", None), "num_hidden_layers", 1)
    return 300 + 2.5e10 * layers / sum(map(full_size, trainer.model.parameters()))


class Rows:
    """The measures of a batch's rows, fetched from the device at once."""

    def __init__(self, inputs: Batch) -> None:
        labelled = inputs["labels"] != IGNORED
        mask = inputs.get("attention_mask")
        real = torch.ones_like(labelled) if mask is None else mask != 0
        self.width = real.shape[1]
        ends = ((real | labelled) * torch.arange(1, self.width + 1, device=real.device)).amax(1)
        like_first = (inputs["input_ids"] == inputs["input_ids"][:1]).cumprod(1).sum(1)
        measures = torch.stack([ends, labelled[:, 1:].sum(1), real.sum(1), real[:, 0].long(), like_first]).tolist()
        self.ends, self.labels, self.tokens, starts, shared = measures
        self.common_start = min(shared)
        self.left_padded = not all(starts)

    def cut(self, *, trim: bool, multiple: int = 1, limit: float = math.inf, cost: float = 1e9) -> list[Piece]:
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

    def part(self, rows: list[int], width: int, share_of_no_labels: float = 0.0) -> Piece:
        labels = sum(self.labels[row] for row in rows) / sum(self.labels) if any(self.labels) else share_of_no_labels
        return Piece(rows, width, labels, sum(self.tokens[row] for row in rows) / (sum(self.tokens) or 1))
