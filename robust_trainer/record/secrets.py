"""Takes secrets out of text that is stored or shown."""

import copy
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote

MASK = "***"
_Value = TypeVar("_Value")
_DEEPEST = 8  # How far into a config secrets are looked for.

# These read a name as lower-case words, each with an underscore before it.
_SECRET = re.compile(
    r"(pass_?(word|wd|phrase|code)|secret|credential|(api|access|private|auth|account)_?(key|token)|h(f|ub)_?token)s?"
    r"(_|$)|(token|_key|wandbkey|_pass|pwd|_pw|_pat|_auth|_authorization|_bearer|_cookie|_creds|_jwt|_sas|_sig"
    r"|_signature|_webhook(_url)?)$"
)
_HARMLESS = re.compile(
    r"_(file|path|dir|name|type|env|length|error|exception|py)$|_(forward|backward|single|first|second|per)_pass$"
    r"|_(eos|bos|eot|eod|pad|padding|unk|sep|cls|mask|image|video|audio|special|start|end|stop|think|per|max|min|num"
    r"|new|next|first|last|prefix|suffix|metric|loss|text|label|column|field|sort|group|input|output|target|source|data"
    r"|dataset|prompt|completion|response|question|answer|messages?|content|role|assistant|split|cache|id|index)"
    r"_(token|key)$"
)
_EVERYDAY = ("_key", "_token", "_pass", "_sig", "_signature", "_auth", "_pat")  # in code and prose too

