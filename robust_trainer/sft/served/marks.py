"""What the ``generation`` marks of a saved chat template say of its author's intent."""

import contextlib
import re
from typing import Any, NamedTuple

_MARK = re.compile(r"\{%[-+]?\s*generation\b")
_ANSWERS = ("first", "second")


class Intent(NamedTuple):
    """The choices that marks can make, and that are no faults."""

    leaves_answers_out: bool = False  # Such as all but the last.
    trains_last_space: bool = True  # The white space after an end token, which trl's own templates mark.


def intent_of(processor: Any) -> Intent:
    """Has a conversation of two answers marked, if the template has marks that the installed transformers reads."""
    if not _MARK.search(str(processor.chat_template)):
        return Intent()
    question = {"role": "user", "content": "Why?"}
    turns = [turn for answer in _ANSWERS for turn in (question, {"role": "assistant", "content": answer})]
    with contextlib.suppress(Exception):  # A template can raise any of Python's errors.
        encoded = processor.apply_chat_template(turns, return_dict=True, return_assistant_tokens_mask=True)
        mask = encoded["assistant_masks"]
        marked = [place for place, is_marked in enumerate(mask) if is_marked]
        after_marks = processor.decode(encoded["input_ids"][marked[-1] + 1 :])
        has_space_left = bool(after_marks) and not after_marks.strip()
        starts = [place for place in marked if not mask[place - 1]]
        return Intent(len(starts) == 1 and marked[0] > 0, trains_last_space=not has_space_left)
    return Intent()
