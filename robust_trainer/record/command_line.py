"""Takes out of a recorded command line every value that may be a secret, for the report and the mirror.

Nothing tells whether ``-p`` is a port or a password. So only the values of known flags are shown.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from .secrets import MASK, masked_command

_COMMON_FLAGS = ("config", "model_name_or_path", "dataset_name", "dataset_config")  # Of trl's scripts.
_LONG_FLAG = re.compile(r"--[A-Za-z][\w.-]*")
_SHORT_FLAG = re.compile(r"-[A-Za-z]")
_SETTING = re.compile(r"[A-Za-z_][\w.]*=(?=[^=])")  # As Hydra takes them. A secret in Base64 ends with its = instead.


def known_flags(words: Sequence[str], fields: Iterable[str]) -> list[str]:
    """The flags of a command that name one of the config's fields."""
    names = {*fields, *_COMMON_FLAGS}
    return [flag for flag in _long_flags(words) if flag.removeprefix("--").replace("-", "_") in names]


def _long_flags(words: Sequence[str]) -> list[str]:
    return [flag for word in words if _LONG_FLAG.fullmatch(flag := word.partition("=")[0])]


def is_our_command(words: Sequence[str]) -> bool:
    return any(PurePath(word).stem in ("robust-trainer", "robust_trainer") for word in words[:4])


def with_known_values(words: Sequence[str], known: Sequence[object] | None) -> list[str]:
    """The command with ``***`` for other values. Where an earlier release listed no flags, the long ones count."""
    words = masked_command(words)
    start = _start_of_arguments(words)
    if is_our_command(words[:start]) and words[start : start + 1] == ["sft"]:  # It refuses what it doesn't know.
        return words
    shown = _long_flags(words) if known is None else known
    return [*words[:start], *_arguments(words[start:], shown)]


def _start_of_arguments(words: Sequence[str]) -> int:
    """Where the interpreter, its own options and the program's name end."""
    for place, word in enumerate(words[1:], 1):
        if word.startswith("-c"):  # The program itself follows.
            return place
        if not word.startswith("-") and words[place - 1] not in ("-X", "-W"):
            return place + 1
    return len(words)


def _arguments(words: Sequence[str], known: Sequence[object]) -> Iterator[str]:
    is_known_value = False  # Only the first, since a second may be an argument of its own.
    for word in words:
        flag, equals, _ = word.partition("=")
        if _LONG_FLAG.fullmatch(flag):
            yield word if flag in known or not equals else f"{flag}={MASK}"
        elif short := _SHORT_FLAG.match(word):
            yield word if word == short[0] else short[0] + MASK
        elif is_known_value:
            yield word
        else:
            setting = _SETTING.match(word)
            yield setting[0] + MASK if setting else MASK
        is_known_value = word in known
