"""Loads a chosen checkpoint through upstream's own code, and proves that everything arrived."""

import contextlib
import dataclasses
import json
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..compat import engines, loop, seams
from ..context import Context
from ..errors import CheckpointError
from ..ranks import agreed
from . import manifest, settings, verify, weights
from .choose import Choice, examine_together
from .feed import Position, position_at
from .marks import Mark

_NOT_THE_MODEL = ("optimizer", "scheduler", "scaler", "rng_state", "robust_resume", "README")


def _adapter_names_restored(trainer: Any) -> contextlib.AbstractContextManager[None]:
    return engines.adapter_names_restored(trainer.model, trainer._inventory.trainable_names)


def complete_load(context: Context, folder: Path) -> None:
    trainer = context.trainer
    if engines.engine_name(trainer) != "plain":
        return
    if problem := trainer._inventory.missing_from(folder):
        raise agreed(CheckpointError(f"{folder} doesn't fit this model: {problem}. Build the model as it was built."))
    if trainer._inventory.complete_load(trainer.model, folder):
        message = "This model is saved under other names than it holds, which stock doesn't load. They were converted."
        context.events.once("weights_renamed", message, logging.INFO)


def load_best(context: Context, load_best_model: Callable[[], None]) -> None:
    best = Path(context.trainer.state.best_model_checkpoint)
    found = examine_together(context, best).problems
    # People delete the optimizer from older checkpoints to save space, and loading the best model doesn't need it.
    if problems := [problem for problem in found if not problem.startswith(_NOT_THE_MODEL)]:
        message = f"The best checkpoint, {best}, can't be loaded: {'; '.join(problems[:3])}."
        raise agreed(
            CheckpointError(f"{message} Restore it, or unset load_best_model_at_end to keep the last weights.")
        )
    with _adapter_names_restored(context.trainer):
        load_best_model()
    complete_load(context, best)


