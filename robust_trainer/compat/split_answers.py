"""The rows that the loader of releases up to 0.2 made of answers with weight 0, for the runs that began on those."""

import json
from typing import Any

import datasets
import pyarrow as pa

from .answers_only import skips_a_turn

_TURNS = ("prompt", "completion", "messages")


def has_loaders_weights(dataset: Any) -> bool:
    return isinstance(dataset, datasets.Dataset) and "ExactJson" in repr(dataset.features) and skips_a_turn(dataset)


def split_by_answer(dataset: datasets.Dataset) -> datasets.Dataset:
    """Each answer to learn as a row, with all the turns before it as its prompt."""
    feature = dataset.features["messages" if "messages" in dataset.column_names else "prompt"]
    others = {name: kind for name, kind in dataset.features.items() if name not in _TURNS}
    rows = []
    for row in dataset.with_format("arrow")[:].to_pylist():
        turns = [json.loads(text) for name in _TURNS for text in row.get(name) or ()]
        weights = [turn.pop("weight", 1) for turn in turns]
        texts = [json.dumps(turn) for turn in turns]
        for place in range(len(row.get("prompt") or ()) or 1, len(turns)):
            if weights[place] and turns[place]["role"] == "assistant":
                rows.append(
                    {name: row[name] for name in others} | {"prompt": texts[:place], "completion": [texts[place]]}
                )
    features = datasets.Features({"prompt": feature, "completion": feature, **others})
    return datasets.Dataset(pa.Table.from_pylist(rows).cast(features.arrow_schema))
