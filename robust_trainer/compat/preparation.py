"""How the installed trl turns a raw row into tokens, and what it does with several rows in one sequence.

Its own ``_prepare_dataset`` can't be asked: that waits for every rank, and keeps nothing of what it cuts.
"""

import contextlib
import copy
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedModel, Trainer, TrainingArguments
from trl import SFTTrainer

from .. import randomness
from .adapter import TrainerAdapter
from .fields import FOREIGN, STOCK_FIELDS
from .versions import (
    CHAT_TOKENIZED_AS_TEXT,
    CUTS_WHILE_TOKENIZING,
    EOS_APPENDED_AS_TOKEN,
    PADDING_FREE_RESCALES,
    TOOLS_COLUMN_IGNORED,
)

Row = dict[str, Any]
ROWS = 256  # That preflight samples.

# Whether trl adds its metrics to the ones that choose the best model, or only to a copy. That has gone back and forth.
OWN_METRICS_RANK = "log" in vars(SFTTrainer) and "update" in SFTTrainer.log.__code__.co_names


def evaluation_sets(given: Any) -> dict[Any, Any]:
    if given is None:
        return {}
    return given if isinstance(given, dict) else {"": given}


class Preparation:
    """The settings that a constructed trainer prepared one dataset with. A lone evaluation set has the name ""."""

    def __init__(self, trainer: Trainer, settings: TrainingArguments | None, evaluation_set: str | None = None) -> None:
        def setting(name: str, default: Any = None) -> Any:
            return getattr(settings or trainer.args, name, None) or default

        self.evaluation_set = evaluation_set
        is_trained = evaluation_set is None
        self.dataset = trainer.train_dataset if is_trained else evaluation_sets(trainer.eval_dataset)[evaluation_set]
        self.batch_size = trainer.args.train_batch_size if is_trained else trainer.args.eval_batch_size
        self.sample_rows = ROWS if is_trained else ROWS // 4
        self.processor: Any = getattr(trainer, "processing_class", None) or getattr(trainer, "tokenizer", None)
        self.tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)
        self.template = getattr(trainer, "chat_template", None)
        self.text_field = setting("dataset_text_field", "text")
        self.limit = setting("max_length" if "max_length" in STOCK_FIELDS else "max_seq_length")
        self.keeps_end = "truncation_mode" in STOCK_FIELDS and setting("truncation_mode") == "keep_end"
        # The oldest trl keeps no record of packing but this mark on the dataset.
        packs = None if is_trained else getattr(settings or trainer.args, "eval_packing", None)
        self.packs = bool(setting("packing") if packs is None else packs) or hasattr(self.dataset, "infinite")
        trains_prompts = getattr(settings or trainer.args, "completion_only_loss", None) is False
        unwanted = ["completion_mask"] if trains_prompts else []
        self.own_masks = {name: masked for name, masked in MASK_COLUMNS.items() if name not in unwanted}
        self.cuts = not self.packs or (
            "packing_strategy" in STOCK_FIELDS and setting("packing_strategy") in ("bfd", "ffd")
        )
        self.in_collator = TrainerAdapter(trainer).prepares_in_collator
        self.skipped = bool(setting("dataset_kwargs", {}).get("skip_prepare_dataset"))
        self.special_tokens = setting("dataset_kwargs", {}).get("add_special_tokens", True)
        we_cut = getattr(getattr(trainer.data_collator, "mending", None), "cut_to", None) is not None
        self.collator_cuts = we_cut or getattr(trainer.data_collator, "max_length", None) is not None
        self._labels_completions = "completion_only_loss" in FOREIGN and setting("completion_only_loss")

    def _is_as_today(self, row: Row) -> bool:
        """Whether we have tokenized it ourselves, as later releases would."""
        return bool(self._labels_completions) and "prompt" in row and "completion" in row

    def conversation(self, row: Row, formatting_func: Callable | None) -> list[Row] | None:
        """The row's messages, if trl gives them to the chat template."""
        turns = row.get("messages") or row.get("conversations")
        if "prompt" in row and "completion" in row:
            prompt = row["prompt"]
            completion = row["completion"]
            if isinstance(prompt, list):
                turns = prompt + completion
            elif CUTS_WHILE_TOKENIZING and self.text_field not in row and not self._is_as_today(row):
                turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        if not (isinstance(turns, list) and turns and isinstance(turns[0], dict)):
            return None
        if CUTS_WHILE_TOKENIZING and not formatting_func and set(turns[0]) != {"role", "content"}:
            return None
        names = {"from": "role", "value": "content"}
        turns = [{names.get(key, key): value for key, value in turn.items() if value is not None} for turn in turns]
        if formatting_func and CUTS_WHILE_TOKENIZING:  # a later trl prefers the messages to the function's text
            with contextlib.suppress(TemplateError, ValueError, TypeError):
                return turns if self.render(turns, row) == self._formatted(row, formatting_func) else None
            return None
        return turns

    def render(self, turns: list[Row], row: Row, **options: object) -> str:
        if row.get("tools") and not TOOLS_COLUMN_IGNORED:
            options["tools"] = json.loads(row["tools"]) if isinstance(row["tools"], str) else row["tools"]
        options |= row.get("chat_template_kwargs") or {}
        return self.processor.apply_chat_template(turns, chat_template=self.template, tokenize=False, **options)

    def uncut(self, row: Row, formatting_func: Callable | None) -> tuple[list[int], int | None]:
        """The row's tokens before truncation, and where its first answer starts if it has one."""
        if "input_ids" in row:
            trained = trained_tokens(row)
            return list(row["input_ids"]), trained.index(True) if any(trained) and not all(trained) else None
        turns = self.conversation(row, formatting_func)
        prompt = None
        is_old = not self._is_as_today(row)
        batched = is_old and CUTS_WHILE_TOKENIZING
        as_text = is_old and CHAT_TOKENIZED_AS_TEXT
        if turns:
            text = self.render(turns, row)
            roles = [turn.get("role") for turn in turns]
            if isinstance(row.get("prompt"), list):
                first_answer = len(row["prompt"])
            else:
                first_answer = roles.index("assistant") if "assistant" in roles else 0
            if first_answer:
                prompt = self.render(turns[:first_answer], row, add_generation_prompt=True)
        elif formatting_func:
            text = self._formatted(row, formatting_func)
        elif "prompt" in row and "completion" in row and not batched:
            prompt = row["prompt"]
            text = row["prompt"] + row["completion"]
        else:
            text = row[self.text_field]

        eos = self.tokenizer.eos_token
        special = self.special_tokens and bool(batched or as_text or not turns)
        if eos and not (batched or as_text or turns or text.endswith(eos)):
            text += eos
        ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        if eos and is_old and EOS_APPENDED_AS_TOKEN and ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        if prompt is None:
            return ids, None
        return ids, len(self.tokenizer(prompt, add_special_tokens=special, verbose=False)["input_ids"])

    def _formatted(self, row: Row, formatting_func: Callable) -> str:
        if (self.packs or not CUTS_WHILE_TOKENIZING) and not isinstance(text := formatting_func(row), list):
            return text
        return formatting_func({name: [value] for name, value in row.items()})[0]


