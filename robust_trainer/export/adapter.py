"""Puts an adapter on its base, and merges it or saves it apart."""

import copy
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file

from ..checkpoints.weights import trained_extras
from ..engines.shards import LazyTensors
from ..errors import ConfigError
from ..record.events import count_events
from ..record.messages import logger, say
from . import base_check, models, rounding, tensors
from .base import Loading, cannot_merge, load_base
from .comparison import mismatch
from .source import Source, reading

_NAME = "default"


def _read(source: Source) -> LazyTensors:
    with reading(f"The adapter in {source.folder}"):
        stored = tensors.read_adapter(source.folder, source.adapter_folder, source.request.trust_remote_code)
        if source.stand_in:  # peft's own save leaves these out.
            stored = tensors.read_extras(source.stand_in) | stored
    own_name = _NAME if source.adapter_folder == source.folder else source.adapter_folder.name
    stored = {name.replace(f".{own_name}.", f".{_NAME}."): read for name, read in stored.items()}
    return {name: read for name, read in stored.items() if not _is_a_second_copy(name, stored)}


def _is_a_second_copy(name: str, stored: LazyTensors) -> bool:
    """After a resize, peft saves a trained embedding or head twice. It loads only the copy with the plain name."""
    return ".modules_to_save." in name and name.replace(".modules_to_save.", ".") in stored


def load(source: Source) -> tuple[Any, Loading]:
    """Loads the adapter on its base. Returns the model, and how the base was loaded."""
    if source.request.merge and source.adapter_config.is_prompt_learning:
        raise cannot_merge("it learns a prompt, and changes no weight")
    if source.request.dtype and not source.request.merge:
        raise ConfigError("--dtype sets the dtype of a merged model. Drop it, or --no-merge.")
    if "_niter_" in str(getattr(source.adapter_config, "init_lora_weights", "")):
        raise ConfigError(
            "The adapter's base can't be rebuilt, as pissa_niter changed it by a random decomposition. Resume the run "
            "in your script, and save what the model's merge_and_unload() returns."
        )
    stored = _read(source)
    described = source.described_base
    named = source.load_options.get("dtype") or source.load_options.get("torch_dtype")
    if not source.recorded_config.get("quantization_config"):  # There it is the dtype of the few other weights.
        named = described.get("dtype") or named
    dtype = getattr(torch, str(named).removeprefix("torch."), "auto")
    if not described:
        logger.warning(
            f"Nothing in {source.folder} says how its base was loaded, so the base is taken as it is stored. If the "
            "run quantized it, or changed its config or weights, give --base a copy that was saved that way."
        )
    loading = Loading(dtype)
    model, roundings = _assemble(source, stored, loading)
    if torch.float32 not in roundings:
        fault = f"{source.base} has other weights than the adapter was trained on"
        # The run may have rounded its base to 16 bits, and widened it again. Older manifests name no dtype.
        if rounded := [narrow for narrow in base_check.ROUNDINGS if narrow in roundings]:
            del model
            loading = Loading(rounded[0], is_widened=dtype == torch.float32)
            model, _ = _assemble(source, stored, loading)
        elif source.request.base:
            logger.warning(f"{fault}. It is used as you asked.")
        else:
            raise mismatch(fault, "Give --base the right model, or this one to use it regardless.")
    revision = f", revision {source.revision}" if source.revision else ""
    say(f"The base is {source.base}{revision}, in {str(model.dtype).removeprefix('torch.')}.")
    return model, loading


def _assemble(source: Source, stored: LazyTensors, loading: Loading) -> tuple[Any, set[torch.dtype]]:
    """Puts the stored weights on a new base.

    Also returns the dtypes in which that base is the one that the run recorded: all, if that can't be told.
    """
    base, is_altered = load_base(source, stored, loading)
    config = copy.deepcopy(source.adapter_config)
    config.base_model_name_or_path = source.base
    config.inference_mode = False  # Its weights then require a gradient, which is how they are told from the base's.
    with reading(f"The adapter in {source.folder}", "Check that the base is the right one."):
        model = peft.get_peft_model(base, config).eval()
        # The run began with these weights, if it thawed some later.
        as_published = _roundings(model, source, stored, is_altered)
        _fill(model, stored, source)
    return model, as_published | _roundings(model, source, stored, is_altered)


