"""Shows on the user's own model that a fast step gives stock's loss, gradient and metrics."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from .. import randomness
from ..compat.token_counts import logged_metrics
from ..engines.tensors import in_eval_mode, is_compiled, unwrapped
from .plan import IGNORED
from .regroup import Costs, Group, Row, shared_length, trees
from .scoring import Scorer

if TYPE_CHECKING:
    from ..session import Session

_WIDTHS = (24, 17, 10)
_UNLABELLED = (8, 3, 3)
_SHARED = 6
_MODES = ("train", "eval")  # Releases of trl differ in which they take a trial for.
_TENSORS = 8
_LARGEST = 1 << 25
_EXACT = 1e-3


@dataclass
class Proof:
    """Stock's loss is the sum over the labels times ``per_count`` over the step's count; or if that is None, a mean."""

    scorer: Scorer
    per_count: float | None = None
    not_regrouped: str | None = None
    not_shared: str | None = None
    loss_differs: bool = False


def probe_rows(ids: torch.Tensor) -> list[Row]:
    """Real tokens, cut to three short rows that differ in length and in their labels, and begin alike."""
    tokens = np.resize(ids[:3, :64].cpu().numpy().astype(np.int64), sum(_WIDTHS))
    parts = [np.concatenate([tokens[:_SHARED], part[_SHARED:]]) for part in np.split(tokens, np.cumsum(_WIDTHS)[:-1])]
    masks = (np.arange(len(part)) < count for part, count in zip(parts, _UNLABELLED, strict=True))
    return [Row(part, np.where(mask, IGNORED, part)) for part, mask in zip(parts, masks, strict=True)]


def padded(rows: list[Row], device: torch.device) -> dict[str, torch.Tensor]:
    def column(parts: list[np.ndarray], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, parts)), True, filler).to(device)

    ids = [row.ids for row in rows]
    mask = column(list(map(np.ones_like, ids)), 0)
    labels = column([row.labels for row in rows], IGNORED)
    return {"input_ids": column(ids, int(ids[0][0])), "attention_mask": mask, "labels": labels}


@contextlib.contextmanager
def unnoticed(session: "Session", with_gradient: bool) -> Iterator[torch.nn.Module]:
    """Gives the model to call. A sharded one is called through its engine, where a backward pass would count."""
    trainer = session.trainer
    is_sharded = session.engine.is_sharded
    metrics = {mode: session.adapter.running_metrics(mode) for mode in _MODES}
    try:
        for mode in _MODES:
            session.adapter.restore_running_metrics({**metrics[mode], "lists": {}}, mode)
        with (
            randomness.preserved(),
            in_eval_mode(trainer.model_wrapped),
            torch.set_grad_enabled(with_gradient and not is_sharded),
            trainer.compute_loss_context_manager(),
        ):
            yield trainer.model_wrapped if is_sharded else unwrapped(trainer.model)
    finally:
        for mode in _MODES:
            session.adapter.restore_running_metrics(metrics[mode], mode)


def _tolerance(session: "Session") -> float:
    is_wide = session.adapter.compute_dtype in (torch.float32, torch.float64)
    matmul = torch.backends.cuda.matmul  # Once the newer switch has been set, reading the older one raises.
    is_tf32 = matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32
    return _EXACT if is_wide and not is_tf32 else 0.1


def ignores_padding(session: "Session", rows: list[Row]) -> bool:
    """Whether a row's logits are the same alone as beside a longer one. A collective."""
    with unnoticed(session, with_gradient=False) as model:
        batches = (padded(some, session.trainer.args.device) for some in (rows[-1:], rows[-2:]))
        alone, beside = (
            model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
            .logits[-1, : len(rows[-1].ids)]
            .float()
            for batch in batches
        )
    return not session.ranks.most(not (alone - beside).norm() <= _tolerance(session) * beside.norm())


def _twins(tree: Group) -> Iterator[Group]:
    """Two trees of one shape. Only their last branch has labels, and only their other branches differ."""
    *others, last = (row.ids for row in tree.rows)
    kept = 1 + max(map(shared_length, tree.rows, tree.rows[1:]))
    for branches in (others, [np.where(np.arange(len(ids)) < kept, ids, ids[0]) for ids in others]):
        yield replace(tree, rows=[*(Row(ids, np.full_like(ids, IGNORED)) for ids in branches), Row(last, last)])


