"""Spells a saved tokenizer's files so that transformers 4 and 5 load the same tokenizer from them."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ..formats import Settings

_GENERIC_CLASS = "PreTrainedTokenizerFast"  # transformers 5 knows it as another name of its own.
_GENERIC_CLASSES = (_GENERIC_CLASS, "TokenizersBackend")
_ADDED_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def loader_of(folder: Path) -> Any:
    """The class that loads a saved tokenizer as it was. For some models, transformers 5 would put their own instead."""
    named = json.loads((folder / "tokenizer_config.json").read_bytes()).get("tokenizer_class")
    return PreTrainedTokenizerFast if named in _GENERIC_CLASSES else AutoTokenizer


def respell(tokenizer: Any, folder: Path) -> None:
    """Rewrite the files that ``tokenizer`` has just saved in ``folder``."""
    file = folder / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    if isinstance(tokenizer.chat_template, str):  # Before 4.47, chat_template.jinja is passed over.
        config["chat_template"] = tokenizer.chat_template
    if config.get("backend") == "tokenizers":  # Only transformers 5 writes this.
        _add_what_4_reads(config, tokenizer)
    _write(file, config)
    if (folder / "tokenizer.json").is_file():
        _join_merges(folder / "tokenizer.json")


def _add_what_4_reads(config: Settings, tokenizer: Any) -> None:
    # Given any add_prefix_space, transformers 4 passes over Llama's tokenizer.json. Unset, it is true in both.
    is_llamas = config["tokenizer_class"] == "LlamaTokenizer"
    if is_llamas and config.get("add_prefix_space"):
        config["add_prefix_space"] = None
    if config["tokenizer_class"] in _GENERIC_CLASSES or (is_llamas and config.get("add_prefix_space") is False):
        config["tokenizer_class"] = _GENERIC_CLASS
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    config["model_input_names"] = list(tokenizer.model_input_names)
    config["added_tokens_decoder"] = {
        str(number): {field: getattr(token, field) for field in _ADDED_TOKEN_FIELDS}
        for number, token in tokenizer.added_tokens_decoder.items()
    }
    # Some classes of transformers 4 follow these two, and not tokenizer.json.
    text = tokenizer("a", add_special_tokens=False)["input_ids"]
    row = tokenizer("a")["input_ids"]
    config["add_bos_token"] = len(row) > len(text) and row[0] == tokenizer.bos_token_id != text[0]
    config["add_eos_token"] = len(row) > len(text) and row[-1] == tokenizer.eos_token_id != text[-1]


def _join_merges(file: Path) -> None:
    """Write each merge as one text, since tokenizers before 0.20 can't read pairs."""
    content = json.loads(file.read_bytes())
    merges = content["model"].get("merges")
    if merges and all(isinstance(pair, list) and " " not in "".join(pair) for pair in merges):
        content["model"]["merges"] = [" ".join(pair) for pair in merges]
        _write(file, content)


def _write(file: Path, content: Settings) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
