"""Tokenizes the many prompts of a conversation in the time of one."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

_PROBED_TEXTS = ("a b", " a\n", "\n\na ")
_LEAD_IN = "\n"


class Encoder:
    """Splits texts before the template's special tokens, where a tokenizer splits anyway, and does each piece once."""

    def __init__(self, tokenizer: Any, markers: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[str, list[int]] = {}
        safe = [marker for marker in markers if self._splits_cleanly(marker)]
        self._boundary = re.compile(f"(?={'|'.join(map(re.escape, safe))})") if safe else None
        lead_in, word, both = self._encoded([_LEAD_IN, "a", f"{_LEAD_IN}a"])
        # SentencePiece puts a space before any text, but not before one that goes on from another.
        self._lead_in = lead_in if both[: len(lead_in)] == lead_in and both != lead_in + word else []

    def _splits_cleanly(self, marker: str) -> bool:
        trials = [self._encoded([text, marker + text, text + marker + text]) for text in _PROBED_TEXTS]
        return all(first + second == whole for first, second, whole in trials)

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]

    def _split(self, text: str) -> list[str]:
        return self._boundary.split(text) if self._boundary else [text]

    def learn(self, texts: Iterable[str]) -> None:
        """Tokenizes these texts in one call, and forgets the earlier ones."""
        pieces = list(dict.fromkeys(piece for text in texts for piece in self._split(text)))
        self._pieces = dict(zip(pieces, self._encoded(pieces), strict=True)) if pieces else {}

    def ids(self, text: str) -> list[int]:
        """The tokens of a text that was learned."""
        return list(itertools.chain.from_iterable(map(self._pieces.__getitem__, self._split(text))))

    def continuation(self, text: str) -> list[int]:
        """The tokens of a text that follows other tokens, with which it must not merge."""
        alone, led_in = self._encoded([text, _LEAD_IN + text])
        is_led_in = self._lead_in and led_in[: len(self._lead_in)] == self._lead_in
        return led_in[len(self._lead_in) :] if is_led_in else alone
