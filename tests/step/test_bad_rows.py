import json

import pytest
import torch
from datasets import Dataset

from robust_trainer import DataError
from tests import faults, tiny
from tests.preflight.cases import pad


class Files(torch.utils.data.Dataset):
    """Rows that are read one by one. Some can't be, and others spoil their batch."""

    def __init__(self, count, unreadable=(), uncollatable=()):
        self.rows = tiny.tokenizer()(tiny.texts(count))["input_ids"]
        self.unreadable, self.uncollatable = unreadable, uncollatable

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if index in self.unreadable:
            raise OSError(f"file {index} is cut short")
        return {"input_ids": ["?"] if index in self.uncollatable else self.rows[index]}


def on_files(folder, files, **options):
    skip = {"dataset_kwargs": {"skip_prepare_dataset": True}}
    epoch = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 50}
    return tiny.ours(folder, train_dataset=files, data_collator=pad, **skip, **{**epoch, **options})


def on_table(folder, files, **options):
    rows = Dataset.from_dict({"index": list(range(len(files)))})
    rows = rows.with_transform(lambda batch: {"input_ids": [files[index]["input_ids"] for index in batch["index"]]})
    return on_files(folder, rows, remove_unused_columns=False, **options)


def events(folder, kind):
    rows = map(json.loads, (folder / "_robust/events.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


@pytest.mark.versioned
@pytest.mark.parametrize("workers", [0, 1])
def test_bad_rows_are_left_out_and_named_once_and_the_resume_is_exact(tmp_path, workers):
    options = {
        "dataloader_num_workers": workers,
        "num_train_epochs": 2,
        "save_steps": 3,
        "per_device_train_batch_size": 67,
    }
    unbroken = tiny.trained(on_table(tmp_path, Files(200, [7], [150]), **options))
    assert sorted(row for event in events(tmp_path, "row_left_out") for row in event["rows"]) == [7, 150]
    assert "row 7 (OSError: file 7 is cut short)" in str(events(tmp_path, "row_left_out"))
    resumed = on_table(tmp_path / "again", Files(200, [7], [150]), **options)
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-3")), unbroken)


def test_a_micro_batch_of_one_bad_row_teaches_nothing(tmp_path):
    step = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1}
    whole = tiny.trained(on_table(tmp_path / "a", Files(100, [7]), per_device_train_batch_size=100, **step))
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 100, **step}
    alone = tiny.trained(on_table(tmp_path / "b", Files(100, [7]), **options))
    if tiny.TRANSFORMERS >= (4, 48):
        torch.testing.assert_close(tiny.weights(alone), tiny.weights(whole))


def test_over_one_in_a_hundred_stop_the_run_with_its_step_saved(tmp_path):
    with pytest.raises(DataError, match=r"of 200 rows can't be read or collated, which is over 1%.*accept_findings"):
        on_table(tmp_path, Files(200, range(1, 200, 20))).train()
    (saved,) = tmp_path.glob("checkpoint-*")
    with pytest.raises(DataError, match="They include the rows"):
        on_table(tmp_path, Files(200, range(1, 200, 20))).train(resume_from_checkpoint=True)
    assert list(tmp_path.glob("checkpoint-*")) == [saved]
    on_table(tmp_path / "mended", Files(200, [2])).train(resume_from_checkpoint=str(saved))
    on_table(tmp_path, Files(200, range(1, 200, 20)), accept_findings=["bad_rows"]).train(resume_from_checkpoint=True)


def test_in_a_small_dataset_the_error_comes_out_with_its_row_named(tmp_path, caplog):
    with pytest.raises(OSError, match="file 7"):
        on_table(tmp_path, Files(40, [7])).train()
    assert "row 7 (OSError" in caplog.text


def test_an_error_that_every_row_gives_is_no_rows_fault(tmp_path):
    files = Files(200)
    trainer = on_table(tmp_path, files)
    files.unreadable = range(200)
    with pytest.raises(OSError, match="cut short"):
        trainer.train()
    assert not events(tmp_path, "row_left_out")


def test_an_evaluation_goes_on_without_a_bad_row(tmp_path, caplog):
    trainer = on_table(tmp_path, Files(4), eval_dataset=Files(100, [7]), per_device_eval_batch_size=1)
    assert trainer.evaluate()["eval_loss"] > 0
    assert "Left out of evaluation, as it can't be read or collated: row 7 " in caplog.text


def test_a_resume_counts_a_streams_bad_row_once(tmp_path):
    def launch(**options):
        trainer = on_table(tmp_path, Files(200), max_steps=3, save_steps=1, **options)
        trainer.train_dataset = Stream()
        trainer.train(resume_from_checkpoint=True)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Files(200, uncollatable=[7]).__getitem__, range(200))

    launch(callbacks=[faults.At("on_step_end", 1, faults.pause)])
    launch()
    (event,) = events(tmp_path, "row_left_out")
    assert "the row {'input_ids': ['?']}" in event["message"]


@pytest.mark.versioned
def test_a_null_text_is_left_out_and_named(tmp_path):
    texts = tiny.texts(120)
    texts[5] = None
    trainer = tiny.trained(tiny.ours(tmp_path, train_dataset=Dataset.from_dict({"text": texts}), max_steps=1))
    assert len(trainer.train_dataset) == 119
    assert "row 5 (DataError: Its text is null.)" in (tmp_path / "_robust/events.jsonl").read_text()
