"""What every part of one ``train()`` call shares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .options import Options
from .ranks import Ranks
from .record.events import Events
from .record.status import Status


@dataclass(frozen=True)
class Context:
    trainer: Any
    options: Options
    run_dir: Path
    ranks: Ranks
    events: Events
    status: Status
    tick: Callable[[], None]  # Tells the watchdog that work is advancing.

    def opening_words(self, input_ids: Any) -> str:
        """The start of a row, for a person to find it by."""
        ids = input_ids.reshape(-1, input_ids.shape[-1])[0, :32].tolist()
        try:
            return self.trainer.processing_class.decode(ids)
        except Exception:  # Ids that can't be decoded may be the very fault that is being reported.
            return str(ids)
