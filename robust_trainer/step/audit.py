"""The audit's measurements: whether rows give in a batch, and in a step, what they give one at a time."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from .. import randomness
from ..compat.adapter import TrainerAdapter
from ..engines.tensors import unwrapped
from .isolation import CannotTry, stocks_loss
from .layouts import Layout
from .pieces import IGNORED
from .trial import EXACT, GradientSample, rounding_unit, tolerance_of

_LENGTHS = (11, 7)
_DRAWS = 3  # Rounding may tip a router's choice once. A mismatch counts only if it shows on other rows too.
_NOISE_MARGIN = 5
_SEALED = 1e-4  # Between rows that are kept apart the gradient is exactly zero, in any precision.
_SCALE_ROUNDINGS = 16
_OTHER_HEAD = 0.05  # A gap between two logits that is off by this share was computed in another way.


class Inflation(Enum):
    """What accumulation, or several ranks, multiply. The values are stored in resume files."""

    WHOLE_LOSS = "whole loss"
    TERM = "term"


@dataclass
class _Outcome:
    """What some rows give: their logits, a sample of their gradient, and how far the last row depends on the rest."""

    logits: torch.Tensor
    gradient: torch.Tensor
    leak: float = 0.0

    def distance_from(self, reference: "_Outcome") -> float:
        """The larger of the two relative differences. What is not finite is infinitely far."""
        pairs = [(self.logits, reference.logits), (self.gradient, reference.gradient)]
        ratios = [(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs if theirs.any()]
        return max((float(ratio.nan_to_num(torch.inf)) for ratio in ratios), default=0.0)


class Auditor:
    """Runs short rows of real ``tokens`` through a model that is in a trial.

    Under a sharded engine every pass is a collective, so there ``on_any_rank`` keeps the ranks' decisions alike.
    """

    def __init__(
        self, adapter: TrainerAdapter, model: torch.nn.Module, tokens: torch.Tensor, on_any_rank: Callable[[bool], bool]
    ) -> None:
        self._adapter = adapter
        self._model = model
        self._tokens = tokens.to(adapter.trainer.args.device)
        self._on_any_rank = on_any_rank
        self._gradients = GradientSample(adapter.trainer.model, tolerance_of(adapter))

    def _rows(self, draw: int, are_equal: bool) -> list[torch.Tensor]:
        """Counted from the end of the tokens, since rows often begin alike."""
        lengths = [_LENGTHS[0]] * len(_LENGTHS) if are_equal else list(_LENGTHS)
        places = torch.arange(sum(lengths), device=self._tokens.device) - (draw + 1) * sum(lengths)
        return list(self._tokens[places % len(self._tokens)].split(lengths))

    def changes_rows(self, layout: Layout, use_cache: bool = False) -> bool:
        """Whether rows in this layout give other logits or another gradient than they do alone."""
        return all(self._differs(layout, draw, use_cache) for draw in range(_DRAWS))

    def _differs(self, layout: Layout, draw: int, use_cache: bool) -> bool:
        rows = self._rows(draw, are_equal=not (layout.is_padded or layout.is_joined))
        alone = self._alone(rows)
        if self._on_any_rank(not (alone.logits.isfinite().all() and alone.gradient.isfinite().all())):
            raise CannotTry("the model's output or gradient is not finite")
        together = self._together(layout, rows, use_cache)
        distance = together.distance_from(alone)
        if self._on_any_rank(together.leak > _SEALED):
            return True
        if not self._on_any_rank(distance > EXACT):
            return False
        with self._embeddings_changed(self._by_one_rounding):
            noise = self._alone(rows).distance_from(alone)
        return self._on_any_rank(distance > (_NOISE_MARGIN * noise or self._gradients.tolerance))

    def _alone(self, rows: list[torch.Tensor]) -> _Outcome:
        logits = [self._logits({"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]}) for row in rows]
        return self._outcome(logits, rows)

    def _together(self, layout: Layout, rows: list[torch.Tensor], use_cache: bool) -> _Outcome:
        batch, places = layout.batch_of(rows)
        probes = []

        def probed(embedded: torch.Tensor) -> torch.Tensor:
            probes.append(torch.zeros_like(embedded, requires_grad=True))
            return embedded + probes[-1]

        with self._embeddings_changed(probed) if layout.is_joined else contextlib.nullcontext():
            everything = self._logits(batch, use_cache)
        logits = [everything[where.to(everything.device)] for where in places]
        leak = 0.0
        if probes and everything.requires_grad and probes[0].shape[:2] == (1, len(everything)):
            (reach,) = torch.autograd.grad(_loss(logits[-1], rows[-1]), probes[0], retain_graph=True, allow_unused=True)
            if reach is not None:
                others = len(everything) - len(rows[-1])
                leak = float(reach[0, :others].float().norm() / reach[0, others:].float().norm())
        outcome = self._outcome(logits, rows)
        outcome.leak = leak
        return outcome

    def _logits(self, batch: dict[str, Any], use_cache: bool = False) -> torch.Tensor:
        """One row for each position of the batch. Those of a learned prompt, which come first, are left out."""
        width = batch["input_ids"].shape[1]
        return self._model(**batch, use_cache=use_cache).logits[:, -width:].flatten(0, 1).float()

    def _outcome(self, logits: list[torch.Tensor], rows: list[torch.Tensor]) -> _Outcome:
        loss = torch.stack([_loss(*pair) for pair in zip(logits, rows, strict=True)]).sum()
        values = torch.cat(logits).detach().clamp(min=-1e4)  # Some models rule tokens out with a huge negative logit.
        return _Outcome(values - values.mean(-1, keepdim=True), self._gradients.of(loss))

    @contextlib.contextmanager
    def _embeddings_changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        def hook(_module: torch.nn.Module, _inputs: object, output: object) -> object:
            return change(output) if isinstance(output, torch.Tensor) else None

        model: Any = unwrapped(self._adapter.trainer.model)
        with model.get_input_embeddings().register_forward_hook(hook):
            yield

    def _by_one_rounding(self, embedded: torch.Tensor) -> torch.Tensor:
        """Moves each value by what rounding might, so that the model shows how far its result moves with that."""
        signs = torch.randint(2, embedded.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        factors = 1 + rounding_unit(self._adapter) * signs.to(embedded.device, torch.float32)
        return (embedded * factors).to(embedded.dtype)

    def bypasses_head(self) -> bool:
        """Whether the loss is the cross-entropy of other logits than the model gives."""
        with torch.no_grad():
            return all(self._scores_otherwise(self._rows(draw, are_equal=False)[0]) for draw in range(_DRAWS))

    def _scores_otherwise(self, row: torch.Tensor) -> bool:
        """The losses of two labels differ by the gap between their logits, and any other term of the loss cancels."""
        batch = {"input_ids": row[None], "attention_mask": torch.ones_like(row)[None]}

        def loss_of(token: torch.Tensor) -> torch.Tensor:
            labels = torch.full_like(row, IGNORED)
            labels[-1] = token.to(row.device)
            with randomness.preserved():
                return stocks_loss(self._adapter, self._model, {**batch, "labels": labels[None]})

        with randomness.preserved():
            logits = self._logits(batch)[-2]
        ranked = logits.argsort()
        likeliest = ranked[-1]
        middling = ranked[len(ranked) // 2]
        gap = float(logits[likeliest] - logits[middling])
        larger_loss = loss_of(middling)
        rounding = rounding_unit(self._adapter) * float(logits[likeliest].abs() + logits[middling].abs())
        rounding += torch.finfo(larger_loss.dtype).eps * float(larger_loss)
        if abs(float(larger_loss) + float(logits.log_softmax(0)[middling])) <= EXACT * gap:
            return False  # There is no other term, so the second pass is spared.
        gap_in_loss = float(larger_loss - loss_of(likeliest))
        return abs(gap_in_loss - gap) > _OTHER_HEAD * gap + _NOISE_MARGIN * rounding

    def inflation(self, micro_batches: int, counted_ranks: int) -> Inflation | None:
        """Whether a step that has one row in each micro-batch of each rank gives that row's own loss.

        The step's count of labels takes in ``counted_ranks``, and the ranks' gradients are averaged.
        """
        ids = self._rows(0, are_equal=False)[0][None]
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
        count = torch.tensor(ids.shape[1] - 1, device=ids.device)

        def loss_with(count: torch.Tensor) -> torch.Tensor:
            with randomness.preserved():  # The same draws each time, for a model that draws even without dropout.
                return stocks_loss(self._adapter, self._model, batch, count)

        with torch.no_grad():
            with self._adapter.as_a_lone_step():
                alone = loss_with(count)
            part = loss_with(count * micro_batches * counted_ranks)

        def is_near(value: torch.Tensor, reference: torch.Tensor) -> bool:
            return not abs(value - reference) > _SCALE_ROUNDINGS * torch.finfo(alone.dtype).eps * abs(reference)

        if not self._on_any_rank(not is_near(part * micro_batches, alone)):
            return None
        with torch.no_grad(), self._adapter.as_a_lone_step():
            # Some kernels add in another order each time, and then a difference this small shows nothing.
            unsteadiness = abs(loss_with(count) - alone)
        if not self._on_any_rank(bool(abs(part * micro_batches - alone) > _NOISE_MARGIN * unsteadiness)):
            return None
        return Inflation.WHOLE_LOSS if is_near(part, alone * counted_ranks) else Inflation.TERM


def _loss(logits: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits[:-1], row[1:].to(logits.device), reduction="sum")
