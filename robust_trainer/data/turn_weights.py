"""Reads OpenAI's ``weight: 0`` on a turn. Only an answer keeps it, for the trainer to leave out of the loss."""

from typing import NamedTuple, cast

from .rows import BadRow, Fields
from .shapes import Example, Shape


class Weights(NamedTuple):
    """Which turns of a row had weight 0."""

    an_answer: bool
    another_turn: bool  # Outside a prompt, where that would mean something.


def settle_weights(row: Example, shape: Shape) -> Weights:
    turns = [turn for name in shape.writes for turn in cast(list[Fields], row[name])]
    unweighted = [place for place, turn in enumerate(turns) if turn.pop("weight", 1) == 0]
    skipped = [place for place in unweighted if turns[place]["role"] == "assistant"]
    for place in skipped:
        turns[place]["weight"] = 0
    prompt_turns = len(row.get("prompt", ()))
    # An answer that opens the conversation has no prompt to follow.
    if skipped and not any(turn["role"] == "assistant" and "weight" not in turn for turn in turns[prompt_turns or 1 :]):
        raise BadRow("there is no assistant turn to learn from, after a prompt and without 'weight' 0")
    return Weights(bool(skipped), any(place >= prompt_turns and place not in skipped for place in unweighted))
