"""Gets a constructor's datasets to the installed trl as the text, or the tokens, that its caller meant."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import datasets
import tokenizers
import transformers
import trl

from .. import randomness
from ..errors import ConfigError
from ..formats import SOURCE_COLUMN
from ..options import names_in
from ..record.messages import logger
from . import answers_only
from .arguments import unsupported
from .chats import Mend, Row
from .chats import chat_text as _chat_text  # Pickled streams know it under this name.
from .completions import PaddingCollator, labelled_completion
from .fields import FOREIGN, STOCK_FIELDS, default, read
from .mixtures import PLAIN_PAIR, as_alone, is_mixed, whole_text
from .older_runs import began_before_0_3, holds_older_run
from .peeking import columns_of, first_row
from .preparation import MASK_COLUMNS, evaluation_sets
from .tool_calls import CallCare, may_need_care
from .versions import (
    CHAT_TOKENIZED_AS_TEXT,
    CUTS_IN_COLLATOR,
    ONLY_TABLES_OF_TEXT,
    STREAMS_NOT_TOKENIZED,
    TOOLS_COLUMN_IGNORED,
)
from .vision import WHY_NO_IMAGES

# Up to 0.14 trl tokenises batches of text and appends no EOS. Up to 0.8 it has no config either.
BATCHED_TRL = hasattr(trl.SFTTrainer, "_prepare_non_packed_dataloader")
OLDEST_TRL = "dataset_text_field" in FOREIGN
# Up to 0.11 the text field has no default, and wins over a formatting function.
FIELD_HAS_NO_DEFAULT = OLDEST_TRL or default("dataset_text_field") is None
PADDING_FREE_REFUSES_A_LIMIT = "`max_length` is not enforced" in str(trl.SFTTrainer.__init__.__code__.co_consts)
_IMAGE_COLUMNS = ("image", "images")
_FIRST_ROWS = 8


@dataclass
class Formatter:
    """Prepares the datasets and the formatting function of a constructor call for the installed trl.

    It edits ``given``, the constructor's arguments. What stock would handle itself is left as it is.
    """

    given: dict[str, Any]
    settings: Any
    tokenizer_key: str
    overrides: dict[str, Any]
    from_2024: bool
    is_prepared: Callable[[Any], bool] | None = None  # Tells which datasets trl must leave alone.
    cut_to: int | None = None  # The length that trl was asked for, where it would leave rows longer.
    hides_limit: bool = False  # Whether trl must not see that length.
    bare_tokenizer: Any = None  # A copy that adds no special tokens, for a trl that can't be told to add none.
    answers_only: bool = False  # Whether conversations are to be trained as they are served.
    labels_mixture: bool = False  # Whether we label every dataset, as one is a mixture and trl takes no masks.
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
        self.finds_its_own_format = False
        on_config = FIELD_HAS_NO_DEFAULT and not OLDEST_TRL and self.settings.dataset_text_field is not None
        self.field_wins = on_config or (FIELD_HAS_NO_DEFAULT and "dataset_text_field" in self.overrides)
        if (
            self.text_field == "text"
            and isinstance(self.data, datasets.Dataset)
            and "text" not in columns_of(self.data)
        ):
            self.field_wins = False  # Today that is the default, which chats pass over.
            if on_config:
                self.settings.dataset_text_field = None

    def adapt(self) -> None:
        if self.packing and self.masks_prompts and not type(self.collator).__module__.startswith("trl."):
            raise ConfigError("DataCollatorForCompletionOnlyLM needs one example a row. Set packing=False.")
        self._set_special_tokens()
        self._hide_damaged_first_rows()
        skip = self.options.get("skip_prepare_dataset")
        if OLDEST_TRL:
            self.options.pop("skip_prepare_dataset", None)
            self.given["dataset_kwargs"] = self.options
        is_raw = isinstance(self.data, datasets.Dataset | datasets.IterableDataset) and not skip
        self.answers_only = is_raw and self._wants_answers_only()
        if read(self.settings, "assistant_only_loss") and not (self.answers_only or answers_only.TRL_TAKES_MASKS):
            raise ConfigError(
                "assistant_only_loss on this trl needs a Dataset of conversations, and not_as_served left unaccepted."
            )
        if not is_raw:
            self.is_prepared = (lambda data: True) if OLDEST_TRL and skip else None
        elif self.function is None and any(map(is_mixed, self._datasets())):
            self._for_mixture()
        elif self.answers_only:
            self._for_answers_only()
        elif self._lacks_completion_mask():
            self._label_completions()
        elif BATCHED_TRL:
            self._for_batched_trl()
        elif TOOLS_COLUMN_IGNORED and self.function is None and (_stored_as_json(self.data) or _has_tools(self.data)):
            logger.info("This trl would drop tools and alter tool calls, so the chat template is applied for it.")
            render = partial(_on_each_row, partial(_chat_text, self._tokenizer(), mend=self._mend()))
            self._map(partial(_as_column, render, self.text_field), writes=self.text_field)
            if "prompt" in columns_of(self.data):
                self._warn_of_prompts()
        elif "input_ids" not in columns_of(self.data):
            self._for_current_trl()
        is_plain = is_raw and not self.packing
        if ONLY_TABLES_OF_TEXT and is_plain and not (self.is_prepared or self.answers_only):
            self._for_trl_0_15()
        if CUTS_IN_COLLATOR and is_plain and self.from_2024 and self.collator:
            self.cut_to = self.length()
        if PADDING_FREE_REFUSES_A_LIMIT and is_plain and self.settings.padding_free and not self.collator:
            self.hides_limit = self.settings.truncation_mode == "keep_start"
            self.cut_to = self.length()
        has_format = self.finds_its_own_format or self.given.get("formatting_func") is not None
        if FIELD_HAS_NO_DEFAULT and (self.field_wins or not has_format):
            self.given["dataset_text_field"] = self.text_field

    def _hide_damaged_first_rows(self) -> None:
        """trl's constructor looks at the first row of a dataset of images, and does nothing else with it."""
        data: Any = self.given.get("train_dataset")
        has_images = isinstance(data, datasets.Dataset) and any(name in data.column_names for name in _IMAGE_COLUMNS)
        if not has_images or data.format["type"] == "custom" or WHY_NO_IMAGES:
            return
        for first in range(min(len(data), _FIRST_ROWS)):
            with contextlib.suppress(Exception):
                data[first]
                if first:
                    self.data = data.select(range(first, len(data)))
                    self.given["train_dataset"] = self.data
                    self.attributes["train_dataset"] = data
                return

    def _set_special_tokens(self) -> None:
        for name in ("eos_token", "pad_token"):
            # A team's own field of that name is its own business.
            is_ours = hasattr(self.settings, "_spellings") or not hasattr(type(self.settings), name)
            if name in FOREIGN and is_ours and (token := read(self.settings, name)) is not None:
                if token not in self._tokenizer().get_vocab():
                    raise ConfigError(f"{name}={token!r} is not in the tokenizer's vocabulary. Give a token that is.")
                setattr(self._tokenizer(), name, token)
                if name == "pad_token" and not (self.collator or read(self.settings, "padding_free")):
                    self.given["data_collator"] = PaddingCollator(self._tokenizer().pad_token_id)

    def _wants_answers_only(self) -> bool:
        is_asked = read(self.settings, "assistant_only_loss")
        if not answers_only.may_hold_conversations(self.data):
            return False
        is_left_to_trl = self._accepts("not_as_served")
        if is_asked:
            columns = set(columns_of(self.data))
            has_turns = not columns.isdisjoint(answers_only.TURN_COLUMNS) and "input_ids" not in columns
            return has_turns and not is_left_to_trl and not (self.collator and columns & set(_IMAGE_COLUMNS))
        is_own = self.function or self.collator or (self._joins_rows() and not answers_only.TRL_TAKES_MASKS)
        if is_own or is_left_to_trl:  # Then the cure of weight_ignored masks such an answer.
            return False
        return answers_only.skips_a_turn(self.data) and not began_before_0_3(self.settings)

    def _accepts(self, finding: str) -> bool:
        return finding in names_in(getattr(self.settings, "accept_findings", None))

    def _joins_rows(self) -> bool:
        return bool(self.packing or read(self.settings, "padding_free"))

    def _for_answers_only(self) -> None:
        """A trl that takes no masks gets labelled rows, which only a collator of ours or the user's can pad."""
        if answers_only.TRL_TAKES_MASKS:
            return
        if self._joins_rows() or self.function:
            others = "packing, padding_free or formatting_func"
            raise unsupported(f"assistant_only_loss with {others}", None, "trl 0.24", "leave those unset")
        self._expect_labelled_rows()

    def _for_mixture(self) -> None:
        """Rows of several shapes. Where trl takes masks, it is given each shape apart when it prepares them."""
        if answers_only.TRL_TAKES_MASKS:
            if not self.options.get("add_special_tokens", True):
                self.bare_tokenizer = _without_special_tokens(self._tokenizer())
            return
        has_pairs = any("prompt" in columns_of(data) for data in self._datasets())
        asked = read(self.settings, "completion_only_loss")
        masks_pairs = has_pairs and (asked or (asked is None and "completion_only_loss" not in FOREIGN))
        if not (self.answers_only or masks_pairs):
            render = partial(_mixed_text, self._tokenizer(), self.text_field, self._mend())
            self._map(partial(_as_column, partial(_on_each_row, render), self.text_field), writes=self.text_field)
            if has_pairs:
                self._warn_of_prompts()
            return
        if self._joins_rows():
            remedy = "leave those unset"
            raise unsupported("Masking a mixture's prompts with packing or padding_free", None, "trl 0.24", remedy)
        self.labels_mixture = True
        self._expect_labelled_rows()

    def _datasets(self) -> list[Any]:
        given = [self.given.get("train_dataset"), *evaluation_sets(self.given.get("eval_dataset")).values()]
        return [data for data in given if data is not None]

    def _expect_labelled_rows(self) -> None:
        tokenizer = self._tokenizer()
        tokenizer.pad_token = read(self.settings, "pad_token") or tokenizer.pad_token or tokenizer.eos_token
        self.given["data_collator"] = self.given.get("data_collator") or PaddingCollator(tokenizer.pad_token_id)
        self.is_prepared = _is_tokenized

    def _lacks_completion_mask(self) -> bool:
        if "completion_only_loss" not in FOREIGN or not read(self.settings, "completion_only_loss"):
            return False
        columns = columns_of(self.data)
        return "completion_mask" in columns if "input_ids" in columns else {"prompt", "completion"} <= set(columns)

    def _label_completions(self) -> None:
        obstacles = {"packing": self.packing, "padding_free": read(self.settings, "padding_free")}
        for name, value in {**obstacles, "data_collator": self.collator, "formatting_func": self.function}.items():
            if value:
                raise unsupported(f"completion_only_loss with {name}", None, "trl 0.24", f"leave {name} unset")
        tokenizer = self._tokenizer()
        tokenizer.pad_token = read(self.settings, "pad_token") or tokenizer.pad_token or tokenizer.eos_token
        label = partial(labelled_completion, tokenizer, self.length(), mend=self._mend())

        def labelled(data: Any) -> Any:
            read_columns = [name for name in columns_of(data) if name not in ("input_ids", "attention_mask", "labels")]
            if "input_ids" in columns_of(data) and "completion_mask" not in read_columns:
                return data
            return data.map(label, remove_columns=self._replaced(read_columns), **self._workers(data))

        self._change_all(labelled)
        self.given["data_collator"] = PaddingCollator(tokenizer.pad_token_id)
        self.is_prepared = _is_tokenized

    def _for_trl_0_15(self) -> None:
        stream = self.given.get("train_dataset")
        if isinstance(stream, datasets.IterableDataset) and not _is_tokenized(stream):
            function: Any = self.given.get("formatting_func")
            if function is None and self.text_field not in columns_of(stream):
                return
            per_row = function and _calling_styles(function, self.data)[0]
            on_batches = partial(_on_each_row, function) if per_row else function
            self._map(partial(_tokens, self._tokenizer(), on_batches, self.text_field, None, True))
        self.is_prepared = _is_tokenized
        self.cut_to = self.length()

    def _for_batched_trl(self) -> None:
        columns = columns_of(self.data)
        if "input_ids" in columns and not (OLDEST_TRL and (self.function or self.field_wins) and len(columns) > 1):
            self.is_prepared = _is_tokenized if OLDEST_TRL else None
            return
        if self.function is None and not self.field_wins:
            self.function = self._chat_function(columns)
        if self.function is not None:
            per_row, batched = _calling_styles(self.function, self.data)
            if self.packing and batched and not per_row:
                self.function = _on_one_row(self.function)
            elif not self.packing and per_row and not batched:
                self.function = partial(_on_each_row, self.function)
            self.given["formatting_func"] = self.function
        # trl 0.7 hands a stream to the collator untouched, which may be what a collator of the user's expects.
        is_raw = OLDEST_TRL and self.collator and not self.masks_prompts
        if STREAMS_NOT_TOKENIZED and isinstance(self.data, datasets.IterableDataset) and not is_raw:
            if self.packing and OLDEST_TRL:
                raise ConfigError("This trl can't pack a stream; trl 0.12 can. Install that, or set packing=False.")
            if not self.packing:
                self._tokenize(None if self.field_wins else self.function)
                self.is_prepared = _is_tokenized

    def _chat_function(self, columns: list[str]) -> Callable[[Row], object] | None:
        from trl.extras.dataset_formatting import get_formatting_func_from_dataset

        if FIELD_HAS_NO_DEFAULT and self.text_field != "text":
            return None
        detected = get_formatting_func_from_dataset(self.data, None) is not None
        paired = {"prompt", "completion"} <= set(columns)
        if not detected and (self.text_field in columns or not (paired or "messages" in columns)):
            return None
        if paired:
            self._warn_of_prompts()
        if detected and not {"messages", "tools"} <= set(columns):
            self.finds_its_own_format = not OLDEST_TRL
            return get_formatting_func_from_dataset(self.data, self._tokenizer()) if OLDEST_TRL else None
        logger.info("This trl can't format these conversations, so the tokenizer's chat template is applied for it.")
        if not OLDEST_TRL:
            self.settings.dataset_kwargs = self.options
        return self._chat_template()

    def _chat_template(self) -> Callable[[Row], str]:
        self.options.setdefault("add_special_tokens", False)  # the template has written them
        tokenizer = self._tokenizer()
        mend = self._mend()
        return lambda row: _chat_text(tokenizer, row, mend=mend)  # not a partial: packing reads the function's __code__

    def _mend(self) -> Mend:
        """What gives the tool calls of a conversation that we render the arguments that the template reads."""
        is_wanted = may_need_care(self.data) and not (self._accepts("calls_garbled") or began_before_0_3(self.settings))
        return CallCare.of(None, self._tokenizer()).turns if is_wanted else list

    def _for_current_trl(self) -> None:
        columns = columns_of(self.data)
        paired = {"prompt", "completion"} <= set(columns)
        is_chat = (paired or "messages" in columns) and self.text_field not in columns
        if self.from_2024 and self.masks_prompts and self.function is None and is_chat:
            self.function = self._chat_template()  # 2024's trl gave plain prompts and completions to it too
        per_row, batched = _calling_styles(self.function, self.data) if self.function else (False, False)
        on_batches = partial(_on_each_row, self.function) if per_row else self.function
        plain_text = self.text_field in columns and (self.function is None or "dataset_text_field" in self.overrides)
        if self.function is not None:  # today's evaluate() formats a dataset that it is given
            needs_batches = batched and not per_row
            self.attributes["_formatting_func"] = _on_one_row(self.function) if needs_batches else self.function
        as_in_2024 = (self.from_2024 and self.masks_prompts) or (
            self.overrides.get("dataset_kwargs", {}).get("add_special_tokens") is False
        )
        if as_in_2024 and not self.packing and (plain_text or self.function):
            logger.info("The trainer was called as in 2024, so text is tokenised as it was then: no EOS is appended.")
            self._tokenize(None if plain_text else on_batches)
            return
        ignored = [name for name in ("add_special_tokens", "append_concat_token") if not self.options.get(name, True)]
        is_rendered = is_chat and self.function is None and not _has_plain_prompt(self.data)
        if ignored and holds_older_run(self.settings):
            logger.warning("The run in output_dir began without %s=False, and so goes on without it.", ignored[0])
        elif "append_concat_token" in ignored and self.packing and not is_rendered:  # Only packing ever read it.
            if not (plain_text or self.function):
                raise unsupported("append_concat_token", False, "trl 0.12")
            self._tokenize(None if plain_text else on_batches)
            return
        elif "add_special_tokens" in ignored and (CHAT_TOKENIZED_AS_TEXT or not is_rendered):
            self.bare_tokenizer = _without_special_tokens(self._tokenizer())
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
                "DataCollatorForCompletionOnlyLM, or set completion_only_loss=True and give no formatting_func."
            )

    def _tokenizer(self) -> Any:
        if self.given[self.tokenizer_key] is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model_name(self.given["model"]))
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            self.given[self.tokenizer_key] = tokenizer
        return self.given[self.tokenizer_key]

    def _tokenize(self, function: Callable[[Row], list[str]] | None) -> None:
        special = self.options.get("add_special_tokens", True)
        length = None if self.packing else self.length()
        self._map(partial(_tokens, self._tokenizer(), function, self.text_field, length, special))

    def length(self) -> int | None:
        if BATCHED_TRL:
            return read(self.settings, "max_seq_length") or min(self._tokenizer().model_max_length, 1024)
        return getattr(self.settings, "max_length" if "max_length" in STOCK_FIELDS else "max_seq_length")

    def _workers(self, data: Any) -> dict[str, int | None]:
        return {"num_proc": read(self.settings, "dataset_num_proc")} if hasattr(data, "__len__") else {}

    def _replaced(self, columns: list[str]) -> list[str]:
        consumed = ("prompt", "completion", "messages", "completion_mask", *PLAIN_PAIR)
        removed = [name for name in columns if self.settings.remove_unused_columns or name in consumed]
        return [name for name in removed if name != SOURCE_COLUMN]  # Upstream keeps that from the collator.

    def _change_all(self, change: Callable[[Any], Any]) -> None:
        for name in ("train_dataset", "eval_dataset"):
            if isinstance(data := self.given.get(name), dict):
                self.given[name] = {key: change(part) for key, part in data.items()}
            elif data is not None:
                self.given[name] = change(data)

    def _map(self, function: Callable[[Row], Row], writes: str = "input_ids") -> None:
        def mapped(data: Any) -> Any:
            if "input_ids" in (columns := columns_of(data)):
                return data
            size = read(self.settings, "dataset_batch_size") or 1000
            replaced = [name for name in self._replaced(columns) if name != writes]  # a stream would drop that too
            return data.map(function, batched=True, batch_size=size, remove_columns=replaced, **self._workers(data))

        self._change_all(mapped)
        self.given["formatting_func"] = None


