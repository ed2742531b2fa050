"""``Preparation``, for conversations that were mended or tokenized by us and not by trl."""

from collections.abc import Callable

from transformers import Trainer

from ..compat.preparation import Preparation, Row
from .served.sequences import turns_of
from .source import Source


class ChatPreparation(Preparation):
    """Renders and tokenizes a given row as the trainer's own preparation did."""

    def __init__(self, trainer: Trainer, source: Source, evaluation_set: str | None = None) -> None:
        super().__init__(trainer, source.settings, evaluation_set)
        self._care = source.care
        self._sequencer = source.sequencer

    def render(self, turns: list[Row], row: Row, **options: object) -> str:
        if self._sequencer:
            variables = self._sequencer.variables(row)
            as_prompt = bool(options.get("add_generation_prompt"))
            return self._sequencer.template.render(self._sequencer.mended(turns), variables, as_prompt)
        if self._care:
            turns = self._care.turns(turns)
            row = {**row, "tools": self._care.tools(row.get("tools"))}
        return super().render(turns, row, **options)

    def conversation(self, row: Row, formatting_func: Callable | None) -> list[Row] | None:
        if self._sequencer:
            return self._sequencer.mended(turns_of(row)[0]) or None
        return super().conversation(row, formatting_func)

    def uncut(self, row: Row, formatting_func: Callable | None) -> tuple[list[int], int | None]:
        """Of a conversation's sequences, the longest."""
        if not (self._sequencer and "input_ids" not in row and turns_of(row)[0]):
            return super().uncut(row, formatting_func)
        (sequences,) = self._sequencer.sequences([self._sequencer.chat(row)])
        return max((tokens.ids for tokens in sequences), key=len), sequences[0].mask.index(1)
