"""Every quirk is needed: on a stack that has it, its own test fails when it is ignored."""

import multiprocessing
import sys
from pathlib import Path

import pytest

from robust_trainer.compat import versions
from tests import processes, tiny
from tests.conftest import in_contract
from tests.engines.engine import HAS_DEEPSPEED

SHOWN_ON = {
    "UNSYNCHRONISED_STEP": (4, 46),
    "STEPS_SPAN_EPOCHS": (4, 46),
    "LAST_WINDOW_COUNTS_ROWS": (4, 46),
    "STREAMS_END_IN_MID_STEP": (4, 57),
    "MEAN_LOSS_NEVER_DIVIDED": (4, 46),
    "MISSING_COUNT_IGNORED": (4, 50),
    "STEP_SCALES_BEFORE_BACKWARD": (5, 3),
    "DEEPSPEED_DIVIDES_LOSS": (4, 46),
    "COUNT_WITHOUT_DEVICE": (4, 50),
    "DTYPE_RENAMED": (5, 27),
    "CUTS_WHILE_TOKENIZING": (4, 46),
    "CHAT_TOKENIZED_AS_TEXT": (4, 50),
    "EOS_APPENDED_AS_TOKEN": (4, 50),
    "STREAMS_NOT_TOKENIZED": (4, 38),
    "ONLY_TABLES_OF_TEXT": (4, 49),
    "CUTS_IN_COLLATOR": (5, 5),
    "TOOLS_COLUMN_IGNORED": (4, 50),
    "PEEKING_CONSUMES": (4, 42),
    "PADDING_FREE_RESCALES": (4, 57),
    "EPOCH_LENGTH_READ_ONCE": (5, 5),
    "TORCH_RESTRICTS_UNPICKLING": (4, 46),
}


def run_its_test_without(name, folder):
    quirk, holds = getattr(versions, name), versions.Quirk.__bool__
    versions.Quirk.__bool__ = lambda one: one is not quirk and holds(one)
    processes.CONTEXT = multiprocessing.get_context("fork")  # So that ranks ignore it too.
    test = str(Path(__file__).parents[2] / quirk.test)
    sys.exit(int(pytest.main([test, "-qx", "-p", "no:cacheprovider", "--tb", "line", f"--basetemp={folder}"])))


QUIRKS = [name for name, value in vars(versions).items() if isinstance(value, versions.Quirk)]


@pytest.mark.versioned
@pytest.mark.parametrize(
    "name", in_contract(QUIRKS, "ONLY_TABLES_OF_TEXT", "PEEKING_CONSUMES", "STEP_SCALES_BEFORE_BACKWARD")
)  # Only in the sweep.
def test_its_test_fails_without_it(tmp_path, name):
    if SHOWN_ON[name] != tiny.TRANSFORMERS or name.startswith("DEEPSPEED") != HAS_DEEPSPEED:
        pytest.skip("shown on another stack")
    if name.startswith("TORCH") and tiny.TORCH < (2, 6):
        pytest.skip("shown with another torch")
    assert getattr(versions, name)
    assert processes.run(run_its_test_without, name, tmp_path) == pytest.ExitCode.TESTS_FAILED
