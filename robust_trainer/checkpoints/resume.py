"""Loads a chosen checkpoint through upstream's own code, and proves that everything arrived."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from transformers import TrainerState

from ..compat import loop
from ..compat.hooks import Handler, Hook, Original
from ..engines import Engine
from ..engines.tensors import innermost, is_out_of_memory
from ..errors import CheckpointError, agreed
from ..formats import UNSAVED_PART, Manifest, Part, Position, ResumePoint, Settings
from ..ranks import Ranks
from ..record.events import Events
from ..record.findings import Findings
from . import other_run, rates, resume_point, settings, verify, weights
from .dealing import places
from .loader import position_at
from .weight_loader import WeightLoader


class Resume:
    """The checkpoint that a run goes on from: whether it may, where in the data, and the checks of its load.

    ``point`` is this rank's own record, or None for a checkpoint that stock wrote.
    """

    def __init__(
        self,
        path: Path,
        manifest: Manifest | None,
        now: Settings,
        *,
        engine: Engine,
        weight_loader: WeightLoader,
        ranks: Ranks,
        events: Events,
        findings: Findings,
        is_rolling_back: Callable[[], bool],
    ) -> None:
        self._engine = engine
        self._trainer = engine.trainer
        self._adapter = engine.adapter
        self._weight_loader = weight_loader
        self._ranks = ranks
        self._events = events
        self._findings = findings
        self._follows_arguments = rates.follows_arguments(engine)
        self._new_rates: dict[str, rates.NewValue] = {}  # What is to be applied once the optimizer is loaded.
        self._is_rolling_back = is_rolling_back
        self._was = manifest["settings"] if manifest else None
        self._now = now
        self.path = path
        self.saved_state = json.loads((self.path / verify.STATE_FILE).read_bytes())
        self.step: int = self.saved_state["global_step"]
        if unknown := set(self.saved_state) - {field.name for field in dataclasses.fields(self._trainer.state)}:
            raise CheckpointError(
                f"{self.path} comes from a newer transformers: this one doesn't know {min(unknown)} in its "
                f"{verify.STATE_FILE}. Resume it on the version that wrote it, or a later one."
            )
        self.keeps_place = not self._trainer.args.ignore_data_skip
        if self.keeps_place and self._adapter.splits_sequences:
            raise self._misplaced("DeepSpeed's Ulysses opens the loader itself, and would begin at the first batch")
        self.point = resume_point.read(path, ranks.rank)

    def move_to(self, path: Path) -> None:
        """Go on from a later checkpoint, which this attempt has written with the present settings."""
        self.path = path
        self.saved_state = json.loads((path / verify.STATE_FILE).read_bytes())
        self.step = self.saved_state["global_step"]
        self.point = resume_point.read(path, self._ranks.rank)
        self._was = self._now
        self._new_rates = {}

    def compare_settings(self, run_dir: Path) -> None:
        """Collective. Refuse the changes since the checkpoint that a resume can't follow, and warn of the others."""
        if not self._was:
            self._compare_stock()
            return
        settings.refuse_changes(self._was, self._now, self.path.name, self._engine, self.keeps_place)
        if self._ranks.rank == 0:  # The manifest describes its weights and rows. Another rank may hold other shards.
            reasons = other_run.reasons(self._was, self._now, self.path, run_dir, self._shows_its_base())
            for name, reason in reasons.items():
                self._findings.add(name, reason)
        self._find_unsaved_state()
        given = rates.changed(self._was.get("given_optimizer", {}), self._now.get("given_optimizer", {}))
        self._decide_rates(given or rates.changed(self._was, self._now))
        self._findings.enforce(self._ranks)
        for change in settings.changes(self._was, self._now, self.keeps_place, run_dir):
            if change.setting not in self._new_rates:
                settings.warn_of(change, self.path.name, self._events)
        settings.adopt_restored(self._was, self._now, self._new_rates)

    def _shows_its_base(self) -> bool:
        """Whether the model is still what a run starts from, and not sharded or loaded from this very checkpoint."""
        model = self._trainer.model
        if model is None or (self._engine.is_sharded and self._trainer.state.global_step):
            return False
        probes = self.point["weights"] if self.point and not self._now["base"]["is_needed"] else {}
        return not probes or probes != weights.probe(model)

    def _find_unsaved_state(self) -> None:
        latest = self.point and (self.point["closed"] or self.point)
        unsaved = latest["parts"].get(UNSAVED_PART, {}) if latest else {}
        for name, why in unsaved.items():
            message = (
                f"{self.path.name} lacks the registered state {name!r}, which could not be saved ({why}), so that "
                "would start afresh. Resume from an earlier checkpoint, or load these weights in a new run."
            )
            self._findings.add("unsaved_state", message)

    def _decide_rates(self, changes: dict[str, rates.NewValue]) -> None:
        if not changes:
            return
        message = rates.described(changes, self.path.name)
        if not self._follows_arguments:
            remedy = (
                "The optimizer or the schedule is your own, so the checkpoint's values would replace the new. Restore "
                "them, or load these weights as the model of a new run."
            )
            self._findings.add("rate_changed", f"{message} {remedy}")
        elif self._findings.cure("rate_changed", message):
            self._new_rates = changes
            self._findings.reopen("updates_round_away")

    def _decide_rates_of_stocks(self, built: Settings) -> None:
        """Collective. Without a manifest, only the loaded optimizer tells. ``built`` is what it had before the load."""
        loaded = rates.as_settings(innermost(self._trainer.optimizer).param_groups[0])
        if self._follows_arguments:  # DeepSpeed had loaded it already.
            built = {**built, "learning_rate": self._now["learning_rate"]}
        else:  # A schedule of the user's may move the decay and the betas.
            built = {name: value for name, value in built.items() if name == "learning_rate"}
        changes = rates.changed(loaded, built)
        self._decide_rates(changes)
        self._findings.enforce(self._ranks)
        if self._follows_arguments and not self._new_rates:  # So that later manifests say what applied.
            self._now.update({name: change.was for name, change in changes.items()})

    def _compare_stock(self) -> None:
        saved = self.saved_state
        args = self._trainer.args
        self._events.report(
            "unverified",
            f"{self.path.name} has no manifest, so only its structure could be checked, and its "
            "intervals apply. Make sure that the data, the seed and the rows per step are as they were.",
        )
        batch_size = saved.get("train_batch_size") or args.train_batch_size
        ranks = verify.ranks_that_wrote(self.path)
        if self._now["data"]["rows"] is None and self.keeps_place:
            changed = batch_size != args.train_batch_size or (ranks != args.world_size and not args.save_on_each_node)
            if changed:
                raise self._misplaced("the batch size or the number of ranks changed, and the data is a stream")

    def _misplaced(self, why: str) -> CheckpointError:
        remedy = "Restore the batch settings, or set ignore_data_skip=True to accept that rows are repeated or skipped."
        return agreed(CheckpointError(f"{self.path.name} can't be resumed at the right row: {why}. {remedy}"))

    def renumber(self, batches: int | None) -> None:
        """If the rows are dealt anew, count the point's place in the present micro-batches, ``batches`` to an epoch."""
        if self.point and self._was and "dealt" in self._now and settings.changed_geometry(self._was, self._now):
            self.point = places.renumbered(self.point, self._was["accumulation"], self._now["accumulation"], batches)

    def position(self, batches: int | None) -> Position:
        """Work out where in the data to go on. ``batches`` is an epoch's length now, or None for a stream."""
        accumulation = self._now["accumulation"]
        if self.point is None or not self._was:
            done = self.saved_state["epoch"]
            epoch = max(math.ceil(done - 1e-9) - 1, 0)
            trained = (done - epoch) * (batches or self.saved_state["max_steps"] * accumulation)
            expected = (epoch * (batches or 0) + trained) / accumulation
            # Stacks differ by under a step per epoch in how they round, which a changed geometry far exceeds.
            if batches and abs(expected - self.step) > epoch + 1:
                raise self._misplaced(f"it stands at step {self.step}, where these settings give step {expected:.0f}")
        else:
            saved = self.point["position"]
            was = settings.rows_per_batch(self._was)
            now = settings.rows_per_batch(self._now)
            saved_size = self.saved_state.get("train_batch_size")
            size = self._adapter.batch_size
            if self._trainer.args.auto_find_batch_size and saved_size and saved_size != size:
                return position_at(saved["epoch"], saved["trained"] * saved_size // size)
            if was == now or "dealt" in self._now:
                return saved
            epoch = saved["epoch"]
            trained = saved["trained"] * was / now
            if batches and saved["trained"] * was >= self._now["data"]["rows"]:
                trained = batches
        if abs(trained - round(trained)) > 1e-3:
            raise self._misplaced("its place in the epoch falls inside a batch of the present size")
        starts = self.point["position"]["starts"][-1:] if self.point else []
        return {**position_at(epoch, round(trained)), "starts": starts}

    def hooks(self) -> dict[Hook, Handler]:
        loads: dict[Hook, Handler] = {Hook.LOAD_WEIGHTS: self._load_weights, Hook.LOAD_OPTIMIZER: self._load_optimizer}
        return loads | {Hook.LOAD_RANDOM_STATE: self._load_random_state}

    def _load_weights(self, load: Original, checkpoint: str, /, *args: object, **kwargs: object) -> None:
        if self._is_rolling_back():  # A rollback has prepared the model itself.
            load(checkpoint, *args, **kwargs)
            return
        with self._misfit_explained(), self._weight_loader.resuming(Path(checkpoint)):
            self._weight_loader.load(load, checkpoint, *args, **kwargs)

    @contextmanager
    def _misfit_explained(self) -> Iterator[None]:
        """torch's error for a model of another shape names no setting."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            changes = settings.config_changes(self._was, self._now) if self._was else []
            if not changes or is_out_of_memory(error):
                raise
            listed = "; ".join(f"{change.setting} was {change.was} and is now {change.now}" for change in changes)
            message = f"{self.path.name} doesn't fit this model: {listed}. {settings.REMEDY_FOR_A_MISFIT}"
            raise CheckpointError(message) from error

    def _check_weights(self) -> None:
        """Collective. Complete the load of the weights, and compare them with the probes that were saved."""
        model = self._trainer.model
        self._weight_loader.complete(self.path)
        # A shard's probe says nothing about another split of the weights.
        comparable = self._was and (not self._engine.is_sharded or self._was["world_size"] == self._now["world_size"])
        probes = self.point["weights"] if self.point and comparable else {}
        if name := self._ranks.first(probes and weights.first_unloaded(model, probes)):
            message = f"After loading {self.path}, {name} differs from what was saved. Build the model as it was built."
            raise agreed(CheckpointError(message))

    def _load_optimizer(self, load: Original, checkpoint: str) -> None:
        """Collective. Have upstream load the optimizer, and check that its state arrived."""
        trainer = self._trainer
        if self._is_rolling_back():  # That is another checkpoint than this one.
            load(checkpoint)
            return
        self._check_weights()  # Every engine has loaded them by now.
        if not verify.has_optimizer(self.path):
            load(checkpoint)
            return
        built = rates.as_settings(innermost(trainer.optimizer).param_groups[0])
        had_state = self.point is None or any(self._ranks.gather(self.point["optimizer_states"]))
        keeping_dtypes = self._engine.loading_optimizer() if had_state else nullcontext()
        with self._misfit_explained(), keeping_dtypes, self._adapter.loadable_device():
            load(checkpoint)
        if not self._was:
            self._decide_rates_of_stocks(built)
        rates.apply(trainer, self._new_rates)
        if self.point and self.point["scaler"] and trainer.accelerator.scaler is not None:
            trainer.accelerator.scaler.load_state_dict(self.point["scaler"])  # Old stacks don't save it.
        state = innermost(trainer.optimizer).state
        if self.point and had_state and not any(self._ranks.gather(len(state))):
            raise agreed(
                CheckpointError(f"The optimizer's state in {self.path} wasn't loaded. Use the same optimizer.")
            )
        if self._engine.is_sharded or type(innermost(trainer.optimizer)) is not torch.optim.AdamW:
            return
        for parameter, values in state.items():
            moment = values.get("exp_avg")
            if moment is not None and moment.shape != parameter.shape:
                raise agreed(CheckpointError(f"The optimizer's state in {self.path} is for other parameters."))

    def _load_random_state(self, load: Original, checkpoint: str) -> None:
        with loop.numpy_state_allowed():
            load(checkpoint)

    def refuse_untrained_changes(self) -> None:
        """Collective. The run has ended, so its model would pass for one that had the new rates or rows."""
        outcome = "But the run has already ended, so nothing would be trained. Choose another output_dir for a new run."
        if self._new_rates:
            self._findings.add("rate_changed", f"{rates.described(self._new_rates, self.path.name)} {outcome}")
        if self._was and (was := self._was["data"]["rows"]) != (now := self._now["data"]["rows"]):
            self._findings.add("data_changed", f"The training data had {was} rows and now has {now}. {outcome}")
        self._findings.enforce(self._ranks)

    def require_optimizer(self) -> None:
        if not verify.has_optimizer(self.path):
            raise agreed(
                CheckpointError(
                    f"{self.path} has no optimizer state, as with save_only_model, so resuming would restart the "
                    "optimizer and the schedule. Load it as the model of a new run, or resume from a full checkpoint."
                )
            )

    def restore_counters(self, load_parts: Callable[[Mapping[str, Part]], None]) -> ResumePoint | None:
        """Returns the latest point of the checkpoint. Of stock's, as much is recalled as its state tells."""
        if self.point is not None:
            latest = self.point["closed"] or self.point
            resume_point.restore(self._adapter, latest, load_parts)
            return latest
        load_parts({})
        tokens = [entry["num_tokens"] for entry in self._trainer.state.log_history if "num_tokens" in entry]
        self._adapter.restore_running_metrics({"lists": {}, "tokens": int(tokens[-1]) if tokens else 0})
        saved = self.saved_state.get("stateful_callbacks") or {}
        for stopper in resume_point.early_stoppers(self._trainer):
            if isinstance(entry := saved.get(type(stopper).__name__), dict):
                stopper.early_stopping_patience_counter = entry["attributes"]["early_stopping_patience_counter"]
        return None

    def repair_state(self, state: TrainerState, other_runs: list[str]) -> None:
        """Collective. Follow a folder that was moved, and make room for callbacks that the checkpoint didn't have."""
        if best := self.saved_state.get("best_model_checkpoint"):
            beside = self.path.parent / Path(best).name
            is_anothers = beside.name in other_runs and beside.resolve() != Path(best).resolve()
            places = [Path(best)] if is_anothers else [beside, Path(best)]
            found = next((str(path) for path in places if path.is_dir()), None)
            state.best_model_checkpoint = found if all(self._ranks.gather(found)) else None
            if state.best_model_checkpoint is None:
                state.best_metric = None
                message = (
                    f"The best checkpoint so far, {Path(best).name}, is gone. The search for the best starts over."
                )
                self._events.report("best_lost", message)
        if hasattr(state, "stateful_callbacks"):
            for callback in [*self._trainer.callback_handler.callbacks, self._trainer.control]:
                if callable(getattr(callback, "state", None)):
                    state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
