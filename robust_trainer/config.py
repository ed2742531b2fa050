"""``RobustSFTConfig``: the installed stack's config, every other stack's spellings, and our options."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .compat import arguments
from .compat.fields import FOREIGN, STOCK_CONFIG, STOCK_FIELDS, added_field
from .config_mixin import RobustConfigMixin, plain_mapping
from .record.secrets import MASK, replacements

_RETYPED = {"warmup_steps": float, "model_init_kwargs": str | None, "dataset_kwargs": str | None}


def _added_fields() -> Iterator[tuple[str, object, object]]:
    for name, (kind, default, version) in FOREIGN.items():
        text = f"As in {version}. Translated for the installed version, or refused."
        yield name, kind | None if default is None else kind, added_field(default, text)
    for name, kind in _RETYPED.items():
        if stock := STOCK_FIELDS.get(name):
            yield name, kind, dataclasses.field(default=stock.default, metadata=stock.metadata)


_Fields: Any = dataclasses.make_dataclass("_Fields", _added_fields(), bases=(STOCK_CONFIG,))


@dataclasses.dataclass
class RobustSFTConfig(RobustConfigMixin, _Fields):
    """The installed ``SFTConfig`` (``TrainingArguments`` where trl has none), plus this package's options.

    It takes the field names of every supported version. A field that the installed version lacks is translated by
    meaning, or refused with a ``ConfigError`` that names a version that has it.
    """

    # A field, so that dataclasses.replace() hands it on: it tells which spelling of a pair was replaced.
    _spellings: str | None = dataclasses.field(
        default=None, repr=False, compare=False, metadata={"help": argparse.SUPPRESS}
    )

    def __post_init__(self) -> None:
        arguments.settle_new(self)
        super().__post_init__()
        arguments.mirror(self)
        self._built = True

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if "_built" in vars(self) and name in self.__dataclass_fields__:
            arguments.assign(self, name, value)

    def to_dict(self) -> dict[str, object]:
        """Each setting once, in the installed stack's spelling, so that an edited copy builds a config again."""
        repeats = {"_spellings", *(pair.other for pair in arguments.PAIRS)}
        unused = {name for name, foreign in FOREIGN.items() if getattr(self, name) == foreign.default}
        found = {name: value for name, value in super().to_dict().items() if name not in repeats | unused}
        for name in found:
            value = getattr(self, name)
            # Stock masks every name that ends in _token, whether or not it holds a secret.
            if name in ("chars_per_token", "eos_token", "pad_token"):
                found[name] = value
            elif name == "model_init_kwargs" and isinstance(value, Mapping):
                found[name] = plain_mapping(value)
        return found | replacements(found, MASK)


def _suggesting_names(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def checked(self: RobustSFTConfig, *args: object, **kwargs: object) -> None:
        known = RobustSFTConfig.__dataclass_fields__
        for name in kwargs:
            if name not in known:
                raise arguments.unknown(name, known, "a field of RobustSFTConfig")
        init(self, *args, **kwargs)

    return checked


RobustSFTConfig.__init__ = _suggesting_names(RobustSFTConfig.__init__)  # type: ignore[method-assign]
