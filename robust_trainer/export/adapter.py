"""Puts an adapter on its base, and merges it or saves it apart."""

import copy
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file

from ..checkpoints.verify import has_shards
from ..checkpoints.weights import trained_extras
from ..engines.shards import LazyTensors
from ..errors import ConfigError
from ..record.events import count_events
from ..record.messages import logger, say
from . import models, tensors
from .base import cannot_merge, digests, load_base
from .comparison import mismatch
from .source import Source, reading

_NAME = "default"


def _read(source: Source) -> LazyTensors:
    with reading(f"The adapter in {source.folder}"):
        stored = tensors.read_adapter(source.folder, source.adapter_folder)
    own_name = _NAME if source.adapter_folder == source.folder else source.adapter_folder.name
    return {name.replace(f".{own_name}.", f".{_NAME}."): read for name, read in stored.items()}


def load(source: Source) -> tuple[Any, torch.dtype | str]:
    """Loads the adapter on its base. Returns the model, and the dtype that the base was loaded with."""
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
    model, possible = _assemble(source, stored, dtype)
    recorded = described.get("is_needed") and described.get("digest")  # After add_adapter it covers the adapter too.
    if recorded and possible and (recorded, torch.float32) not in possible:
        fault = f"{source.base} has other weights than the adapter was trained on"
        # The run may have rounded its base to 16 bits. Older manifests name no dtype, so only the digest tells.
        if rounded := [narrow for narrow in (torch.bfloat16, torch.float16) if (recorded, narrow) in possible]:
            del model
            dtype = rounded[0]
            model, _ = _assemble(source, stored, dtype)
        elif source.request.base:
            logger.warning(f"{fault}. It is used as you asked.")
        else:
            raise mismatch(fault, "Give --base the right model, or this one to use it regardless.")
    revision = f", revision {source.revision}" if source.revision else ""
    say(f"The base is {source.base}{revision}, in {str(model.dtype).removeprefix('torch.')}.")
    return model, dtype


def _assemble(
    source: Source, stored: LazyTensors, dtype: torch.dtype | str
) -> tuple[Any, set[tuple[str, torch.dtype]]]:
    """Puts the stored weights on a new base.

    Also returns the digests that the run may have recorded of that base, or none if they can't be taken here.
    """
    base, is_altered = load_base(source, stored, dtype)
    is_comparable = not (is_altered or source.has_other_adapters or has_shards(source.folder))
    config = copy.deepcopy(source.adapter_config)
    config.base_model_name_or_path = source.base
    config.inference_mode = False  # Its weights then require a gradient, which is how they are told from the base's.
    with reading(f"The adapter in {source.folder}", "Check that the base is the right one."):
        model = peft.get_peft_model(base, config).eval()
        # The run began with these, if it thawed some weights later.
        as_published = digests(model) if is_comparable else set()
        _fill(model, stored, source)
    return model, (as_published | digests(model)) if is_comparable else set()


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
    for name in trained_extras(source.folder):
        places[tensors.unwrapped(name)].requires_grad_()


def merged(model: Any, dtype: torch.dtype | None) -> Any:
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
    except (AttributeError, NotImplementedError, ValueError) as error:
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


def reload(source: Source, folder: Path, base_dtype: torch.dtype | str) -> Any:
    """Loads the exported adapter by plain peft."""
    base, _ = load_base(source, tensors.read_adapter(folder, folder), base_dtype)
    with reading("The export"):
        return peft.PeftModel.from_pretrained(base, str(folder), torch_device="cpu").eval()
