"""``RobustConfigMixin``: our options, on any of upstream's configs."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import TrainingArguments

from .compat.bases import require_in_front
from .compat.fields import added_field
from .guards import NAMES
from .options import Options
from .record.secrets import MASK, replacements

# HfArgumentParser takes only simple types. Mappings are still welcome from Python and YAML.
_LISTS = ("disabled_guards", "accept_findings", "sample_prompts")
_FLAG_TYPES = {"run_metadata": str | None, **dict.fromkeys(_LISTS, list[str] | None)}


def _option_fields() -> Iterator[tuple[str, object, object]]:
    for ours in dataclasses.fields(Options):
        kind = _FLAG_TYPES.get(ours.name, ours.type)
        listing = f" Any of: {', '.join(NAMES)}." if ours.name == "disabled_guards" else ""
        yield ours.name, kind, added_field(ours.default, ours.metadata["help"] + listing)


_OptionFields: Any = dataclasses.make_dataclass("_OptionFields", _option_fields(), init=False, repr=False, eq=False)


class RobustConfigMixin(_OptionFields):
    """Adds this package's options to the config that follows it in a class's bases.

    The class needs ``@dataclass`` only if it has fields of its own.
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        require_in_front(RobustConfigMixin, TrainingArguments, cls)
        super().__init_subclass__(**kwargs)
        # Without @dataclass, parsers and replace() would see the fields of the first base alone.
        inherited = [vars(base).get("__dataclass_fields__", {}) for base in reversed(cls.__mro__)]
        cls.__dataclass_fields__ = {name: field for fields in inherited for name, field in fields.items()}

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Stands in for the constructor that ``@dataclass`` would write."""
        for ours in dataclasses.fields(Options):
            setattr(self, ours.name, kwargs.pop(ours.name, getattr(self, ours.name)))
        super().__init__(*args, **kwargs)

    def __post_init__(self) -> None:
        Options.of(self, NAMES)
        is_direction_unset = self.greater_is_better is None
        super().__post_init__()
        # Stock guesses it from the metric's name, and the guard of the best model may put a guess right.
        self._guessed_greater = is_direction_unset and bool(self.greater_is_better)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "greater_is_better":
            self._guessed_greater = False

    def to_dict(self) -> dict[str, object]:
        """The settings as plain values, without secrets."""
        found = super().to_dict()
        if isinstance(self.run_metadata, Mapping):
            found["run_metadata"] = plain_mapping(self.run_metadata)
        unset = {name: None for name in found if getattr(self, name, MASK) is None}  # Stock masks an unset token too.
        found |= unset
        return found | replacements(found, MASK)


def plain_mapping(mapping: Mapping[str, object]) -> dict[str, object]:
    return json.loads(json.dumps(dict(mapping), default=_plain, skipkeys=True))


def _plain(value: object) -> object:
    return value.to_dict() if hasattr(value, "to_dict") else str(value).removeprefix("torch.")
