"""Reads a command's flags and YAML file into typed values, the same way on every stack."""

import argparse
import contextlib
import dataclasses
import enum
import json
import os
import re
import types
import typing
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ..errors import ConfigError

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_LAUNCHER_OPTIONS = ("accelerate_config", "config_file", "num_processes", "num_machines", "machine_rank")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", list: "a list", dict: "a mapping"}


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises ``ConfigError`` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See --help.")


class _Bare(str):
    """A word without quotes that YAML takes for ``meaning``. Only its option can tell whether 1.10 or off is text."""

    meaning: object


class _Loader(yaml.SafeLoader):
    """A YAML loader that keeps each word as it is written.

    It refuses a key that is set twice, where PyYAML would keep the last.
    """

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        kind = node.tag.rpartition(":")[2]
        if not isinstance(node, yaml.ScalarNode) or kind not in ("bool", "int", "float", "timestamp"):
            return super().construct_object(node, deep)
        if kind == "timestamp" or ":" in node.value:  # YAML reads 12:30 as 750.
            return node.value
        word = _Bare(node.value)
        # It also reads 0123 as 83.
        word.meaning = node.value if re.fullmatch(r"[-+]?0\d+", word) else super().construct_object(node, deep)
        return word

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for index, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:index]):
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# PyYAML takes 1e-6 for text, since it has no dot. With a longer exponent, a word is more likely a commit's hash.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,2}$"), list("-+.0123456789")
)


