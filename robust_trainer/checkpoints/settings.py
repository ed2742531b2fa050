"""The settings that a checkpoint was trained under, and what a change in each means for a resume."""

import json

import datasets
import numpy as np
import pyarrow.compute as pc
import xxhash
from transformers import Trainer

from ..compat import versions
from ..compat.adapter import row_order
from ..errors import CheckpointError
from ..formats import Settings
from ..record.events import Events
from ..storage.files import strict_json

_SAMPLED_ROWS = 256
_ORDER = ("group_by_length", "train_sampling_strategy", "dataloader_drop_last")
# Stock restores these from the optimizer's and the trainer's saved state.
_CHECKPOINT_WINS = (
    "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "seed", "data_seed",
    "logging_steps", "eval_steps", "save_steps",
)  # fmt: skip
_CONFIG_WINS = (
    "max_steps", "num_train_epochs", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "max_grad_norm", "optim",
    "bf16", "fp16", "label_smoothing_factor", "neftune_noise_alpha", "dataloader_num_workers",
)  # fmt: skip
_WAY_OUT = "Restore the setting, or set ignore_data_skip=True to accept that rows are repeated or skipped."


def describe(trainer: Trainer, engine: str) -> Settings:
    args = trainer.args
    found = {name: getattr(args, name) for name in (*_CHECKPOINT_WINS, *_CONFIG_WINS) if hasattr(args, name)}
    grouped, strategy, drop_last = (getattr(args, name, None) for name in _ORDER)
    found |= {
        "row_order": strategy or ("group_by_length" if grouped else "random"),
        "drop_last": drop_last,
        "batch_size": args.train_batch_size,
        "accumulation": args.gradient_accumulation_steps,
        "world_size": args.world_size,
        "engine": engine,
        "data": _describe_data(trainer.train_dataset),
        "versions": versions.stack_versions(),
    }
    return json.loads(strict_json(found))


def _describe_data(dataset: datasets.Dataset) -> Settings:
    """Reads the Arrow table directly, so that no transform runs. ``datasets``' own fingerprint isn't stable."""
    try:
        found: Settings = {"rows": len(dataset)}
    except TypeError:
        return {"rows": None}
    if not isinstance(dataset, datasets.Dataset) or "input_ids" not in dataset.column_names:
        return found
    column = dataset.data.column("input_ids")
    order = np.arange(len(column))[row_order(dataset)]
    lengths = pc.list_value_length(column).to_numpy()[order].astype("<i8")
    sample = [column[int(row)].as_py() for row in order[:: max(len(order) // _SAMPLED_ROWS, 1)]]
    digests = {
        "lengths": lengths.tobytes(),
        "sorted_lengths": np.sort(lengths).tobytes(),
        "sample": str(sample).encode(),
    }
    return found | {name: xxhash.xxh3_64_hexdigest(content) for name, content in digests.items()}


def rows_per_batch(settings: Settings) -> int:
    return int(settings["batch_size"] * settings["world_size"])


def compare(was: Settings, now: Settings, checkpoint: str, events: Events, keep_place: bool, reshards: bool) -> None:
    """Refuse what would repeat or skip rows, or can't be loaded. Name every other change that matters."""

    def refuse(change: str, remedy: str = _WAY_OUT) -> None:
        raise CheckpointError(f"{checkpoint} can't be resumed: {change}. {remedy}")

    def warn(name: str, old: object, new: object, applies: object, note: str = "") -> None:
        message = f"{name} was {old} in {checkpoint} and is now {new}; {applies} applies.{note}"
        events.report("setting_changed", message, setting=name, was=old, now=new, applies=applies)

    as_before = "Resume as it was trained, or load its weights as the model of a new run."
    if was["engine"] != now["engine"]:
        refuse(f"it was saved by the {was['engine']} engine, and this run uses {now['engine']}", as_before)
    if was["world_size"] != now["world_size"] and not reshards:
        refuse(f"{now['engine']} can't reshard from {was['world_size']} ranks to {now['world_size']}", as_before)
    geometry = [name for name in ("batch_size", "accumulation", "world_size") if was[name] != now[name]]
    old_data, data = was["data"], now["data"]
    if keep_place:
        old_rows, rows = (rows_per_batch(one) * one["accumulation"] for one in (was, now))
        if old_rows != rows:
            refuse(f"a step took {old_rows} rows and would now take {rows} ({', '.join(geometry)} changed)")
        if geometry and data["rows"] is None:
            refuse(f"{', '.join(geometry)} changed, and a stream is dealt out differently then")
        if old_data["rows"] != data["rows"]:
            refuse(f"the training data had {old_data['rows']} rows and now has {data['rows']}")
        same_rows = old_data.get("sorted_lengths") == data.get("sorted_lengths")
        if same_rows and old_data.get("lengths") != data.get("lengths"):
            refuse("the training rows are in another order")
        for name in ("row_order", "drop_last"):
            if was[name] != now[name]:
                refuse(f"{name} was {was[name]} and is now {now[name]}")
    if old_data != data:
        warn("The training data", "other tokens", "changed", "the new data")
    for name in geometry:
        warn(name, was[name], now[name], now[name], " The run goes on at the same row." if keep_place else "")
    for name in (*_CHECKPOINT_WINS, *_CONFIG_WINS):
        if name in was and name in now and was[name] != now[name]:
            if name in _CHECKPOINT_WINS:
                warn(name, was[name], now[name], was[name], " To change it, start a new run from these weights.")
            else:
                warn(name, was[name], now[name], now[name])
    for package, version in now["versions"].items():
        if was["versions"].get(package, version) != version:
            warn(package, was["versions"][package], version, version, " Results may differ from an unbroken run's.")
