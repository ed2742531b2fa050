"""Tells whether the installed stack can train a vision-language model from rows with ``images``."""

import importlib.util

from trl.trainer import sft_trainer


def _why_no_images() -> str | None:
    if not hasattr(sft_trainer, "DataCollatorForVisionLanguageModeling"):
        return "this trl would train on the text alone. Install trl 0.24 or later"
    if importlib.util.find_spec("PIL") is None:
        return "reading them needs Pillow. Run `pip install pillow`"
    return None


WHY_NO_IMAGES = _why_no_images()
