"""Honours OpenAI's ``weight: 0`` on a turn.

trl can mask a prompt but not one answer, so each answer to learn gets a row of its own.
"""

from itertools import accumulate
from typing import cast

from .rows import MAX_ROW_CHARACTERS, BadFile, BadRow, Fields, to_json
from .shapes import Example, Shape


def take_weights(row: Example, shape: Shape) -> list[tuple[Fields, bool]]:
    """Each turn, and whether it may be trained on."""
    return [(turn, turn.pop("weight", 1) != 0) for name in shape.writes for turn in cast(list[Fields], row[name])]


def answers_in(row: Example, turns: list[tuple[Fields, bool]]) -> list[int]:
    """Where the answers to learn are. One that opens the conversation has no prompt to follow."""
    first = len(row.get("prompt", ())) or 1
    found = [
        index
        for index, (turn, trained) in enumerate(turns)
        if index >= first and trained and turn["role"] == "assistant"
    ]
    if not found:
        raise BadRow("there is no assistant turn to learn from, after a prompt and without 'weight' 0")
    return found


def split_by_answer(row: Example, weighted: list[tuple[Fields, bool]]) -> list[Example]:
    answers = answers_in(row, weighted)
    turns = [turn for turn, _ in weighted]
    sizes = list(accumulate(len(to_json(turn)) for turn in turns))
    if sum(sizes[index] for index in answers) > MAX_ROW_CHARACTERS:
        raise BadRow(f"'weight' makes a row of each answer, and these come to over {MAX_ROW_CHARACTERS:,} characters")
    extras = {name: value for name, value in row.items() if name != "messages"}
    return [{**extras, "prompt": turns[:index], "completion": [turns[index]]} for index in answers]


def check_prompts_are_masked() -> None:
    from ..compat.fields import FOREIGN

    if "completion_only_loss" in FOREIGN:
        raise BadFile(
            "an answer has 'weight' 0, and this trl would train on it. Install trl 0.24 or later, or remove such turns."
        )
