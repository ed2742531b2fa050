"""Completes the adapter file of a checkpoint, so that plain peft loads the model that was trained."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..engines.tensors import plain_name
from ..record.findings import Findings
from . import weights


def describe(left_out: list[str]) -> str:
    return (
        f"{len(left_out)} tensors that differ from the base model's, among them {left_out[0]}, are no part of the "
        "adapter, so peft would load a checkpoint without them."
    )


def complete(model: torch.nn.Module, beyond: Mapping[str, torch.Tensor], folder: Path, findings: Findings) -> None:
    """Add those of the weights ``beyond`` the adapter that peft has not saved itself."""
    left_out = weights.left_out_by_peft(model, list(beyond), folder)
    if left_out and findings.cure("unsaved_weights", describe(left_out)):
        weights.add_to_adapter(model, {name: beyond[name] for name in left_out}, folder)


def complete_from_extras(model: torch.nn.Module, folder: Path, findings: Findings) -> None:
    """The file of extra weights has the values of the saved step, even if training has gone on since."""
    if (extras := folder / weights.EXTRA_WEIGHTS_FILE).is_file():
        complete(model, load_file(extras), folder, findings)


def gathered_beyond(index: weights.WeightIndex, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The trainable weights beyond the adapter, from the state that a sharded engine has gathered for a save."""
    by_plain_name = {plain_name(name): weight for name, weight in state.items()}
    return {name: by_plain_name[name] for name in index.beyond_adapter if name in by_plain_name}
