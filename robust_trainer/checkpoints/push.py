"""Guards a push to the hub, so that it carries no secret and no training row."""

from collections.abc import Callable
from pathlib import Path

from ..compat.adapter import TrainerAdapter
from ..record import report_place
from . import stored_args


def push_safely(adapter: TrainerAdapter, push: Callable[[], object], checkpoint: Path | None = None) -> object:
    """Run one of stock's pushes, which upload ``output_dir`` and perhaps a checkpoint, at once or from a thread."""
    trainer = adapter.trainer
    if not trainer.is_world_process_zero():
        return push()
    output_dir = Path(trainer.args.output_dir)
    for folder in filter(None, (output_dir, checkpoint)):
        stored_args.blank_before_push(folder)
    with report_place.withheld(output_dir) as uploads, stored_args.pickled_without_secrets(adapter):
        try:
            result = push()
            uploads.append(result)
        finally:
            uploads.extend(adapter.background_uploads())
    return result
