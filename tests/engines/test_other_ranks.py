"""The same command on another number of ranks takes the same steps, and ends at stock's unbroken weights."""

import pytest

from tests import tiny
from tests.engines import moving
from tests.engines.engine import needs

pytestmark = pytest.mark.engines


def stream():
    return {"train_dataset": moving.Stream(19)}


@needs("ddp")
@pytest.mark.skipif(tiny.TRANSFORMERS >= (5, 27), reason="here a stream's end is a step's end")
def test_a_stream_that_ends_in_mid_step(tmp_path):
    moving.move("ddp", tmp_path, {"stream": stream}, [(2, 2), (4, 8)])
    moving.assert_same_run(tmp_path / "stream")
