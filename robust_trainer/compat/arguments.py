"""Translates a config's fields into what the installed stack reads, or refuses them."""

import dataclasses
import difflib
import json
import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
import transformers
from transformers.utils import is_torch_bf16_gpu_available

from ..errors import ConfigError
from ..record.messages import logger
from .fields import FOREIGN, STOCK_CONFIG, STOCK_FIELDS, default, read
from .versions import installed

# The old spelling has no word for "don't truncate": there, None means the default.
NO_LIMIT = 2**31 - 1
MAPPINGS = ("model_init_kwargs", "dataset_kwargs", "activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")

Convert = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two spellings of one setting. The installed stack reads ``live``."""

    live: str
    other: str
    to_live: Convert
    to_other: Convert


def _pair(old: str, new: str, to_new: Convert = lambda value: value, to_old: Convert = lambda value: value) -> Pair:
    return Pair(new, old, to_new, to_old) if new in STOCK_FIELDS else Pair(old, new, to_old, to_new)


def _is_grouped(strategy: str) -> bool:
    if strategy not in ("random", "group_by_length") and "train_sampling_strategy" in FOREIGN:
        raise unsupported("train_sampling_strategy", strategy, FOREIGN["train_sampling_strategy"].version)
    return strategy == "group_by_length"


def _ratio_as_steps(ratio: float) -> float:
    return min(ratio, math.nextafter(1, 0))  # warmup_steps=1.0 would be one step, not the whole run.


def _steps_as_ratio(steps: float) -> float:
    return steps if steps < 1 else type(steps)(0)  # A number of steps leaves the ratio at zero.


PAIRS = [
    _pair("evaluation_strategy", "eval_strategy", transformers.IntervalStrategy, transformers.IntervalStrategy),
    _pair(
        "max_seq_length",
        "max_length",
        lambda length: {None: 1024, NO_LIMIT: None}.get(length, length),
        lambda length: NO_LIMIT if length is None else length,
    ),
    _pair("no_cuda", "use_cpu"),
    _pair("gradient_checkpointing", "activation_checkpointing"),
    _pair("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"),
    _pair("group_by_length", "train_sampling_strategy", lambda on: "group_by_length" if on else "random", _is_grouped),
]
# Early transformers 5 still has the field, but only copies it to warmup_steps.
_STEPS_TAKE_A_RATIO = "warmup_ratio" in FOREIGN or default("warmup_ratio") is None
if _STEPS_TAKE_A_RATIO:
    PAIRS.append(_pair("warmup_ratio", "warmup_steps", _ratio_as_steps, _steps_as_ratio))

# Retired fields, and the field that now takes their value: as it is, replaced, or under a key.
_MOVED: dict[str, tuple[str, Convert | str | None]] = {
    "per_gpu_train_batch_size": ("per_device_train_batch_size", None),
    "per_gpu_eval_batch_size": ("per_device_eval_batch_size", None),
    "push_to_hub_token": ("hub_token", None),
    "push_to_hub_model_id": ("hub_model_id", None),
    "torchdynamo": ("torch_compile_backend", None),
    "use_liger": ("use_liger_kernel", None),
    "adafactor": ("optim", lambda _: "adafactor"),
    "include_inputs_for_metrics": ("include_for_metrics", lambda _: ["inputs"]),
    "include_tokens_per_second": ("include_num_input_tokens_seen", lambda _: "all"),
    "dispatch_batches": ("accelerator_config", "dispatch_batches"),
    "split_batches": ("accelerator_config", "split_batches"),
    "fsdp_min_num_params": ("fsdp_config", "min_num_params"),
    "fsdp_transformer_layer_cls_to_wrap": ("fsdp_config", "transformer_layer_cls_to_wrap"),
}
# The constructor or the trainer honours these on every stack.
_SUPPLIED = {
    "chars_per_token", "dataset_batch_size", "dataset_kwargs", "dataset_num_proc", "dataset_text_field",
    "enable_jit_checkpoint", "logging_dir", "model_init_kwargs", "num_of_sequences", "overwrite_output_dir", "packing",
    "trust_remote_code", "completion_only_loss", "eos_token", "pad_token", "assistant_only_loss",
} | {name for pair in PAIRS for name in (pair.live, pair.other)}  # fmt: skip
# Values that ask for what a stack without the field does anyway.
_NEUTRAL: dict[str, Callable[[object, Any], bool]] = {
    "ddp_static_graph": lambda value, args: not value,
    "eval_packing": lambda value, args: value == read(args, "packing"),
    "include_for_metrics": lambda value, args: not value,
    "packing_strategy": lambda value, args: value == "wrapped" or not read(args, "packing"),
    "pad_to_multiple_of": lambda value, args: value == "auto",
    "trackio_space_id": lambda value, args: "trackio" not in (args.report_to or ()),
}
_INSTEAD = {
    "chat_template_path": "set tokenizer.chat_template",
}


def unsupported(name: str, value: object, version: str, instead: str = "") -> ConfigError:
    package = version.split()[0]
    shown = f"{name}={value!r}" if isinstance(value, int | float) or name.endswith(("strategy", "type")) else name
    return ConfigError(
        f"{shown} can't be honoured by the installed {package} {installed(package)}; {version} has it. "
        f"Install that version, or {instead or _INSTEAD.get(name, f'leave {name} unset')}."
    )


def unknown(name: str, known: Iterable[str], where: str) -> ConfigError:
    public = [choice for choice in known if not choice.startswith("_")]
    nearest = difflib.get_close_matches(name, public, n=1, cutoff=0)[0]
    return ConfigError(f"{name!r} is not {where}. Did you mean {nearest!r}?")


@cache
def say_once(message: str) -> None:
    logger.info(message)


def default_precision(args: Any) -> bool | None:
    """The ``bf16`` to give a stock config whose user chose no precision."""
    if default("bf16") is not None:
        return default("bf16")
    # is_torch_bf16_gpu_available() also counts the slow emulation on cards before Ampere.
    emulated = torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability()[0] < 8
    if not read(args, "use_cpu") and is_torch_bf16_gpu_available() and not emulated:
        return True
    say_once("This run has no bf16 hardware, so it trains in fp32. Set bf16 or fp16 to choose for yourself.")
    return False


def assign(args: Any, name: str, value: object) -> None:
    """Set a field in either spelling."""
    vars(args)[name] = value
    for pair in PAIRS:
        if name == pair.other and not (name == "warmup_ratio" and args.warmup_steps >= 1):  # steps beat a ratio
            vars(args)[pair.live] = pair.to_live(value)
        if name in (pair.live, pair.other) and hasattr(args, "_spellings"):
            mirror(args)


def mirror(args: Any) -> None:
    """Make the other spellings read back, and note the values: a copy can then tell which one was replaced."""
    vars(args).update({pair.other: pair.to_other(getattr(args, pair.live)) for pair in PAIRS})
    vars(args)["_spellings"] = {name: getattr(args, name) for pair in PAIRS for name in (pair.live, pair.other)}


def settle_new(args: Any) -> None:
    """Prepare a ``RobustSFTConfig`` for stock's own ``__post_init__``."""
    for name, value in list(vars(args).items()):
        if name in MAPPINGS and isinstance(value, str):
            vars(args)[name] = mapping(name, value)
        elif name.endswith("_strategy") and value is False:  # YAML reads a bare `no` as False
            vars(args)[name] = "no"
        elif name.endswith("_token") and value == f"<{name.upper()}>":  # what to_dict() leaves of a secret
            vars(args)[name] = None
    before = args._spellings or {}
    for pair in PAIRS:
        live = getattr(args, pair.live)
        other = getattr(args, pair.other)
        if other != before.get(pair.other, default(pair.other)):
            wanted = pair.to_live(other)
            if live == before.get(pair.live, getattr(type(args), pair.live)):
                vars(args)[pair.live] = live if pair.other == "warmup_ratio" and live >= 1 else wanted
            elif wanted != live and other != getattr(type(args), pair.other) and pair.other != "warmup_ratio":
                raise ConfigError(
                    f"{pair.other}={other!r} contradicts {pair.live}={live!r}. They are one setting: give only one."
                )
        # A stack that has both would warn of the deprecated one, even of trl 1.17's own default for it.
        vars(args)[pair.other] = getattr(transformers.TrainingArguments, pair.other, default(pair.other))
        if getattr(args, pair.live) is None and getattr(args, pair.other) != default(pair.other):
            vars(args)[pair.live] = pair.to_live(default(pair.other))
    for name in ("dispatch_batches", "split_batches"):  # transformers 4.38 has these, but fails on them
        if getattr(args, name) is not None and not isinstance(args.accelerator_config, str):
            _move(args, name, getattr(args, name))
    _settle_rest(args)
    if args.bf16 is None and not args.fp16:
        args.bf16 = default_precision(args)


