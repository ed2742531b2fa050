"""``dataset_text_field`` names the text's column in every source of the command."""

import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from robust_trainer import DataError
from robust_trainer.cli.sources import DataOptions
from tests import tiny
from tests.cli.test_sft import build, tokens, workplace  # noqa: F401

TEXTS = ["one, two", "café au lait", "three"]
ROWS = [{"id": str(number), "Body": text, "text": "a title"} for number, text in enumerate(TEXTS)]
TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def write(name, rows=ROWS, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding=encoding, newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(lines.encode()))
    elif path.suffix == ".txt":
        path.write_text("\n".join(row["Body"] for row in rows), encoding)
    else:
        path.write_text(json.dumps(rows, indent=1) if path.suffix == ".json" else lines)
    return name


def load(field="Body", **options):
    return DataOptions(**options).load("out", 0, False, field)


@pytest.mark.parametrize("ending", ["jsonl", "json", "jsonl.gz", "csv", "tsv", "parquet", "arrow", "txt"])
def test_every_format_gives_the_named_column(ending):
    train, held_out = load(dataset_name=write(f"a.{ending}"), eval_file=write(f"b.{ending}", ROWS[:1]))
    assert (train.to_dict(), held_out.to_dict()) == ({"Body": TEXTS}, {"Body": TEXTS[:1]})


def test_a_glob_and_a_folder_to_evaluate_on():
    for name in ("parts/1.csv", "parts/2.parquet", "parts/3.txt", "held/test.jsonl"):
        write(name)
    train, held_out = load(dataset_name="parts/*", eval_file="held")
    assert (train.to_dict(), held_out.to_dict()) == ({"Body": TEXTS * 3}, {"Body": TEXTS})


def test_the_entries_of_a_datasets_block():
    write("folder/train.jsonl")
    entries = [
        {"path": write("a.jsonl")},
        {"path": write("b.csv"), "columns": ["Body"]},
        {"path": write("c.parquet"), "columns": ["id", "Body"]},
        {"path": "folder", "columns": ["Body"]},
    ]
    sources = [name for name in ("a", "b", "c", "folder") for _ in TEXTS]
    assert load(datasets=entries)[0].to_dict() == {"Body": TEXTS * 4, "source": sources}
    for path in ("a.jsonl", "folder"):
        with pytest.raises(DataError, match=f"{path}.*no column 'Body'"):
            load(datasets=[*entries, {"path": path, "columns": ["text"]}])


def test_the_cache_keeps_the_columns_of_one_file_apart():
    name = write("a.jsonl")
    found = [load(field, dataset_name=name)[0][0] for field in ("Body", "id", None)]
    assert found == [{"Body": TEXTS[0]}, {"id": "0"}, {"text": "a title"}]


def test_the_rows_are_decoded_and_checked():
    name = write("a.csv", [*ROWS * 40, {"id": "9", "Body": " ", "text": "a title"}], "cp1252")
    assert load(dataset_name=name)[0].to_dict() == {"Body": TEXTS * 40}
    (rejected,) = Path("out/_robust").glob("rejected_*")
    assert json.loads(rejected.read_text())["reason"] == "'body' is empty"
    with pytest.raises(DataError, match="two keys are named 'body'"):
        load(dataset_name=write("b.jsonl", [{"Body": "a", "body": "b"}]))


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet", "arrow"])
def test_a_column_that_does_not_exist_is_named(ending):
    with pytest.raises(DataError, match=f"a.{ending}: it has no column 'bdy', only 'id', .*dataset_text_field"):
        load("bdy", dataset_name=write(f"a.{ending}"))


def test_conversations_stay_conversations_unless_a_column_of_text_is_named():
    name = write("a.jsonl", [{"messages": TURNS, "Body": "c"}])
    for field in ("messages", "absent"):
        assert load(field, dataset_name=name)[0][0] == {"messages": TURNS}
    assert load(dataset_name=name)[0][0] == {"Body": "c"}


@pytest.mark.versioned
@pytest.mark.parametrize("field", ["content", "prompt"])
def test_the_trainer_gets_the_tokens_that_a_column_named_text_gives(field):
    write("named.jsonl", [{field: text} for text in tiny.texts(20)])
    trainer = build(f"--dataset_name named.jsonl --eval_file named.jsonl --dataset_text_field {field}")
    assert tokens(trainer.train_dataset) == tokens(trainer.eval_dataset) == tokens(build().train_dataset)
