"""Turns conversations into sequences of tokens, in which each answer follows exactly its served prompt."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...compat.answers_only import ANSWER_ROLES
from ...compat.chats import Row
from ...compat.tool_calls import CallCare
from ...errors import DataError
from .encoder import Encoder
from .template import Exchange, Template

_CHARACTERS_AT_ONCE = 4_000_000
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


@dataclass
class Tokens:
    """One sequence, with a 1 in ``mask`` for each token that is trained on."""

    ids: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    # The prompt of its last answer, with the number of tokens and of turns in that.
    prompt: str = ""
    prompt_tokens: int = 0
    turns_before: int = 0

    def extend(self, ids: list[int], is_trained: bool) -> None:
        self.ids += ids
        self.mask += [int(is_trained)] * len(ids)

    def leads_to(self, ids: list[int]) -> bool:
        return ids[: len(self.ids)] == self.ids


@dataclass
class Chat:
    """A conversation as text."""

    exchanges: list[Exchange]
    whole: str  # All of it, which may go on after the last answer.

    def texts(self) -> Iterator[str]:
        yield self.whole
        for exchange in self.exchanges:
            yield exchange.prompt
            yield exchange.prompt + exchange.answer


def turns_of(row: Row) -> tuple[list[Row], int]:
    """A row's turns, and how many of them are only its prompt. A row of plain text has none."""
    if isinstance(row.get("prompt"), list) and isinstance(row.get("completion"), list):
        return row["prompt"] + row["completion"], len(row["prompt"])
    turns = row.get("messages") or row.get("conversations")
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return [], 0
    return turns, 0


class Sequencer:
    """Makes one sequence of a conversation, and a further one each time that the template rewrites its history.

    ``trains_prompts`` says that the answers inside a ``prompt`` count too, as with ``completion_only_loss=False``.
    ``trains_last_space`` says that the white space after an end token does.
    """

    def __init__(self, processor: Any, care: CallCare, trains_prompts: bool, trains_last_space: bool) -> None:
        self.template = Template(processor)
        self._encoder = Encoder(getattr(processor, "tokenizer", processor), self.template.markers)
        self.longest_prompt = math.inf  # In characters. Later answers would be cut off, and so are not rendered.
        self._care = care
        self._trains_prompts = trains_prompts
        self._trains_last_space = trains_last_space

    def mended(self, turns: list[Row]) -> list[Row]:
        return self._care.turns([_in_chatml(turn) for turn in turns])

    def variables(self, row: Row) -> Row:
        """What the template gets of a row beside its turns."""
        given = (row.get("chat_template_kwargs") or {}).items()
        tools = self._care.tools(row.get("tools"))
        return {name: value for name, value in [*given, ("tools", tools or None)] if value is not None}

    def chat(self, row: Row) -> Chat:
        """Raises for a row that the template refuses, or that has nothing to learn from."""
        given, prompt_turns = turns_of(row)
        turns = self.mended(given)
        variables = self.variables(row)
        first = 1 if self._trains_prompts else max(prompt_turns, 1)
        places = [place for place in range(first, len(turns)) if _is_learned(turns[place])]
        exchanges: list[Exchange] = []
        for place in places:
            exchanges += self._exchanges_at(place, turns, variables)
            if exchanges and len(exchanges[-1].prompt) > self.longest_prompt:
                break
        if not exchanges:
            raise DataError("The row has no assistant turn to learn from, after a prompt and without weight 0.")
        is_all_said = places[-1] == len(turns) - 1 and not self.template.ending.surplus and self._trains_last_space
        return Chat(exchanges, "" if is_all_said else self.template.render(turns, variables))

    def _exchanges_at(self, place: int, turns: list[Row], variables: Row) -> list[Exchange]:
        """The one at that place, or none for a greeting that the template gives no prompt for."""
        is_asked = any(turn.get("role") != "system" for turn in turns[:place])
        with contextlib.nullcontext() if is_asked else contextlib.suppress(Exception):
            exchange = self.template.exchange(turns[:place], turns[place], variables, place == len(turns) - 1)
            return [exchange if self._trains_last_space else exchange._replace(answer=exchange.answer.rstrip())]
        return []

    def sequences(self, chats: Iterable[Chat]) -> list[list[Tokens]]:
        """Those of each chat."""
        found = []
        for group in _in_groups(chats):
            self._encoder.learn(text for chat in group for text in chat.texts())
            found += [self._sequences_of(chat) for chat in group]
        self._encoder.learn([])
        return found

    def _sequences_of(self, chat: Chat) -> list[Tokens]:
        sequences = [Tokens()]
        for exchange in chat.exchanges:
            prompt = self._encoder.ids(exchange.prompt)
            if not sequences[-1].leads_to(prompt):
                sequences.append(Tokens())
            current = sequences[-1]
            current.prompt = exchange.prompt
            current.prompt_tokens = len(prompt)
            current.turns_before = exchange.turns_before
            current.extend(prompt[len(current.ids) :], is_trained=False)
            current.extend(self._answer_ids(exchange, prompt), is_trained=True)
        # trl keeps what follows the last answer. The same shapes give the same bits.
        whole = self._encoder.ids(chat.whole)
        if len(sequences) == 1 and sequences[0].leads_to(whole):
            sequences[0].extend(whole[len(sequences[0].ids) :], is_trained=False)
        return sequences

    def _answer_ids(self, exchange: Exchange, prompt: list[int]) -> list[int]:
        joined = self._encoder.ids(exchange.prompt + exchange.answer)
        is_apart = joined[: len(prompt)] == prompt
        return joined[len(prompt) :] if is_apart else self._encoder.continuation(exchange.answer)


def _in_groups(chats: Iterable[Chat]) -> Iterator[list[Chat]]:
    """The prompts of a long conversation are many times its length, so few of those are held at once."""
    group = []
    characters = 0
    for chat in chats:
        group.append(chat)
        characters += sum(len(exchange.prompt) for exchange in chat.exchanges)
        if characters > _CHARACTERS_AT_ONCE:
            yield group
            group = []
            characters = 0
    yield group


def _is_learned(turn: Row) -> bool:
    return turn.get("role") in ANSWER_ROLES and turn.get("weight") != 0


def _in_chatml(turn: Row) -> Row:
    return turn if "role" in turn else {_SHAREGPT_KEYS.get(name, name): value for name, value in turn.items()}
