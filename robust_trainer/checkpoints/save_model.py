"""``save_model()`` replaces a model only with one that is finite and complete."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..engines.tensors import plain_name, unwrapped
from ..errors import CheckpointError
from ..storage.models import DRAFT, replacing_model
from . import checks, weights

if TYPE_CHECKING:
    from ..session import Session


def save_model(
    session: "Session", save: Callable[[str], None], target: Path, state: dict[str, torch.Tensor] | None
) -> None:
    session.index_weights()
    if not session.trainer.args.should_save:
        return save(str(target / DRAFT))  # Some engines need every rank to take part.
    with replacing_model(target) as draft:
        with session.engine.saving():
            save(str(draft))
        if state is None or state:  # ZeRO-3 passes an empty one when it isn't asked to gather.
            if added := session.weights.complete_adapter(unwrapped(session.trainer.model), state, draft):
                message = (
                    f"{len(added)} tensors that are no part of the adapter, among them {added[0]}, differ from the "
                    "base model's, and are saved in the adapter's file. peft loads them; a server may not."
                )
                session.events.once("adapter_completed", message, logging.INFO)
            learned = weights.trainable(session.trainer.model)
            if state is not None and session.weights.trainable_names:
                learned = {
                    name: one for name, one in state.items() if plain_name(name) in session.weights.trainable_names
                }
            bad = weights.first_non_finite(learned)
            if problem := f"{bad} is not finite" if bad else checks.problem_with(session, draft):
                raise CheckpointError(
                    f"The model was not saved: {problem}. What {target} held is untouched. "
                    "Use the last checkpoint, or pass disabled_guards=['checkpoints'] to save it regardless."
                )
