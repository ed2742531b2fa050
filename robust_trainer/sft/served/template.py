"""Asks a chat template for the prompt of an answer, and for the text that the model should write after it.

Nothing here knows a particular template. What is not plain from two renderings is found by rendering a mark.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...compat import chats
from ...compat.chats import Row
from ...compat.tool_calls import probed_call

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MARK = "Qmarkq"
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": _MARK}
_TOOL_RESULT = {"role": "tool", "content": "Done.", "name": "look_up", "tool_call_id": "call00001"}
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # Two texts never part inside one of these.
_OPEN_TAG = re.compile(r"<(\w+)>\s*$")
_CLOSED_TAG = re.compile(r"</\w+>\s*$")
_ANY_TAG = re.compile(r"</?\w+>")
_TAG_LENGTH = 40
_INLINE_REASONING = re.compile(r"\s*(?:<\w+>)?(.*?)</(?:think|thinking|reasoning)>\s*", re.DOTALL)


class Exchange(NamedTuple):
    """One answer as a server sees it."""

    prompt: str
    answer: str
    turns_before: int
    reasoning: str  # That the data has for it.
    loses_reasoning: bool  # Whether that can't follow this prompt.


@dataclass(frozen=True)
class Ending:
    """How a template closes an answer."""

    surplus: str = ""  # The next answer's header, if it writes one unasked. The model never gets to that.
    closing: str = ""  # What it writes after the end token, but only where the conversation ends.
    missing: str = ""  # If it writes no end token, the one that opens the next turn. The model has to write that.
    missing_after_call: str = ""


class Template:
    """The chat template of a tokenizer or a processor."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        tokenizer = getattr(processor, "tokenizer", processor)
        self._wants_parts = processor is not tokenizer
        self._wants_parts |= _MARK not in self._tried([_QUESTION, _ANSWER])
        self._wants_parts &= _MARK in self._tried([_QUESTION, _ANSWER])
        special = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()} - {tokenizer.unk_token}
        probed = self._tried([_QUESTION, probed_call(), _TOOL_RESULT]) + self._tried([_QUESTION, _ANSWER, _QUESTION])
        probed += self._tried([_QUESTION, _ANSWER])
        #: The special tokens that it lays out a chat with.
        self.markers = sorted(token for token in special if token.strip() and token in probed)
        self.ending = self._probed_ending()
        self.knows_reasoning = any(word in str(processor.chat_template) for word in ("think", "reasoning"))

    def render(self, turns: list[Row], variables: Row, as_prompt: bool = False) -> str:
        if self._wants_parts:
            turns = [chats.in_parts(turn) for turn in turns]
        return chats.render(self._processor, turns, {**variables, "add_generation_prompt": as_prompt})

    def exchange(self, history: list[Row], answer: Row, variables: Row, is_last: bool) -> Exchange:
        prompt = self.render(history, variables, as_prompt=True)
        text, forecloses = self._continuation(prompt, history, answer, variables)
        reasoning = _reasoning_of(answer)
        is_lost = bool(reasoning) and forecloses
        if is_lost:
            text, _ = self._continuation(prompt, history, _without_reasoning(answer), variables)
        elif reasoning and not _holds(text, reasoning):
            recovered = self._with_reasoning(prompt, history, answer, variables)
            text = recovered or text
            is_lost = not recovered
        text = self._ended(self._closed(prompt, text), answer, is_last)
        return Exchange(prompt, text, len(history), reasoning, is_lost)

    def _continuation(self, prompt: str, history: list[Row], answer: Row, variables: Row) -> tuple[str, bool]:
        """The answer's text after the prompt, and whether the prompt has closed a reasoning that the answer opens."""
        whole = self.render([*history, answer], variables)
        if whole.startswith(prompt):
            return whole[len(prompt) :], False
        # The history may be written in another way once it is answered, so only what follows it is compared.
        prompt_end, whole_end = self._after_shared(prompt, history, answer, variables)
        if _header(prompt_end).strip():  # The prompt may name the role in other words than an answered turn does.
            _, plain_end = self._after_shared(prompt, history, _ANSWER, variables)
            header = _header(plain_end.partition(_MARK)[0]) if _MARK in plain_end else ""
            if header.strip() and whole_end.startswith(header):
                prompt_end, whole_end = _without_shared(
                    prompt_end[len(_header(prompt_end)) :], whole_end[len(header) :]
                )
        return whole_end, bool(prompt_end.strip()) and not _OPEN_TAG.search(prompt_end)

    def _after_shared(self, prompt: str, history: list[Row], answer: Row, variables: Row) -> tuple[str, str]:
        """What only the prompt has after the history, and what only the answered conversation has."""
        marked = [*history[:-1], _with_text(history[-1], _MARK)]
        _, is_in_prompt, prompt_end = self.render(marked, variables, as_prompt=True).rpartition(_MARK)
        whole = self.render([*marked, answer], variables)
        _, is_in_whole, whole_end = whole.partition(_MARK) if answer is _ANSWER else whole.rpartition(_MARK)
        if not (is_in_prompt and is_in_whole):  # The template leaves that turn out.
            return _without_shared(prompt, self.render([*history, answer], variables))
        return _without_shared(prompt_end, whole_end)

    def _with_reasoning(self, prompt: str, history: list[Row], answer: Row, variables: Row) -> str | None:
        """The text of an answer whose reasoning the template has left out, if it has a place for any."""
        reasoning = _reasoning_of(answer)
        bare = _without_reasoning(answer)
        if not self.knows_reasoning:
            return None
        for field in REASONING_FIELDS:
            text, forecloses = self._continuation(prompt, history, {**bare, field: reasoning}, variables)
            if _holds(text, reasoning):
                return None if forecloses else text
        text, _ = self._continuation(prompt, history, bare, variables)
        if tag := self._reasoning_tag(prompt):
            return f"{reasoning}\n</{tag}>\n\n{text.removeprefix(f'</{tag}>').lstrip()}"
        if _inline_reasoning(answer) and not _CLOSED_TAG.search(prompt[-_TAG_LENGTH:]):  # The model writes it as it is.
            marked, forecloses = self._continuation(prompt, history, {**bare, "content": _MARK}, variables)
            return marked.replace(_MARK, answer["content"]) if _MARK in marked and not forecloses else None
        return None

    def _reasoning_tag(self, prompt: str) -> str | None:
        """The name of the tag that a prompt leaves open for the model to reason in."""
        opened = _OPEN_TAG.search(prompt[-_TAG_LENGTH:])
        return opened[1] if opened and _INLINE_REASONING.match(f"</{opened[1]}>") else None

    def _closed(self, prompt: str, text: str) -> str:
        """An answer that stood inside the open reasoning would never be shown."""
        tag = self._reasoning_tag(prompt)
        return f"\n</{tag}>\n\n{text}" if tag and f"</{tag}>" not in text else text

    def _ended(self, text: str, answer: Row, is_last: bool) -> str:
        ending = self.ending
        missing = ending.missing_after_call if answer.get("tool_calls") else ending.missing
        return text.removesuffix(ending.surplus).removesuffix("" if is_last else ending.closing) + missing

    def _tried(self, turns: list[Row], as_prompt: bool = False) -> str:
        with contextlib.suppress(Exception):  # A template can raise any of Python's errors, for any turn.
            return self.render(turns, {}, as_prompt)
        return ""

    def _first_marker(self, text: str) -> re.Match[str] | None:
        longest_first = sorted(self.markers, key=len, reverse=True)
        return re.search("|".join(map(re.escape, longest_first)), text) if self.markers else None

    def _probed_ending(self) -> Ending:
        tail = self._tried([_QUESTION, _ANSWER]).partition(_MARK)[2]
        inner_tail = self._tried([_QUESTION, _ANSWER, _QUESTION]).partition(_MARK)[2]
        if end := self._first_marker(tail):
            rest = tail[end.end() :].lstrip()
            if self._tried([_QUESTION], as_prompt=True).endswith(rest):
                return Ending(surplus=rest)
            is_only_last = inner_tail.startswith(tail[: end.end()]) and not inner_tail.startswith(tail)
            return Ending(closing=rest if is_only_last else "")
        if tail.strip():  # It ends in plain text.
            return Ending()
        call = self._tried([_QUESTION, probed_call()])
        answered_call = self._tried([_QUESTION, probed_call(), _TOOL_RESULT])
        missing = self._opening(inner_tail.removeprefix(tail))
        after_call = self._opening(answered_call[len(call) :]) if call and answered_call.startswith(call) else ""
        return Ending(missing=missing, missing_after_call=after_call or missing)

    def _opening(self, following: str) -> str:
        """The start of what follows an answer, up to a marker that only white space precedes."""
        marker = self._first_marker(following)
        return following[: marker.end()] if marker and not following[: marker.start()].strip() else ""


