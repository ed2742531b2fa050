"""Gets a constructor's datasets to the installed trl as the text, or the tokens, that its caller meant."""

import copy
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import datasets
import transformers

from .. import randomness
from ..errors import ConfigError
from ..record.messages import logger
from .fields import FOREIGN, STOCK_FIELDS, read
from .versions import TOOLS_COLUMN_IGNORED

# Up to 0.12 trl tokenises batches of text and appends no EOS. In 0.7 it has no config either.
BATCHED_TRL = "max_length" in FOREIGN
OLDEST_TRL = "dataset_text_field" in FOREIGN

Row = dict[str, Any]  # A row or a batch, as the datasets library hands it over.


@dataclass
class Formatter:
    """Edits ``given``, the constructor's arguments. What stock would handle itself is left as it is."""

    given: dict[str, Any]
    settings: Any
    tokenizer_key: str
    overrides: dict[str, Any]
    from_2024: bool
    # Tells which datasets trl 0.7 must leave alone: it would tokenise any, and has no option to skip that.
    is_prepared: Callable[[Any], bool] | None = None
    attributes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.data: Any = self.given.get("train_dataset")
        if self.data is None:
            evaluation = self.given.get("eval_dataset")
            self.data = next(iter(evaluation.values()), None) if isinstance(evaluation, dict) else evaluation
        self.function: Any = self.given.get("formatting_func")
        self.text_field = read(self.settings, "dataset_text_field") or "text"
        self.packing = read(self.settings, "packing")
        self.options = dict(read(self.settings, "dataset_kwargs") or {})
        self.collator = self.given.get("data_collator")
        self.masks_prompts = hasattr(self.collator, "response_token_ids")

    def adapt(self) -> None:
        if self.packing and self.masks_prompts and not type(self.collator).__module__.startswith("trl."):
            raise ConfigError("DataCollatorForCompletionOnlyLM needs one example a row. Set packing=False.")
        skip = self.options.get("skip_prepare_dataset")
        if OLDEST_TRL:
            self.options.pop("skip_prepare_dataset", None)
            self.given["dataset_kwargs"] = self.options
        if skip or not isinstance(self.data, datasets.Dataset | datasets.IterableDataset):
            self.is_prepared = (lambda data: True) if OLDEST_TRL and skip else None
        elif BATCHED_TRL:
            self._for_batched_trl()
        elif TOOLS_COLUMN_IGNORED and self.function is None and _stored_as_json(self.data):
            logger.info("This trl would drop tools and alter tool calls, so the chat template is applied for it.")
            render = partial(_on_each_row, partial(_chat_text, self._tokenizer()))
            self._map(partial(_as_column, render, self.text_field), writes=self.text_field)
            if "prompt" in _columns(self.data):
                self._warn_of_prompts()
        elif "input_ids" not in _columns(self.data):
            self._for_current_trl()
        if OLDEST_TRL and ("dataset_text_field" in self.overrides or self.given.get("formatting_func") is None):
            self.given["dataset_text_field"] = self.text_field

    def _for_batched_trl(self) -> None:
        columns = _columns(self.data)
        field_wins = OLDEST_TRL and "dataset_text_field" in self.overrides
        if "input_ids" in columns and not (OLDEST_TRL and (self.function or field_wins) and len(columns) > 1):
            self.is_prepared = _is_tokenized if OLDEST_TRL else None
            return
        if self.function is None and not field_wins:
            self.function = self._chat_function(columns)
        if self.function is not None:
            per_row, batched = _calling_styles(self.function, self.data)
            if self.packing and batched and not per_row:
                self.function = _on_one_row(self.function)
            elif not self.packing and per_row and not batched:
                self.function = partial(_on_each_row, self.function)
            self.given["formatting_func"] = self.function
        # trl 0.7 hands a stream to the collator untouched.
        if OLDEST_TRL and isinstance(self.data, datasets.IterableDataset) and (not self.collator or self.masks_prompts):
            if self.packing:
                raise ConfigError("trl 0.7 can't pack a stream; trl 0.12 can. Install that, or set packing=False.")
            self._tokenize(None if field_wins else self.function)
            self.is_prepared = _is_tokenized

    def _chat_function(self, columns: list[str]) -> Callable[[Row], object] | None:
        from trl.extras.dataset_formatting import get_formatting_func_from_dataset

        if OLDEST_TRL and self.text_field != "text":
            return None
        detected = get_formatting_func_from_dataset(self.data, None) is not None
        paired = {"prompt", "completion"} <= set(columns)
        if not detected and (self.text_field in columns or not (paired or "messages" in columns)):
            return None
        if paired:
            self._warn_of_prompts()
        if detected and not {"messages", "tools"} <= set(columns):
            return get_formatting_func_from_dataset(self.data, self._tokenizer()) if OLDEST_TRL else None
        logger.info("This trl can't format these conversations, so the tokenizer's chat template is applied for it.")
        if not OLDEST_TRL:
            self.settings.dataset_kwargs = self.options
        return self._chat_template()

    def _chat_template(self) -> Callable[[Row], str]:
        self.options.setdefault("add_special_tokens", False)  # the template has written them
        tokenizer = self._tokenizer()
        return lambda row: _chat_text(tokenizer, row)  # not a partial: packing reads the function's __code__

    def _for_current_trl(self) -> None:
        columns = _columns(self.data)
        paired = {"prompt", "completion"} <= set(columns)
        is_chat = (paired or "messages" in columns) and self.text_field not in columns
        if self.from_2024 and self.masks_prompts and self.function is None and is_chat:
            self.function = self._chat_template()  # 2024's trl gave plain prompts and completions to it too
        per_row, batched = _calling_styles(self.function, self.data) if self.function else (False, False)
        on_batches = partial(_on_each_row, self.function) if per_row else self.function
        plain_text = self.text_field in columns and (self.function is None or "dataset_text_field" in self.overrides)
        if self.function is not None:  # today's evaluate() formats a dataset that it is given
            self.attributes["_formatting_func"] = _on_one_row(self.function) if batched > per_row else self.function
        as_in_2024 = (self.from_2024 and self.masks_prompts) or (
            self.overrides.get("dataset_kwargs", {}).get("add_special_tokens") is False
        )
        if as_in_2024 and not self.packing and (plain_text or self.function):
            logger.info("The trainer was called as in 2024, so text is tokenised as it was then: no EOS is appended.")
            self._tokenize(None if plain_text else on_batches)
            return
        for name in sorted({"add_special_tokens", "append_concat_token"} & set(self.options)):
            if not self.options[name]:
                logger.warning("This trl ignores %s=False in dataset_kwargs; trl 0.12 honours it.", name)
        # trl would take the columns for the data, and refuse the function.
        refused = paired and per_row and getattr(self.settings, "completion_only_loss", False) is None
        if (batched and not per_row) or (refused and "completion_only_loss" in STOCK_FIELDS):
            self._map(partial(_as_column, on_batches, self.text_field), writes=self.text_field)
        if paired and (self.function or "completion_only_loss" in FOREIGN):
            self._warn_of_prompts()

    def _warn_of_prompts(self) -> None:
        if self.collator is None and read(self.settings, "completion_only_loss") is not False:
            logger.warning(
                "The prompts will be trained on as well as the completions. To mask them, pass "
                "DataCollatorForCompletionOnlyLM, or use trl 0.24 or later without a formatting_func."
            )

    def _tokenizer(self) -> Any:
        if self.given[self.tokenizer_key] is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model_name(self.given["model"]))
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            self.given[self.tokenizer_key] = tokenizer
        return self.given[self.tokenizer_key]

    def _tokenize(self, function: Callable[[Row], list[str]] | None) -> None:
        tokenizer = self._tokenizer()
        if BATCHED_TRL:
            length = read(self.settings, "max_seq_length") or min(tokenizer.model_max_length, 1024)
        else:
            length = self.settings.max_length
        special = self.options.get("add_special_tokens", True)
        self._map(partial(_tokens, tokenizer, function, self.text_field, length, special))

    def _map(self, function: Callable[[Row], Row], writes: str = "input_ids") -> None:
        def mapped(data: Any) -> Any:
            if isinstance(data, dict):
                return {name: mapped(part) for name, part in data.items()}
            if data is None or "input_ids" in (columns := _columns(data)):
                return data
            if not self.settings.remove_unused_columns:
                columns = [name for name in columns if name in ("prompt", "completion", "messages")]
            workers = {"num_proc": read(self.settings, "dataset_num_proc")} if hasattr(data, "__len__") else {}
            size = read(self.settings, "dataset_batch_size") or 1000
            replaced = [name for name in columns if name != writes]  # a stream would drop the new column too
            return data.map(function, batched=True, batch_size=size, remove_columns=replaced, **workers)

        for name in ("train_dataset", "eval_dataset"):
            self.given[name] = mapped(self.given.get(name))
        self.given["formatting_func"] = None


