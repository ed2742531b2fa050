"""A quick sample of the draws that ``python -m benchmarks.differential`` runs by the hundred."""

import pytest

from . import check, draws

SEEDS = [0, 1, 2, 3, 35, 47, 49]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_a_draw_is_stocks_and_survives_its_faults(seed):
    result = check.check(seed)
    assert result.verdict == "passed", str(result)
    assert result.fired


def test_the_sample_has_every_family_of_fault():
    drawn = {kind for seed in SEEDS for kind in draws.draw(seed).faults}
    assert drawn >= {"kill", "kill in save", "sigterm", "exception", "memory recovered", "disk full"}


@pytest.mark.parametrize(
    "feature", ["fast", "mirror", "rolls_back", "steers", "cure", "mount", "device", "lora", "watches"]
)
def test_the_sample_has_each_of_our_features(feature):
    assert any(getattr(draws.draw(seed), feature) for seed in SEEDS)
