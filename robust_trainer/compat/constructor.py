"""Turns a constructor call in any version's spelling into one that the installed ``SFTTrainer`` takes."""

import copy
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
import trl

from ..errors import ConfigError
from ..record.messages import logger
from . import answers_only, arguments, formatting
from .attacher import Attacher
from .fields import FOREIGN, STOCK_CONFIG, STOCK_FIELDS, default, read
from .hooks import Hook, Original
from .older_runs import began_before_0_3, holds_older_run
from .split_answers import has_loaders_weights, split_by_answer
from .versions import DTYPE_RENAMED

TAKES = list(inspect.signature(trl.SFTTrainer.__init__).parameters)[1:]
TOKENIZER = "processing_class" if "processing_class" in TAKES else "tokenizer"

# Constructor arguments of 2024 that became fields of the config.
_SETTINGS = (
    "chars_per_token", "dataset_batch_size", "dataset_kwargs", "dataset_num_proc", "dataset_text_field", "eval_packing",
    "max_length", "max_seq_length", "model_init_kwargs", "neftune_noise_alpha", "num_of_sequences", "packing",
)  # fmt: skip
_ONLY_ON = {"compute_loss_func": "trl 0.16", "model_init": "trl 0.12", "optimizer_cls_and_kwargs": "trl 0.16"}
_KNOWN = {*TAKES, *_SETTINGS, *_ONLY_ON, "infinite", "processing_class", "quantization_config", "tokenizer"}


@dataclass
class ConstructorArgs:
    """A constructor call, translated for the installed trl.

    ``kwargs`` are for the installed ``SFTTrainer.__init__``, and ``config`` is the config in them.
    """

    kwargs: dict[str, Any]
    config: transformers.TrainingArguments
    # The config, or on trl 0.7 a copy of it, with the constructor's arguments applied: read max_seq_length here.
    settings: transformers.TrainingArguments
    source: tuple[Any, Any] = (None, None)  # The train dataset as it was given, and the function that formats it.
    evaluation: Any = None  # As it was given.
    is_prepared: Callable[[Any], bool] | None = None
    cut_to: int | None = None
    hides_limit: bool = False
    has_own_format: bool = False  # Whether the user gave a formatting_func.
    answers_only: bool = False  # Whether conversations are to be trained as they are served.
    labels_mixture: bool = False  # Whether we label every dataset, as one is a mixture and trl takes no masks.
    limit: int | None = None  # The length that those are cut to.
    bare_tokenizer: Any = None  # Stands in for the tokenizer while the datasets are prepared.
    attributes: dict[str, object] = field(default_factory=dict)


def translate(args: tuple[object, ...], kwargs: dict[str, object]) -> ConstructorArgs:
    given = _by_name(args, kwargs)
    from_2024 = any(given.get(name) is not None for name in ("tokenizer", *_SETTINGS) if name != "max_length")
    spellings = (given.pop("tokenizer", None), given.pop("processing_class", None))
    tokenizers = [tokenizer for tokenizer in spellings if tokenizer is not None]
    if len(tokenizers) == 2 and tokenizers[0] is not tokenizers[1]:
        raise ConfigError("tokenizer and processing_class are one argument, and they differ. Give only one.")
    given[TOKENIZER] = tokenizers[0] if tokenizers else None

    overrides = {name: given.pop(name) for name in _SETTINGS if name in given}
    overrides = {name: value for name, value in overrides.items() if value is not None or name == "max_length"}
    call = _configured(given, overrides)
    _load_options(call)
    _missing_arguments(call)
    _keep_split_answers(given, call.settings)
    formatter = formatting.Formatter(given, call.settings, TOKENIZER, overrides, from_2024)
    raw = given.get("train_dataset")
    evaluation = given.get("eval_dataset")
    call.evaluation = dict(evaluation) if isinstance(evaluation, dict) else evaluation
    call.has_own_format = given.get("formatting_func") is not None
    formatter.adapt()
    call.source = (raw, given.get("formatting_func") if given.get("train_dataset") is raw else formatter.function)
    call.is_prepared = formatter.is_prepared
    call.cut_to = formatter.cut_to
    call.hides_limit = formatter.hides_limit
    call.answers_only = formatter.answers_only
    call.labels_mixture = formatter.labels_mixture
    call.limit = formatter.length() if formatter.answers_only or formatter.labels_mixture else None
    call.bare_tokenizer = formatter.bare_tokenizer
    call.attributes.update(formatter.attributes)
    if STOCK_CONFIG is transformers.TrainingArguments:  # trl 0.7 has no config: the constructor takes it all
        for name in set(TAKES) & set(_SETTINGS) - {"dataset_text_field", "neftune_noise_alpha"}:
            given.setdefault(name, read(call.settings, name))
    for name in {"chars_per_token", "dataset_batch_size", "num_of_sequences"} & set(overrides) & set(TAKES):
        given[name] = overrides[name]  # trl 0.9 writes these arguments' defaults over the config's fields
    return call


