"""Restores an earlier checkpoint in place. Steps, data and the schedule go on, so the bad batches are left behind."""

import time
from pathlib import Path
from typing import Any

from .. import randomness
from ..compat import engines
from ..context import Context
from ..errors import ConfigError
from . import verify
from .choose import examine_together
from .folder import Lineage, RunFolder, step_of
from .resume import complete_load


class Rollbacks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._folder = RunFolder(context.run_dir)
        self.used = 0
        args, options = context.trainer.args, context.options
        if not options.max_rollbacks:
            return
        if engines.engine_name(context.trainer) != "plain":
            raise ConfigError("max_rollbacks works in one process and under DDP only. Set it to 0 on this engine.")
        if args.save_only_model or (args.save_strategy == "no" and not options.save_every_minutes):
            raise ConfigError("max_rollbacks needs full checkpoints. Set save_steps, and leave save_only_model off.")

    def state_dict(self) -> dict[str, Any]:
        return {"used": self.used}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.used = saved["used"]

    def restore(self, lineage: Lineage, suspect_step: int, why: str) -> bool:
        """Go back to before ``suspect_step``, or as far as possible. False if no checkpoint can serve."""
        context, started = self._context, time.monotonic()
        trainer, ranks = context.trainer, context.ranks
        listed = [path.name for path in self._folder.checkpoints() if path.name not in lineage.ignores]
        steps = [step_of(name) or 0 for name in ranks.gather(listed)[0]]
        before, since = [step for step in steps if step < suspect_step], [s for s in steps if s >= suspect_step]
        for step in [*reversed(before), *since]:
            path = self._folder.path / f"checkpoint-{step}"
            if not examine_together(context, path).problems and verify.has_optimizer(path):
                break
        else:
            return False
        self._load(path)
        self._forget([f"checkpoint-{later}" for later in steps if later > step], path)
        self.used += 1
        lost = trainer.state.global_step - step
        context.events.report(
            "rollback",
            f"The run diverged: {why} It is back at the weights of {path.name}, giving up {lost} steps, and goes on "
            f"with the next batch. That was rollback {self.used} of {context.options.max_rollbacks}.",
            checkpoint=path.name,
            steps_lost=lost,
            seconds=time.monotonic() - started + lost * trainer._log_file.elapsed / trainer.state.global_step,
        )
        return True

    def _load(self, path: Path) -> None:
        trainer = self._context.trainer
        schedule = trainer.lr_scheduler.state_dict()
        rates = [group["lr"] for group in trainer.optimizer.param_groups]
        with randomness.preserved(), engines.loadable_device(trainer.args):
            with engines.adapter_dtype_kept(trainer.model):
                trainer._load_from_checkpoint(str(path))
            complete_load(self._context, path)
            trainer._load_optimizer_and_scheduler(str(path))
        trainer.lr_scheduler.load_state_dict(schedule)
        for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _forget(self, names: list[str], kept: Path) -> None:
        """Later checkpoints may hold the damage, so none of them may be resumed from, or count as the best."""
        context = self._context
        state = context.trainer.state
        if state.best_model_checkpoint and Path(state.best_model_checkpoint).name in names:
            earlier = type(state).load_from_json(str(kept / verify.STATE_FILE))
            best = earlier.best_model_checkpoint and self._folder.path / Path(earlier.best_model_checkpoint).name
            survives = all(context.ranks.gather(bool(best and best.is_dir())))
            state.best_model_checkpoint, state.best_metric = (
                (str(best), earlier.best_metric) if survives else (None, None)
            )
        context.ranks.gather(None)  # No rank may still be reading.
        for name in names if context.ranks.is_owner else ():
            moved_to = self._folder.set_aside(self._folder.path / name)
            message = f"{name} dates from after the trouble began, and is now in {moved_to}, to inspect or delete."
            context.events.report("quarantined", message, checkpoint=name, moved_to=str(moved_to))
        context.status.write(last_checkpoint=kept.name)