def model_name(model: Any) -> str:
    return model if isinstance(model, str) else model.config._name_or_path


def _has_plain_prompt(data: Any) -> bool:
    return isinstance(first_row(data).get("prompt"), str)


def _without_special_tokens(tokenizer: Any) -> Any:
    """A copy of a tokenizer that adds none, or None if it adds none as it is."""
    if not getattr(tokenizer, "tokenizer", tokenizer).num_special_tokens_to_add():
        return None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise unsupported("add_special_tokens", False, "trl 0.12", "use a fast tokenizer")
    bare = copy.deepcopy(tokenizer)
    bare.backend_tokenizer.post_processor = tokenizers.processors.Sequence([])
    return bare


def _is_tokenized(data: Any) -> bool:
    return isinstance(data, datasets.Dataset | datasets.IterableDataset) and "input_ids" in columns_of(data)


def _has_tools(data: Any) -> bool:
    return answers_only.may_hold_conversations(data) and "tools" in (data.column_names or ())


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
        row = first_row(data)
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


def _mixed_text(tokenizer: Any, text_field: str, mend: Mend, row: Row) -> str:
    row = as_alone(row)
    if BATCHED_TRL and "completion" in row:  # It gives pairs of strings to the chat template too.
        return _chat_text(tokenizer, row, mend=mend)
    return whole_text(tokenizer, row, text_field, mend)


def _as_column(function: Callable[[Row], list[str]], name: str, batch: Row) -> Row:
    return {name: function(batch)}


def _tokens(tokenizer: Any, function: Any, text_field: str, length: int | None, special: bool, batch: Row) -> Row:
    texts = function(batch) if function else batch[text_field]
    found = tokenizer(texts, add_special_tokens=special, truncation=length is not None, max_length=length)
    return {name: found[name] for name in ("input_ids", "attention_mask") if name in found}


def cut(data: Any, length: int | None) -> Any:
    """Tokenised rows, as trl's own preparation would leave them."""
    if length is None or not _is_tokenized(data):
        return data
    return data.map(partial(_cut_row, length))


def _cut_row(length: int, row: Row) -> Row:
    return {name: row[name][:length] for name in ("input_ids", "attention_mask", *MASK_COLUMNS) if name in row}
