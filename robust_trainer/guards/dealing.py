"""Lets the same command go on with another number of ranks, and makes each step's update what it would have been."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..checkpoints.dealing import geometry
from ..checkpoints.dealing.dealt_loader import DealtLoader, Origin
from ..checkpoints.dealing.geometry import Deal
from ..checkpoints.dealing.rounds import Piece, rounds_of
from ..checkpoints.dealing.undivided import UndividedLoss
from ..compat import alignment, tracing, versions
from ..compat.adapter import Batch
from ..compat.hooks import Handler, Hook, Original
from ..compat.overrides import Call
from ..errors import CheckpointError, agreed
from ..session import Session
from .base import Guard
from .checkpoints import Checkpoints
from .loss_scaling import LossScaling

_IGNORED = -100
_LABELS = ("labels", "shift_labels")


class Dealing(Guard):
    """Sets the micro-batch and the accumulation for this attempt, puts in the dealt loader, and weighs its batches."""

    name = "checkpoints"
    _checkpoints: Checkpoints  # Set in choose_start.
    _deal: Deal  # Likewise, if the ranks have changed.

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._held = contextlib.ExitStack()
        self._is_dealt = False
        self._loader: DealtLoader | None = None
        self._step: list[Origin] = []  # Of the present step's micro-batches.
        self._turn = 0  # Which of those is to run next.
        self._undivided = UndividedLoss(self.trainer)

    def hold(self) -> contextlib.AbstractContextManager[object]:
        return self._held

    def choose_start(self, request: bool | str) -> bool | str:
        checkpoints = self.session.guard(Checkpoints)
        assert checkpoints is not None
        self._checkpoints = checkpoints
        args = self.trainer.args
        choice = checkpoints.choice
        # In these set-ups the config doesn't say how many rows a step has.
        is_opaque = args.auto_find_batch_size or args.n_gpu > 1 or self.adapter.splits_model
        if choice.path is None or choice.manifest is None or args.ignore_data_skip or is_opaque:
            return request
        if deal := geometry.choose(self.trainer, choice.manifest["settings"], choice.path.name):
            self._deal = deal
            self._is_dealt = True
            checkpoints.dealt = deal.record
            self._held.enter_context(self.session.engine.stepping_with(deal.now.batch_size, deal.now.accumulation))
        return request

    def hooks(self) -> dict[Hook, Handler]:
        if not self._is_dealt:
            return {}
        return {Hook.LOADER: self._first_loader, Hook.WINDOW: self._counted, Hook.TRAINING_STEP: self._weighed}

    def _first_loader(self, get_train_dataloader: Original) -> object:
        """Has the trainer build its loader as it did on the first ranks. A sampler's order may depend on that."""
        deal = self._deal
        first = deal.first
        batch_size = first.batch_size * (first.world_size if geometry.splits_batches(self.trainer) else 1)
        dealt = []
        if alignment.precomputes_late(self.trainer):  # The loader that does so must not be dealt.
            alignment.precompute_for_training(self.adapter)

        def prepare(stock: Original, plain: DataLoader, /, *args: object, **kwargs: object) -> object:
            if deal.now == first or not self._is_the_same_on_any_ranks(plain, batch_size):
                return stock(plain, *args, **kwargs)
            dealt.append(DealtLoader(rounds_of(plain, deal, self.trainer.accelerator), deal, self._note_uneven_end))
            return dealt[-1]

        with self.adapter.batches_of(batch_size, first.accumulation), self.adapter.attach(Hook.PREPARE_LOADER, prepare):
            loader = get_train_dataloader()
        if deal.now == first:
            return loader
        if len(dealt) != 1 or dealt[0] is not loader:
            if not deal.is_optional:
                raise self._refusal()
            self._checkpoints.forget_dealt()
            return get_train_dataloader()
        if self._loader is None:  # A later one is a callback's own.
            self._loader = loader
        for reader in loader.rounds.readers:
            self._held.callback(self.adapter.end_workers, reader)
        return loader

    def _is_the_same_on_any_ranks(self, plain: DataLoader, batch_size: int) -> bool:
        shards_itself = hasattr(plain.sampler, "num_replicas") or getattr(plain.dataset, "_distributed", None)
        # The trainers that generate have sized their groups of rows by the ranks.
        generates = hasattr(self.trainer.args, "num_generations")
        is_alone_once = min(self._deal.first.world_size, self._deal.now.world_size) == 1
        has_other_rows = is_alone_once and self.session.task.has_other_rows_alone()
        return plain.batch_size == batch_size and not (shards_itself or generates or has_other_rows)

    def _refusal(self) -> CheckpointError:
        first = self._deal.first
        now = self._deal.now
        by_hand = (
            f"If it gives all ranks together the same rows, set per_device_train_batch_size={now.batch_size} and "
            f"gradient_accumulation_steps={now.accumulation}. "
        )
        message = (
            f"The run can't be resumed on {now.world_size} ranks: your trainer's loader or data divides the rows among "
            f"the ranks itself, so we can't give each step the rows that it had on {first.world_size}. "
            f"{by_hand if self._checkpoints.settings['data']['rows'] else ''}Or resume on {first.world_size}, or set "
            "ignore_data_skip=True to accept that rows are repeated or skipped."
        )
        return agreed(CheckpointError(message))

    def on_train_begin(self) -> None:
        if not self._is_dealt or not self._checkpoints.dealt:
            return
        first = self._deal.first
        now = self._deal.now
        message = (
            f"The world size was {first.world_size} when the run began, and is now {now.world_size}. It goes on with "
            f"per_device_train_batch_size={now.batch_size} and gradient_accumulation_steps={now.accumulation}, and "
            f"each step has the {first.rows} rows that it would have had. Keep the command as it is."
        )
        if self.session.task.why_not_summed(self.trainer):
            message += " Its update is the same too, if your loss is a mean over rows or labels that compares no rows."
        self.events.report("ranks_changed", message, logging.INFO, **now._asdict())

    def _note_uneven_end(self) -> None:
        if versions.STREAMS_END_IN_MID_STEP and self._checkpoints.settings["data"]["rows"] is None:
            message = (
                "The stream ends in mid-step. No row is lost or repeated, but on this transformers the steps after it "
                "may begin at other rows than on the run's first ranks. Upgrade it."
            )
            self.events.once("inexact_resume", message)

    @property
    def _origins(self) -> list[Origin]:
        return [] if self._loader is None else list(self._loader.origins.values())

    def _counted(
        self, fetch: Original, batches: Iterator[Batch], number: int, /, *args: object, **kwargs: object
    ) -> Any:
        """Upstream's count of a step's labels, without the fillers'."""
        with contextlib.ExitStack() as hidden:

            def without_fillers_labels(batch: Batch) -> Batch:
                if any(origin.batch is batch and origin.piece is None for origin in self._origins):
                    hidden.enter_context(_labels_ignored(batch))
                return batch

            window, count = fetch(map(without_fillers_labels, batches), number, *args, **kwargs)
        if count is not None and self._each_rank_counted_its_own:
            self._count_as_the_first_ranks(lambda own: fetch(iter(own), len(own), *args, **kwargs)[1])
        return window, count

    @property
    def _each_rank_counted_its_own(self) -> bool:
        """On some stacks, a lone rank's config says so whatever the user has asked for."""
        if getattr(self.trainer.args, "average_tokens_across_devices", False):
            return False
        return not (self._deal.now.world_size == 1 and self._deal.record["counts_all_ranks"])

    def _count_as_the_first_ranks(self, count: Original) -> None:
        """The gradients are averaged over the present ranks, and should be over the first."""
        scale = self._deal.first.world_size / self._deal.now.world_size
        counts = {}
        for origin in [origin for origin in self._origins if origin.count is None]:
            if origin.piece is None:
                origin.count = count([origin.batch])  # Its rank may have counted nothing, and would divide by that.
                continue
            key = (id(origin.rounds), origin.rank)
            if key not in counts:
                counts[key] = count([piece.batch for one in origin.rounds for piece in one[origin.rank]]) * scale
            origin.count = counts[key]

    def weighs_batches(self) -> bool:
        """Whether the step's micro-batches may need weights of their own, so that their rows must not be mixed."""
        is_counted = getattr(self.trainer.args, "average_tokens_across_devices", False) and self._divides_by_count()
        is_plain = is_counted and all(origin.piece is not None for origin in self._origins)
        return self._loader is not None and not is_plain

    def on_micro_batch(self) -> None:
        if self._loader is None:
            self.leave(Guard.on_micro_batch)
            return
        if not self.session.runner.window:
            self._step = []
        self._turn = len(self._step)
        self._step.append(self._loader.origins[self._checkpoints.batches_trained - 1])

    def before_redo(self, seconds_lost: float) -> None:
        self._turn = 0

    def _weighed(self, training_step: Original, /, *args: object, **kwargs: object) -> Any:
        if self._loader is None:
            return training_step(*args, **kwargs)
        origin = self._step[self._turn]
        self._turn += 1
        call = Call("training_step", args, kwargs)
        is_counted = call.get("num_items_in_batch") is not None
        if is_counted and origin.count is not None:
            call = call.changed("num_items_in_batch", origin.count)

        is_undivided = self._is_undivided(call.get("num_items_in_batch"))

        def weighed(loss: torch.Tensor) -> torch.Tensor:
            weight = self._weight(origin, is_counted, is_undivided)
            loss = tracing.plain(loss)
            return (loss if weight else loss.nan_to_num()) * weight  # A mean over no labels is NaN.

        def backward(original: Original, loss: torch.Tensor, **options: object) -> object:
            return original(weighed(loss), **options)

        with contextlib.ExitStack() as stack:
            stack.enter_context(self.adapter.attach(Hook.BACKWARD, backward))
            if is_undivided:
                call = stack.enter_context(self._undivided.following(call))
            loss = call.to(training_step)
        return weighed(loss)

    def _is_undivided(self, count: torch.Tensor | None) -> bool:
        """Whether neither upstream nor we divide the loss by the accumulation, and nothing tells if it needs that."""
        scaling = self.session.guard(LossScaling)
        if scaling is None or scaling.inactive_reason() is None:
            return False
        return not scaling.upstream_divides(count)

    def _divides_by_count(self) -> bool:
        """Whether the latest loss was divided by ``num_items_in_batch``, if it was given that."""
        trainer = self.trainer
        scaling = self.session.guard(LossScaling)
        if scaling and scaling.found_scaled is not None:
            return scaling.found_scaled
        if trainer.loss_is_scaled_for_ga is not None:
            return bool(trainer.loss_is_scaled_for_ga)
        return bool(getattr(trainer, "model_accepts_loss_kwargs", False) or getattr(trainer, "compute_loss_func", None))

    def _weight(self, origin: Origin, is_counted: bool, is_undivided: bool) -> float:
        """What makes the micro-batch count as it did. A mean did so by its share of a mean of means, or of a sum."""
        if origin.piece is None:
            return 0.0
        divides_by_count = self._undivided.divides_by_count if is_undivided else self._divides_by_count()
        if is_counted and divides_by_count:
            return 1.0
        first = self._deal.first
        share = self._share(origin.piece, origin.siblings) * self._deal.now.world_size / first.world_size
        if not is_undivided:
            rounds = len(origin.rounds) if self.adapter.counts_short_steps else first.accumulation
            return share * self.adapter.micro_batches / rounds
        if is_counted and self._undivided.is_multiplied_by_ranks:
            counted_first = first.world_size if self._deal.record["counts_all_ranks"] else 1
            return share * counted_first / self.adapter.counted_ranks
        return share

    def _share(self, piece: Piece, siblings: list[Piece]) -> float:
        if len(siblings) == 1:
            return 1.0
        return self._terms(piece) / (sum(map(self._terms, siblings)) or 1)

    def _terms(self, piece: Piece) -> int:
        """What a mean over the piece is a mean of: its labels if there is one for each token, or else its rows."""
        if (labels := self.session.task.count_labels(piece.batch)) is not None:
            return int(labels)
        labels = piece.batch.get("labels") if isinstance(piece.batch, Mapping) else None
        if not isinstance(labels, torch.Tensor) or labels.dim() != 2 or labels.is_floating_point():
            return piece.rows
        return int((labels[:, int(self.adapter.shifts_labels) :] != _IGNORED).sum())


@contextlib.contextmanager
def _labels_ignored(batch: Batch) -> Iterator[None]:
    names = [name for name in _LABELS if isinstance(batch, MutableMapping) and torch.is_tensor(batch.get(name))]
    labels = {name: batch[name] for name in names}
    for name in names:
        batch[name] = torch.full_like(labels[name], _IGNORED)
    try:
        yield
    finally:
        for name in names:
            batch[name] = labels[name]
