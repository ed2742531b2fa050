"""Finds what belongs to a checkpoint's weights: its configs, its tokenizer and its base."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from ..checkpoints import base_description, manifest, saves, sentencepiece_model
from ..checkpoints.verify import has_shards
from ..compat import tokenizer_files
from ..errors import ConfigError, RobustTrainerError
from ..formats import Settings
from ..record.messages import logger
from ..record.secrets import MASK
from . import configs
from .choose import Choice
from .tensors import ADAPTER_FILES, MODEL_FILES, first_file

_GIVE_BASE = "Give --base the folder or hub name of the model that the run began from."


@dataclasses.dataclass
class Request:
    """The options of one ``export`` command."""

    run: Path
    target: Path
    merge: bool = True
    base: str | None = None
    dtype: torch.dtype | None = None
    trust_remote_code: bool = False


@contextlib.contextmanager
def reading(what: str, remedy: str = "", kind: type[RobustTrainerError] = RobustTrainerError) -> Iterator[None]:
    try:
        yield
    except RobustTrainerError:
        raise
    except Exception as error:  # Each library and format has errors of its own.
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise kind(f"{what} can't be loaded ({type(error).__name__}: {cause}). {remedy}".rstrip()) from error


def _settings_in(folder: Path) -> Settings:
    return (manifest.read_if_sound(folder) or {}).get("settings", {})


def _unmasked(fields: Settings) -> Settings:
    return {name: value for name, value in fields.items() if MASK not in str(value)}


class Source:
    """The folder that is exported, with its configs, tokenizer and base.

    What the folder lacks comes from the run's checkpoint, from the run's folder, or from the base.
    """

    def __init__(self, choice: Choice, request: Request, scratch: Path) -> None:
        self.folder = choice.folder
        self.run = choice.run
        self.request = request
        self.scratch = scratch
        self.trust = {"trust_remote_code": request.trust_remote_code}
        self._choice = choice
        self._description = base_description.read(self.folder) or {}
        # The checkpoint that describes the base, where the folder itself doesn't.
        self.stand_in = None if self._description or not self._has_same_base(choice.checkpoint) else choice.checkpoint
        self.settings = _settings_in(self.stand_in or self.folder)
        self.shows_base = bool(self._description) or not has_shards(self.stand_in or self.folder)
        self.load_options: Settings = self.settings.get("others", {}).get("model_init_kwargs") or {}
        self.described_base: Settings = self._description or self.settings.get("base") or {}
        self.recorded_config = _unmasked(self._description.get("config") or self._recorded("model_type"))
        self.has_other_adapters = False  # _find_adapter sets it.
        with reading(f"The adapter's config in {self.folder}"):
            self.adapter_folder, self.adapter_config = self._find_adapter()
        self.stays_apart = bool(self.adapter_config) and not request.merge
        named = getattr(self.adapter_config, "base_model_name_or_path", None)
        self._base = request.base or named or self.described_base.get("name")
        revision = getattr(self.adapter_config, "revision", None) or self._description.get("revision")
        revision = revision or self.load_options.get("revision")
        self.revision = revision if not request.base or request.base == named else None
        self.base_options = self.trust | ({"revision": self.revision} if self.revision else {})
        self.tokenizer = self._load_beside("tokenizer_config.json", transformers.AutoTokenizer)

    def _has_same_base(self, checkpoint: Path | None) -> bool:
        """Whether the saved model may be of that checkpoint's run. Stock may have trained another one here since."""
        base = _settings_in(checkpoint).get("base") if checkpoint else None
        file = self.folder / "adapter_config.json"
        if base and file.is_file() and self._holds_adapter():
            with reading(str(file)):
                return json.loads(file.read_bytes()).get("base_model_name_or_path") in (base["name"], None, "")
        return bool(base)

    def _holds_adapter(self) -> bool:
        """Whether an adapter was saved last, in a folder that a whole model may have been saved to as well."""
        adapter = first_file(self.folder, ADAPTER_FILES)
        whole = first_file(self.folder, MODEL_FILES)
        if self._choice.is_adapter is not None:
            return self._choice.is_adapter
        return not whole or bool(adapter and adapter.stat().st_mtime > whole.stat().st_mtime)

    @property
    def base(self) -> str:
        if not self._base and not self.adapter_config and not self.recorded_config:
            raise ConfigError(
                f"{self.folder} has no config. If it is a transformers model's: {_GIVE_BASE} A plain torch module "
                "can't be exported: load the folder's weights with its load_state_dict()."
            )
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
        return _unmasked(found)

    def _find_adapter(self) -> tuple[Path, Any]:
        folder = self.folder
        if not self._holds_adapter():
            return folder, None
        named = [path.parent for path in saves.weight_files(folder) if path.parent != folder]
        adapter = first_file(folder, ADAPTER_FILES)
        if adapter and self._choice.checkpoint:  # A subfolder that the run's checkpoints lack is a save of its own.
            named = [path for path in named if (self._choice.checkpoint / path.name).is_dir() or self._description]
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

    def _home_of(self, file: str) -> Path | None:
        homes = filter(None, (self.folder, self._choice.checkpoint, self.run))
        return next((path for path in homes if (path / file).is_file()), None)

    def _load_beside(self, file: str, kind: Any) -> Any:
        home = self._home_of(file)
        if home is None or home not in (self.folder, self._choice.checkpoint):
            logger.warning(f"{self.folder} has no {file}, so that of {home or self.base} is taken.")
        if home:
            with reading(str(home / file)):
                loader = tokenizer_files.loader_of(home) if kind is transformers.AutoTokenizer else kind
                return loader.from_pretrained(str(home), **self.trust)
        with reading(f"{file} of {self.base}", f"{_GIVE_BASE} It must hold that file.", ConfigError):
            return kind.from_pretrained(self.base, **self.base_options)

    def model_config(self) -> Any:
        """The config of a model that was trained whole."""
        config = self._load_beside("config.json", transformers.AutoConfig)
        if (file := self.folder / "config.json").is_file():
            return configs.as_written(config, file)
        return configs.as_trained(config, self.recorded_config)

    def generation_settings(self, model: Any) -> str:
        """The generation config as plain JSON, since transformers refuses to save settings that it has loaded without
        complaint.

        It stops at the tokenizer's EOS too.
        """
        found = self._saved_generation_settings()
        if found is None:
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

    def _saved_generation_settings(self) -> Settings | None:
        """A file beside an adapter's description is an earlier save's, unless it was written since."""
        described = self._description.get("generation_config")
        files = [home / transformers.utils.GENERATION_CONFIG_NAME for home in (self.folder, self.stand_in) if home]
        file = next(filter(Path.is_file, files), None)
        if file is None:
            return described
        if described and file.stat().st_mtime <= (self.folder / base_description.BASE_FILE).stat().st_mtime:
            return described
        with reading(str(file)):
            return dict(json.loads(file.read_bytes()))

    def save_tokenizer(self, folder: Path) -> None:
        if first_file(self.folder, ("processor_config.json", "preprocessor_config.json")):
            with reading(f"The processor in {self.folder}"):
                processor = transformers.AutoProcessor.from_pretrained(str(self.folder), **self.trust)
            processor.save_pretrained(str(folder))
        self.tokenizer.save_pretrained(str(folder))
        sentencepiece_model.keep(self.tokenizer, self.tokenizer.name_or_path, folder, local_files_only=True)
        if self._base:
            sentencepiece_model.keep(self.tokenizer, self.base, folder, revision=self.revision)
        tokenizer_files.respell(self.tokenizer, folder)
