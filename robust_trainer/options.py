"""The options that this package adds to a config, and their validation. Imports no torch."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from .errors import ConfigError
from .findings import check_accepted


def _option(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class Options:
    """The values of our options. ``RobustSFTConfig`` takes its fields from here, and any other config the defaults."""

    run_metadata: dict[str, object] = _option(None, "A mapping, or a JSON object as text, for every tracker.")
    max_bad_steps: int = _option(10, "Skipped steps in a row before the run has diverged.")
    skip_spikes: bool = _option(False, "Skip a step whose loss or gradient norm is far above the recent ones.")
    max_rollbacks: int = _option(0, "Times to restore a good checkpoint after divergence before stopping.")
    save_every_minutes: float | None = _option(None, "Also save a checkpoint by the clock.")
    background_save: bool = _option(False, "Write checkpoints from a snapshot in host memory.")
    hang_timeout: float | None = _option(None, "Seconds without progress before the job is ended.")
    trim_padding: bool = _option(False, "Compute the same update from fewer padded positions.")
    plot_loss: bool = _option(False, "Write the loss plots and the report when the run ends.")
    disabled_guards: list[str] = _option(None, "Guards to switch off.")
    checkpoint_mirror: str | None = _option(None, "An fsspec URL that gets a copy of each checkpoint, to resume from.")
    fast_steps: bool = _option(
        False, "Compute the same update from regrouped rows, shared prefixes and kept activations."
    )
    accept_findings: list[str] = _option(None, "Findings that are intended, and so neither warn nor stop.")
    sample_prompts: list[str] = _option(None, "Texts or conversations to answer before, during and after training.")

    @classmethod
    def of(cls, args: object, guards: Sequence[str]) -> "Options":
        """Read and validate the options on any config object."""
        options = cls(**{name: getattr(args, name) for name in cls.__dataclass_fields__ if hasattr(args, name)})
        for name in options.disabled_guards:
            if name not in guards:
                nearest = difflib.get_close_matches(name, guards, n=1, cutoff=0)[0]
                raise ConfigError(
                    f"disabled_guards names {name!r}, which is no guard. Did you mean {nearest!r}? "
                    f"The guards are: {', '.join(guards)}."
                )
        return options

    def __post_init__(self) -> None:
        self.run_metadata = _metadata(self.run_metadata)
        self.disabled_guards = names_in(self.disabled_guards)
        self.accept_findings = names_in(self.accept_findings)
        self.sample_prompts = _prompts(self.sample_prompts)
        check_accepted(self.accept_findings, own_checks=None)
        for name, least in (("max_bad_steps", 1), ("max_rollbacks", 0)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise ConfigError(f"{name}={value!r} is not valid. Give a whole number from {least} up.")
        for name in ("save_every_minutes", "hang_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value > 0):
                raise ConfigError(f"{name}={value!r} is not valid. Give a number above 0, or leave it unset.")
        _check_url(self.checkpoint_mirror)
        for name, guard in _NEEDS:
            if getattr(self, name) and not self.enabled(guard):
                raise ConfigError(f"{name} needs the {guard!r} guard. Take it out of disabled_guards, or unset {name}.")

    def enabled(self, switch: str) -> bool:
        """``switch`` names a guard, or an option that is off by default."""
        return bool(getattr(self, switch, switch not in self.disabled_guards))


_NEEDS = (
    ("skip_spikes", "spikes"),
    ("skip_spikes", "steps"),
    ("max_rollbacks", "steps"),
    ("max_rollbacks", "checkpoints"),
    ("save_every_minutes", "checkpoints"),
    ("background_save", "checkpoints"),
    ("checkpoint_mirror", "checkpoints"),
    ("hang_timeout", "stalls"),
    ("fast_steps", "memory"),
)


# What stands before the @ of a URL, by its scheme. In any other, it can only be a token.
_HAS_LOGINS = ("sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs")
_HAS_CONTAINERS = ("abfs", "abfss", "az", "wasb", "wasbs", "adl", "oci", "file")
_PASSWORD = re.compile(r"://(?![A-Za-z]:[/\\])[^/@]*:(?!\d+/)[^@]*@")  # Neither a drive's colon nor a port's.
_SECRET_NAME = re.compile(r"key|secret|token|sig|pass|pwd|auth|cred|jwt|sas|code", re.IGNORECASE)
_OPEN_SETTINGS = ("region", "endpoint_override", "endpoint_url")


def _check_url(url: object) -> None:
    if not url:
        return
    if not (isinstance(url, str) and re.match(r"[\w+:.-]+://.", url)):
        raise ConfigError("checkpoint_mirror is no URL. Give one like s3://bucket/run, or file:///mnt/shared/run.")
    # The config is saved in every checkpoint, and sent to every tracker.
    if _PASSWORD.search(url) or _has_token_as_user(url) or _has_secret_in_query(url):
        raise ConfigError("checkpoint_mirror holds credentials. Give them to its driver, as in AWS_ACCESS_KEY_ID.")


def _has_token_as_user(url: str) -> bool:
    users = [found for found in re.findall(r"(\w+)://([^/@]+)@", url) if found[0] not in _HAS_CONTAINERS]
    return any(scheme not in _HAS_LOGINS or _looks_random(user) for scheme, user in users)


def _has_secret_in_query(url: str) -> bool:
    for setting in re.split(r"[?&#;]", url.partition("?")[2]):
        name, equals, value = unquote(setting).partition("=")
        if (equals and _SECRET_NAME.search(name)) or "@" in value:
            return True
        if name not in _OPEN_SETTINGS and _looks_random(value or name):
            return True
    return False


def _looks_random(text: str) -> bool:
    """Whether it has a long mixed run of letters and digits, as tokens have and names haven't."""
    return any(not (run.isalpha() and run.islower()) for run in re.findall(r"[A-Za-z0-9]{16,}", text))


def _metadata(given: object) -> dict[str, object]:
    if isinstance(given, str):
        try:
            given = json.loads(given) if given.strip() else None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f'run_metadata is not JSON ({error}). Write it like {{"team": "search"}}.') from None
    if given is not None and not isinstance(given, Mapping):
        raise ConfigError(f'run_metadata is a {type(given).__name__}. Give a mapping, like {{"team": "search"}}.')
    return {str(key): value for key, value in (given or {}).items()}


def _prompts(given: Any) -> list[Any]:
    """A list of texts and conversations. One of either may stand alone, and a conversation may be JSON text."""
    is_alone = isinstance(given, str | Mapping) or _is_conversation(given) or not isinstance(given, Iterable | None)
    prompts = [given] if is_alone else list(given or ())
    for place, prompt in enumerate(prompts):
        if isinstance(prompt, str) and re.match(r'\s*\[\s*\{\s*"', prompt):
            with contextlib.suppress(ValueError):
                prompts[place] = json.loads(prompt) if _is_conversation(json.loads(prompt)) else prompt
        elif not (_is_conversation(prompt) or (isinstance(prompt, str) and prompt.strip())):
            raise ConfigError(
                f"sample_prompts has {repr(prompt)[:80]}. Give texts, or conversations like "
                '[{"role": "user", "content": "Hello"}].'
            )
    return prompts


def _is_conversation(given: object) -> bool:
    is_list = isinstance(given, list | tuple) and len(given) > 0
    return is_list and all(isinstance(turn, Mapping) and "role" in turn for turn in given)  # type: ignore[attr-defined]


def names_in(given: object) -> list[str]:
    """A list of names, which may also be given as one text with commas or spaces."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given or ""]
    return [name for item in listed for name in str(item).replace(",", " ").split()]
