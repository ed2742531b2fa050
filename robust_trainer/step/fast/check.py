"""The trial of ``fast_steps``, which shows on the user's model that it gives stock's loss, gradient and metrics."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...compat.adapter import TrainerAdapter
from ...compat.sdpa import needs_mask_to_be_fused
from ...compat.token_counts import logged_metrics
from ...engines import Engine
from ...engines.tensors import is_compiled
from ...ranks import Ranks
from ..pieces import IGNORED
from ..trial import EXACT, METRIC_MODES, GradientSample, tolerance_of
from .regroup import Costs, Group, Row, shared_length, trees
from .scoring import Scorer
from .training_mode import as_in_training

# The three rows of a trial.
_WIDTHS = (24, 17, 10)
_UNLABELLED = (8, 3, 3)
_SHARED = 6
_METRIC_TOLERANCE = 0.06  # One label in the trial's rows may be predicted differently by rounding alone.


@dataclass
class TrialResult:
    """What the trial allows, and how stock's loss is scaled.

    That loss is the sum over the labels, times ``per_count``, over the step's count. Without that, it is a mean.
    """

    scorer: Scorer
    per_count: float | None = None
    why_not_regrouped: str | None = None
    why_not_shared: str | None = None
    loss_differs: bool = False


def probe_rows(ids: torch.Tensor) -> list[Row]:
    """Real tokens, cut to three short rows that differ in length and in their labels, and begin alike."""
    tokens = np.resize(ids[:3, :64].cpu().numpy().astype(np.int64), sum(_WIDTHS))
    parts = [np.concatenate([tokens[:_SHARED], part[_SHARED:]]) for part in np.split(tokens, np.cumsum(_WIDTHS)[:-1])]
    masks = (np.arange(len(part)) < count for part, count in zip(parts, _UNLABELLED, strict=True))
    return [Row(part, np.where(mask, IGNORED, part)) for part, mask in zip(parts, masks, strict=True)]


def padded(rows: list[Row], device: torch.device) -> dict[str, torch.Tensor]:
    """The batch that a collator would make of these rows."""

    def column(parts: list[np.ndarray], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, parts)), True, filler).to(device)

    ids = [row.ids for row in rows]
    return {
        "input_ids": column(ids, int(ids[0][0])),
        "attention_mask": column(list(map(np.ones_like, ids)), 0),
        "labels": column([row.labels for row in rows], IGNORED),
    }


def why_not_shared(adapter: TrainerAdapter) -> str | None:
    """Why prefixes can't be shared, for the reasons that a short trial might miss, or a sharded model not survive."""
    if adapter.attention not in ("sdpa", "eager"):
        return f"{adapter.attention} takes no tree-shaped mask (sdpa does)"
    if any(isinstance(module, torch.nn.Conv1d | torch.nn.RNNBase) for module in adapter.trainer.model.modules()):
        return "a state-space or convolution layer ignores the attention mask"
    return None


def ignores_padding(engine: Engine, ranks: Ranks, rows: list[Row]) -> bool:
    """Collective. Whether a row's logits are the same alone as beside a longer one."""

    def logits_of_last(model: torch.nn.Module, together: list[Row]) -> torch.Tensor:
        batch = padded(together, engine.trainer.args.device)
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        return logits[-1, : len(together[-1].ids)].float()

    is_same = False
    with as_in_training(engine, with_gradient=False) as model, contextlib.suppress(Exception):
        alone = logits_of_last(model, rows[-1:])
        beside = logits_of_last(model, rows[-2:])
        is_same = bool((alone - beside).norm() <= tolerance_of(engine.adapter) * beside.norm())
    return not ranks.most(not is_same)


def try_speedups(engine: Engine, ranks: Ranks, rows: list[Row], is_counted: bool) -> TrialResult:
    """Collective. Tries regrouped rows and then shared prefixes, with the same outcome on every rank.

    ``is_counted`` says whether upstream passes the step's number of labels to the loss.
    """
    with as_in_training(engine, with_gradient=True) as model:
        trial = _Trial(engine.adapter, model, rows)
        result = trial.result
        try:
            result.why_not_regrouped = trial.regroup(is_counted, ranks.size)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[:200]}"
            result.why_not_regrouped = f"a trial on regrouped rows failed ({cause})"
        result.why_not_regrouped = ranks.first(result.why_not_regrouped)
        if result.why_not_regrouped or result.why_not_shared:
            return result
        try:
            result.why_not_shared = trial.share_prefixes()
        except Exception as error:
            result.why_not_shared = f"a trial with a tree-shaped attention mask failed ({type(error).__name__})"
        result.why_not_shared = ranks.first(result.why_not_shared)
    return result


