"""The options of trl's ``ModelConfig`` across its versions, and the constructor arguments that they stand for."""

import dataclasses
import re
from typing import TypeVar

import peft
import torch
import transformers
import trl

from ..errors import ConfigError
from .arguments import unsupported

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_Value = TypeVar("_Value")


def option(default: _Value, text: str) -> _Value:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass
class ModelOptions:
    """Which model the command loads, and how it is quantised and adapted."""

    model_name_or_path: str | None = option(None, "A model's folder, or its name on the hub.")
    model_revision: str | None = option(None, "The branch, tag or commit on the hub.")
    dtype: str | None = option(None, f"The dtype to load the weights in: {', '.join(_DTYPES)} (the default).")
    torch_dtype: str | None = option(None, "The older name of dtype.")
    attn_implementation: str | None = option(None, "Such as sdpa or flash_attention_2.")
    use_peft: bool = option(False, "Train a LoRA adapter instead of the whole model.")
    lora_r: int = option(16, "LoRA's rank.")
    lora_alpha: float = option(32, "LoRA's scale.")
    lora_dropout: float = option(0.05, "LoRA's dropout.")
    lora_target_modules: list[str] | None = option(None, "Module names, one pattern, or all-linear.")
    lora_target_parameters: list[str] | None = option(None, "Parameter names.")
    lora_modules_to_save: list[str] | None = option(None, "Modules to train in full.")
    lora_task_type: str = option("CAUSAL_LM", "peft's task type.")
    use_rslora: bool = option(False, "Scale by the square root of the rank.")
    use_dora: bool = option(False, "Train magnitudes and directions separately.")
    load_in_8bit: bool = option(False, "Quantise the base model with bitsandbytes.")
    load_in_4bit: bool = option(False, "Quantise the base model with bitsandbytes.")
    bnb_4bit_quant_type: str = option("nf4", "nf4 or fp4.")
    use_bnb_nested_quant: bool = option(False, "Quantise the quantisation constants too.")
    bnb_4bit_quant_storage: str | None = option(None, "The dtype that holds the 4-bit weights.")

    def __post_init__(self) -> None:
        if not self.model_name_or_path:
            raise ConfigError("There is no model to train. Give --model_name_or_path a folder or a hub name.")
        if self.dtype and self.torch_dtype and self.dtype != self.torch_dtype:
            raise ConfigError("dtype and torch_dtype are one setting, and they differ. Give only one.")
        self.dtype = self.dtype or self.torch_dtype or "float32"
        if self.dtype not in _DTYPES:
            raise ConfigError(f"dtype={self.dtype!r} is not valid. Give one of {', '.join(_DTYPES)}.")
        if self.load_in_4bit and self.load_in_8bit:
            raise ConfigError("load_in_4bit and load_in_8bit are both set. Give only one.")

    def init_kwargs(self, theirs: dict[str, object] | None) -> dict[str, object]:
        """For ``from_pretrained``. The user's own ``model_init_kwargs`` win, as in trl."""
        ours: dict[str, object] = {"revision": self.model_revision, "attn_implementation": self.attn_implementation}
        if "torch_dtype" not in (theirs or {}):
            ours["dtype"] = self.dtype
        if (self.load_in_4bit or self.load_in_8bit) and hasattr(trl, "get_kbit_device_map"):
            ours["device_map"] = trl.get_kbit_device_map()
        return {name: value for name, value in ours.items() if value is not None} | (theirs or {})

    def quantization_config(self) -> transformers.BitsAndBytesConfig | None:
        if not self.load_in_4bit:
            return transformers.BitsAndBytesConfig(load_in_8bit=True) if self.load_in_8bit else None
        storage = {"bnb_4bit_quant_storage": self.bnb_4bit_quant_storage} if self.bnb_4bit_quant_storage else {}
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_compute_dtype=getattr(torch, str(self.dtype), None),
            bnb_4bit_quant_type=self.bnb_4bit_quant_type,
            bnb_4bit_use_double_quant=self.use_bnb_nested_quant,
            **storage,
        )
        if storage and not hasattr(config, "bnb_4bit_quant_storage"):
            raise unsupported("bnb_4bit_quant_storage", self.bnb_4bit_quant_storage, "transformers 4.46")
        return config

    def peft_config(self) -> peft.LoraConfig | None:
        if not self.use_peft:
            return None
        targets: list[str] | str | None = self.lora_target_modules
        if targets and len(targets) == 1 and not re.fullmatch(r"[\w.]+", str(targets[0])):
            targets = targets[0]  # peft takes all-linear, or a pattern, only outside a list
        newer = {"target_parameters": self.lora_target_parameters} if self.lora_target_parameters else {}
        if newer and not hasattr(peft.LoraConfig, "target_parameters"):
            raise unsupported("lora_target_parameters", self.lora_target_parameters, "peft 0.17")
        return peft.LoraConfig(
            task_type=self.lora_task_type,
            r=self.lora_r,
            lora_alpha=self.lora_alpha,
            lora_dropout=self.lora_dropout,
            target_modules=targets,
            modules_to_save=self.lora_modules_to_save,
            use_rslora=self.use_rslora,
            use_dora=self.use_dora,
            **newer,
        )
