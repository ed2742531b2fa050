"""Makes sure that ``from_pretrained`` loads from a saved folder the model that was trained."""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import GenerationConfig, PreTrainedModel, Trainer

from ..compat.attacher import assigned
from ..engines import Engine
from ..engines.tensors import COMPILED, compiled_children, is_compiled, uncompiled, unwrapped
from ..record.events import Events
from ..record.findings import Findings
from . import weights

State = dict[str, torch.Tensor] | None


@contextlib.contextmanager
def _decompiled(trainer: Trainer) -> Iterator[None]:
    """Take off the wrappers of ``torch.compile`` for a while, since they rename the weights."""
    places = compiled_children(trainer.model)
    try:
        for parent, name, child in places:
            setattr(parent, name, uncompiled(child))
        with assigned(trainer, "model", uncompiled(trainer.model)):
            yield
    finally:
        for parent, name, child in places:
            setattr(parent, name, child)


def named_as_in(engine: Engine, folder: Path) -> contextlib.AbstractContextManager[None]:
    """Give the weights, for a load, the names that they have in the folder.

    Stock and our first release saved a compiled module's weights under the wrapper's names.
    """
    is_renamed = is_compiled(engine.trainer.model) and not engine.is_sharded
    if is_renamed and not weights.has_compiled_names(folder):
        return _decompiled(engine.trainer)
    return contextlib.nullcontext()


def save(
    engine: Engine, events: Events, stock: Callable[[str, State], None], folder: str, state: State, has_own_stops: bool
) -> None:
    """Run stock's ``_save`` so that the folder loads as trained. ``has_own_stops`` is what ``stop_at`` returned."""
    trainer = engine.trainer
    if state and any(COMPILED in name for name in state):
        state = {name.replace(f"{COMPILED}.", ""): value for name, value in state.items()}
    with _decompiled(trainer):
        model = unwrapped(trainer.model)
        if isinstance(model, PreTrainedModel) and not engine.is_sharded:
            _declare_tying(model, events)
        stock(folder, state)
    if isinstance(model, PeftModel) and has_own_stops and trainer.args.should_save:
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))


def complete_shards(trainer: Trainer, folder: Path) -> None:
    """Add the tokenizer and a whole model's configs to a checkpoint that has none, as sharded FSDP leaves it."""
    if any(folder.glob("*config.json")):
        return
    if trainer.processing_class is not None:
        trainer.processing_class.save_pretrained(str(folder))
    model = unwrapped(trainer.model)
    if isinstance(model, PreTrainedModel) and not hasattr(model, "peft_config"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.to_json_file(folder / "config.json")
        if (generation := getattr(model, "generation_config", None)) is not None:
            generation.to_json_file(folder / "generation_config.json")


def _declare_tying(model: PreTrainedModel, events: Events) -> None:
    """Make the config say whether the head is tied, since a load follows it whatever the saved weights are."""
    if model.config.is_encoder_decoder or not hasattr(model.config, "tie_word_embeddings"):
        return
    try:
        first = model.get_input_embeddings().weight
        last = model.get_output_embeddings().weight
    except (AttributeError, NotImplementedError):
        return
    are_plain = all(type(weight) is torch.nn.Parameter and not weight.is_meta for weight in (first, last))
    if not are_plain or first.device != last.device:
        return
    is_tied = first.data_ptr() == last.data_ptr()
    if is_tied != bool(model.config.tie_word_embeddings):
        for config in (model.config, getattr(model.config, "text_config", None) or model.config):
            config.tie_word_embeddings = is_tied
        message = (
            f"The model's head {'is' if is_tied else 'is not'} tied to its embeddings, against its config. The config "
            f"now says tie_word_embeddings={is_tied}, so that the saved model loads as it was trained."
        )
        events.report("tying_declared", message, logging.INFO)


def stop_at(trainer: Trainer, events: Events, findings: Findings, ends: list[int]) -> bool:
    """Add the tokens that end the trained turns to those at which ``generate`` stops.

    Returns whether the model is an adapter whose base doesn't stop at them.
    """
    model = unwrapped(trainer.model) if ends else None
    if (config := getattr(model, "generation_config", None)) is None:
        return False
    if new := [token for token in ends if token not in _stops(config)]:
        config.eos_token_id = [*_stops(config), *new]
        message = f"The trained turns end in the tokens {new}, which are added to the generation config's eos_token_id."
        events.report("stop_tokens", message, logging.INFO)
    if not isinstance(model, PeftModel):
        return False
    if name := model.config.name_or_path:  # trl may have added them already, so the base's own file decides.
        with contextlib.suppress(OSError, ValueError):
            base = GenerationConfig.from_pretrained(name, local_files_only=True)
            new = [token for token in ends if token not in _stops(base)]
    if new:
        message = (
            f"The trained turns end in the tokens {new}, at which the base model doesn't stop, and peft loads the base "
            "model's config and not the one beside the adapter. Use `robust-trainer export`, or pass "
            "GenerationConfig.from_pretrained(adapter_folder) to generate."
        )
        findings.add("base_stop_tokens", message, certain=False)
    return bool(new)


def _stops(config: GenerationConfig) -> list[int]:
    return [token for token in np.atleast_1d(config.eos_token_id).tolist() if token is not None]
