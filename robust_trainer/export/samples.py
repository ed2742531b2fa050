"""Chooses the text that an export is tried on, and generates its answers."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ..formats import ELISION, EVENTS_FILE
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


class Samples:
    """The prompts that an export is tried on.

    They are that of a training row, where preflight has recorded it whole, and general questions.
    """

    def __init__(self, run: Path, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces = _example(run)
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
        stops = transformers.GenerationConfig.from_pretrained(str(folder)).eos_token_id
        stops = [stops] if isinstance(stops, int) else stops or []
        rows = model.get_input_embeddings().weight.shape[0]
        positions = getattr(model.config, "max_position_embeddings", None)
        for text, ids in self._prompts:
            length = min(_ANSWER_TOKENS, positions - len(ids)) if positions else _ANSWER_TOKENS
            if not ids or max(ids) >= rows or length < 1:
                continue
            prompt = torch.tensor([ids])
            settings = {"do_sample": False, "max_new_tokens": length, "pad_token_id": (stops or [0])[0]}
            answer = model.generate(
                input_ids=prompt, attention_mask=torch.ones_like(prompt), eos_token_id=stops or None, **settings
            )[0, len(ids) :].tolist()
            has_stopped = answer[-1] in stops
            ending = f"stopped after {len(answer)} tokens" if has_stopped else f"did not stop in {len(answer)} tokens"
            known = [token for token in answer[: -1 if has_stopped else None] if token < len(self._tokenizer)]
            shown = text if len(text) <= _SHOWN_CHARACTERS else ELISION + text[-_SHOWN_CHARACTERS:]
            yield f"\nPrompt: {shown!r}\nAnswer: {self._tokenizer.decode(known)!r} ({ending})"
