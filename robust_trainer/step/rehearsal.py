"""What first runs hours into a job, run once before step 1: a save's small files, and the longest batches."""

import io
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from accelerate.utils import send_to_device
from peft import PeftModel

from ..compat.adapter import Batch, TrainerAdapter, row_order
from ..compat.recomputation import checkpointed
from ..engines import Engine
from ..engines.tensors import unwrapped
from .isolation import isolated, stocks_loss
from .trial import LAYOUT_KEYS

MODEL_KEYS = {"input_ids", "labels", *LAYOUT_KEYS}


def why_not_saved(adapter: TrainerAdapter) -> str | None:
    """Writes all of a save but the tensors, to nowhere. Returns what fails."""
    trainer = adapter.trainer
    model: Any = unwrapped(trainer.model)
    with tempfile.TemporaryDirectory() as folder:
        writers: dict[str, Callable[[], object]] = {
            "The training arguments": lambda: torch.save(trainer.args, io.BytesIO())
        }
        if isinstance(model, PeftModel):
            writers["The adapter's config"] = lambda: [
                config.save_pretrained(folder) for config in model.peft_config.values()
            ]
        elif hasattr(getattr(model, "config", None), "to_json_string"):
            writers["The model's config"] = model.config.to_json_string
        if hasattr(trainer.processing_class, "save_pretrained"):
            writers["The tokenizer"] = lambda: trainer.processing_class.save_pretrained(folder)
        for what, write in writers.items():
            try:
                write()
            except OSError:  # That is the temporary folder's, and says nothing of output_dir.
                continue
            except Exception as error:
                return f"{what} can't be saved ({type(error).__name__}: {str(error)[:300]})"
    return None


def row_lengths(dataset: object) -> np.ndarray | None:
    """The number of tokens in each row, if they are stored in a table."""
    if not isinstance(dataset, datasets.Dataset) or "input_ids" not in dataset.column_names:
        return None
    return pc.list_value_length(dataset.data.column("input_ids")).fill_null(0).to_numpy()[row_order(dataset)]


@dataclass
class Longest:
    """A dataset's longest row as the collator gives it, in a full batch and alone; or the collator's error."""

    batch: Batch = None
    alone: Batch = None
    error: str | None = None


def collate_longest(adapter: TrainerAdapter, dataset: Any, batch_size: int) -> Longest:
    """Calls the user's dataset and collator. Where the lengths aren't stored, the first row stands in."""
    lengths = row_lengths(dataset)
    longest = 0 if lengths is None else int(lengths.argmax())
    others = [index for index in range(min(batch_size, len(dataset))) if index != longest][: batch_size - 1]
    try:
        dataset, collator = adapter.without_unused_columns(dataset)
        batch = collator([dataset[index] for index in [longest, *others]])
        return Longest(batch, collator([dataset[longest]]) if others else batch)
    except Exception as error:
        return Longest(error=f"{type(error).__name__}: {str(error)[:300]}")


def failure_of(engine: Engine, batch: Mapping[str, object], backward: bool, has_own_loss: bool) -> Exception | None:
    """Runs one pass that leaves no trace, and returns its error. A loss of the user's is not called."""
    trainer = engine.trainer
    with isolated(engine) as model, torch.set_grad_enabled(backward):
        for layer in checkpointed(model):
            layer.training = backward  # It recomputes only then. Dropout stays off in the modules inside it.
        try:
            kept = {name: value for name, value in batch.items() if name in MODEL_KEYS or not has_own_loss}
            inputs = send_to_device(kept, trainer.args.device)
            if getattr(trainer, "compute_loss_func", None) is None:
                loss = stocks_loss(engine.adapter, model, inputs)
            else:
                loss = model(**inputs, use_cache=False).loss
            if loss.requires_grad:
                loss.mean().backward()
            loss.mean().item()  # A GPU reports its errors only when it is waited for.
        except Exception as error:
            return error.with_traceback(None)  # The frames hold the pass's activations.
    return None
