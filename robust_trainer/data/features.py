"""Decodes the columns that the datasets library stores as something else: class labels as numbers, JSON as text."""

import contextlib
import json
from typing import Any

import pyarrow as pa

from .rows import BadRow, parse_json

_JSON_TYPES = ("Json", "ExactJson")


def coded_features(schema: pa.Schema) -> dict[str, Any]:
    """The features of the columns that need decoding, as the schema spells them.

    ``datasets.Features`` would refuse the spellings of a release later than its own.
    """
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: features[name] for name in schema.names if _is_coded(features.get(name))}
    except (LookupError, ValueError, TypeError, AttributeError):  # Another library wrote the file.
        return {}


def _is_coded(feature: object) -> bool:
    if isinstance(feature, dict):
        return feature.get("_type") in ("ClassLabel", *_JSON_TYPES) or _is_coded(list(feature.values()))
    return isinstance(feature, list) and any(map(_is_coded, feature))


def decoded(value: object, feature: Any) -> object:
    if not feature:
        return value
    if isinstance(feature, list):
        return decoded(value, feature[0])
    kind = feature.get("_type")
    if kind in ("Sequence", "List", "LargeList"):
        return decoded(value, feature["feature"])
    if isinstance(value, list):
        return [decoded(item, feature) for item in value]
    if isinstance(value, dict) and kind is None:
        return {key: decoded(item, feature.get(key)) for key, item in value.items()}
    if kind == "ClassLabel" and isinstance(value, int):
        names = feature.get("names") or ()
        return names[value] if 0 <= value < len(names) else None  # -1 stands for no label.
    if kind in _JSON_TYPES and isinstance(value, str):
        with contextlib.suppress(BadRow):
            return parse_json(value, "a cell")
    return value