def settle_built(args: Any) -> None:
    """Honour what was set on a config of any class after it was built."""
    if not hasattr(args, "_spellings"):  # Our own config keeps its spellings in step.
        _reconcile_spellings(args)
    strategy = getattr(args, PAIRS[0].live)
    if strategy == "steps" and not args.eval_steps:
        args.eval_steps = args.logging_steps
    _settle_rest(args)


def _reconcile_spellings(args: Any) -> None:
    for pair in PAIRS:
        live = read(args, pair.live)
        other = read(args, pair.other)
        if other == default(pair.other) or pair.to_live(other) == live:
            continue
        if pair.other in FOREIGN or live == default(pair.live):
            assign(args, pair.other, other)
        else:  # stock has both fields and made them agree; nothing tells which was changed since
            logger.warning(
                "%s=%r and %s=%r are one setting, and %s holds. Set that one, or use RobustSFTConfig, which keeps "
                "them in step.", pair.other, other, pair.live, live, pair.live,
            )  # fmt: skip


def _settle_rest(args: Any) -> None:
    if {read(args, "packing_strategy"), default("packing_strategy")} == {"bfd", "ffd"}:  # trl 0.19's name is ffd
        args.packing_strategy = default("packing_strategy")
    if not _STEPS_TAKE_A_RATIO and isinstance(args.warmup_steps, float):
        if 0 < args.warmup_steps < 1:
            args.warmup_ratio = args.warmup_steps
        args.warmup_steps = int(args.warmup_steps)
    for name, foreign in FOREIGN.items():
        value = read(args, name)
        if name in _SUPPLIED or value in (None, foreign.default) or (name in _NEUTRAL and _NEUTRAL[name](value, args)):
            continue
        if name == "include_for_metrics" and list(value) == ["inputs"]:
            args.include_inputs_for_metrics = True
        elif name in _MOVED and _MOVED[name][0] in STOCK_FIELDS:
            _move(args, name, value)
        elif hasattr(args, "_spellings") or not hasattr(type(args), name):  # a team's own field is its own business
            raise unsupported(name, value, foreign.version)


