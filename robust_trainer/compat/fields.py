"""The config fields of every supported stack that some other stack lacks."""

import argparse
import dataclasses
import sys
from typing import Any, NamedTuple

import transformers
import trl

STOCK_CONFIG: Any = getattr(trl, "SFTConfig", transformers.TrainingArguments)
STOCK_FIELDS = {field.name: field for field in dataclasses.fields(STOCK_CONFIG) if field.init}

# Defaults that ask for nothing, under a supported version that has the field. A type stands for a default of None.
_BY_VERSION: dict[str, dict[str, object]] = {
    "transformers 4.46": {
        "evaluation_strategy": str, "dispatch_batches": bool, "split_batches": bool, "use_ipex": False,
        "eval_strategy": "no", "torch_empty_cache_steps": int, "restore_callback_states_from_checkpoint": False,
        "include_for_metrics": list[str], "eval_do_concat_batches": True, "optim_target_modules": list[str],
        "batch_eval_metrics": False, "eval_on_start": False, "use_liger_kernel": False,
        "eval_use_gather_object": False, "average_tokens_across_devices": False,
    },
    "transformers 4.50": {"tp_size": 0},
    "transformers 4.57": {
        "overwrite_output_dir": False, "per_gpu_train_batch_size": int, "per_gpu_eval_batch_size": int,
        "warmup_ratio": 0.0, "logging_dir": str, "save_safetensors": True, "no_cuda": False, "use_mps_device": False,
        "jit_mode_eval": False, "fp16_opt_level": "O1", "half_precision_backend": "auto", "fp16_backend": "auto",
        "tpu_num_cores": int, "tpu_metrics_debug": False, "past_index": -1, "fsdp_min_num_params": 0,
        "fsdp_transformer_layer_cls_to_wrap": str, "adafactor": False, "group_by_length": False,
        "use_legacy_prediction_loop": False, "include_inputs_for_metrics": False, "push_to_hub_model_id": str,
        "push_to_hub_organization": str, "push_to_hub_token": str, "mp_parameters": "", "torchdynamo": str,
        "ray_scope": "last", "include_tokens_per_second": False, "parallelism_config": str, "project": "huggingface",
        "trackio_space_id": str, "hub_revision": str, "liger_kernel_config": str,
    },
    "transformers 5.27": {
        "activation_checkpointing": bool, "activation_checkpointing_kwargs": str, "use_cache": False,
        "trackio_bucket_id": str, "trackio_static_space_id": str, "enable_jit_checkpoint": False,
        "dataloader_multiprocessing_context": str, "dataloader_in_order": True, "train_sampling_strategy": "random",
        "ddp_static_graph": bool,
    },
    "trl 0.12": {
        "dataset_text_field": "text", "packing": False, "max_seq_length": int, "dataset_num_proc": int,
        "dataset_batch_size": 1000, "model_init_kwargs": str, "dataset_kwargs": str, "eval_packing": bool,
        "num_of_sequences": 1024, "chars_per_token": 3.6, "use_liger": False,
    },
    "trl 0.16": {"max_length": 1024, "padding_free": False},
    "trl 0.24": {
        "chat_template_path": str, "eos_token": str, "pad_token": str, "packing_strategy": str,
        "pad_to_multiple_of": str, "completion_only_loss": bool, "assistant_only_loss": False, "loss_type": "nll",
        "activation_offloading": False,
    },
    "trl 1.20": {
        "trust_remote_code": False, "router_aux_loss_coef": float, "truncation_mode": "keep_start",
        "shuffle_dataset": False,
    },
}  # fmt: skip


class Foreign(NamedTuple):
    """A field that the installed stack lacks, and a version that has it."""

    kind: Any
    default: object
    version: str


FOREIGN = {
    name: Foreign(entry, None, version) if callable(entry) else Foreign(type(entry), entry, version)
    for version, entries in _BY_VERSION.items()
    for name, entry in entries.items()
    if name not in STOCK_FIELDS
}


class _Yielding(dataclasses.Field):
    """A field that a parser passes over when another of its dataclasses has the same flag.

    ``HfArgumentParser`` refuses a flag that two dataclasses define, and tells neither about the other. It does ask
    each field for ``init``, both to add the flag and to hand out the value, so the answer depends on who is asking.
    """

    __slots__ = ()

    @property
    def init(self) -> bool:  # type: ignore[override]
        frame = sys._getframe(1)  # noqa: SLF001
        if frame.f_code.co_name.startswith("<") and frame.f_back:  # a comprehension
            frame = frame.f_back
        parser = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        kinds = getattr(parser, "dataclass_types", ()) if isinstance(parser, argparse.ArgumentParser) else ()
        fields = (field for kind in kinds for field in dataclasses.fields(kind))
        others = (field for field in fields if type(field) is not _Yielding and field.init)
        return _flags(self).isdisjoint(flag for field in others for flag in _flags(field))


def _flags(field: dataclasses.Field) -> set[str]:
    aliases = field.metadata.get("aliases", ())
    names = [field.name, *([aliases] if isinstance(aliases, str) else aliases)]
    if field.default is True:
        names.append(f"no_{field.name}")
    return {name.lstrip("-").replace("-", "_") for name in names}


def added_field(default: object, text: str) -> object:
    """A field that stock's config lacks, so that a script may have its own of that name."""
    field: Any = dataclasses.field(default=default, metadata={"help": text})
    field.__class__ = _Yielding
    return field


def default(name: str) -> Any:
    return FOREIGN[name].default if name in FOREIGN else STOCK_FIELDS[name].default


def read(args: Any, name: str) -> Any:
    """The field's value on any config, or its default where that config lacks it."""
    return getattr(args, name, default(name))