def model_name(model: Any) -> str:
    return model if isinstance(model, str) else model.config._name_or_path


def _columns(data: Any) -> list[str]:
    return getattr(data, "column_names", None) or list(next(iter(data), ()))


def _is_tokenized(data: Any) -> bool:
    return "input_ids" in (getattr(data, "column_names", None) or ())


def _stored_as_json(data: Any) -> bool:
    """Whether ``load_sft_dataset`` made this of conversations with more than roles and contents."""
    return "ExactJson" in repr(data.features)


def _calling_styles(function: Callable[[Row], object], data: Any) -> tuple[bool, bool]:
    """Whether ``function`` makes a string of a row, and whether it makes a list of strings of a batch."""

    def attempt(argument: Row) -> object:
        try:
            return function(copy.deepcopy(argument))
        except Exception:  # if neither style works, the function goes to trl as it is and raises there
            return None

    # A function that picks a template at random must find the generators as stock would leave them.
    with randomness.preserved():
        row: Row = next(iter(data), {})
        per_row = isinstance(attempt(row), str)
        texts = attempt({name: [value] for name, value in row.items()})
    # row["a"] + row["b"] also returns a list for a batch, but one that is twice as long.
    return per_row, isinstance(texts, list) and (len(texts) == 1 or not per_row)