def _move(args: Any, name: str, value: object) -> None:
    target, conversion_or_key = _MOVED[name]
    if not isinstance(conversion_or_key, str):
        setattr(args, target, conversion_or_key(value) if conversion_or_key else value)
    elif dataclasses.is_dataclass(held := getattr(args, target)):
        setattr(held, conversion_or_key, value)
    else:
        setattr(args, target, {**mapping(target, held or {}), conversion_or_key: value})
    setattr(args, name, default(name))


def mapping(name: str, given: object) -> dict[str, object]:
    try:
        found = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise ConfigError(f'{name}={given!r} is not a mapping. Give one, or JSON text like {{"key": "value"}}.')
    return found


def as_stock_config(args: Any) -> Any:
    """Turn ``TrainingArguments`` into the installed trl's config, keeping a subclass's fields and methods."""
    if isinstance(args, STOCK_CONFIG):
        return args
    stock = STOCK_CONFIG(**{name: getattr(args, name) for name in STOCK_FIELDS if hasattr(args, name)})
    theirs: Any = type(args)
    config = object.__new__(STOCK_CONFIG if theirs is transformers.TrainingArguments else _joined(theirs))
    vars(config).update({**vars(args), **vars(stock)})
    return config


@cache
def _joined(theirs: type) -> type:
    # A class made at run time has no importable name, so pickle is told how to make it again.
    body = {"__reduce__": lambda self: (_blank_joined, (theirs,), vars(self)), "__module__": theirs.__module__}
    return dataclasses.dataclass(type(theirs.__name__, (theirs, STOCK_CONFIG), body))


def _blank_joined(theirs: type) -> Any:
    return object.__new__(_joined(theirs))
