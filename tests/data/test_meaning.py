"""A column that changes what a row means is used or refused, and one that only describes it is left out."""

import datasets
import pytest

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.cli.sources import DataOptions

from .samples import CHAT
from .test_losses import WRITERS

PAIR = {"prompt": "a", "completion": "b"}
TEXT = {"text": "a"}
EVERY_READER = pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "table.csv", "table.parquet"])


@EVERY_READER
@pytest.mark.parametrize(
    "usual, last, cause",
    [
        ({"label": True}, {"label": False}, "'label' marks this answer as a bad one"),
        ({"label": 1}, {"label": 0}, "'label' marks this answer as a bad one"),
        ({"image": None}, {"image": "cat.png"}, "'image' holds media"),
        ({"images": None}, {"images": ["cat.png"]}, "'images' holds media"),
        ({"chosen": "b"}, {"chosen": "c"}, "'chosen' makes this preference data"),
        ({"input_ids": [1], "labels": None}, {"labels": [-100]}, "'labels' says which tokens to learn"),
    ],
)
def test_a_column_that_changes_the_meaning_is_refused_in_any_row(load, name, usual, last, cause):
    rows = [{**PAIR, **usual}] * 1100 + [{**PAIR, **usual, **last}]
    with pytest.raises(DataError, match=cause):
        load(WRITERS[name](rows), name)


@EVERY_READER
@pytest.mark.parametrize(
    "row, column, values",
    [
        (PAIR, "label", [True, True]),
        (PAIR, "label", [0, 1, 2]),
        (PAIR, "label", ["billing", "returns"]),
        (PAIR, "labels", ["billing", "returns"]),
        (PAIR, "image", [None, ""]),
        (PAIR, "chosen", ["b"]),
        (TEXT, "label", [0, 1]),
    ],
)
def test_a_column_that_only_describes_the_row_is_left_out(load, caplog, name, row, column, values):
    assert load(WRITERS[name]([{**row, column: value} for value in values]), name) == [row] * len(values)
    assert "WARNING" not in caplog.text


def test_an_empty_list_of_images_is_no_media(load):
    assert load([{"messages": CHAT, "images": []}]) == [{"messages": CHAT}]


def test_context_that_the_prompt_lacks_is_named(load, caplog):
    assert load([{**PAIR, "context": "a"}]) == [PAIR]
    assert "WARNING" not in caplog.text
    assert load([{**PAIR, "context": "more"}]) == [PAIR]
    assert "The column 'context' (line 1) is not part of" in caplog.text


def test_the_user_may_name_the_columns_to_keep(write, tmp_path):
    entry = {"path": str(write([{**PAIR, "label": False}])), "columns": list(PAIR)}
    rows, _ = DataOptions(datasets=[entry]).load(str(tmp_path), seed=0, evaluates=False)
    assert list(rows) == [{**PAIR, "source": "data"}]


@pytest.mark.versioned
def test_class_labels_are_read_as_their_names(tmp_path):
    rows = [{"prompt": "good film", "completion": "positive"}, {"prompt": "bad film", "completion": "negative"}]
    coded = datasets.Dataset.from_list(rows).class_encode_column("completion")
    coded.to_parquet(tmp_path / "a.parquet")
    coded.save_to_disk(tmp_path / "saved")
    assert list(load_sft_dataset(tmp_path / "a.parquet")) == list(load_sft_dataset(tmp_path / "saved")) == rows