def _on_each_row(function: Callable[[Row], str], batch: Row) -> list[str]:
    columns = {name: batch[name] for name in batch}
    return [function(dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)]


def _on_one_row(function: Callable[[Row], list[str]]) -> Callable[[Row], str]:
    def on_row(row: Row) -> str:
        texts = function({name: [row[name]] for name in row})
        if len(texts) != 1:
            raise ConfigError(f"formatting_func made {len(texts)} texts of one row. Apply it with Dataset.map first.")
        return texts[0]

    return on_row


def _as_column(function: Callable[[Row], list[str]], name: str, batch: Row) -> Row:
    return {name: function(batch)}


def _tokens(tokenizer: Any, function: Any, text_field: str, length: int | None, special: bool, batch: Row) -> Row:
    texts = function(batch) if function else batch[text_field]
    found = tokenizer(texts, add_special_tokens=special, truncation=length is not None, max_length=length)
    return {name: found[name] for name in ("input_ids", "attention_mask") if name in found}


def _chat_text(tokenizer: Any, row: Row) -> str:
    if row.get("messages") is not None:
        messages = row["messages"]
    elif isinstance(row["prompt"], str):
        messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    else:
        messages = row["prompt"] + row["completion"]
    messages, tools = _without_nulls(messages), row.get("tools")
    tools = json.loads(tools) if tools and isinstance(tools, str) else _without_nulls(tools)
    variables = {**({"tools": tools} if tools else {}), **_without_nulls(row.get("chat_template_kwargs") or {})}
    if not variables or "tools" in inspect.signature(tokenizer.apply_chat_template).parameters:
        return tokenizer.apply_chat_template(messages, tokenize=False, **variables)
    # transformers 4.38 has no way to hand a variable to the template.
    template = tokenizer._compile_jinja_template(tokenizer.chat_template or tokenizer.default_chat_template)
    return template.render(
        {**tokenizer.special_tokens_map, **variables}, messages=messages, add_generation_prompt=False
    )


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys of all the others, and templates test for a key's presence."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