class Resume:
    """``mark`` is this rank's own record, or None for a checkpoint that stock wrote."""

    def __init__(self, context: Context, choice: Choice, now: dict[str, Any]) -> None:
        assert choice.path is not None
        self._context = context
        self._trainer = context.trainer
        self._was = choice.manifest and choice.manifest["settings"]
        self._now = now
        self.path = choice.path
        self.saved_state = json.loads((self.path / verify.STATE_FILE).read_bytes())
        self.step: int = self.saved_state["global_step"]
        if unknown := set(self.saved_state) - {one.name for one in dataclasses.fields(self._trainer.state)}:
            raise CheckpointError(
                f"{self.path} comes from a newer transformers: this one doesn't know {min(unknown)} in its "
                f"{verify.STATE_FILE}. Resume it on the version that wrote it, or a later one."
            )
        self.keeps_place = not self._trainer.args.ignore_data_skip
        self.mark: Mark | None = None
        if self._was:
            settings.compare(self._was, now, self.path.name, context.events, self.keeps_place)
            own = self.path / manifest.resume_file(context.ranks.rank)
            source = own if own.is_file() else min(self.path.glob("robust_resume_*.pt"))
            self.mark = torch.load(source, "cpu", weights_only=True)
        else:
            self._compare_stock()

    def _compare_stock(self) -> None:
        saved, args = self.saved_state, self._trainer.args
        self._context.events.report(
            "unverified",
            f"{self.path.name} has no manifest, so only its structure could be checked, and its learning rate and "
            "intervals apply. Make sure that the data, the seed and the rows per step are as they were.",
        )
        batch_size = saved.get("train_batch_size") or args.train_batch_size
        ranks = max(len(list(self.path.glob("rng_state_*.pth"))), 1)
        if self._now["data"]["rows"] is None and self.keeps_place:
            changed = batch_size != args.train_batch_size or (ranks != args.world_size and not args.save_on_each_node)
            if changed:
                raise self._misplaced("the batch size or the number of ranks changed, and the data is a stream")

    def _misplaced(self, why: str) -> CheckpointError:
        remedy = "Restore the batch settings, or set ignore_data_skip=True to accept that rows are repeated or skipped."
        return agreed(CheckpointError(f"{self.path.name} can't be resumed at the right row: {why}. {remedy}"))

    def position(self, batches: int | None) -> Position:
        """``batches`` is an epoch's length as it is now, or None for a stream."""
        accumulation = self._now["accumulation"]
        if self.mark is None or not self._was:
            done = self.saved_state["epoch"]
            epoch = max(math.ceil(done - 1e-9) - 1, 0)
            trained = (done - epoch) * (batches or self.saved_state["max_steps"] * accumulation)
            expected = (epoch * (batches or 0) + trained) / accumulation
            # Stacks differ by under a step per epoch in how they round, which a changed geometry far exceeds.
            if batches and abs(expected - self.step) > epoch + 1:
                raise self._misplaced(f"it stands at step {self.step}, where these settings give step {expected:.0f}")
        else:
            saved = self.mark["position"]
            was, now = settings.rows_per_batch(self._was), settings.rows_per_batch(self._now)
            if was == now:
                return saved
            epoch, trained = saved["epoch"], saved["trained"] * was / now
            if batches and saved["trained"] * was >= self._now["data"]["rows"]:
                trained = batches
        if abs(trained - round(trained)) > 1e-3:
            raise self._misplaced("its place in the epoch falls inside a batch of the present size")
        starts = self.mark["position"]["starts"][-1:] if self.mark else []
        return {**position_at(epoch, round(trained)), "starts": starts}

    def attach(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(seams.around(self._trainer, "_load_from_checkpoint", self._load_weights))
        stack.enter_context(seams.around(self._trainer, "_load_optimizer_and_scheduler", self._load_optimizer))
        stack.enter_context(seams.around(self._trainer, "_load_rng_state", self._load_random_state))

    def _load_weights(self, load: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with engines.adapter_dtype_kept(self._trainer.model), _adapter_names_restored(self._trainer):
            load(*args, **kwargs)

    def _check_weights(self) -> None:
        model = self._trainer.model
        complete_load(self._context, self.path)
        # A shard's probe says nothing about another split of the weights.
        comparable = self._was and (
            self._now["engine"] == "plain" or self._was["world_size"] == self._now["world_size"]
        )
        probes = self.mark["weights"] if self.mark and comparable else {}
        if name := self._context.ranks.first(probes and weights.first_unloaded(model, probes)):
            message = f"After loading {self.path}, {name} differs from what was saved. Build the model as it was built."
            raise agreed(CheckpointError(message))

    def _load_optimizer(self, load: Callable[[Any], None], checkpoint: Any) -> None:
        trainer = self._trainer
        self._check_weights()  # Every engine has loaded them by now.
        if not verify.has_optimizer(self.path):
            return load(checkpoint)
        had_state = self.mark is None or any(self._context.ranks.gather(self.mark["optimizer_states"]))
        is_sharded = had_state and self._now["engine"] == "fsdp-sharded"
        template = engines.sharded_optimizer_loadable(trainer) if is_sharded else contextlib.nullcontext()
        with template, engines.loadable_device(trainer.args):
            load(checkpoint)
        if self.mark and self.mark["scaler"] and trainer.accelerator.scaler is not None:
            trainer.accelerator.scaler.load_state_dict(self.mark["scaler"])  # Old stacks don't save it.
        state = engines.innermost(trainer.optimizer).state
        if self.mark and had_state and not any(self._context.ranks.gather(len(state))):
            raise agreed(
                CheckpointError(f"The optimizer's state in {self.path} wasn't loaded. Use the same optimizer.")
            )
        for parameter, values in state.items() if self._now["engine"] == "plain" else ():
            moment = values.get("exp_avg") if type(engines.innermost(trainer.optimizer)) is torch.optim.AdamW else None
            if moment is not None and moment.shape != parameter.shape:
                raise agreed(CheckpointError(f"The optimizer's state in {self.path} is for other parameters."))

    def _load_random_state(self, load: Callable[[Any], None], checkpoint: Any) -> None:
        with loop.numpy_state_allowed():
            load(checkpoint)

    def require_optimizer(self) -> None:
        if not verify.has_optimizer(self.path):
            raise agreed(
                CheckpointError(
                    f"{self.path} has no optimizer state, as with save_only_model, so resuming would restart the "
                    "optimizer and the schedule. Load it as the model of a new run, or resume from a full checkpoint."
                )
            )

    def repair_state(self, state: Any, other_runs: list[str]) -> None:
        """Follow a folder that was moved, and make room for callbacks that the checkpoint didn't have."""
        if best := self.saved_state.get("best_model_checkpoint"):
            beside = self.path.parent / Path(best).name
            is_anothers = beside.name in other_runs and beside.resolve() != Path(best).resolve()
            found = next((str(path) for path in (beside, Path(best))[is_anothers:] if path.is_dir()), None)
            state.best_model_checkpoint = found if all(self._context.ranks.gather(found)) else None
            if state.best_model_checkpoint is None:
                state.best_metric = None
                message = (
                    f"The best checkpoint so far, {Path(best).name}, is gone. The search for the best starts over."
                )
                self._context.events.report("best_lost", message)
        if hasattr(state, "stateful_callbacks"):
            for callback in [*self._trainer.callback_handler.callbacks, self._trainer.control]:
                if callable(getattr(callback, "state", None)):
                    state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
