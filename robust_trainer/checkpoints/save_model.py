"""Guards ``save_model()``, so that it replaces a model only with one that is finite and complete."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

from ..engines import Engine
from ..engines.tensors import plain_name, unwrapped
from ..errors import CheckpointError
from ..record.events import Events
from ..storage.models import DRAFT, replacing_model
from . import base_description, checks, saved_values, saves, sentencepiece_model, weights
from .weights import WeightIndex


def save_model(
    engine: Engine,
    index: WeightIndex,
    events: Events,
    save: Callable[[str], None],
    target: Path,
    state: dict[str, torch.Tensor] | None,
) -> None:
    """Have ``save`` write a draft, complete and check that, and only then put it in the place of ``target``."""
    trainer = engine.trainer
    if _has_lost_its_adapter(unwrapped(trainer.model)):
        raise CheckpointError(
            f"The model was not saved: its adapter has been unloaded, so peft would write an empty one. What {target} "
            "held is untouched. To save the merged model, set trainer.model to what merge_and_unload() returned."
        )
    if not trainer.args.should_save:
        save(str(target / DRAFT))  # Some engines need every rank to take part.
        return
    with replacing_model(target) as draft:
        with engine.saving():
            save(str(draft))
        if state is None or state:  # ZeRO-3 passes an empty one when it isn't asked to gather.
            if added := index.complete_adapter(unwrapped(trainer.model), state, draft):
                message = (
                    f"{len(added)} tensors that are no part of the adapter, among them {added[0]}, differ from the "
                    "base model's, and are saved in the adapter's file. peft loads them; a server may not."
                )
                events.once("adapter_completed", message, logging.INFO)
            learned = weights.trainable(trainer.model)
            if state is not None and index.trainable_names:
                learned = {name: tensor for name, tensor in state.items() if plain_name(name) in index.trainable_names}
            bad = weights.first_non_finite(learned)
            problem = f"{bad} is not finite" if bad else checks.problem_with(trainer, index, draft)
            if problem := problem or _wrong_values(engine, index, draft, state):
                raise CheckpointError(
                    f"The model was not saved: {problem}. What {target} held is untouched. "
                    "Use the last checkpoint, or pass disabled_guards=['checkpoints'] to save it regardless."
                )
        _keep_sentencepiece_model(trainer.processing_class, draft)
        is_adapter = saves.has_adapter(draft)
    if is_adapter:
        _describe_base(engine, state, target)
    saves.note(Path(trainer.args.output_dir), target, trainer.state.global_step, is_adapter)


def _has_lost_its_adapter(model: torch.nn.Module) -> bool:
    """``merge_and_unload()`` takes the adapter's layers out, and leaves the wrapper that it was called on empty."""
    if not isinstance(model, PeftModel) or not isinstance(model.base_model, BaseTuner):
        return False
    return not any(isinstance(module, BaseTunerLayer) for module in model.modules())


def _keep_sentencepiece_model(processor: Any, draft: Path) -> None:
    tokenizer = getattr(processor, "tokenizer", processor)
    if origin := getattr(tokenizer, "name_or_path", None):
        sentencepiece_model.keep(tokenizer, origin, draft, local_files_only=True)


def _describe_base(engine: Engine, state: dict[str, torch.Tensor] | None, target: Path) -> None:
    model: Any = unwrapped(engine.trainer.model)
    if not (hasattr(model, "peft_config") and hasattr(getattr(model, "config", None), "to_dict")):
        return
    held = dict(model.named_parameters())
    if engine.is_sharded:  # In a gathered state, quantized weights may look like any others.
        held = {} if getattr(model.config, "quantization_config", None) else state or {}
    options = getattr(engine.trainer.args, "model_init_kwargs", None) or {}
    base_description.write(model, held, options.get("revision"), target)


def _wrong_values(engine: Engine, index: WeightIndex, draft: Path, state: dict[str, torch.Tensor] | None) -> str | None:
    """Which weight was written with other values than it has. A sharded engine hands over its gathered ``state``."""
    if state is None and engine.is_sharded:
        return None
    intended = unwrapped(engine.trainer.model).state_dict() if state is None else state
    name, _ = next(saved_values.differing(index, intended, draft), (None, None))
    return name and f"{name} was written with other values than the model has"