MASK_COLUMNS = {"labels": -100, "completion_mask": 0, "assistant_masks": 0}  # and the value that masks a token


def trained_tokens(row: Row) -> list[bool]:
    masks = [(row[name], masked) for name, masked in MASK_COLUMNS.items() if name in row]
    return [all(mask[i] != masked for mask, masked in masks) for i in range(len(row["input_ids"]))]


def stream_sources(stream: Any) -> Iterator[Any]:
    """The functions that a ``datasets.IterableDataset`` gets its rows from; None for one that can't be told."""
    inner = [getattr(stream, name) for name in ("_ex_iterable", "ex_iterable") if hasattr(stream, name)]
    inner = inner or getattr(stream, "ex_iterables", [])
    if not inner:
        yield getattr(stream, "generate_tables_fn", None) or getattr(stream, "generate_examples_fn", None)
    for source in inner:
        yield from stream_sources(source)


def text_config(model: PreTrainedModel) -> Any:
    return getattr(model.config, "text_config", None) or model.config


def skeleton(model: PreTrainedModel) -> PreTrainedModel:
    """What its class builds from its config, without memory."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        return type(model)(config)


def uses_flash_attention(model: PreTrainedModel) -> bool:
    return "flash" in (getattr(text_config(model), "_attn_implementation", None) or "")


def masks_by_position(model: PreTrainedModel) -> bool:
    """Whether the model starts its attention mask anew where ``position_ids`` restart.

    That varies by architecture as well as by version, and a sharded model can't be run to find out.
    """
    return any(
        _masks_by_position(module.__class__) for module in model.modules() if isinstance(module, PreTrainedModel)
    )


@functools.cache
def _masks_by_position(kind: Any) -> bool:
    try:
        source = inspect.getsource(kind.forward)
    except (OSError, TypeError):  # It was typed at a prompt. The model that it wraps is asked too.
        return False
    calls = re.findall(r"create_(?:causal_mask|masks_for_generate)\((.*?)\)\n", source, re.DOTALL)
    return any("position_ids" in call or ("**" in call and '"position_ids":' in source) for call in calls)


def padding_free_is_exact(trainer: Trainer, model: PreTrainedModel) -> bool:
    """Whether ``padding_free=True`` would be accepted, and give the update that padded batches give."""
    if "padding_free" not in STOCK_FIELDS or not hasattr(trainer.data_collator, "padding_free"):
        return False
    if not type(trainer.data_collator).__module__.startswith("trl.") or PADDING_FREE_RESCALES:
        return False
    return uses_flash_attention(model) or masks_by_position(model)


def groups_by_length(args: TrainingArguments) -> bool:
    strategy = getattr(args, "train_sampling_strategy", None)
    return strategy in ("group_by_length", "batch_rebalance") or bool(getattr(args, "group_by_length", False))


def evaluation_strategy(args: TrainingArguments) -> str:
    return args.eval_strategy if "eval_strategy" in STOCK_FIELDS else args.evaluation_strategy


def evaluates(args: TrainingArguments) -> bool:
    return evaluation_strategy(args) != "no"


def consults_best_metric(trainer: Trainer) -> bool:
    args = trainer.args
    return evaluates(args) and (args.save_strategy != "no" or TrainerAdapter(trainer).ranks_without_saving)


def has_only_built_in_metrics(trainer: Trainer) -> bool:
    """trl's other trainers report metrics of their own, such as DPO's rewards."""
    return TrainerAdapter(trainer).base.__name__ in ("SFTTrainer", "Trainer", "Seq2SeqTrainer")


def built_in_metrics() -> list[str]:
    names = ["loss", "token_loss", "runtime", "samples_per_second", "steps_per_second", "model_preparation_time"]
    return [*names, "mean_token_accuracy", "entropy", "num_tokens", "aux_loss"] if OWN_METRICS_RANK else names


def generation_config_as_saved(model: PreTrainedModel) -> GenerationConfig:
    """A copy of the generation config, with the settings that a save would first move over from ``model.config``."""
    config = copy.deepcopy(model.generation_config)
    if hasattr(model.config, "_get_non_default_generation_parameters"):
        for name, value in model.config._get_non_default_generation_parameters().items():
            setattr(config, name, value)
    return config


def unpacked(trainer: Any, data: Any, function: Callable[..., object] | None) -> Any:
    """The rows that a trl which records their lengths has packed, each sequence by itself."""
    with randomness.preserved():
        return trainer._prepare_dataset(data, trainer.processing_class, trainer.args, False, function, "unpacked")
