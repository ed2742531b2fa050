"""What the user's rows say about their intent, by which a fault is told from a choice. Only for the child."""

import contextlib
from collections.abc import Mapping

import numpy as np

from ..compat.preparation import MASK_COLUMNS, Preparation, Row, trained_tokens
from .examined import Examined
from .sample import Sample, as_python, draw

_FEWEST_ROWS = 8


def is_most(count: float, total: float) -> bool:
    """Whether so many rows are no long tail, and no toy."""
    return count > total / 2 and count >= _FEWEST_ROWS


def _given_rows(data: Examined, count: int) -> list[Row]:
    given = data.preparation.dataset if data.source.dataset is None else data.source.dataset
    return [dict(row) for row in draw(as_python(given), None, count) if isinstance(row, Mapping)]


def is_tokenized_by_user(data: Examined) -> bool:
    is_as_given = data.preparation.skipped or data.preparation.dataset is data.source.dataset
    return is_as_given or any("input_ids" in row for row in _given_rows(data, 1))


def self_masked_rows(data: Examined) -> list[tuple[np.ndarray, np.ndarray]]:
    """Of some given rows that bring their own labels or masks, the tokens and which of them those allow."""
    if not any(name in row for row in _given_rows(data, 1) for name in MASK_COLUMNS):
        return []
    found = []
    for row in _given_rows(data, data.preparation.sample_rows):
        columns = {name: np.asarray(row[name]) for name in ("input_ids", *MASK_COLUMNS) if name in row}
        if "input_ids" in columns and len({column.shape for column in columns.values()}) == 1:
            found.append((columns["input_ids"], np.array(trained_tokens(columns), dtype=bool)))
    return found


def share_masked_by_user(data: Examined) -> float:
    """The share of the rows that the user's own labels or masks leave nothing to learn from."""
    rows = self_masked_rows(data)
    return sum(not allowed[1:].any() for _, allowed in rows) / max(len(rows), 1)


def has_answers(data: Examined, sample: Sample) -> bool:
    """Whether the rows are chats or completions, which have to end, and not plain text."""
    for row in _given_rows(data, 1):
        if row.get("messages") or row.get("conversations") or {"prompt", "completion"} <= row.keys():
            return True
    header = _answer_header(data.preparation)
    tokenizer = data.preparation.tokenizer
    learned = [(ids, trained) for ids, trained in sample.sequences if trained.any()][:_FEWEST_ROWS]

    def is_answered(ids: np.ndarray, trained: np.ndarray) -> bool:
        has_masked_prompt = trained.argmax() > 1
        return bool(has_masked_prompt or (header and header in tokenizer.decode(ids[ids >= 0])))

    return sum(is_answered(*sequence) for sequence in learned) > len(learned) / 2


def _answer_header(preparation: Preparation) -> str:
    """What the chat template opens an answer with. Text that has it is a chat that the user has rendered."""
    question = [{"role": "user", "content": "?"}]
    with contextlib.suppress(Exception):  # It may have no template, or one that wants other turns.
        if preparation.template or preparation.processor.chat_template:
            asked = preparation.render(question, {}, add_generation_prompt=True)
            return asked[len(preparation.render(question, {})) :].strip()
    return ""
