"""Tells which class a model was trained as, and runs a model of any of those classes on some tokens."""

import re
from collections.abc import Collection
from typing import Any

import torch
import transformers

from ..errors import ConfigError

_HEADS_OF_TASKS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
    "SEQ_2_SEQ_LM": "Seq2SeqLM",
}
_HEAD = re.compile(r".*For((?:Sequence|Token)Classification|QuestionAnswering|MaskedLM)")
_ROTATIONS = 8  # A classifier may give a single number for a text, which is too little to compare.


def model_class(config: Any, names: Collection[str] = ()) -> Any:
    """The class to load a whole model with. ``names`` are those of its weights."""
    named = (config.architectures or [""])[0].removeprefix("FSDP")
    if head := _HEAD.fullmatch(named):
        return getattr(transformers, f"AutoModelFor{head[1]}")
    return _generating_class(config, names)


def base_class(config: Any, names: Collection[str], adapter_config: Any) -> Any:
    """The class that an adapter was put on. The base's own config may name another, as when it was given a new head."""
    task = getattr(adapter_config.task_type, "value", adapter_config.task_type)
    if task in _HEADS_OF_TASKS:
        return getattr(transformers, f"AutoModelFor{_HEADS_OF_TASKS[task]}")
    if head := _HEAD.fullmatch((adapter_config.auto_mapping or {}).get("base_model_class", "")):
        return getattr(transformers, f"AutoModelFor{head[1]}")
    return _generating_class(config, names)


def _generating_class(config: Any, names: Collection[str]) -> Any:
    """The Auto class may give only the text part of a model that also sees, under other names than were saved."""
    if is_encoder_decoder(config) and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_causal and not any("language_model." in name for name in names):
        return transformers.AutoModelForCausalLM
    named = (config.architectures or [""])[0].removeprefix("FSDP")
    return getattr(transformers, named, transformers.AutoModelForCausalLM)


def is_encoder_decoder(config: Any) -> bool:
    return getattr(config, "is_encoder_decoder", False)


def is_labelling_class(kind: type) -> bool:
    """Whether models of this class, or of this Auto class, label their input and generate nothing."""
    return bool(_HEAD.fullmatch(kind.__name__))


def generates(model: Any) -> bool:
    return not is_labelling_class(type(model.get_base_model() if hasattr(model, "get_base_model") else model))


def require_tokens(model: Any) -> None:
    if (name := model.main_input_name) != "input_ids":
        raise ConfigError(
            f"An export is checked on text, and this model reads {name}. Load the checkpoint with from_pretrained."
        )


def outputs(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Rows of logits, in each of which only the differences count. ``tokens`` is a batch of one."""
    with torch.no_grad():
        if generates(model):
            answer = {"decoder_input_ids": tokens} if is_encoder_decoder(model.config) else {}
            return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **answer).logits[0]
        scores = torch.cat([_scores(model, tokens.roll(shift, 1)) for shift in range(_ROTATIONS)])
    return torch.cat([scores, -scores])[None]  # With their opposites, a shift of all scores counts too.


def _scores(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), return_dict=True)
    return torch.cat([values.flatten() for name, values in output.items() if name.endswith("logits")])
