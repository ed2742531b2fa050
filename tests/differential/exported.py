"""The end of every draw: an export, which must compute what the live model does."""

import torch
import transformers

from robust_trainer.cli import main
from tests import tiny

from .running import require

# As shares of how far training has moved the logits. A merged adapter rounds, and in 16 bits by far more.
TOLERANCE = 1e-3
TOLERANCE_IN_16_BITS = 0.25


def logits(model):
    """In float32 and on the CPU, whatever the model was trained in. This changes the model."""
    return torch.from_numpy(tiny.logits(model.cpu().float()).numpy())


def _stored_logits(folder):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto"))


def compare_export(one, scratch, live_logits):
    run = scratch / ("mirror" if one.mirror and not one.saves_model else "run")
    code = main(["export", str(run), "--to", str(scratch / "export")])
    require(code == 0, f"export: it ended with {code}")
    learned = (live_logits - _stored_logits(scratch / "base")).norm()
    error = (_stored_logits(scratch / "export") - live_logits).norm()
    tolerance = TOLERANCE_IN_16_BITS if one.bfloat16 and one.lora else TOLERANCE
    require(error <= tolerance * learned, f"export: its logits are off by {error / learned:.2g} of what was learned")