@contextmanager
def adapted(adapter: Attacher, call: ConstructorArgs) -> Iterator[None]:
    """Wraps the installed ``SFTTrainer.__init__``."""
    trainer = adapter.trainer

    def prepare(original: Original, data: object, *args: object, **kwargs: object) -> object:
        shown.close()
        if call.bare_tokenizer is not None:
            args = (call.bare_tokenizer, *args[1:])
        prepared = data if call.is_prepared and call.is_prepared(data) else original(data, *args, **kwargs)
        return formatting.cut(prepared, call.cut_to)

    # trl refuses a template that it has no marks for, before it prepares any dataset.
    shown = ExitStack()
    if hides_option := call.answers_only and answers_only.TRL_TAKES_MASKS:
        shown.enter_context(adapter.assign(Hook.ANSWERS_ONLY, False, call.config))
    steps_in = call.is_prepared or call.cut_to or call.bare_tokenizer is not None or hides_option
    with (
        shown,
        adapter.attach(Hook.PREPARE_DATASET, prepare) if steps_in else nullcontext(),
        adapter.assign(Hook.MAX_LENGTH, None, call.config) if call.hides_limit else nullcontext(),
    ):
        yield
    for name, value in call.attributes.items():
        setattr(trainer, name, value)
    if folder := read(call.config, "logging_dir"):
        for callback in trainer.callback_handler.callbacks:
            # From transformers 5 the callback keeps the folder itself, even where the config still has the field.
            if isinstance(callback, transformers.integrations.TensorBoardCallback) and hasattr(callback, "logging_dir"):
                callback.logging_dir = os.path.expanduser(folder)


def _keep_split_answers(given: dict[str, Any], settings: transformers.TrainingArguments) -> None:
    """A run that began with a row for each answer goes on with those."""
    names = [name for name in ("train_dataset", "eval_dataset") if has_loaders_weights(given.get(name))]
    if names and began_before_0_3(settings):
        given.update({name: split_by_answer(given[name]) for name in names})