class _Trial:
    """The two comparisons with stock. Each returns what speaks against its speed-up, and the second needs the first."""

    def __init__(self, adapter: TrainerAdapter, model: torch.nn.Module, rows: list[Row]) -> None:
        trainer = adapter.trainer
        self._adapter = adapter
        self._model = model
        self._rows = rows
        self._gradients = GradientSample(trainer.model, tolerance_of(adapter))
        narrows_head = not is_compiled(trainer.model_wrapped)
        scorer = Scorer(adapter, adapter.compute_dtype, narrows_head, True, needs_mask_to_be_fused(adapter))
        self.result = TrialResult(scorer, why_not_shared=why_not_shared(adapter))
        # What the first comparison leaves for the second.
        self._stocks_gradient = torch.zeros(0)
        self._label_losses = torch.zeros(0)
        self._scale = 1.0

    def _scored(self, groups: list[Group]) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of each label, and the tally of trl's metrics."""
        scores = [self.result.scorer(self._model, group, 1) for group in groups]
        return torch.cat([score.losses for score in scores]), torch.stack([score.tally for score in scores]).sum(0)

    def _has_stocks_gradient(self, label_losses: torch.Tensor) -> bool:
        return self._gradients.agree(self._gradients.of(label_losses.sum() * self._scale), self._stocks_gradient)

    def regroup(self, is_counted: bool, ranks: int) -> str | None:
        trainer = self._adapter.trainer
        rows = self._rows
        batch = padded(rows, trainer.args.device)
        labels = int((batch["labels"][:, 1:] != IGNORED).sum())
        count = 7 * labels * ranks  # Far from the batch's own, so that the loss shows which it was divided by.
        given_count = torch.tensor(count, device=trainer.args.device) if is_counted else None
        stocks_loss = trainer.compute_loss(self._model, batch, num_items_in_batch=given_count)
        lists = [self._adapter.running_metrics(mode)["lists"] for mode in METRIC_MODES]
        logged = {name: values[-1] for of_mode in lists for name, values in of_mode.items() if values}
        self._stocks_gradient = self._gradients.of(stocks_loss)

        losses, tally = self._scored([Group(rows[:2], 2 * len(rows[0].ids)), Group(rows[2:], len(rows[2].ids))])
        self._label_losses = losses.detach()
        scales: dict[int | None, float] = {None: 1 / labels}
        if is_counted:
            scales |= {1: 1 / count, ranks: ranks / count}
        factor = float(stocks_loss.detach() / self._label_losses.sum())
        per_count = min(scales, key=lambda candidate: abs(scales[candidate] - factor))
        self.result.per_count = per_count
        self._scale = scales[per_count]
        has_stocks_metrics = self._match_metrics(tally, logged)
        if not (abs(factor / self._scale - 1) <= self._gradients.tolerance / 4 and self._has_stocks_gradient(losses)):
            self.result.loss_differs = True
            return "a trial on regrouped rows gave another loss or gradient than stock"
        return None if has_stocks_metrics else "this trl logs metrics that a trial on regrouped rows did not reproduce"

    def _match_metrics(self, tally: torch.Tensor, logged: dict[str, float]) -> bool:
        """Finds out which entropy this trl logs, and whether all of its metrics can be reproduced."""
        readings = {of_all: logged_metrics(self._adapter, tally, of_all)[0] for of_all in (False, True)}
        tallies_all = min(readings, key=lambda of_all: abs(readings[of_all]["entropy"] - logged.get("entropy", 0)))
        self.result.scorer = replace(self.result.scorer, tallies_all=tallies_all and "entropy" in logged)
        self._adapter.logged_names = tuple(logged)
        ours = readings[tallies_all]
        names = logged.keys() - {"num_tokens"}
        return not any(name not in ours or abs(ours[name] - logged[name]) > _METRIC_TOLERANCE for name in names)

    def share_prefixes(self) -> str | None:
        (tree,) = trees(self._rows, Costs(a_pass=1e9, attention=1e9))
        losses = self._scored([tree])[0]
        mean = self._label_losses.mean()
        ours = losses.detach().sort().values - mean
        reference = self._label_losses.sort().values - mean
        # The shapes are the same, so even in 16 bits no rounding hides what leaks from one branch to the next.
        last, again = (self._scored([twin])[0].detach() for twin in _twins(tree))
        is_sealed = (again - last).norm() <= EXACT * (last - last.mean()).norm()
        if is_sealed and self._gradients.agree(ours, reference) and self._has_stocks_gradient(losses):
            return None
        return "a trial with a tree-shaped attention mask gave another loss or gradient than stock"


def _twins(tree: Group) -> Iterator[Group]:
    """Two trees of one shape. Only their last branch has labels, and only their other branches differ."""
    *others, last = (row.ids for row in tree.rows)
    kept = 1 + max(map(shared_length, tree.rows, tree.rows[1:]))
    for branches in (others, [np.where(np.arange(len(ids)) < kept, ids, ids[0]) for ids in others]):
        yield replace(tree, rows=[*(Row(ids, np.full_like(ids, IGNORED)) for ids in branches), Row(last, last)])
