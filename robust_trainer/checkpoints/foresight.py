"""Tells a dry run whether the real run's resume would be refused. It reads one manifest, and changes nothing."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import CheckpointError
from ..findings import is_accepted, line_to_accept
from ..record.status import read_status
from ..storage import storage_at
from . import manifest, other_run, settings
from .lineage import Lineage

if TYPE_CHECKING:
    from ..session import Session


def refuse_as_a_resume_would(session: "Session") -> None:
    trainer = session.trainer
    run_dir = Path(trainer.args.output_dir)
    path = _checkpoint_to_resume(trainer.args.resume_from_checkpoint, run_dir)
    content = manifest.read_if_sound(path) if path else None
    if not (path and content and content.get("settings")):
        return
    was = content["settings"]
    now = settings.describe(trainer, session.engine.name, session.task.token_columns)
    settings.refuse_changes(was, now, path.name, session.engine, keeps_place=not trainer.args.ignore_data_skip)
    accepted = session.options.accept_findings
    for name, reason in other_run.reasons(was, now, path, run_dir, shows_base=not session.engine.is_sharded).items():
        if not is_accepted(name, accepted):
            raise CheckpointError(f"{reason} If this is intended, set {line_to_accept([*accepted, name])}.")


def _checkpoint_to_resume(request: bool | str | None, run_dir: Path) -> Path | None:
    if isinstance(request, str):
        return Path(request)
    if not (request and run_dir.is_dir()):
        return None
    storage = storage_at(run_dir)
    run = Lineage.newest_in(storage, (read_status(run_dir) or {}).get("run"))
    written = [run_dir / name for name in storage.names() if run and run.wrote(run_dir / name)]
    return written[-1] if written else None
