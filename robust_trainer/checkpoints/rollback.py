"""Restores an earlier checkpoint in place. Steps, data and the schedule go on, so the bad batches are left behind."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from .. import randomness
from ..phase import Phase
from ..storage.base import step_of
from . import reloadable, resume_point, verify
from .choose import examine_together
from .lineage import Lineage
from .resume import complete_load

if TYPE_CHECKING:
    from ..session import Session


def restore(session: "Session", lineage: Lineage, suspect_step: int, why: str, count: str) -> int | None:
    """Go back to before ``suspect_step``, or as far as possible. Returns the step, if a checkpoint can serve."""
    started = time.monotonic()
    now = session.trainer.state.global_step
    listed = [name for name in session.storage.names() if name not in lineage.ignores]
    steps = [step_of(name) or 0 for name in session.ranks.gather(listed)[0]]
    before = [step for step in steps if step < suspect_step]
    since = [s for s in steps if s >= suspect_step]
    for step in [*reversed(before), *since]:
        path = session.storage.path / f"checkpoint-{step}"
        if not examine_together(session, path).problems and verify.has_optimizer(path):
            break
    else:
        return None
    outer = session.phase
    session.phase = Phase.ROLLBACK
    _load(session, path)
    _forget(session, [f"checkpoint-{later}" for later in steps if later > step], path)
    session.phase = outer
    session.events.report(
        "rollback",
        f"The run diverged: {why} It is back at the weights of {path.name}, giving up {now - step} steps, and goes on "
        f"with the next batch. That was rollback {count}.",
        checkpoint=path.name,
        steps_lost=now - step,
        seconds=time.monotonic() - started + (now - step) * session.log_file.elapsed / now,
    )
    return step


def _load(session: "Session", path: Path) -> None:
    trainer = session.trainer
    schedule = trainer.lr_scheduler.state_dict()
    rates = [group["lr"] for group in trainer.optimizer.param_groups]
    with randomness.preserved(), session.adapter.loadable_device(), reloadable.named_as_in(session, path):
        session.engine.roll_back(path, session.weights.trainable_names, lambda: complete_load(session, path))
    trainer.lr_scheduler.load_state_dict(schedule)
    for group, rate in zip(trainer.optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    point = resume_point.read(path, session.ranks.rank)
    for guard in session.guards:
        guard.on_rollback((point["closed"] or point)["parts"] if point else {})


def _forget(session: "Session", names: list[str], kept: Path) -> None:
    """Later checkpoints may hold the damage, so none of them may be resumed from, or count as the best."""
    state = session.trainer.state
    ranks = session.ranks
    best_step = getattr(state, "best_global_step", None) or step_of(Path(state.best_model_checkpoint or "").name)
    if (best_step or 0) > (step_of(kept.name) or 0):
        earlier = type(state).load_from_json(str(kept / verify.STATE_FILE))
        best = earlier.best_model_checkpoint and kept.with_name(Path(earlier.best_model_checkpoint).name)
        survives = all(ranks.gather(bool(best and best.is_dir())))
        state.best_model_checkpoint, state.best_metric = (str(best), earlier.best_metric) if survives else (None, None)
        if hasattr(state, "best_global_step"):
            state.best_global_step = earlier.best_global_step if survives else None
    ranks.gather(None)  # No rank may still be reading.
    for name in names if ranks.is_owner else ():
        moved_to = session.storage.set_aside(name)
        message = f"{name} dates from after the trouble began, and is now in {moved_to}, to inspect or delete."
        session.events.report("quarantined", message, checkpoint=name, moved_to=str(moved_to))
    session.status.write(last_checkpoint=kept.name)
