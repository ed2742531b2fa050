"""Greedy answers to prompts, for a person to read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

MOST_TOKENS = 128
_GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "temperature": 1.0, "top_p": 1.0}


class Answer(NamedTuple):
    """What a model wrote, in how many tokens, and whether it ended by itself."""

    text: str
    tokens: int
    has_stopped: bool


def stops_of(generation_config: Any) -> list[int]:
    stops = getattr(generation_config, "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def greedy(model: Any, tokenizer: Any, ids: list[int], stops: Sequence[int], most: int) -> Answer | None:
    """None for a prompt that the model can't take, as it is too long or has tokens that the model lacks."""
    embeddings = model.get_input_embeddings().weight
    positions = getattr(model.config, "max_position_embeddings", None)
    length = min(most, positions - len(ids)) if positions else most
    if not ids or max(ids) >= embeddings.shape[0] or length < 1:
        return None
    prompt = torch.tensor([ids], device=embeddings.device)
    ends = {"eos_token_id": list(stops) or None, "pad_token_id": (stops or [0])[0], "max_new_tokens": length}
    written = model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), use_cache=True, **ends, **_GREEDY
    )
    answer = written[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()
    has_stopped = answer[-1] in stops
    known = [token for token in answer[: -1 if has_stopped else None] if token < len(tokenizer)]
    return Answer(tokenizer.decode(known), len(answer), has_stopped)
