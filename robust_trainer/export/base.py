"""Loads an adapter's base as the run had it: its revision, config, quantization and number of tokens."""

import contextlib
import inspect
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from ..engines.shards import LazyTensors
from ..errors import ConfigError
from . import configs, heads, memory, models, tensors
from .comparison import mismatch
from .source import Source

_WRAPPERS = ("base_layer", "token_adapter", "original_module", "modules_to_save", "default")


class Loading(NamedTuple):
    """The dtype to load a base in, and whether the run then cast it to float32."""

    dtype: torch.dtype | str
    is_widened: bool = False


def cannot_merge(cause: object) -> ConfigError:
    return ConfigError(f"The adapter can't be merged into its base: {cause}. Pass --no-merge to keep it apart.")


def plain(name: str) -> str:
    """A weight's name in the model without its adapter."""
    return ".".join(part for part in name.removeprefix("base_model.model.").split(".") if part not in _WRAPPERS)


def load_base(source: Source, adapter: LazyTensors, loading: Loading) -> tuple[Any, bool]:
    """Returns the base model, and whether it was quantized or resized."""
    dtype = loading.dtype
    with source.reading_base(), _without_adapter(source.base) as place:
        config = transformers.AutoConfig.from_pretrained(source.base, **source.base_options)
        config = configs.as_trained(config, source.recorded_config, but=("vocab_size", "quantization_config"))
        options = {"config": config, **source.base_options}
        if quantization := getattr(config, "quantization_config", None):
            options["device_map"] = "cpu"
        elif quantization := source.recorded_config.get("quantization_config"):
            settings = transformers.quantizers.AutoQuantizationConfig.from_dict(quantization)
            options |= {"quantization_config": settings, "device_map": "cpu"}
        kind = heads.base_class(config, adapter, source.adapter_config)
        if heads.is_labelling_class(kind):
            options["ignore_mismatched_sizes"] = True  # The adapter holds the head, whose labels may be new.
            if getattr(config, "pad_token_id", None) is None:  # A decoder finds the end of a row by it.
                config.pad_token_id = source.tokenizer.pad_token_id
        base, missing, _ = models.load(place, kind, dtype if quantization else "auto", **options)
        # A file stays mapped as a whole, beside the tensors that a conversion or DoRA's merge makes of it.
        if not quantization and (
            dtype not in ("auto", base.dtype) or getattr(source.adapter_config, "use_dora", False)
        ):
            kind = type(base)
            generation = getattr(base, "generation_config", None)
            dtype = dtype if isinstance(dtype, torch.dtype) else base.dtype
            del base
            folder = Path(transformers.utils.cached_file(source.base, "config.json", revision=source.revision)).parent
            base, missing, _ = models.load_rewritten(tensors.read_model(folder)[0], kind, dtype, config, source)
            base.generation_config = generation
    base.name_or_path = source.base
    models.require_all(source.base, set(missing) - set(map(plain, adapter)))
    if quantization and source.request.merge:
        for parameter in base.parameters():
            parameter.data = parameter.data.clone()  # Or the few that weren't quantized keep the whole file mapped.
        memory.give_back()
        try:  # The adapter has learned to correct these rounded weights, and not the original ones.
            base = base.dequantize()
        except (AttributeError, NotImplementedError) as error:
            raise cannot_merge(f"the base can't be dequantized ({error})") from error
    is_resized = _resize(base, adapter, source)
    if loading.is_widened:
        models.cast(base, torch.float32)
    _widen_to_hold(base, adapter)
    return base, is_resized or bool(quantization)


@contextlib.contextmanager
def _without_adapter(base: str) -> Iterator[str]:
    """Where to load the base from. If an adapter was saved to its folder, transformers would load that too."""
    folder = Path(base)
    if not ((folder / "adapter_config.json").is_file() and tensors.first_file(folder, tensors.MODEL_FILES)):
        yield base
        return
    with tempfile.TemporaryDirectory() as links:
        for path in folder.iterdir():
            if not path.name.startswith("adapter_"):
                Path(links, path.name).symlink_to(path)
        yield links


def _widen_to_hold(base: Any, adapter: LazyTensors) -> None:
    """Casts the base to float32 if the adapter's weights need that.

    A module that was trained in float32 would lose most of what it learned in a base of 16 bits.
    """
    unquantized = {
        name: weight
        for name, weight in base.named_parameters(remove_duplicate=False)
        if type(weight) is torch.nn.Parameter
    }
    narrow = {name: weight for name, weight in unquantized.items() if weight.dtype in (torch.bfloat16, torch.float16)}
    pairs = ((read(), narrow[plain(name)].dtype) for name, read in adapter.items() if plain(name) in narrow)
    if any(not torch.equal(saved, saved.to(dtype).to(saved.dtype)) for saved, dtype in pairs):
        for parameter in narrow.values():
            parameter.data = parameter.data.float()


def _resize(base: Any, adapter: LazyTensors, source: Source) -> bool:
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    names = {f"{name}.weight" for name, module in base.named_modules() if module in ends}
    saved = {plain(name): len(read()) for name, read in adapter.items() if plain(name) in names}
    had = len(ends[0].weight)
    config = getattr(base.config, "text_config", None) or base.config
    recorded = (source.recorded_config.get("text_config") or source.recorded_config).get("vocab_size")
    is_changed = recorded and recorded != getattr(config, "vocab_size", recorded)
    rows = max(saved.values(), default=recorded if is_changed else had) or had
    if rows > had and len(saved) < len({module.weight for module in ends if module is not None}):
        raise mismatch(
            f"the run added {rows - had} tokens to the model, and {source.folder} doesn't hold their weights",
            "Give --base a copy of the model from after it was resized.",
        )
    if rows != had:
        # The mean takes a float32 copy of the table, and the new rows are overwritten anyway.
        takes_mean = "mean_resizing" in inspect.signature(base.resize_token_embeddings).parameters
        base.resize_token_embeddings(rows, **({"mean_resizing": False} if takes_mean else {}))
    return rows != had
