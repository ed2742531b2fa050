"""Tells whether a folder's run began before there were cures, for what is decided before a checkpoint is chosen."""

import contextlib
import json
from pathlib import Path

from transformers import TrainingArguments

from ..formats import MANIFEST_FILE


def holds_older_run(args: TrainingArguments) -> bool:
    """Whether a resume would go on with a run that stock or release 0.1 began. That must keep the rows that it had."""
    named = args.resume_from_checkpoint
    if named is False:
        return False
    is_named = isinstance(named, str) and Path(named).is_dir()
    checkpoints = [Path(named)] if is_named else list(Path(args.output_dir).glob("checkpoint-*"))
    manifests = []
    for checkpoint in checkpoints:
        with contextlib.suppress(OSError, ValueError):
            manifests.append(json.loads((checkpoint / MANIFEST_FILE).read_bytes()))
    if manifests:
        return "cures" not in max(manifests, key=lambda manifest: manifest.get("time", 0))
    return bool(checkpoints) and "checkpoints" not in (getattr(args, "disabled_guards", None) or ())
