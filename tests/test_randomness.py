"""The captured random state is the generators' own, although it is read only after a change."""

import io
import random

import numpy as np
import pytest
import torch

from robust_trainer import randomness

pytestmark = pytest.mark.versioned

# Every second normal number is handed out without a change to the 624 numbers.
CHANGES = [
    lambda: None,
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.seed(3),
    np.random.rand,
    np.random.randn,
    lambda: np.random.seed(3),
    lambda: np.random.rand(312),  # The position is then the same again.
    lambda: torch.rand(1),
]


def next_draws():
    return random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand(), torch.rand(1).item()


def as_saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_a_capture_after_any_changes_gives_the_same_draws_again():
    chooser = random.Random(0)
    for _ in range(300):
        for change in chooser.choices(CHANGES, k=3):
            change()
            state = randomness.capture()
        expected = next_draws()
        randomness.restore(state)
        assert next_draws() == expected
        randomness.restore(state)


def test_an_unchanged_generator_is_not_read_again():
    first, second = randomness.capture(), randomness.capture()
    assert first["python"] is second["python"] and first["numpy"] is second["numpy"]


@pytest.mark.skipif(not hasattr(np.random, "set_bit_generator"), reason="this NumPy has only one global generator")
@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937])
def test_a_script_may_put_another_generator_behind_numpys_functions(kind):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(5))
    try:
        for _ in range(2):
            state = as_saved(randomness.capture())
            expected = next_draws()
            randomness.restore(state)
            assert next_draws() == expected
    finally:
        np.random.set_bit_generator(usual)