def read_file(argv: list[str]) -> dict[str, object]:
    """The settings in ``--config``. Sets its ``env:`` block, so call it before anything imports torch."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    path = parser.parse_known_args(argv)[0].config
    if path is None:
        return {}
    try:
        found = yaml.load(Path(path).expanduser().read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"The config file {path} can't be read ({error.strerror}). Check --config.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}. Mend it.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not YAML in UTF-8 ({one_line(error)}). Save it so.") from None
    if not isinstance(found, dict):
        raise ConfigError(f"{path} holds no settings. Write one `name: value` a line.")
    environment = found.pop("env", None) or {}
    if not isinstance(environment, dict):
        raise ConfigError(f"env in {path} is not a mapping. Write one indented `NAME: value` a line.")
    os.environ.update({str(name): "" if value is None else str(value) for name, value in environment.items()})
    return {str(name): value for name, value in found.items()}


def gather(
    argv: list[str], from_file: dict[str, object], groups: Iterable[type], rivals: Iterable[tuple[str, str]]
) -> dict[str, Any]:
    """Returns the options that the user gave, each in its type.

    A flag overrides the file's value, and the file's value of its rival.
    """
    from ..compat.arguments import unknown

    parser = _Parser(prog="robust-trainer sft|check", usage="%(prog)s [--config FILE] [--NAME VALUE ...]")
    parser.allow_abbrev = False
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these options. Flags override it.")
    parser.epilog = "check also takes --json, to print its plan and findings as JSON."
    kinds: dict[str, set[object]] = {}
    for group in groups:
        hints = typing.get_type_hints(group)
        for field in dataclasses.fields(group):
            if field.init and not field.name.startswith("_") and field.name not in kinds:
                kinds[field.name] = _kinds_of_field(field, hints[field.name])
                _add_flag(parser, field, kinds[field.name])
    namespace, left = parser.parse_known_args(argv)
    flags = {name: words for name, words in vars(namespace).items() if name != "config" and words is not None}
    if left and not left[0].startswith("-"):
        raise ConfigError(f"{left[0]!r} follows no flag. Give options as --name value, and a YAML file as --config.")
    for name in [word.lstrip("-").split("=")[0].replace("-", "_") for word in left[:1]] + list(from_file):
        if name in _LAUNCHER_OPTIONS:
            raise ConfigError(f"{name} is the launcher's. Run: accelerate launch [options] -m robust_trainer sft ...")
        if name not in kinds:
            raise unknown(name, kinds, "an option")
    if left:
        raise ConfigError(f"{left[0]} is not a flag. Write it with two dashes.")

    given = dict(from_file)
    for option, rival in rivals:
        if option in flags or rival in flags:
            given = {name: value for name, value in given.items() if name not in (option, rival)}
    for name, words in flags.items():
        if not words and bool not in kinds[name]:
            raise ConfigError(f"--{name} needs a value.")
        given[name] = words[0] if len(words) == 1 else words or True
    typed = {name: _typed(name, value, kinds[name]) for name, value in given.items()}
    # `name:` with nothing after it leaves the default, except where None has a meaning of its own.
    return {name: value for name, value in typed.items() if value is not None or name == "max_length"}


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400].rstrip(".")


def _add_flag(parser: argparse.ArgumentParser, field: dataclasses.Field, kinds: set[object]) -> None:
    spellings = dict.fromkeys((f"--{field.name}", f"--{field.name.replace('_', '-')}"))
    text = str(field.metadata.get("help", "")).replace("%%", "%").replace("%", "%%")
    parser.add_argument(*spellings, nargs="*", metavar="VALUE", help=text)
    if bool in kinds and field.default is True:
        negation = f"--no_{field.name}"
        parser.add_argument(negation, dest=field.name, action="store_const", const=["false"], help=argparse.SUPPRESS)


def _kinds_of_field(field: dataclasses.Field, hint: object) -> set[object]:
    """The types that an option takes. One that is annotated as a float may also be a count, which is an int."""
    kinds = _kinds(hint)
    is_count = field.name.endswith("_steps") or type(field.default) is int
    return kinds | {int} if float in kinds and is_count else kinds


def _kinds(hint: object) -> set[object]:
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return {kind for part in typing.get_args(hint) for kind in _kinds(part)}
    if origin is typing.Literal or (isinstance(hint, type) and issubclass(hint, enum.Enum)):
        return {str}
    return {origin or hint}


def _resolved(value: object, read: Callable[[_Bare], object]) -> object:
    if isinstance(value, dict):
        return {_resolved(key, read): _resolved(item, read) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, read) for item in value]
    return read(value) if isinstance(value, _Bare) else value


def _label(word: _Bare) -> object:
    """A number or a truth only where that prints as it was written."""
    return word.meaning if str(word.meaning).lower() == word.lower() else str(word)


def _number(text: str, kinds: set[object]) -> int | float | None:
    """The number that the text spells, in a type among ``kinds``; or None. The spelling never decides the type."""
    try:
        number = float(text)
    except ValueError:
        return None
    if int in kinds and number.is_integer():
        with contextlib.suppress(ValueError):
            return int(text)  # A float has too few digits for a long seed.
        return int(number)
    return number if float in kinds else None


def _typed(name: str, value: object, kinds: set[object]) -> object:
    """Converts what was written for an option to one of its ``kinds``, or raises ``ConfigError``."""
    # Some versions annotate these as text, though all of them take a mapping.
    if dict in kinds or name.endswith(("_kwargs", "_config")) or name in ("deepspeed", "run_metadata"):
        if isinstance(value, dict):  # Nothing tells the types inside, and most are settings: min_lr: 0.10 is a number.
            return _resolved(value, _label if name == "run_metadata" else lambda word: word.meaning)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                return json.loads(value)
            except ValueError as error:
                raise ConfigError(f'{name} is not JSON ({error}). Write it like {{"key": "value"}}.') from None
    if value is None or (isinstance(value, list) and list in kinds):
        return _resolved(value, str)
    if not isinstance(value, list | dict):
        text = str(value)
        meaning = value.meaning if isinstance(value, _Bare) else value
        if bool in kinds and (truth := _TRUTHS.get(str(meaning).lower())) is not None:
            return truth
        if text.lower() in ("none", "null") and (name == "max_length" or not kinds & {str, list, bool}):
            return None
        if (number := _number(str(meaning), kinds)) is not None:
            return number
        if str in kinds and (value is not True or name == "report_to"):
            return "no" if meaning is False and name.endswith(("_strategy", "report_to")) else text
        if list in kinds and not isinstance(meaning, bool):
            return [text]
    named = kinds - {int} if float in kinds else kinds  # "A number" covers the whole ones.
    wanted = " or ".join(word for kind, word in _WORDS.items() if kind in named) or "one piece of text"
    raise ConfigError(f"{name}={value!r} is not valid. Give {wanted}.")
