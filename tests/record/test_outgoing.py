"""What of a command line, an error and an event may leave the machine."""

import json
import shlex

import pytest

from robust_trainer.record import outgoing
from robust_trainer.record.command_line import known_flags, with_known_values
from robust_trainer.record.row_texts import error_without_row_texts
from robust_trainer.record.status import describe_error

ROW = "the patient said"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("python -u train.py -p abc --seed 1", "python -u train.py -p *** --seed 1"),
        ("python train.py -pabc --db=abc --max-steps=3", "python train.py -p*** --db=*** --max-steps=3"),
        ("python -X utf8 -m team.train abc --seed 1 abc", "python -X utf8 -m team.train *** --seed 1 ***"),
        ("python train.py db.login=abc YWJj== --hub_token abc", "python train.py db.login=*** *** --hub_token ***"),
        ("python -c abc", "python -c ***"),
        (
            "python -m robust_trainer sft --lora_r 2 --hub_token a",
            "python -m robust_trainer sft --lora_r 2 --hub_token ***",
        ),
    ],
)
def test_only_known_flags_keep_their_values(given, shown):
    words = shlex.split(given)
    assert with_known_values(words, known_flags(words, ["seed", "max_steps", "hub_token"])) == shlex.split(shown)


def quoting():
    raise ValueError(f"bad row: {ROW}")


def chained():
    try:
        {}[ROW]
    except KeyError as error:
        raise RuntimeError("no such row") from error


def out_of_space():
    raise OSError(28, "No space left " + "on device")


@pytest.mark.parametrize(
    ("fail", "said"), [(quoting, "may quote a row"), (chained, "no such row"), (out_of_space, "left on device")]
)
def test_an_error_keeps_its_frames_and_any_message_that_is_no_row(fail, said):
    with pytest.raises((ValueError, RuntimeError, OSError)) as caught:
        fail()
    cleaned = error_without_row_texts(describe_error(caught.value, 0))
    assert ROW not in str(cleaned) and said in cleaned["message"] and f"in {fail.__name__}" in cleaned["traceback"]


@pytest.mark.parametrize(
    "event",
    [
        {"kind": "a kind of tomorrow", "message": ROW},
        {"kind": "preflight_finding", "finding": "answer_not_rendered", "message": ROW},
        {"kind": "spike", "message": ROW, "rows": [ROW], "texts": [ROW], "first_tokens": ROW},
        {"kind": "interrupted", "message": f"A callback failed (ValueError: {ROW})."},
        {"kind": "failed", "message": ROW, "error": {"type": "E", "message": ROW, "shortage": {"texts": [ROW]}}},
    ],
    ids=lambda event: event["kind"],
)
def test_an_event_leaves_without_its_rows(event):
    line = outgoing.event_line(json.dumps(event).encode())
    assert ROW.encode() not in line and json.loads(line).keys() == event.keys()
