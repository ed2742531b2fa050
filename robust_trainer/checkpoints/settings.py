"""Records the settings that a checkpoint was trained under, and judges each change of them at a resume."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from peft import PeftModel
from transformers import PretrainedConfig, Trainer

from ..compat import versions
from ..compat.adapter import TrainerAdapter
from ..engines import Engine
from ..engines.tensors import active_adapters, has_new_head, innermost, plain_name, uncompiled
from ..errors import CheckpointError
from ..formats import EDITION, EDITION_SETTING, Settings
from ..record.events import Events
from ..record.secrets import masked, masked_values
from ..storage.files import strict_json
from . import any_data, data_digests, rates
from .weights import sample_of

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
_SAMPLED_TENSORS = 64
_HARMLESS = re.compile(
    r"(_|hub_|push_to_hub|log|save_|do_|trackio_|include_|per_(device|gpu)_eval_).*|output_dir|overwrite_output_dir|"
    r"report_to|run_name|project|disable_tqdm|resume_from_checkpoint|ignore_data_skip|local_rank|ddp_timeout|"
    r"dataset_num_proc|dataloader_(pin_memory|prefetch_factor)|skip_memory_metrics|eval_accumulation_steps|"
    r"enable_jit_checkpoint|run_metadata|background_save|accept_findings|hang_timeout|plot_loss|checkpoint_mirror|"
    r"sample_prompts"
)
# What loading, training or saving writes into a model's config.
_BOOKKEEPING = re.compile(
    r"_.*|.*(_token_id|_version|_or_path|dtype)|architectures|use_cache|inference_mode|auto_mapping"
)
_GEOMETRY = ("batch_size", "accumulation", "world_size")
_REMEDY_FOR_LOADING = "Resume as it was trained, or load its weights as the model of a new run."
REMEDY_FOR_A_MISFIT = "Restore that, or choose another output_dir for a new run."
_REMEDY_FOR_THE_PLACE = "Restore the setting, or set ignore_data_skip=True to accept that rows are repeated or skipped."


class Change(NamedTuple):
    """A setting that differs from the checkpoint's, and which value applies."""

    setting: str
    was: object
    now: object
    applies: object
    note: str = ""


def describe(trainer: Trainer, engine: str, token_columns: Sequence[str] | None) -> Settings:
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
        EDITION_SETTING: EDITION,
        "data": _describe_data(trainer, token_columns),
        "versions": versions.stack_versions(),
        "others": _other_settings(trainer),
        "base": None if trainer.model is None else _describe_base(uncompiled(trainer.model)),
    }
    if (optimizer := rates.given_optimizer(trainer)) is not None:
        found["given_optimizer"] = rates.as_settings(getattr(optimizer, "defaults", {}), "lr")
    return json.loads(strict_json(found))


def _describe_data(trainer: Trainer, token_columns: Sequence[str] | None) -> Settings:
    if token_columns is None:
        return any_data.describe(TrainerAdapter(trainer))
    return data_digests.describe(trainer.train_dataset, token_columns, _markers(trainer))


def _markers(trainer: Trainer) -> set[int]:
    """The tokens that one stack puts around a row, and another doesn't."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    ids = [getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad")]
    return {number for number in ids if isinstance(number, int)}


def _other_settings(trainer: Trainer) -> Settings:
    """All that isn't known to be harmless, or compared on its own."""
    model = uncompiled(trainer.model)
    args = trainer.args.to_dict()
    args |= {name: getattr(trainer.args, name) for name in args if name.endswith("_token")}  # Stock hides these.
    compared = {*_CHECKPOINT_WINS, *_CONFIG_WINS, *_ORDER, "per_device_train_batch_size", "gradient_accumulation_steps"}
    found = {name: value for name, value in args.items() if name not in compared and not _HARMLESS.fullmatch(name)}
    configs: list[PretrainedConfig] = [getattr(model, "config", None), *getattr(model, "peft_config", {}).values()]
    for config in [config for config in configs if hasattr(config, "to_dict")]:
        named = config.to_dict().items()
        found |= {f"{type(config).__name__}.{name}": value for name, value in named if not _BOOKKEEPING.fullmatch(name)}
    found["use_kernels"] = bool(getattr(model, "use_kernels", False))  # It follows the environment, not the script.
    found["The collator"] = getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__)
    if trainer.optimizer is not None:
        found["The optimizer"] = type(innermost(trainer.optimizer)).__name__
    return masked_values({name: _comparable(value) for name, value in found.items()})


