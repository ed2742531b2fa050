"""Says what keeps a checkpoint's weights from being exported."""

import re
from pathlib import Path

import torch

from ..checkpoints import verify, weights
from ..checkpoints.problem import Problem, listed
from ..errors import CheckpointError
from ..record.messages import logger

_FOR_A_RESUME_ONLY = re.compile(r"optimizer|scheduler\.|scaler\.|rng_state|robust_resume_")


def problems_of(checkpoint: Path) -> list[Problem]:
    """What keeps a checkpoint from being chosen. It may lack the optimizer's state."""
    found = verify.examine(checkpoint)
    problems = [one for one in found.problems if not (_is_for_a_resume(one) or (one.file or "").endswith(".md"))]
    return problems or _reasons_to_distrust(found) or _non_finite(checkpoint, found)


def check_named(checkpoint: Path) -> None:
    """Check a checkpoint that the user named. It may also have edited configs."""
    found = verify.examine(checkpoint)
    minor = [one for one in found.problems if _is_for_a_resume(one) or verify.is_harmless(checkpoint, one.file)]
    grave = [problem for problem in found.problems if problem not in minor]
    if grave := grave or _non_finite(checkpoint, found):
        raise CheckpointError(f"{checkpoint} can't be exported: {listed(grave)}. Name another checkpoint.")
    if remarks := [*minor[:3], *_reasons_to_distrust(found)]:
        logger.warning(f"{checkpoint.name} is exported as you asked, though {'; '.join(map(str, remarks))}.")


def _is_for_a_resume(problem: Problem) -> bool:
    return bool(_FOR_A_RESUME_ONLY.match(problem.file or ""))


def _reasons_to_distrust(found: verify.Verdict) -> list[Problem]:
    reason = (found.manifest or {}).get("doubt")
    return [Problem(None, reason)] if reason else []


def _non_finite(checkpoint: Path, found: verify.Verdict) -> list[Problem]:
    problem = None if found.manifest else weights.first_non_finite_in(checkpoint, torch.nn.Module())
    return [problem] if problem else []
