"""Preflight's check of conversations that are trained as they are served: what the template has no place for."""

import collections
from collections.abc import Iterable

from ...compat.chats import Row
from ...preflight.result import PreflightResult
from .sequences import Sequencer, turns_of

_MOST_CHARACTERS = 1_000_000


def check_reasoning(result: PreflightResult, sequencer: Sequencer, rows: Iterable[Row]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    example = ""
    for row in rows:
        if not turns_of(row)[0]:
            continue
        for exchange in sequencer.chat(row).exchanges:
            counts["reasoned"] += bool(exchange.reasoning)
            counts["lost"] += exchange.loses_reasoning
            counts["characters"] += len(exchange.prompt)
            if exchange.loses_reasoning:
                example = exchange.reasoning
        if counts["characters"] > _MOST_CHARACTERS:
            break
    if counts["lost"]:
        message = (
            f"{counts['lost']} of {counts['reasoned']} sampled answers with reasoning are trained without it, such as "
            f"{example[:60]!r}: the chat template has no place for it after their prompt. If its thinking is off, turn "
            "that on in a chat_template_kwargs column. Or use a template that reasons, or take the reasoning out."
        )
        is_most = counts["lost"] > counts["reasoned"] / 2
        result.add("answer_not_rendered", message, certain=is_most and sequencer.template.knows_reasoning)
