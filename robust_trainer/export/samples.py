"""Chooses the text that an export is tried on, and generates its answers."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from ..formats import ELISION, EVENTS_FILE, SAMPLES_EVENT
from ..step.answers import MOST_TOKENS, greedy, stops_of
from ..storage.rows import read_rows

_QUESTIONS = ("What is the capital of Spain?", "Name three colours.", "Say hello in one sentence.")
_PROBED_TOKENS = 48
_ANSWER_TOKENS = 64
_SHOWN_CHARACTERS = 160


def _example(run: Path) -> list[tuple[str, bool]]:
    """A training row, as pieces of text that are trained on or not."""
    summaries = [row.get("summary") for row in read_rows(run / EVENTS_FILE) if row.get("kind") == "preflight"]
    with contextlib.suppress(IndexError, KeyError, TypeError, ValueError):
        return [(str(text), bool(is_trained)) for text, is_trained in summaries[-1]["example"]]  # type: ignore[index]
    return []


def _sample_prompts(run: Path) -> list[tuple[str, list[int]]]:
    """Those of the folder's latest run, each with the tokens that it was asked in."""
    samples: Any = []
    for row in read_rows(run / EVENTS_FILE):
        if row.get("kind") == SAMPLES_EVENT or row.get("fresh"):
            samples = row.get("texts", [])
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return [(str(sample["prompt"]), list(map(int, sample["ids"]))) for sample in samples]
    return []


class Samples:
    """The prompts that an export is tried on.

    They are that of a training row, where preflight has recorded it whole, and general questions.
    A run's ``sample_prompts`` are answered in their place.
    """

    def __init__(self, run: Path, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces = _example(run)
        self._asked = _sample_prompts(run)
        prompt = self._trained_prompt()
        own = [(prompt, self._encode(prompt))] if prompt.strip() and ELISION not in prompt else []
        self._prompts = [*own, *((question, self._ask(question)) for question in _QUESTIONS)][: len(_QUESTIONS)]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False)["input_ids"]

    def _render(self, question: str, opens_answer: bool = True) -> str:
        if self._tokenizer.chat_template:
            with contextlib.suppress(Exception):  # A template may insist on turns or arguments that we don't know.
                chat = [{"role": "user", "content": question}]
                return self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=opens_answer)
        return ""

    def _ask(self, question: str) -> list[int]:
        return self._encode(self._render(question)) or self._tokenizer(question)["input_ids"]

    def _trained_prompt(self) -> str:
        """What precedes the trained part. Where all is trained: what precedes the first answer, or the first half."""
        prompt = "".join(text for text, _ in itertools.takewhile(lambda piece: not piece[1], self._pieces))
        if len(self._encode(prompt)) > 1:
            return prompt
        text = "".join(text for text, _ in self._pieces).split(ELISION)[0]
        if self._tokenizer.chat_template:
            opening = self._render("?").removeprefix(self._render("?", opens_answer=False))
            return text[: text.index(opening) + len(opening)] if opening in text else ""
        words = text.split(" ")
        return " ".join(words[: len(words) // 2])

    def probe(self) -> list[int]:
        """The tokens to compare outputs on.

        They end with the last of the vocabulary, which are those that a run adds.
        """
        example = self._encode("".join(text for text, _ in self._pieces))
        tokens = [*itertools.chain(*(ids for _, ids in self._prompts)), *example]
        return [*tokens[-_PROBED_TOKENS:], *range(len(self._tokenizer))[-4:]]

    def tokens(self) -> list[list[int]]:
        return [self.probe(), *(ids for _, ids in self._prompts)]

    def answers(self, model: Any, folder: Path) -> Iterator[str]:
        """Greedy, and stopping as the exported generation config says. ``repr`` escapes control characters."""
        stops = stops_of(transformers.GenerationConfig.from_pretrained(str(folder)))
        for text, ids in self._asked or self._prompts:
            answer = greedy(model, self._tokenizer, ids, stops, MOST_TOKENS if self._asked else _ANSWER_TOKENS)
            if answer is None:
                continue
            ending = f"{'stopped after' if answer.has_stopped else 'did not stop in'} {answer.tokens} tokens"
            shown = text if len(text) <= _SHOWN_CHARACTERS else ELISION + text[-_SHOWN_CHARACTERS:]
            yield f"\nPrompt: {shown!r}\nAnswer: {answer.text!r} ({ending})"
