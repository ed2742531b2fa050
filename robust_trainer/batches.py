"""Cuts a micro-batch into pieces whose gradients add up to its own."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .compat import engines
from .compat.overrides import is_overridden

IGNORED = -100
_ROW_WISE = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids", "completion_mask"}


@dataclass(frozen=True)
class Piece:
    rows: list[int]
    width: int
    label_share: float
    token_share: float

    @property
    def size(self) -> int:
        return len(self.rows) * self.width

    def of(self, inputs: Any) -> dict[str, Any]:
        shape = inputs["input_ids"].shape

        def cut(value: Any) -> Any:
            if not torch.is_tensor(value) or value.shape[:1] != shape[:1]:
                return value
            return value[self.rows, : self.width].contiguous() if value.shape[:2] == shape else value[self.rows]

        return {name: cut(value) for name, value in inputs.items()}


def why_not_by_rows(inputs: Any, trust_other_fields: bool) -> str | None:
    if not all(torch.is_tensor(inputs.get(name)) and inputs[name].dim() == 2 for name in ("input_ids", "labels")):
        return "the batch has no input_ids and labels to cut by"
    shape = inputs["input_ids"].shape
    for name, value in inputs.items():
        fits = torch.is_tensor(value) and value.shape[:1] == shape[:1]
        is_flag = value is None or isinstance(value, bool)
        if not (is_flag or (fits and (value.shape == shape if name in _ROW_WISE else trust_other_fields))):
            return f"the batch holds {name}, which can't be cut by rows (as in packed or multimodal batches)"
    return None


def why_not(trainer: Any, inputs: Any) -> str | None:
    """Why pieces of this micro-batch would not give its gradient."""
    config = getattr(trainer.model, "config", None)
    if engines.engine_name(trainer) != "plain" or trainer.args.n_gpu > 1:
        return "this engine needs every device to make the same passes"
    if getattr(engines.as_ddp(trainer.model_wrapped), "static_graph", False):
        return "DDP's static graph allows only one pass"
    if "lomo" in str(trainer.args.optim).lower() or "layerwise" in str(trainer.args.optim).lower():
        return "this optimizer updates during the backward pass"
    is_custom = is_overridden(trainer, "compute_loss") or getattr(trainer, "compute_loss_func", None) is not None
    if is_custom and not trainer.loss_is_token_mean:
        return "the loss is custom (set loss_is_token_mean = True on your trainer class if it is a mean over labels)"
    if getattr(trainer, "aux_loss_enabled", False) or getattr(config, "output_router_logits", False):
        return "the router's auxiliary loss depends on the whole batch"
    prompted = getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False)
    if prompted or getattr(config, "is_encoder_decoder", False):
        return "this model lines its labels up in its own way"
    return why_not_by_rows(inputs, trainer.loss_is_token_mean)


def why_not_trimmed(trainer: Any) -> str | None:
    """Why the padded length itself changes the result."""
    config = getattr(trainer.model, "config", None)
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if trainer.neftune_noise_alpha:
        return "NEFTune scales its noise by the padded length"
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):
        return "this model's position embedding depends on the padded length"
    return None


def pass_cost(trainer: Any) -> float:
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

    def __init__(self, inputs: Any) -> None:
        labelled = inputs["labels"] != IGNORED
        mask = inputs.get("attention_mask")
        real = torch.ones_like(labelled) if mask is None else mask != 0
        self.width = real.shape[1]
        ends = ((real | labelled) * torch.arange(1, self.width + 1, device=real.device)).amax(1)
        measures = torch.stack([ends, labelled[:, 1:].sum(1), real.sum(1), real[:, 0].long()]).tolist()
        self.ends, self.labels, self.tokens, starts = measures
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
        labels, tokens = sum(self.labels), sum(self.tokens) or 1
        return [
            Piece(
                rows,
                max(widths[rows[0]], min(2, self.width)),
                sum(self.labels[row] for row in rows) / labels if labels else 1.0,
                sum(self.tokens[row] for row in rows) / tokens,
            )
            for rows in best[-1][1]
        ]
