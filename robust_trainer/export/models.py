"""Loads and saves whole models, so that no weight is missed and no head is tied that was trained apart."""

import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from accelerate.utils import set_module_tensor_to_device

from ..compat.versions import DTYPE_RENAMED
from ..engines.shards import LazyTensors
from . import configs, memory, tensors
from .comparison import mismatch
from .draft import writing
from .heads import model_class
from .source import Source, reading

_SHARD_BYTES = 500_000_000, 5_000_000_000


def load(name: str | Path, kind: Any, dtype: torch.dtype | str, **options: Any) -> tuple[Any, list[str], list[str]]:
    """The model, the weights that the files lack, and those in the files that it has no place for."""
    options["dtype" if DTYPE_RENAMED else "torch_dtype"] = dtype
    model, info = kind.from_pretrained(str(name), low_cpu_mem_usage=True, output_loading_info=True, **options)
    # transformers 4.38 takes a missing weight for tied to any other of its size, and leaves it without values.
    unfilled = {path: weight for path, weight in model.named_parameters() if weight.is_meta}
    for path, weight in unfilled.items():
        set_module_tensor_to_device(model, path, "cpu", torch.zeros_like(weight, device="cpu"))
    return model.eval(), sorted({*info["missing_keys"], *unfilled}), sorted(info["unexpected_keys"])


def load_rewritten(
    stored: LazyTensors, kind: Any, dtype: torch.dtype, config: Any, source: Source
) -> tuple[Any, list[str], list[str]]:
    """Loads the weights by way of small files in that dtype, which transformers maps and doesn't copy.

    Empties ``stored``.
    """
    with writing(source.request.target):
        folder = Path(tempfile.mkdtemp(dir=source.scratch))
        tensors.write_plain(stored, folder, dtype)
        config.to_json_file(folder / "config.json")
    stored.clear()
    memory.give_back()
    loaded = load(folder, kind, dtype, config=config, **(source.trust if hasattr(kind, "from_config") else {}))
    shutil.rmtree(folder, ignore_errors=True)  # The disk then frees each file with its last tensor.
    return loaded


def require_all(what: object, missing: Collection[str], unexpected: Collection[str] = ()) -> None:
    if missing:
        raise mismatch(f"{what} lacks {len(missing)} of the model's weights, among them {min(missing)}")
    if unexpected:
        raise mismatch(f"the model has no place for {len(unexpected)} weights of {what}, among them {min(unexpected)}")


def load_trained(source: Source) -> Any:
    with reading(f"The model in {source.folder}"):
        stored, is_plain = tensors.read_model(source.folder, source.request.trust_remote_code)
        config = source.model_config()
        kind = model_class(config, stored)
        if _is_stored_apart(stored, config, kind, source):
            set_tied(config, False)
        if is_plain:
            del stored
            model, *faults = load(source.folder, kind, "auto", config=config, **source.trust)
        else:  # The config may be the base's, and an engine's master weights are wider than it says.
            dtype = next(tensor.dtype for read in stored.values() if (tensor := read()).is_floating_point())
            model, *faults = load_rewritten(stored, kind, dtype, config, source)
    require_all(source.folder, *faults)
    return model


def _is_stored_apart(stored: LazyTensors, config: Any, kind: Any, source: Source) -> bool:
    """Whether the config ties a head that the files hold other values for. One of the two would be dropped."""
    if not getattr(config, "tie_word_embeddings", False):
        return False
    with init_empty_weights():
        empty = kind.from_config(config, **source.trust) if hasattr(kind, "from_config") else kind(config)
    ends = empty.get_input_embeddings(), empty.get_output_embeddings()
    names = [f"{name}.weight" for name, module in empty.named_modules() if module in ends]
    return len(names) == 2 and set(names) <= stored.keys() and not torch.equal(*(stored[name]() for name in names))


def set_tied(config: Any, is_tied: bool) -> None:
    for part in filter(None, (config, getattr(config, "text_config", None))):
        part.tie_word_embeddings = is_tied


def cast(model: Any, dtype: torch.dtype | None) -> None:
    for parameter in model.parameters():
        if dtype and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def save(model: Any, folder: Path) -> None:
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = True  # Training turns it off.
    model.generation_config = transformers.GenerationConfig()  # The real one follows.
    # Older safetensors copy a shard in memory to write it.
    least, most = _SHARD_BYTES
    model.save_pretrained(str(folder), max_shard_size=min(max(model.get_memory_footprint() // 8, least), most))
    configs.respell(folder / "config.json")


def reload(folder: Path, source: Source) -> Any:
    """Loads the export as a user would: nothing but the folder says what the model is."""
    with reading("The export"):
        config = transformers.AutoConfig.from_pretrained(str(folder), **source.trust)
        model, *faults = load(folder, model_class(config, tensors.read_model(folder)[0]), "auto", **source.trust)
    require_all("the export", *faults)
    return model