def prove(session: "Session", rows: list[Row], is_counted: bool, not_shared: str | None) -> Proof:
    """A collective, with the same outcome on every rank."""
    trainer = session.trainer
    adapter = session.adapter
    ranks = session.ranks
    learned = [one for one in trainer.model.parameters() if one.requires_grad and one.numel() <= _LARGEST]
    # In pairs, as half of an adapter has no gradient at first.
    starts = np.linspace(0, max(len(learned) - 2, 0), _TENSORS).astype(int)
    watched = list({one: None for start in starts for one in learned[start : start + 2]})
    tolerance = _tolerance(session)
    proof = Proof(
        Scorer(adapter, adapter.compute_dtype, not is_compiled(trainer.model_wrapped), tallies_all=True),
        not_shared=not_shared,
    )

    def gradient(loss: torch.Tensor) -> torch.Tensor:
        parts = torch.autograd.grad(loss, watched, allow_unused=True) if loss.requires_grad and watched else ()
        return torch.cat([loss.new_zeros(0), *(one.flatten().to(loss) for one in parts if one is not None)])

    def differs(ours: torch.Tensor, stocks: torch.Tensor) -> bool:
        return ours.shape != stocks.shape or not (ours - stocks).norm() <= tolerance * stocks.norm()

    def scored(model: torch.nn.Module, groups: list[Group]) -> tuple[torch.Tensor, torch.Tensor]:
        scores = [proof.scorer(model, group, 1) for group in groups]
        return torch.cat([one.losses for one in scores]), torch.stack([one.tally for one in scores]).sum(0)

    with unnoticed(session, with_gradient=True) as model:
        batch = padded(rows, trainer.args.device)
        labels = int((batch["labels"][:, 1:] != IGNORED).sum())
        count = torch.tensor(7 * labels * ranks.size, device=trainer.args.device) if is_counted else None
        try:
            stocks = trainer.compute_loss(model, batch, num_items_in_batch=count)
            lists = [adapter.running_metrics(mode)["lists"] for mode in _MODES]
            logged = {name: some[-1] for of_mode in lists for name, some in of_mode.items() if some}
            stocks_gradient = gradient(stocks)
            groups = [Group(rows[:2], 2 * len(rows[0].ids)), Group(rows[2:], len(rows[2].ids))]
            losses, tally = scored(model, groups)
            scales = {None: 1 / labels} | ({one: one / int(count) for one in (1, ranks.size)} if count else {})
            factor = float(stocks.detach() / losses.detach().sum())
            proof.per_count = min(scales, key=lambda one: abs(scales[one] - factor))
            scale = scales[proof.per_count]
            logged_names = logged.keys() - {"num_tokens"}
            readings = {is_all: logged_metrics(adapter, tally, is_all)[0] for is_all in (False, True)}
            tallies_all = min(readings, key=lambda one: abs(readings[one]["entropy"] - logged.get("entropy", 0)))
            proof.scorer = replace(proof.scorer, tallies_all=tallies_all and "entropy" in logged)
            adapter.logged_names = tuple(logged)
            if not abs(factor / scale - 1) <= tolerance / 4 or differs(gradient(losses.sum() * scale), stocks_gradient):
                proof.not_regrouped = "a trial on regrouped rows gave another loss or gradient than stock"
                proof.loss_differs = True
            elif any(abs(readings[tallies_all].get(name, -9) - logged[name]) > 0.06 for name in logged_names):
                proof.not_regrouped = "this trl logs metrics that a trial on regrouped rows did not reproduce"
        except Exception as error:
            proof.not_regrouped = f"a trial on regrouped rows failed ({type(error).__name__}: {str(error)[:200]})"
        proof.not_regrouped = ranks.first(proof.not_regrouped)
        if proof.not_regrouped or proof.not_shared:
            return proof
        try:
            (tree,) = trees(rows, Costs(a_pass=1e9, attention=1e9))
            shared = scored(model, [tree])[0]
            ours, theirs = (one.detach().sort().values - losses.detach().mean() for one in (shared, losses))
            # The shapes are the same, so even in 16 bits no rounding hides what leaks from one branch to the next.
            last, again = (scored(model, [one])[0].detach() for one in _twins(tree))
            leaks = not (again - last).norm() <= _EXACT * (last - last.mean()).norm()
            if leaks or differs(ours, theirs) or differs(gradient(shared.sum() * scale), stocks_gradient):
                proof.not_shared = "a trial with a tree-shaped attention mask gave another loss or gradient than stock"
        except Exception as error:
            proof.not_shared = f"a trial with a tree-shaped attention mask failed ({type(error).__name__})"
        proof.not_shared = ranks.first(proof.not_shared)
    return proof
