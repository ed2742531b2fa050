"""Tells which release began a folder's run, for what is decided before a checkpoint is chosen."""

import contextlib
import json
from pathlib import Path

from transformers import TrainingArguments

from ..errors import CheckpointError, RobustTrainerError
from ..formats import EDITION_SETTING, MANIFEST_FILE, Manifest
from ..record.secrets import masked
from ..storage.remote import Remote

_MOST_MANIFEST_BYTES = 1 << 26


def holds_older_run(args: TrainingArguments) -> bool:
    """Whether a resume would go on with a run that stock or release 0.1 began. That must keep the rows that it had."""
    newest = _newest(_manifests_on_disk(args))
    return _holds_stocks_run(args) if newest is None else "cures" not in newest


def began_before_0_3(args: TrainingArguments) -> bool:
    """Whether a resume would go on with a run that stock or a release up to 0.2 began, on disk or in the mirror."""
    newest = _newest([*_manifests_on_disk(args), *_manifests_in_mirror(args)])
    return _holds_stocks_run(args) if newest is None else EDITION_SETTING not in newest.get("settings", {})


def _newest(manifests: list[Manifest]) -> Manifest | None:
    return max(manifests, key=lambda manifest: manifest.get("time", 0), default=None)


def _named_checkpoint(args: TrainingArguments) -> Path | None:
    named = args.resume_from_checkpoint
    return Path(named) if isinstance(named, str) and Path(named).is_dir() else None


def _checkpoints(args: TrainingArguments) -> list[Path]:
    if args.resume_from_checkpoint is False:
        return []
    named = _named_checkpoint(args)
    return [named] if named else list(Path(args.output_dir).glob("checkpoint-*"))


def _holds_stocks_run(args: TrainingArguments) -> bool:
    return bool(_checkpoints(args)) and "checkpoints" not in (getattr(args, "disabled_guards", None) or ())


def _manifests_on_disk(args: TrainingArguments) -> list[Manifest]:
    manifests = []
    for checkpoint in _checkpoints(args):
        with contextlib.suppress(OSError, ValueError):
            manifests.append(json.loads((checkpoint / MANIFEST_FILE).read_bytes()))
    return manifests


def _manifests_in_mirror(args: TrainingArguments) -> list[Manifest]:
    """A new machine has nothing on its disk yet."""
    url = getattr(args, "checkpoint_mirror", None)
    if not url or args.resume_from_checkpoint is False or _named_checkpoint(args):
        return []
    try:
        remote = Remote(url)
        folders = [name for name in remote.listing("") if name.startswith("checkpoint-")]
        texts = [remote.read(f"{folder}/{MANIFEST_FILE}", _MOST_MANIFEST_BYTES) for folder in folders]
    except RobustTrainerError:
        raise
    except Exception as error:  # Each driver has errors of its own.
        cause = masked(f"checkpoint_mirror {url} can't be read ({type(error).__name__}: {error})")
        raise CheckpointError(f"{cause}. Check the URL and the credentials, or run again once it answers.") from None
    manifests = []
    for text in filter(None, texts):
        with contextlib.suppress(ValueError):
            manifests.append(json.loads(text))
    return manifests
