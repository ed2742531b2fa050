"""Restores an earlier checkpoint in place. Steps, data and the schedule go on, so the bad batches are left behind."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from transformers import Trainer, TrainerState

from .. import randomness
from ..formats import Part
from ..ranks import Ranks
from ..record.events import Events
from ..storage.base import Storage, step_of
from . import manifest, rates, resume_point, verify
from .choose import Chooser
from .examiner import Examiner
from .lineage import Lineage
from .weight_loader import WeightLoader


class Target(NamedTuple):
    """The checkpoint that a rollback goes back to."""

    path: Path
    step: int
    later: list[str]  # The names of the run's checkpoints after it.


def find_target(
    storage: Storage, ranks: Ranks, examiner: Examiner, chooser: Chooser, lineage: Lineage, suspect_step: int
) -> Target | None:
    """Collective. Find the newest usable checkpoint before ``suspect_step``, or else the oldest since.

    One that was saved only to resume from is the last resort. After a lost disk it may be in the mirror alone, and is
    then fetched.
    """
    own = [name for name in storage.names() if name not in lineage.ignores]
    on_disk = ranks.gather({name: manifest.read_if_sound(storage.path / name) for name in own})[0]
    contents = {step_of(name) or 0: content for name, content in (chooser.left_in_mirror(lineage) | on_disk).items()}
    local = [step_of(name) or 0 for name in on_disk]
    steps = sorted(contents)
    before = [step for step in steps if step < suspect_step]
    since = [step for step in steps if step >= suspect_step]
    for step in sorted([*reversed(before), *since], key=lambda step: manifest.is_only_to_resume(contents[step])):
        path = storage.path / f"checkpoint-{step}"
        if step not in local and not chooser.fetch_for_rollback(path, lineage):
            continue
        if not examiner.examine(path).problems and verify.has_optimizer(path):
            return Target(path, step, [f"checkpoint-{later}" for later in local if later > step])
    return None


def load(trainer: Trainer, weight_loader: WeightLoader, target: Target, rank: int) -> Mapping[str, Part]:
    """Collective. Load the weights and the optimizer, but keep the schedule. Returns what the guards had saved."""
    schedule = trainer.lr_scheduler.state_dict()
    # The target may date from before a resume that changed these.
    present = [
        {key: group[key] for key in rates.GROUP_KEYS if key in group} for group in trainer.optimizer.param_groups
    ]
    with randomness.preserved():
        weight_loader.roll_back(target.path)
    trainer.lr_scheduler.load_state_dict(schedule)
    for group, values in zip(trainer.optimizer.param_groups, present, strict=True):
        group.update(values)
    point = resume_point.read(target.path, rank)
    return (point["closed"] or point)["parts"] if point else {}


def forget_later_best(state: TrainerState, ranks: Ranks, target: Target) -> None:
    """Collective. Go back to the target's choice of the best checkpoint, if a later one has been chosen since."""
    best_step = getattr(state, "best_global_step", None) or step_of(Path(state.best_model_checkpoint or "").name)
    if (best_step or 0) <= target.step:
        return
    earlier = type(state).load_from_json(str(target.path / verify.STATE_FILE))
    best = earlier.best_model_checkpoint and target.path.with_name(Path(earlier.best_model_checkpoint).name)
    survives = all(ranks.gather(bool(best and best.is_dir())))
    state.best_model_checkpoint = str(best) if survives else None
    state.best_metric = earlier.best_metric if survives else None
    if hasattr(state, "best_global_step"):
        state.best_global_step = earlier.best_global_step if survives else None


def quarantine_later(storage: Storage, ranks: Ranks, events: Events, target: Target) -> None:
    """Collective. Set aside the checkpoints after the target, which may hold the damage."""
    ranks.gather(None)  # No rank may still be reading.
    if not ranks.is_owner:
        return
    for name in target.later:
        moved_to = storage.set_aside(name)
        message = f"{name} dates from after the trouble began, and is now in {moved_to}, to inspect or delete."
        events.report("quarantined", message, checkpoint=name, moved_to=str(moved_to))
