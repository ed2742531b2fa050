"""Has a resume read every earlier batch again, if the dataset or the collator may hold state."""

import datasets

from ..checkpoints.loader import LOADER_METHODS
from ..compat.masks import MendingCollator
from ..compat.overrides import overrides
from .base import Guard

_STATELESS_COLLATORS = {
    "DataCollatorForLanguageModeling", "DataCollatorForVisionLanguageModeling", "DataCollatorForCompletionOnlyLM",
    "DataCollatorForSeq2Seq", "DataCollatorWithFlattening", "DataCollatorWithPadding", "DefaultDataCollator",
    "default_data_collator", "PaddingCollator",
}  # fmt: skip


class Replay(Guard):
    """Tells the resumable loader when it may not skip."""

    name = "replay"

    def is_needed(self) -> bool:
        dataset = self.trainer.train_dataset
        collator = self.trainer.data_collator
        collator = collator.collator if isinstance(collator, MendingCollator) else collator
        kind = collator if hasattr(collator, "__name__") else type(collator)
        is_stock = kind.__module__.partition(".")[0] in ("transformers", "trl", "robust_trainer")
        pure_collator = is_stock and kind.__name__ in _STATELESS_COLLATORS and not getattr(collator, "mlm", False)
        pure_dataset = type(dataset) is datasets.Dataset and dataset.format["type"] != "custom"
        return bool(overrides(self.trainer, *LOADER_METHODS)) or not (pure_collator and pure_dataset)
