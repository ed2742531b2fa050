"""Chooses the weights to export: the best checkpoint that verifies, else the newest, else the saved model."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import verify, weights
from ..checkpoints.lineage import Lineage
from ..checkpoints.problem import Problem, listed
from ..errors import CheckpointError, ConfigError, RobustTrainerError
from ..formats import MANIFEST_FILE, Status
from ..record.messages import logger
from ..record.status import read_status
from ..storage import storage_at
from ..storage.base import step_of

_FOR_A_RESUME_ONLY = re.compile(r"optimizer|scheduler\.|scaler\.|rng_state|robust_resume_")


def is_checkpoint(folder: Path) -> bool:
    return step_of(folder.name) is not None or (folder / MANIFEST_FILE).exists()


def choose(run: Path) -> tuple[Path, str]:
    """The folder, and why it is that one."""
    if is_checkpoint(run):
        return _named(run), "as you asked"
    storage = storage_at(run)
    status = _status(run)
    lineage = Lineage.newest_in(storage, status.get("run"))
    present = [run / name for name in storage.names()]
    own = [path for path in present if not lineage or path.name not in lineage.ignores or lineage.wrote(path)]
    # A model from before the last launch may be an earlier run's.
    has_model = _saved_at(run) > status.get("started", 0)
    if has_model and status.get("state") == "finished" and not status.get("last_checkpoint"):
        own = []  # A run that keeps no checkpoints hands the folder back to the one before it.
    if status.get("state", "finished") != "finished":
        logger.warning(f"The run has not finished: its state is {status['state']}, at step {status['step']}.")
    best = _best(run, own, status, lineage)
    for path in dict.fromkeys([*filter(None, [best]), *reversed(own)]):
        if problems := _problems(path):
            label = f"{path.name}, the best," if path == best else path.name
            logger.warning(f"{label} is passed over: {listed(problems)}.")
            continue
        state = _trainer_state(path)
        if path != best and has_model and state.get("global_step", 0) < status.get("step", state.get("max_steps", 0)):
            logger.warning(
                f"{path.name} is from before the run's last step. To export the model that was saved in {run} "
                "instead, copy that model's files to a folder of their own, and give that."
            )
        return path, "the best checkpoint" if path == best else "the newest checkpoint that verifies"
    if has_model:
        return run, "the saved model, as the run has no usable checkpoint"
    if own:
        raise CheckpointError(f"No checkpoint in {run} can be exported. Restore one from a copy, or train again.")
    if present or _saved_at(run):
        raise ConfigError(
            f"The last run in {run} saved nothing, and what is there is an earlier run's. To export that, give one of "
            "its checkpoints, or a copy of its model's files."
        )
    raise ConfigError(f"{run} holds no checkpoint and no saved model. Give the run's output_dir, or one checkpoint.")


def _status(run: Path) -> Status:
    with contextlib.suppress(RobustTrainerError):  # The checkpoints don't depend on it.
        return read_status(run) or {}
    return {}


def _saved_at(folder: Path) -> float:
    files = [path for pattern in verify.WEIGHT_FILES for path in folder.glob(pattern)]
    return max((path.stat().st_mtime for path in files if step_of(path.parent.name) is None), default=0)


def _trainer_state(checkpoint: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((checkpoint / verify.STATE_FILE).read_bytes()))
    return {}


def _best(run: Path, own: list[Path], status: Status, lineage: Lineage | None) -> Path | None:
    """Find the best checkpoint. The status knows of an evaluation after the last save, unless stock trained on."""
    newest = next((path for path in reversed(own) if _trainer_state(path)), None)
    if newest is None:
        return None
    is_current = lineage is not None and lineage.wrote(newest)
    recorded = (is_current and status.get("best_checkpoint")) or _trainer_state(newest).get("best_model_checkpoint")
    if not recorded:
        return None
    here = run / Path(recorded).name  # The folder may have moved.
    return Path(lineage.parent).with_name(here.name) if lineage and lineage.parent and not here.is_dir() else here


def _problems(checkpoint: Path) -> list[Problem]:
    """What keeps a checkpoint from being chosen."""
    found = verify.examine(checkpoint)
    problems = [problem for problem in found.problems if not (problem.file or "").endswith(".md")]
    return problems or _reasons_to_distrust(found) or _non_finite(checkpoint, found)


def _reasons_to_distrust(found: verify.Verdict) -> list[Problem]:
    reason = (found.manifest or {}).get("doubt")
    return [Problem(None, reason)] if reason else []


def _non_finite(checkpoint: Path, found: verify.Verdict) -> list[Problem]:
    problem = None if found.manifest else weights.first_non_finite_in(checkpoint, torch.nn.Module())
    return [problem] if problem else []


def _is_minor(checkpoint: Path, problem: Problem) -> bool:
    return bool(_FOR_A_RESUME_ONLY.match(problem.file or "")) or verify.is_harmless(checkpoint, problem.file)


def _named(checkpoint: Path) -> Path:
    """Check a checkpoint that the user named. It may lack the optimizer's state, and have edited configs."""
    found = verify.examine(checkpoint)
    minor = [problem for problem in found.problems if _is_minor(checkpoint, problem)]
    grave = [problem for problem in found.problems if problem not in minor]
    if grave := grave or _non_finite(checkpoint, found):
        raise CheckpointError(
            f"{checkpoint} can't be exported: {listed(grave)}. Name another checkpoint, or give the run's "
            "output_dir for the best one that verifies."
        )
    if remarks := [*minor[:3], *_reasons_to_distrust(found)]:
        logger.warning(f"{checkpoint.name} is exported as you asked, though {'; '.join(map(str, remarks))}.")
    return checkpoint
