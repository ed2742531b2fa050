"""Keeps ``tokenizer.model``, which converters to GGUF read, and which transformers 5 leaves out of a save."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

SENTENCEPIECE_FILE = "tokenizer.model"


def keep(tokenizer: Any, origin: str, folder: Path, **options: Any) -> None:
    """Copy the file from ``origin``, unless the folder has one. ``options`` are for ``from_pretrained``."""
    if not (folder / SENTENCEPIECE_FILE).exists() and (file := _fitting(tokenizer, origin, options)):
        shutil.copyfile(file, folder / SENTENCEPIECE_FILE)


def _fitting(tokenizer: Any, origin: str, options: dict[str, Any]) -> str | None:
    """The origin's file, if the tokenizer differs from the origin's by no more than added tokens."""
    with contextlib.suppress(Exception):  # Most tokenizers have no such file, and the origin may be gone.
        file = cached_file(origin, SENTENCEPIECE_FILE, **options)
        original = AutoTokenizer.from_pretrained(origin, trust_remote_code=False, **options).get_vocab()
        vocabulary = tokenizer.get_vocab()
        is_kept = original.items() <= vocabulary.items()
        if is_kept and vocabulary.keys() - original.keys() <= tokenizer.get_added_vocab().keys():
            return file
    return None