# Each pattern starts only where a word does, or can't fail once it is under way, so the time stays linear.
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(?:\\*["']?\]? {0,3}(=|:(?!//)) {0,3}|["']?,?[ \t]+)""")
_ENCLOSED = re.compile(
    r"""\\+["']([^\n"'\\]*)|b?"((?:[^\n"\\]|\\.)*)|b?'((?:[^\n'\\]|\\.)*)|\[([^\]\n]*)|\{([^}\n]*)|\(([^)\n]*)"""
)
_IN_QUERY = re.compile(r"""([^\s"'&#]*)""")
_IN_HEADER = re.compile(r"""([^\n"']*)""")
_BARE = re.compile(r"""((?i:bearer +)?[^\s"']*)""")
_RANDOM = re.compile(r"""\\{0,3}["']?(?:(?=[\w+/-]{0,40}\d)[\w+/-]{6}|[A-Za-z-]{16})""")
_NEXT_FLAG = re.compile(r"""["']?--""")
_NO_VALUE = re.compile(r"(?i)true|false|none|null|yes|no|[01]?|\*+|<\|?/?[a-z_]+\|?>")
_USER = re.compile(r'://(?!git@)([^\s/"]+|[^\s/:@"]*:(?!\d+/)(?:(?!://)[^\s@"])+)@')
_SHAPES = re.compile(
    r"(?<![\w-])((?:hf_|api_org_|gh[pousr]_|dapi)[A-Za-z0-9]{16,}|(?:AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w.-]+"
    r"|(?:github_pat_|glpat-|sk-|[sr]k_live_|xox[a-z]-|AIza|ya29\.|wandb_v1_|pypi-Ag)[\w-]{16,})"
    r"|\b[Bb]earer +(?!token\b|auth)([\w.~+/=-]{6,})|\bBasic +(?=[\w+/][a-z]{0,40}[A-Z\d])([A-Za-z\d+/=]{8,})"
    r"|hooks\.slack\.com/services/([\w/]+)|PRIVATE KEY-----((?:(?!-----)[\w\s\\+/=:,-]){40,})"
)


def masked(text: str) -> str:
    """``text`` with ``***`` for all that looks like a secret, and for the secrets that this process was given."""
    environment = tuple((name, os.environ.get(name, "")) for name in os.environ)
    spans = list(_spans(text))
    for known in _known((*sys.orig_argv, "--", *sys.argv), environment):
        spans += [found.span() for found in known.finditer(text)]
    pieces = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def masked_values(value: _Value, name: str = "") -> _Value:
    """A copy of JSON-like data with every text masked, and nothing left of one whose key names a secret."""
    if isinstance(value, Mapping):
        return cast(_Value, {key: masked_values(item, str(key)) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return cast(_Value, [masked_values(item, name) for item in value])
    if value is None or isinstance(value, int | float):
        return value
    return cast(_Value, MASK if _holds_secret(name, str(value)) else masked(str(value)))


def without_secrets(value: Any, name: str = "", blank: str | None = MASK, within: tuple[int, ...] = ()) -> Any:
    """A copy of any object with ``blank`` for each secret. One that holds none is returned itself."""
    if isinstance(value, Enum | ModuleType) or callable(value) or id(value) in within or len(within) > _DEEPEST:
        return value
    within = (*within, id(value))
    if isinstance(value, str):
        text = blank if _holds_secret(name, value) else masked(value)
        return value if text == value else text
    if isinstance(value, list | tuple):
        items = [without_secrets(item, name, blank, within) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return items if isinstance(value, list) else tuple(items)
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    changes = replacements(parts, blank, name, within)
    if not changes:
        return value
    if isinstance(value, Mapping):
        return {**value, **changes}
    twin = copy.copy(value)
    if twin is not value:  # The copy of a singleton is the live object.
        object.__setattr__(twin, "__dict__", {**parts, **changes})
    return twin


def replacements(
    parts: Mapping[Any, object], blank: str | None, owner: str = "", within: tuple[int, ...] = ()
) -> dict[Any, object]:
    """The entries that hold a secret, each without it. All are secret if their ``owner`` is, as in ``credentials``."""
    is_all_secret = _is_secret(_words(owner))
    cleaned = {
        key: without_secrets(item, owner if is_all_secret else str(key), blank, within) for key, item in parts.items()
    }
    return {key: item for key, item in cleaned.items() if item is not parts[key]}


def masked_command(words: Sequence[str]) -> list[str]:
    return [masked(head) + (MASK if secret else "") for head, secret in _split(words)]


def _words(name: str) -> str:
    return "_" + "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[-80:])).lower()


def _is_secret(words: str) -> bool:
    return bool(_SECRET.search(words)) and not _HARMLESS.search(words)


def _holds_secret(name: str, value: str) -> bool:
    return _is_secret(_words(name)) and not _NO_VALUE.fullmatch(value)


def _split(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word of a command as its open part and its secret part. Unlike in text, a value's end is known."""
    flag = ""
    for word in words:
        name, equals, value = word.partition("=")
        if _holds_secret(flag, word) and not word.startswith("--"):
            yield "", word
            flag = flag if flag.endswith(("keys", "tokens")) else ""
            continue
        is_name = re.fullmatch(r"[\w.+-]+", name)
        yield (name + equals, value) if is_name and _holds_secret(name, value) else (word, "")
        flag = word if is_name and word.startswith("-") and not equals else ""


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in (_USER, _SHAPES):
        yield from (found.span(found.lastindex or 0) for found in pattern.finditer(text))
    done = 0
    for found in _NAME.finditer(text):
        is_flag = found[1].startswith("-")
        in_query = text.endswith(("?", "&", "&amp;"), 0, found.start())
        is_pair = text.endswith(("('", '("', "['", '["'), 0, found.start()) and "," in found[0]
        if found.start() < done or not (is_flag or is_pair or found[2]) or not _is_secret(words := _words(found[1])):
            continue
        if not found[2] and _NEXT_FLAG.match(text, found.end()):
            continue
        if words in _EVERYDAY and not (is_flag or in_query or _RANDOM.match(text, found.end())):
            continue
        if in_query:
            bare = _IN_QUERY
        elif words.endswith(("authorization", "cookie")):
            bare = _IN_HEADER
        else:
            bare = _BARE
        if value := _ENCLOSED.match(text, found.end()) or bare.match(text, found.end()):
            start = value.start(value.lastindex or 0)
            secret = value[value.lastindex or 0]
            secret = secret.rstrip(",;.)]}") if value.re is bare else secret
            done = value.end()
            if not _NO_VALUE.fullmatch(secret):
                yield start, start + len(secret)


@functools.lru_cache(maxsize=1)
def _known(command: tuple[str, ...], environment: tuple[tuple[str, str], ...]) -> list[re.Pattern[str]]:
    """The secrets of the command line and the environment, which an error may quote without their names."""
    values = {secret for _, secret in _split(command)}
    values |= {value for name, value in environment if _holds_secret(name, value) and not os.path.exists(value)}
    for text in (*command, *(value for _, value in environment)):
        users = {found[1] for found in _USER.finditer(text) if ":" not in found[1] and len(found[1]) < 16}
        values |= {text[start:end] for start, end in _spans(text)} - users  # A login name recurs in paths.
    values |= {value.partition(":")[2] for value in values}
    forms = {form for value in values for form in (value, repr(value)[1:-1], unquote(value), _in_url(value))}
    return [
        re.compile(re.escape(form) if len(form) >= 8 else rf"(?<!\w){re.escape(form)}(?!\w)")
        for form in map(str.strip, forms)
        if len(form) >= (6 if form.isdigit() else 4)  # Anything shorter would blot out ordinary text.
    ]


def _in_url(value: str) -> str:
    return quote(value, safe="", errors="replace")