def _comparable(value: object) -> object:
    text = json.dumps(
        value, default=lambda item: sorted(map(str, item)) if isinstance(item, set) else str(item), skipkeys=True
    )
    return json.loads(re.sub(" at 0x[0-9a-f]+", "", text))


def base_digest(held: Sequence[torch.Tensor], dtype: torch.dtype | None = None) -> str:
    """Hash a few values of some weights. With ``dtype``, as if they had been loaded in that."""
    values = [sample_of(weight) for weight in held[:: max(len(held) // _SAMPLED_TENSORS, 1)]]
    values = values if dtype is None else [torch.tensor(sample).to(dtype).tolist() for sample in values]
    return xxhash.xxh3_64_hexdigest(str(values).encode())


def _describe_base(model: torch.nn.Module) -> Settings:
    """The weights that the run starts from, by a few values of some tensors. A new adapter's are random."""
    is_adapter = isinstance(model, PeftModel)
    named = {plain_name(name): weight for name, weight in model.named_parameters() if not weight.is_meta}
    held = {name: weight for name, weight in named.items() if not (is_adapter and weight.requires_grad)}
    if has_new_head(model):  # It is random in each launch, and only the adapter's copy of it is used.
        held = {name: weight for name, weight in held.items() if "original_module" not in name.split(".")}
    # An adapter that is frozen is as random as a new one, and quantized values say little.
    adapters = set(model.peft_config) if isinstance(model, PeftModel) else set()
    telling = [name for name, weight in held.items() if _is_unquantized(weight) and not adapters & {*name.split(".")}]
    sampled = telling[:: max(len(telling) // _SAMPLED_TENSORS, 1) | 1]
    name = getattr(getattr(model, "config", None), "name_or_path", "")
    return {
        "name": masked(str(name)),
        "digest": base_digest(list(held.values())),
        "values": {name: sample_of(held[name]) for name in sampled},
        "is_needed": is_adapter,
        "dtype": str(getattr(model, "dtype", "")).removeprefix("torch."),
        "adapters": active_adapters(model) if isinstance(model, PeftModel) else [],
    }


def _is_unquantized(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() and weight.element_size() > 1 and not hasattr(weight, "quant_state")


def rows_per_batch(settings: Settings) -> int:
    return int(settings["batch_size"] * settings["world_size"])


def refuse_changes(was: Settings, now: Settings, checkpoint: str, engine: Engine, keeps_place: bool) -> None:
    """Raise for a change under which the checkpoint can't be loaded, or rows would be repeated or skipped."""
    if why := engine.why_not_load(was):
        raise CheckpointError(f"{checkpoint} can't be resumed: {why}. {_REMEDY_FOR_LOADING}")
    if keeps_place and (why := _why_place_is_lost(was, now)):
        raise CheckpointError(f"{checkpoint} can't be resumed: {why}. {_REMEDY_FOR_THE_PLACE}")


def changed_geometry(was: Settings, now: Settings) -> list[str]:
    return [name for name in _GEOMETRY if was[name] != now[name]]


def _why_place_is_lost(was: Settings, now: Settings) -> str | None:
    """Why the run couldn't go on at the row where the checkpoint stands."""
    geometry = ", ".join(changed_geometry(was, now))
    old_rows = rows_per_batch(was) * was["accumulation"]
    rows = rows_per_batch(now) * now["accumulation"]
    old_data = was["data"]
    data = now["data"]
    is_dealt_anew = "dealt" in now
    if old_rows != rows and not is_dealt_anew:
        return f"a step took {old_rows} rows and would now take {rows} ({geometry} changed)"
    if geometry and data["rows"] is None and not is_dealt_anew:
        return f"{geometry} changed, and a stream is dealt out differently then"
    if old_data["rows"] != data["rows"]:
        return f"the training data had {old_data['rows']} rows and now has {data['rows']}"
    same_rows = old_data.get("sorted_lengths") == data.get("sorted_lengths")
    if same_rows and old_data.get("lengths") != data.get("lengths"):
        return "the training rows are in another order"
    for name in ("row_order", "drop_last"):
        if was[name] != now[name]:
            return f"{name} was {was[name]} and is now {now[name]}"
    return None


def changes(was: Settings, now: Settings, keeps_place: bool, run_dir: Path) -> list[Change]:
    """Every change that matters to the results, in the order in which they are reported."""
    return [
        *_data_changes(was, now),
        *_base_changes(was, now, run_dir),
        *_other_changes(was, now),
        *_geometry_changes(was, now, keeps_place),
        *_argument_changes(was, now),
        *_version_changes(was, now),
    ]


def warn_of(change: Change, checkpoint: str, events: Events) -> None:
    setting, was, now, applies, note = change
    message = f"{setting} was {was} in {checkpoint} and is now {now}; {applies} applies.{note}"
    events.report("setting_changed", message, setting=setting, was=was, now=now, applies=applies)


def adopt_restored(was: Settings, now: Settings, applied: Collection[str]) -> None:
    """Put into ``now`` the values that stock restores from a checkpoint, so that later manifests say what applied."""
    restored = [name for name in (*_CHECKPOINT_WINS, "given_optimizer") if name not in applied]
    now.update({name: was[name] for name in restored if name in was and name in now})


def keep_edition(was: Settings, now: Settings) -> None:
    """Put into ``now`` the edition that the run began under, or none, so that later resumes make the same rows."""
    del now[EDITION_SETTING]
    if EDITION_SETTING in was:
        now[EDITION_SETTING] = was[EDITION_SETTING]


def _data_changes(was: Settings, now: Settings) -> Iterator[Change]:
    of_all_rows = {name: value for name, value in was["data"].items() if name not in ("each_row", "mask_columns")}
    if any(now["data"].get(name) != value for name, value in of_all_rows.items()):
        yield Change("The training data", "other tokens or labels", "changed", "the new data")


def _base_changes(was: Settings, now: Settings, run_dir: Path) -> Iterator[Change]:
    old = was.get("base")
    new = now["base"]
    if not (old and new and (outcome := base_outcome(old, new, run_dir))):
        return
    if old["name"] == new["name"] and old.get("dtype", new["dtype"]) != new["dtype"]:
        yield Change("The base model's dtype", old["dtype"], new["dtype"], new["dtype"])
    else:
        yield Change("The base model", repr(old["name"]), repr(new["name"]), *outcome)


def config_changes(was: Settings, now: Settings) -> list[Change]:
    """The changes to the model's and the adapter's configs, whose fields are named as in ``LoraConfig.r``."""
    return [change for change in _other_changes(was, now) if "." in change.setting]


def _other_changes(was: Settings, now: Settings) -> Iterator[Change]:
    for name, old in was.get("others", {}).items():
        new = now["others"].get(name, old)
        is_guessed = name.endswith(".problem_type") and None in (old, new)  # By a classifier's first pass.
        if new != old and not is_guessed:
            yield Change(name, old, new, new)


def _geometry_changes(was: Settings, now: Settings, keeps_place: bool) -> Iterator[Change]:
    if "dealt" in now:  # That is our own choice, which has its own event.
        return
    note = " The run goes on at the same row." if keeps_place else ""
    for name in changed_geometry(was, now):
        yield Change(name, was[name], now[name], now[name], note)


def _argument_changes(was: Settings, now: Settings) -> Iterator[Change]:
    for name in (*_CHECKPOINT_WINS, *_CONFIG_WINS):
        if name not in was or name not in now or was[name] == now[name]:
            continue
        if name in _CHECKPOINT_WINS:
            yield Change(name, was[name], now[name], was[name], " To change it, start a new run from these weights.")
        else:
            yield Change(name, was[name], now[name], now[name])


def _version_changes(was: Settings, now: Settings) -> Iterator[Change]:
    for package, version in now["versions"].items():
        if (old := was["versions"].get(package, version)) != version:
            yield Change(package, old, version, version, " Results may differ from an unbroken run's.")


def base_outcome(was: Settings, now: Settings, run_dir: Path) -> tuple[str, str] | None:
    """What applies, and what to do. A full checkpoint replaces every weight, so there only another name counts."""
    if was["digest"] == now["digest"]:
        return None
    if now["is_needed"]:
        return "the new base", " Its weights differ, so the adapter is put on a model that it wasn't trained for."
    is_own = Path(now["name"]).resolve().is_relative_to(run_dir.resolve()) or "checkpoint-" in was["name"] + now["name"]
    if was["name"] == now["name"] or is_own:
        return None
    return "the checkpoint's model", " To train the new model, choose another output_dir."
