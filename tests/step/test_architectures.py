"""A few architectures of the benchmark of false stops."""

import pytest
import torch

from benchmarks.architectures import outcomes_of
from tests import tiny


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="the benchmark's packing needs a later stack")
@pytest.mark.parametrize(("kind", "is_cured"), [("gpt2", False), ("qwen3_moe", False), ("bloom", True)])
def test_only_true_faults_are_cured_in_16_bits(kind, is_cured):
    outcomes = outcomes_of(kind, [torch.bfloat16])
    assert outcomes.pop("packed torch.bfloat16") == ["true cure: rows_leak" if is_cured else "healthy"]
    assert list(outcomes.values()) == [["healthy"]] * 3
