"""Finds the tokens of the answers that have ``weight: 0``, so that the collator can mask them."""

import copy
import os
from collections.abc import Callable, Iterable

from ..compat import mends
from ..compat.answers_only import ANSWER_ROLES, TURN_COLUMNS
from ..compat.preparation import Preparation, Row
from ..errors import DataError
from .digests import digest

_MARK = "§"
_MOST_BEFORE_THE_END = 2  # Tokens, such as white space, between an answer and the token that ends its turn.


class TurnMask:
    """Gives a prepared row's mask, from the turns that it still holds, or else from an index of the given rows."""

    def __init__(self, preparation: Preparation, formatting_func: Callable | None) -> None:
        self._preparation = copy.copy(preparation)
        self._preparation.dataset = None  # This object is sent to the loader's workers.
        tokenizer = preparation.tokenizer
        self._special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()} - {tokenizer.unk_token_id}
        self._formatting_func = formatting_func
        self._indexed: dict[int, list[range]] = {}

    def index(self, rows: Iterable[Row]) -> bool:
        """Remembers these rows by their tokens. False if two of them differ only in their weights."""
        for row in rows:
            ids, spans = self._tokens_and_spans(row)
            if self._indexed.setdefault(self._key(ids), spans) != spans:
                return False
        self._formatting_func = None  # It has done its work, and may not survive pickling.
        return True

    def __call__(self, row: Row) -> list[int]:
        ids = [int(token) for token in row["input_ids"]]
        if not self._indexed:
            return _mask(len(ids), self._spans_of(row, ids))
        mask: list[int] = []
        for length in mends.sequence_lengths(row):
            mask += _mask(length, self._indexed.get(self._key(ids[len(mask) : len(mask) + length]), []))
        return mask

    def _key(self, ids: list[int]) -> int:
        return digest(ids[:-1], None)  # A tokenizer that cuts may put its EOS last.

    def _spans_of(self, row: Row, ids: list[int]) -> list[range]:
        given = {name: value for name, value in row.items() if name != "input_ids"}
        if not _variants(given):
            return []
        tokens, spans = self._tokens_and_spans(given)
        if tokens[:-1] != ids[: len(tokens)][:-1]:
            raise DataError("A row's answer with weight 0 can't be found in it. Read the file with load_sft_dataset.")
        return spans

    def _tokens_and_spans(self, row: Row) -> tuple[list[int], list[range]]:
        """A given row's tokens as they are left by ``max_length``, and where among them such answers are."""
        preparation = self._preparation
        ids, _ = preparation.uncut(row, self._formatting_func)
        kept = ids[mends.kept_part(preparation.limit, preparation.keeps_end)]
        lost = len(ids) - len(kept) if preparation.keeps_end else 0
        spans = [self._difference(ids, preparation.uncut(other, self._formatting_func)[0]) for other in _variants(row)]
        return kept, [range(span.start - lost, span.stop - lost) for span in spans]

    def _difference(self, ids: list[int], others: list[int]) -> range:
        """The tokens that change with one answer, and the end of its turn. That holds for any template."""
        start = _common_length(ids, others)
        end = len(ids) - _common_length(ids[start:][::-1], others[start:][::-1])
        following = ids[end : end + _MOST_BEFORE_THE_END + 1]
        closing = next((count for count, token in enumerate(following, 1) if token in self._special), 0)
        return range(start, end + closing)


def _common_length(ids: list[int], others: list[int]) -> int:
    return len(os.path.commonprefix([ids, others]))


def _mask(length: int, spans: list[range]) -> list[int]:
    return [int(not any(place in span for span in spans)) for place in range(length)]


def _variants(row: Row) -> list[Row]:
    """For each answer with weight 0, the row with a mark in place of that answer."""
    conversations = {name: row[name] for name in TURN_COLUMNS if isinstance(row.get(name), list)}
    return [
        {**row, name: [*turns[:at], _marked(turn), *turns[at + 1 :]]}
        for name, turns in conversations.items()
        for at, turn in enumerate(turns)
        if turn.get("weight") == 0 and (turn.get("role") or turn.get("from")) in ANSWER_ROLES
    ]


def _marked(turn: Row) -> Row:
    field = "value" if "value" in turn else "content"
    mark = [{"type": "text", "text": _MARK}] if isinstance(turn.get(field), list) else _MARK
    return {name: value for name, value in turn.items() if name in ("role", "from", "weight")} | {field: mark}
