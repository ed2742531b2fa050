"""The guard that has ``sample_prompts`` answered, so that a person can see what training has changed."""

import contextlib
import logging
from typing import Any

import torch
from accelerate.utils import release_memory

from ..compat import chats
from ..compat.answers_only import may_hold_conversations
from ..compat.hooks import Handler, Hook, Original
from ..engines.tensors import is_out_of_memory, unwrapped
from ..formats import SAMPLES_EVENT
from ..session import Session
from ..step import answers
from ..step.isolation import isolated
from .base import Guard

_QUESTION = [{"role": "user", "content": "?"}]
_SEARCHED_ROWS = 8


class Samples(Guard):
    """Answers greedily before step 1, at each evaluation and at the end, without a trace in the model or the run.

    Every rank does so, as none should wait for another.
    """

    name = "sample_prompts"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._answered_step: int | None = None

    def hooks(self) -> dict[Hook, Handler]:
        return {Hook.ON_EVALUATE: self._after_evaluation}

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.trainer.processing_class, "tokenizer", self.trainer.processing_class)

    def _why_not(self) -> str | None:
        if self.session.engine.is_sharded or self.adapter.splits_model:
            return "the model is sharded, so each token would gather every weight. robust-trainer export answers them"
        if not callable(getattr(self._tokenizer, "decode", None)):
            return "the trainer has no tokenizer. Pass processing_class"
        can_generate = getattr(unwrapped(self.trainer.model), "can_generate", bool)
        return None if can_generate() else "this model doesn't generate text. Leave the option unset"

    def on_train_begin(self) -> None:
        if self.trainer.state.global_step == 0:
            self._answer("before")

    def _after_evaluation(self, callbacks: Original, /, *args: object, **kwargs: object) -> object:
        if self.trainer.state.global_step != self._answered_step:  # Each of several sets ends an evaluation.
            self._answer("evaluation")
        return callbacks(*args, **kwargs)

    def on_train_end(self) -> None:
        self._answer("end")  # The best model has been loaded by now.

    def _answer(self, moment: str) -> None:
        self._answered_step = self.trainer.state.global_step
        samples: list[dict[str, object]] = []
        try:
            why = self._why_not()
            if callable(getattr(self._tokenizer, "decode", None)):
                samples = [self._asked(prompt) for prompt in self.session.options.sample_prompts]
            if why is None:
                self._fill_in(samples)
        except Exception as error:  # The run matters more.
            why = f"generating failed with {type(error).__name__}: {str(error)[:300]}"
            if is_out_of_memory(error):
                release_memory()
        if why:
            self.events.once("samples_left_out", f"sample_prompts are not answered: {why}.", key="samples")
        if samples:
            message = f"The answers to sample_prompts at step {self._answered_step}."
            self.events.keep(SAMPLES_EVENT, message, logging.INFO, {"moment": moment, "texts": samples})

    def _asked(self, prompt: Any) -> dict[str, object]:
        """The prompt as it is shown, and as the model gets it. A text is a user's turn if the model learns chats."""
        if isinstance(prompt, str) and not self._learns_chats():
            return {"prompt": prompt, "ids": self._tokenizer(prompt)["input_ids"]}
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [dict(turn) for turn in prompt]
        while len(turns) > 1 and turns[-1]["role"] == "assistant":  # A row of the data has its answer.
            turns.pop()
        served = self._rendered(turns, as_prompt=True)
        shown = (
            prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in turns)
        )
        return {"prompt": shown, "ids": self._tokenizer(served, add_special_tokens=False)["input_ids"]}

    def _rendered(self, turns: list[Any], as_prompt: bool) -> str:
        processor = self.trainer.processing_class
        turns = turns if processor is self._tokenizer else list(map(chats.in_parts, turns))
        return chats.render(processor, turns, {"add_generation_prompt": as_prompt})

    def _learns_chats(self) -> bool:
        """Whether the rows are conversations, or text with the template's header of an answer."""
        if not getattr(self.trainer.processing_class, "chat_template", None):
            return False
        given = self.session.task.given_dataset(self.trainer)
        if may_hold_conversations(given):
            return True
        with contextlib.suppress(Exception):  # The rows may be of any kind, and the template may want other turns.
            header = self._rendered(_QUESTION, True).removeprefix(self._rendered(_QUESTION, False)).strip()
            stored = self.trainer.train_dataset.data.column("input_ids")[:_SEARCHED_ROWS].to_pylist()
            return any(header in self._tokenizer.decode(ids) for ids in stored)
        return True

    def _fill_in(self, samples: list[Any]) -> None:
        with isolated(self.session.engine) as model, torch.no_grad():
            stops = answers.stops_of(model.generation_config) or answers.stops_of(self._tokenizer)
            for sample in samples:
                answer = answers.greedy(model, self._tokenizer, sample["ids"], stops, answers.MOST_TOKENS)
                if answer:
                    sample.update(answer=answer.text, tokens=answer.tokens, stopped=answer.has_stopped)
                self.session.tick()