def _by_name(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
    if len(args) > len(TAKES):
        raise ConfigError(f"The trainer takes at most {len(TAKES)} positional arguments. Give the rest by name.")
    positional = dict(zip(TAKES, args, strict=False))
    for name in kwargs:
        if name in positional:
            raise ConfigError(f"{name} was given both by position and by name. Give it once.")
        if name not in _KNOWN and (name in STOCK_FIELDS or name in FOREIGN):
            raise ConfigError(f"{name} is a field of the config. Pass args=RobustSFTConfig({name}=...).")
        if name not in _KNOWN:
            raise arguments.unknown(name, _KNOWN, "an argument of the trainer")
    return {**positional, **kwargs}


def _configured(given: dict[str, Any], overrides: dict[str, Any]) -> ConstructorArgs:
    theirs = given.get("args")
    if theirs is not None and not isinstance(theirs, transformers.TrainingArguments):
        raise ConfigError(f"args is a {type(theirs).__name__}. Give a RobustSFTConfig, SFTConfig or TrainingArguments.")
    if theirs is not None:
        arguments.settle_built(theirs)
    config = _default_config(given) if theirs is None else arguments.as_stock_config(theirs)
    given["args"] = config
    if "neftune_noise_alpha" in overrides:
        config.neftune_noise_alpha = overrides["neftune_noise_alpha"]
    # Left on a config that has no such fields, they would leak into the next trainer that is given it.
    settings = config if hasattr(type(config), "packing") else copy.copy(config)
    # A trl that has both takes packing=False for "not given", so the field is set below.
    unpacks = overrides.get("packing") is False and read(config, "packing")
    if unpacks and "packing" in TAKES and "packing" in STOCK_FIELDS and holds_older_run(config):
        logger.warning("The run in output_dir began with the config's packing=True, so that holds over packing=False.")
        del overrides["packing"]
    chose_no_packing = not read(config, "packing") and read(config, "packing_strategy") == default("packing_strategy")
    if overrides.get("packing") and chose_no_packing and "packing_strategy" in STOCK_FIELDS:
        logger.info(
            "packing=True as an argument packs as it did in 2024: 'wrapped'. Set it on the config for best fit."
        )
        config.packing_strategy = "wrapped"
    for name, value in overrides.items():
        arguments.assign(settings, name, value)
    if "eval_packing" in FOREIGN and overrides.get("eval_packing") not in (None, read(settings, "packing")):
        raise arguments.unsupported("eval_packing", overrides["eval_packing"], FOREIGN["eval_packing"].version)
    if read(settings, "packing") and read(settings, "max_seq_length") == arguments.NO_LIMIT:
        raise ConfigError("packing needs a length to pack to. Set max_length.")
    for name in ("num_of_sequences", "chars_per_token"):
        if name not in TAKES and read(settings, name) not in (None, default(name)):
            logger.info("%s has no effect: it sized a packing buffer that this trl no longer has.", name)
    return ConstructorArgs(given, config, settings)


def _default_config(given: dict[str, Any]) -> transformers.TrainingArguments:
    model = given.get("model")
    folder = "tmp_trainer"
    if "max_length" in STOCK_FIELDS and model is not None:
        folder = f"{formatting.model_name(model).split('/')[-1]}-SFT"
    return STOCK_CONFIG(output_dir=folder, bf16=arguments.default_precision(None))


def _load_options(call: ConstructorArgs) -> None:
    """What ``from_pretrained`` gets when the model is given by name."""
    given = call.kwargs
    settings = call.settings
    quantization = None if "quantization_config" in TAKES else given.pop("quantization_config", None)
    if not isinstance(given.get("model"), str):
        if quantization is not None:
            logger.warning("quantization_config is ignored, as the model is already loaded. Give the model by name.")
        return
    options = dict(read(settings, "model_init_kwargs") or {})
    if quantization is not None and options.setdefault("quantization_config", quantization) is not quantization:
        raise ConfigError("quantization_config is both an argument and in model_init_kwargs. Give only one.")
    if "trust_remote_code" in FOREIGN and read(settings, "trust_remote_code"):
        options.setdefault("trust_remote_code", True)
    live, other = ("dtype", "torch_dtype") if DTYPE_RENAMED else ("torch_dtype", "dtype")
    if (dtype := options.pop(other, None)) is not None and options.get(live) is None:
        options[live] = dtype
    if "model_init_kwargs" in STOCK_FIELDS:
        if options and "model_init_kwargs" in TAKES:
            options.setdefault(live, None)  # trl 0.9 takes that key for granted
        settings.model_init_kwargs = options or settings.model_init_kwargs
        return
    if isinstance(options.get(live), str) and options[live] != "auto":
        options[live] = getattr(torch, options[live], options[live])
    given["model_init_kwargs"] = options


def _missing_arguments(call: ConstructorArgs) -> None:
    given = call.kwargs
    if "infinite" not in TAKES and given.pop("infinite", None) is not None:
        logger.info("infinite has no effect, and had none in trl 0.7. Set max_steps or num_train_epochs.")
    for name, version in _ONLY_ON.items():
        if name in TAKES or (value := given.pop(name, None)) is None:
            continue
        # trl 0.12 fails to hand on an argument that its Trainer has.
        if name == "compute_loss_func" and name in inspect.signature(transformers.Trainer.__init__).parameters:
            call.attributes[name] = value
        else:
            raise arguments.unsupported(name, value, version)
