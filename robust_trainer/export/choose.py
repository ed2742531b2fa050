"""Chooses the weights to export: the model that was saved last, else the best checkpoint, else the newest."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..checkpoints import saves
from ..checkpoints.problem import listed
from ..errors import CheckpointError, ConfigError, RobustTrainerError
from ..record.messages import logger
from . import checks
from .history import History, is_checkpoint
from .saved import Saved, lost_saves, other_models, saved_models


class Choice(NamedTuple):
    """The folder to export, and why it is that one."""

    folder: Path
    why: str
    run: Path
    checkpoint: Path | None = None  # For a saved model: where to find what its own folder lacks.
    is_adapter: bool | None = None  # Whether an adapter was saved last, if that is on record.


def choose(run: Path) -> Choice:
    run = Path(os.path.abspath(run))
    if is_checkpoint(run):
        checks.check_named(run)
        return Choice(run, "as you asked", run.resolve().parent)
    history = History(run)
    status = history.status
    if status.get("state", "finished") != "finished":
        logger.warning(f"The run has not finished: its state is {status['state']}, at step {status['step']}.")
    models = saved_models(run, has_checkpoints=bool(history.own))
    saved = _saved_last(history, models)
    choice = _checkpoint(history, saved) or _saved_model(history, saved, bool(models))
    _warn_of_other_saves(history, models, choice)
    return choice


def _saved_last(history: History, models: list[Saved]) -> Saved | None:
    """The model that was saved last since the run began. In a copy, the files' times stand in only as a last resort."""
    current = [one for one in models if one.time >= history.began and not _is_left_by_a_push(history, one)]
    dated = [one for one in current if one.note or history.keeps_times]
    if not dated and not history.own:
        dated = current
    return max(dated, key=lambda one: one.time, default=None)


def _is_left_by_a_push(history: History, saved: Saved) -> bool:
    """A push to the hub copies each checkpoint's weights into ``output_dir``. No user has saved those."""
    if saved.note or saved.folder != history.run or not history.own:
        return False
    last = history.own[-1]
    is_the_lasts = saves.fingerprint(saved.folder) == saves.fingerprint(last.folder)
    return is_the_lasts and _loads_best(history) and history.best_step() not in (None, last.step)


def _loads_best(history: History) -> bool:
    return bool(history.own[-1].manifest.get("settings", {}).get("others", {}).get("load_best_model_at_end"))


def _checkpoint(history: History, saved: Saved | None) -> Choice | None:
    """The checkpoint to export, or None if the saved model is newer or there is none."""
    if not history.own or (saved and saved.time >= history.own[-1].time):
        return None
    if (best_step := history.best_step()) is not None:
        return _required(history, history.best(), best_step, "the best checkpoint")
    if history.last_step is not None and history.last_step >= history.own[-1].step:
        return _required(history, history.folder_of(history.last_step), history.last_step, "the run's last checkpoint")
    for checkpoint in reversed(history.own):
        if saved and saved.time >= checkpoint.time:
            return None
        problems = checks.problems_of(checkpoint.folder)
        if not problems:
            return Choice(checkpoint.folder, "the newest checkpoint that verifies", history.run)
        logger.warning(f"{checkpoint.folder.name} is passed over: {listed(problems)}.")
    if saved:
        return None
    raise CheckpointError(f"No checkpoint in {history.run} can be exported. Restore one from a copy, or train again.")


def _required(history: History, folder: Path | None, step: int, role: str) -> Choice:
    """No other checkpoint may stand in for this one, as it would be another model than the run ended with."""
    problems = listed(checks.problems_of(folder)) if folder else "it is missing"
    if folder is None or problems:
        name = folder.name if folder else f"checkpoint-{step}"
        raise CheckpointError(
            f"{name}, {role}, can't be exported: {problems}. Restore it from a copy, or name another checkpoint."
        )
    return Choice(folder, role, history.run)


def _saved_model(history: History, saved: Saved | None, has_earlier_models: bool) -> Choice:
    run = history.run
    if saved is None and (history.present or has_earlier_models):
        raise ConfigError(
            f"The last run in {run} saved nothing, and what is there is an earlier run's. To export that, give one of "
            "its checkpoints, or a copy of its model's files."
        )
    if saved is None:
        raise ConfigError(
            f"{run} holds no checkpoint and no saved model. Give the run's output_dir, or one checkpoint."
        )
    checkpoint = None
    if history.own:
        checkpoint = (history.best() if _loads_best(history) else None) or history.own[-1].folder
    return Choice(
        saved.folder, "the model that was saved last", run, checkpoint, saved.note and saved.note["is_adapter"]
    )


def _warn_of_other_saves(history: History, models: list[Saved], choice: Choice) -> None:
    """Name what may be a later model than the one that was chosen."""
    times = {one.folder: one.time for one in history.own} | {one.folder: one.time for one in models}
    steps = {one.folder: one.step for one in history.own} | {one.folder: one.note["step"] for one in models if one.note}
    latest = max(times.get(choice.folder, 0), history.own[-1].time if history.own else 0)
    fingerprint = saves.fingerprint(choice.folder)
    for folder, note in lost_saves(history.run, models).items():
        if note["time"] > latest and note["fingerprint"] != fingerprint:
            logger.warning(
                f"A later model was saved to {folder}, and is no longer there. To export it, give its folder."
            )
    for saved in models:
        if not (saved.note or history.keeps_times) and saves.fingerprint(saved.folder) != fingerprint:
            logger.warning(
                f"{saved.folder} holds other weights, and this copy of the run doesn't show when they were saved. "
                "To export those, copy their files to a folder of their own, and give that."
            )
    for folder in other_models(history.run, choice.folder, since=latest):
        logger.warning(f"{folder} holds later weights, which save_model() didn't write. To export those, give it.")
    is_finished = history.status.get("state") == "finished"
    step = steps.get(choice.folder)
    if is_finished and step is not None and step < history.status["step"] and choice.folder != history.best():
        logger.warning(f"{choice.folder} is from step {step}, and the run went on to step {history.status['step']}.")


@contextlib.contextmanager
def unchanged(folder: Path) -> Iterator[None]:
    """Raise if a running job removes or replaces the weights meanwhile. That explains any other error, too."""
    before = _weights_in(folder)
    try:
        yield
    except Exception:
        _require(folder, before)
        raise
    _require(folder, before)


def _weights_in(folder: Path) -> dict[Path, float] | None:
    with contextlib.suppress(OSError):
        return {path: path.stat().st_mtime for path in saves.main_weight_files(folder)} if folder.is_dir() else None
    return None


def _require(folder: Path, before: dict[Path, float] | None) -> None:
    if before is None or _weights_in(folder) != before:
        raise RobustTrainerError(
            f"{folder} was removed or replaced during the export, as when a running job saves, or rotates checkpoints "
            "under save_total_limit. Nothing was written. Export again, or export a copy of it."
        )
