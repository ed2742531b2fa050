"""A collator that puts the loss on a conversation's responses only."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DataCollatorForLanguageModeling

from .compat.masks import paddable
from .errors import ConfigError
from .record.messages import logger


class DataCollatorForCompletionOnlyLM(DataCollatorForLanguageModeling):
    """Pads a batch and masks all but its responses, as the collator of this name that trl removed.

    With ``response_template`` alone, only what follows its last occurrence is trained on. With
    ``instruction_template`` too, every response is, up to the next instruction or tool's turn.
    Each is text or a list of token ids. ``padding_free`` joins the batch into one row, for FlashAttention.
    """

    def __init__(
        self,
        response_template: str | list[int],
        instruction_template: str | list[int] | None = None,
        *args: Any,
        mlm: bool = False,
        ignore_index: int = -100,
        padding_free: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, mlm=mlm, **kwargs)
        self.response_template = response_template
        self.instruction_template = instruction_template
        self.response_token_ids = self._token_ids(response_template)
        self.instruction_token_ids = None if instruction_template is None else self._token_ids(instruction_template)
        self.ignore_index = ignore_index
        self.padding_free = padding_free
        self._reported: set[str] = set()
        if not mlm and instruction_template and self.tokenizer.pad_token_id == self.tokenizer.eos_token_id:
            logger.info(
                "The tokenizer pads with its EOS token, so the collator masks every EOS. RobustSFTTrainer gives the "
                "answers' own back their labels. With another trainer, give the tokenizer another pad_token."
            )

    def torch_call(self, examples: list[Any]) -> dict[str, Any]:
        batch = super().torch_call([paddable(example) for example in examples])
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
            for start, end in self._prompts(ids, labels):
                labels[start:end] = self.ignore_index
        if self.padding_free:
            self._flatten(batch)
        return batch

    def _token_ids(self, template: str | list[int]) -> list[int]:
        ids = self.tokenizer.encode(template, add_special_tokens=False) if isinstance(template, str) else template
        if not ids:
            raise ConfigError(f"The template {template!r} has no tokens. Give the text that starts a turn.")
        return list(ids)

    def _prompts(self, ids: torch.Tensor, labels: torch.Tensor) -> list[tuple[int, int]]:
        """The spans of one row that get no loss."""
        whole = [(0, len(labels))]
        responses = [start + len(self.response_token_ids) for start in _find(self.response_token_ids, labels)]
        if not responses:
            self._report_missing("response_template")
            return whole
        if self.instruction_token_ids is None:
            return [(0, responses[-1])]
        instructions = _find(self.instruction_token_ids, labels)
        if not instructions:
            self._report_missing("instruction_template")
            return whole
        # trl pairs them by their order, and so trains on every later question once the assistant has spoken twice.
        ends = [next((end for end in responses if end > start), len(labels)) for start in instructions]
        return [(0, responses[0]), *zip(instructions, ends, strict=True), *self._results(ids, responses, instructions)]

    def _results(self, ids: torch.Tensor, responses: list[int], instructions: list[int]) -> Iterator[tuple[int, int]]:
        """What stands between the EOS of a response and a next one that no instruction asked for: a tool's turn."""
        eos = [-1 if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id]
        for start, end in itertools.pairwise(responses):
            is_asked = any(start <= instruction < end for instruction in instructions)
            if not is_asked and (stops := _find(eos, ids[start:end])):
                yield start + stops[0] + 1, end

    def _report_missing(self, name: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            logger.warning(
                "A row lacks the tokens of %s=%r, so it gets no loss; later such rows are not reported. Raise "
                "max_length if it was cut off, or give the template as token ids if it splits differently in context.",
                name,
                getattr(self, name),
            )

    def _flatten(self, batch: dict[str, Any]) -> None:
        real = batch.pop("attention_mask").bool()
        lengths = real.sum(1)
        batch["position_ids"] = (real.cumsum(1) - 1)[real][None]
        batch["input_ids"] = batch["input_ids"][real][None]
        batch["labels"] = batch["labels"][real][None].masked_fill(batch["position_ids"] == 0, self.ignore_index)
        bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()  # The kernel takes one dimension.
        batch["cu_seq_lens_q"] = bounds
        batch["cu_seq_lens_k"] = bounds
        longest = int(lengths.max())
        batch["max_length_q"] = longest
        batch["max_length_k"] = longest


def _find(pattern: list[int], row: torch.Tensor) -> list[int]:
    if len(pattern) > len(row):
        return []
    return (row.unfold(0, len(pattern), 1) == torch.tensor(pattern)).all(1).nonzero().flatten().tolist()