def _without_shared(text: str, other: str) -> tuple[str, str]:
    """Both texts from where they part."""
    shared = len(os.path.commonprefix([text, other]))
    start = next((atom.start() for atom in _ATOM.finditer(text) if atom.end() > shared), shared)
    return text[start:], other[start:]


def _header(text: str) -> str:
    """What precedes an answer, up to any tag of its reasoning."""
    return _ANY_TAG.split(text, maxsplit=1)[0]


def _holds(text: str, part: str) -> bool:
    return part in text or "".join(part.split()) in "".join(text.split())


def _with_text(turn: Row, text: str) -> Row:
    """The turn with this text at the end of its content."""
    content = turn.get("content")
    if isinstance(content, list):
        return {**turn, "content": [*content, {"type": "text", "text": text}]}
    return {**turn, "content": f"{content or ''}{text}"}


def _inline_reasoning(answer: Row) -> re.Match[str] | None:
    content = answer.get("content")
    return _INLINE_REASONING.match(content) if isinstance(content, str) and "</" in content else None


def _reasoning_of(answer: Row) -> str:
    for field in REASONING_FIELDS:
        if isinstance(answer.get(field), str) and answer[field].strip():
            return answer[field].strip()
    inline = _inline_reasoning(answer)
    return inline[1].strip() if inline else ""


def _without_reasoning(answer: Row) -> Row:
    bare = {name: value for name, value in answer.items() if name not in REASONING_FIELDS}
    inline = _inline_reasoning(answer)
    return {**bare, "content": answer["content"][inline.end() :]} if inline else bare
