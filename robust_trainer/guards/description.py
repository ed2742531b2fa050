"""The guard that records what is trained on what, and how, for the report."""

import contextlib
import dataclasses
import enum
import logging
from typing import Any

from ..compat.fields import STOCK_FIELDS
from ..engines.tensors import unwrapped
from ..formats import DESCRIPTION_EVENT
from ..options import Options
from .base import Guard
from .watched_rows import WatchedRows

# Secrets, the user's own texts, and what upstream fills in by itself.
_UNSHOWN = {
    "run_metadata", "sample_prompts", "output_dir", "run_name", "logging_dir", "local_rank", "accelerator_config",
    "fsdp_config", "do_eval", "disable_tqdm", "resume_from_checkpoint",
}  # fmt: skip
_OF_AN_ADAPTER = ("r", "lora_alpha", "target_modules")
_MOST_SOURCES = 20


class Description(Guard):
    """Writes one event at the start of each attempt, which names the model, the data and the settings."""

    name = "log_file"

    def on_train_begin(self) -> None:
        details = {"model": self._model(), "data": self._data(), "settings": self._settings()}
        self.events.keep(DESCRIPTION_EVENT, "The model, the data and the settings.", logging.INFO, details)

    def _model(self) -> dict[str, object]:
        model = unwrapped(self.trainer.model)
        config = getattr(model, "config", None)
        found = {"name": str(getattr(config, "name_or_path", "")), "type": getattr(config, "model_type", None)}
        for adapter in getattr(model, "peft_config", {}).values():
            fields = {name: _plain(getattr(adapter, name)) for name in _OF_AN_ADAPTER if hasattr(adapter, name)}
            found["adapter"] = {"type": _plain(adapter.peft_type), **fields}
        return found

    def _data(self) -> dict[str, object]:
        given = self.session.task.given_dataset(self.trainer)
        info = getattr(given, "info", None)
        files = list(getattr(info, "download_checksums", None) or ())
        name = str(files[0]).rpartition("/")[2] if len(files) == 1 else getattr(info, "dataset_name", None)
        found: dict[str, object] = {"name": name if isinstance(name, str) else None}
        with contextlib.suppress(TypeError):  # A stream has no length.
            found["rows"] = len(given)  # type: ignore[arg-type]
        if (rows := self.session.guard(WatchedRows)) and len(rows.table.names) <= _MOST_SOURCES:
            found["sources"] = rows.table.rows_by_source()
        return found

    def _settings(self) -> dict[str, object]:
        """Those that differ from their defaults. A team's own fields may hold anything, and are left out."""
        args = self.trainer.args
        known = {*STOCK_FIELDS, *Options.__dataclass_fields__} - _UNSHOWN
        changed: dict[str, object] = {}
        for field in dataclasses.fields(args):
            if field.name not in known or field.name.endswith("_token") or not field.init:
                continue
            value = _plain(getattr(args, field.name, None))
            default = None if field.default is dataclasses.MISSING else _plain(field.default)
            if value != default and (value or default) and isinstance(value, str | int | float | list | None):
                changed[field.name] = value
        return changed


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | set):
        return sorted(str(_plain(item)) for item in value)
    return value.value if isinstance(value, enum.Enum) else value
