"""Turns that are given in parts: reasoning, and images."""

import base64
import io
import shutil

import pytest
from PIL import Image

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.compat.vision import WHY_NO_IMAGES

from .samples import CHAT, call, turn

IMAGE = {"type": "image"}
needs_images = pytest.mark.skipif(bool(WHY_NO_IMAGES), reason="this trl trains on no images")


def text(words):
    return {"type": "text", "text": words}


def picture(width):
    """A PNG that is known by its width."""
    Image.new("RGB", (width, 4)).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "reasoning", "text": "r"}, text("c d")],
        [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "c d"}],
        [{"type": "thinking", "thinking": [text("r")]}, text("c d")],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "r"}]}, text("c d")],
    ],
)
def test_reasoning_goes_where_templates_read_it(load, parts):
    [row] = load([{"messages": [CHAT[0], turn("assistant", parts)]}])
    assert row["messages"][1] == turn("assistant", "c d", reasoning_content="r", thinking="r")


def test_reasoning_may_lead_to_a_call_but_is_no_answer(load):
    thought = [{"type": "reasoning", "text": "r"}]
    [row] = load([{"messages": [CHAT[0], turn("assistant", thought, tool_calls=[call("f", x=1)])]}])
    assert (row["messages"][1]["content"], row["messages"][1]["reasoning_content"]) == ("", "r")
    with pytest.raises(DataError, match="a turn of 'assistant' is empty"):
        load([{"messages": [CHAT[0], turn("assistant", thought)]}])


@needs_images
def test_images_are_found_from_the_data_file_and_placed_in_the_turns(write, tmp_path):
    write(picture(1), "set/1.png")
    write(picture(2), "set/2.png")
    inline = {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(picture(3)).decode()},
    }
    rows = [
        {"messages": CHAT},
        {"messages": CHAT, "images": ["1.png", "2.png"]},
        {"messages": [*CHAT, turn("user", "e <image>\nf"), CHAT[1]], "image": "2.png"},
        {"messages": [turn("user", [text("a"), inline]), CHAT[1]]},
    ]
    data = load_sft_dataset(write(rows, "set/rows.jsonl"))
    assert [[image.width for image in row["images"]] for row in data] == [[], [1, 2], [2], [3]]
    assert [[one["content"] for one in row["messages"][::2]] for row in data] == [
        ["a b"],
        [[IMAGE, IMAGE, text("a b")]],
        [[text("a b")], [text("e "), IMAGE, text("f")]],
        [[text("a"), IMAGE]],
    ]
    shutil.copytree(tmp_path / "set", tmp_path / "copy")
    write(picture(5), "copy/2.png")
    write(picture(1)[:40], "copy/1.png")
    copy = load_sft_dataset(tmp_path / "copy/rows.jsonl")
    assert (len(copy), copy[2]["images"][0].width, data[2]["images"][0].width) == (4, 5, 2)


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"messages": CHAT, "images": ["http://localhost/a.png"]}, "is a URL, and none is fetched"),
        ({"messages": [turn("user", "<image><image>"), CHAT[1]], "images": ["a.png"]}, "places for 2 images"),
    ],
)
def test_images_that_cannot_be_placed_are_named(load, row, cause):
    with pytest.raises(DataError, match=cause):
        load([row])
