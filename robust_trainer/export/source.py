"""Finds what belongs to a checkpoint's weights: its configs, its tokenizer and its base."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from ..checkpoints import manifest
from ..errors import ConfigError, RobustTrainerError
from ..formats import Settings
from ..record.messages import logger
from ..record.secrets import MASK
from .choose import is_checkpoint
from .tensors import ADAPTER_FILES, MODEL_FILES, first_file

_GIVE_BASE = "Give --base the folder or hub name of the model that the run began from."


@dataclasses.dataclass
class Request:
    """The options of one ``export`` command."""

    run: Path
    target: Path
    merge: bool
    base: str | None
    dtype: torch.dtype | None
    trust_remote_code: bool


@contextlib.contextmanager
def reading(what: str, remedy: str = "", kind: type[RobustTrainerError] = RobustTrainerError) -> Iterator[None]:
    try:
        yield
    except RobustTrainerError:
        raise
    except Exception as error:  # Each library and format has errors of its own.
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise kind(f"{what} can't be loaded ({type(error).__name__}: {cause}). {remedy}".rstrip()) from error


class Source:
    """The folder that is exported, with its configs, tokenizer and base.

    Sharded FSDP saves weights alone. The rest then comes from the manifest, the run's saved model or the base.
    """

    def __init__(self, folder: Path, request: Request, scratch: Path) -> None:
        self.folder = folder
        self.request = request
        self.scratch = scratch
        self.run = folder.resolve().parent if is_checkpoint(folder) else folder
        self.settings: Settings = (manifest.read_if_sound(folder) or {}).get("settings", {})
        self.trust = {"trust_remote_code": request.trust_remote_code}
        self.load_options: Settings = self.settings.get("others", {}).get("model_init_kwargs") or {}
        self.described_base: Settings = self.settings.get("base") or {}
        self.has_other_adapters = False  # _find_adapter sets it.
        with reading(f"The adapter's config in {folder}"):
            self.adapter_folder, self.adapter_config = self._find_adapter()
        self.stays_apart = bool(self.adapter_config) and not request.merge
        named = getattr(self.adapter_config, "base_model_name_or_path", None)
        self._base = request.base or named or self.described_base.get("name")
        revision = getattr(self.adapter_config, "revision", None) or self.load_options.get("revision")
        self.revision = revision if not request.base or request.base == named else None
        self.base_options = self.trust | ({"revision": self.revision} if self.revision else {})
        self.tokenizer = self._load_beside("tokenizer_config.json", transformers.AutoTokenizer)

    @property
    def base(self) -> str:
        if not self._base:
            raise ConfigError(
                f"{self.folder} needs its base model, and doesn't name one. {_GIVE_BASE} If that was built in memory, "
                "build it again and call its save_pretrained()."
            )
        return os.path.abspath(self._base) if os.path.isdir(self._base) else self._base

    def reading_base(self) -> contextlib.AbstractContextManager[None]:
        return reading(f"The base model {self.base}", _GIVE_BASE, ConfigError)

    def _recorded(self, key: str) -> Settings:
        """The manifest's copy of the config that has this key."""
        others = self.settings.get("others", {})
        prefix = next((name.removesuffix(key) for name in others if name.endswith(f".{key}")), None)
        found = {
            name.removeprefix(prefix): value for name, value in others.items() if prefix and name.startswith(prefix)
        }
        return {name: value for name, value in found.items() if MASK not in str(value)}

    def _find_adapter(self) -> tuple[Path, Any]:
        folder = self.folder
        named = [path.parent for path in folder.glob("*/adapter_config.json") if not is_checkpoint(path.parent)]
        adapter = first_file(folder, ADAPTER_FILES)
        whole = first_file(folder, MODEL_FILES)
        if whole and not (adapter and adapter.stat().st_mtime > whole.stat().st_mtime):  # Two runs may have saved here.
            return folder, None
        if homes := {path.name: path for path in named} | ({"default": folder} if adapter else {}):
            self.has_other_adapters = len(homes) > 1
            active = (self.has_other_adapters and self.described_base.get("adapters")) or list(homes)
            if len(active) > 1 or active[0] not in homes:
                raise ConfigError(
                    f"{folder} holds several adapters, and doesn't single one out. Give the folder of one, such as "
                    f"{min(named)}. For the one at the top, copy the files there to a folder of their own."
                )
            return homes[active[0]], peft.PeftConfig.from_pretrained(str(homes[active[0]]))
        if recorded := self._recorded("peft_type"):
            kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[recorded["peft_type"]]
            fields = {field.name for field in dataclasses.fields(kind) if field.init}
            return folder, kind(**{name: value for name, value in recorded.items() if name in fields})
        if not self.settings and (self.run / "adapter_config.json").is_file():
            return folder, peft.PeftConfig.from_pretrained(str(self.run))
        return folder, None

    def _load_beside(self, file: str, kind: Any) -> Any:
        home = next((path for path in (self.folder, self.run) if (path / file).is_file()), None)
        if home != self.folder:
            logger.warning(f"{self.folder} has no {file}, so that of {home or self.base} is taken.")
        if home:
            with reading(str(home / file)):
                return kind.from_pretrained(str(home), **self.trust)
        with reading(f"{file} of {self.base}", f"{_GIVE_BASE} It must hold that file.", ConfigError):
            return kind.from_pretrained(self.base, **self.base_options)

    def model_config(self) -> Any:
        """The config of a model that was trained whole."""
        config = self._load_beside("config.json", transformers.AutoConfig)
        return config if (self.folder / "config.json").is_file() else self.as_trained(config)

    @functools.cached_property
    def recorded_config(self) -> Settings:
        return self._recorded("model_type")

    def as_trained(self, config: Any, but: tuple[str, ...] = ()) -> Any:
        """Returns the config with what the script changed in it, such as the scaling of positions."""
        stored = json.loads(config.to_json_string(use_diff=False))
        if self.recorded_config.get("model_type") != config.model_type:
            return config
        known = {name: value for name, value in self.recorded_config.items() if name in stored and name not in but}
        changed = {
            name: stored[name] | {key: item for key, item in value.items() if key not in but}
            if name.endswith("_config") and value and stored[name]
            else value
            for name, value in known.items()
            if value != stored[name]
        }
        return type(config).from_dict(stored | changed) if changed else config

    def generation_settings(self, model: Any) -> str:
        """The generation config as plain JSON, since transformers refuses to save settings that it has loaded without
        complaint.

        It stops at the tokenizer's EOS too.
        """
        if (file := self.folder / transformers.utils.GENERATION_CONFIG_NAME).is_file():
            with reading(str(file)):
                found = dict(json.loads(file.read_bytes()))
        else:
            config = getattr(model, "generation_config", None) or transformers.GenerationConfig()
            if self._base and not self.adapter_config:
                with contextlib.suppress(OSError, ValueError):  # Many models have none.
                    config = transformers.GenerationConfig.from_pretrained(self.base, revision=self.revision or "main")
            found = json.loads(config.to_json_string())
        # The first lets the model's config overrule these, and training turns the second off.
        found = {name: value for name, value in found.items() if name not in ("_from_model_config", "use_cache")}
        stops = found.get("eos_token_id")
        stops = [*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id]
        if stops := [token for token in dict.fromkeys(stops) if token is not None]:
            found["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        return json.dumps(found, indent=2) + "\n"

    def save_tokenizer(self, folder: Path) -> None:
        if first_file(self.folder, ("processor_config.json", "preprocessor_config.json")):
            with reading(f"The processor in {self.folder}"):
                processor = transformers.AutoProcessor.from_pretrained(str(self.folder), **self.trust)
            processor.save_pretrained(str(folder))
        self.tokenizer.save_pretrained(str(folder))