def _roundings(model: Any, source: Source, stored: LazyTensors, is_altered: bool) -> set[torch.dtype]:
    described = source.described_base
    if source.shows_base and "values" in described:
        return base_check.roundings_by_values(model, described["values"], stored)
    # After add_adapter, a digest covers the adapter too.
    if source.shows_base and described.get("is_needed") and not (is_altered or source.has_other_adapters):
        return base_check.roundings_by_digest(model, described["digest"])
    return set(base_check.ROUNDINGS)


def _fill(model: Any, stored: LazyTensors, source: Source) -> None:
    """Loads the stored weights, and checks that each found its place.

    peft passes over weights that are absent, or that it can't place.
    """
    places = model.state_dict(keep_vars=True)
    unfilled = {
        name for name, weight in model.named_parameters() if weight.requires_grad and "prompt_encoder." not in name
    }
    # peft's files leave the adapter's name out. An engine's keep it, and a weight outside the adapter has none.
    as_held = [name for name in stored if name in places]
    outside = [name for name in as_held if _NAME not in name.split(".")]
    unexpected: list[str] = []
    if len(as_held) < len(stored):
        for_peft = {name: read() for name, read in stored.items() if name not in as_held or name in outside}
        result = peft.set_peft_model_state_dict(model, for_peft)
        unfilled &= set(result.missing_keys)
        unexpected = [name for name in result.unexpected_keys if name != "prompt_embeddings"]
    models.require_all(source.folder, unfilled - stored.keys(), unexpected)
    for name in as_held:
        model.load_state_dict({name: stored[name]()}, strict=False)
    for name in outside:
        if not torch.equal(places[name], stored[name]().to(places[name].dtype)):
            raise mismatch(f"{name} is not finite, or is tied to a weight that was saved with other values")
    if count_events(source.run)["unsaved_weights"] and not outside:
        raise mismatch(
            f"the run trained weights outside the adapter, and {source.folder} doesn't hold them",
            "Export a checkpoint that does, or train with their modules in the PEFT config's modules_to_save.",
        )
    for name in trained_extras(source.stand_in or source.folder):
        places[tensors.unwrapped(name)].requires_grad_()


def merged(model: Any, dtype: torch.dtype | None) -> Any:
    """Merges the adapter. Unless a ``dtype`` is asked for, a base that would round it away is widened first."""
    if dtype is None and (lost := rounding.lost_share(model)) > rounding.BEARABLE_SHARE:
        say(
            f"In 16 bits the merge would be off by {lost:.0%} of what the adapter learned, so it is written in float32."
        )
        dtype = torch.float32
    if dtype == torch.float32:
        models.cast(model, dtype)
    # A change to one end of a tied pair must not reach the other.
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    is_adapted = any(list(end.children()) for end in ends if end is not None)
    embedding, head = map(_innermost, ends)
    is_parted = is_adapted and getattr(model.config, "tie_word_embeddings", False) and head is not None
    if is_parted and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    try:
        model = model.merge_and_unload()
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise cannot_merge(str(error).rstrip(".")) from error
    if is_parted:
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        models.set_tied(model.config, is_tied := torch.equal(embedding.weight, head.weight))
        if is_tied:
            head.weight = embedding.weight
    return model


def _innermost(module: Any) -> Any:
    """The layer inside peft's wrappers that a merge leaves in their place."""
    for name in ("modules_to_save", _NAME, "token_adapter", "base_layer"):
        inner = dict(module.named_children()) if module is not None else {}
        module = inner[name] if name in inner and len(list(inner[name].parameters())) else module
    return module


def save(model: Any, source: Source, folder: Path) -> None:
    """Saves the adapter apart from its base.

    Weights outside the adapter go into its file, from where plain peft loads them.
    """
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    held = model.state_dict()
    state |= {name: held[name] for name in _read(source) if name in held and _NAME not in name.split(".")}
    copies = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    save_file(copies, folder / tensors.ADAPTER_FILES[0], metadata={"format": "pt"})
    config = copy.deepcopy(source.adapter_config)
    config.inference_mode = True
    config.base_model_name_or_path = source.base
    config.revision = source.revision
    config.save_pretrained(str(folder))


def reload(source: Source, folder: Path, loading: Loading) -> Any:
    """Loads the exported adapter by plain peft."""
    base, _ = load_base(source, tensors.read_adapter(folder, folder), loading)
    with reading("The export"):
        return peft.PeftModel.from_pretrained(base, str(folder), torch_device="cpu").eval()
