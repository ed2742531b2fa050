import bz2
import gzip
import json
import lzma
import tracemalloc

import datasets
import pyarrow as pa
import pytest

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.data import convert, files, is_data_file
from robust_trainer.data.rows import MAX_ROW_CHARACTERS

from .samples import CHAT, TOOL_ROWS
from .test_files import ROWS, TEXTS

PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


def texts(path):
    return load_sft_dataset(path)[:]["text"]


@pytest.mark.parametrize("ending", PACKERS)
def test_packed_files(load, ending):
    pack = PACKERS[ending]
    for (name, text), encoding in zip(TEXTS.items(), ["cp1252", "utf-16", "utf-8", "utf-8-sig"], strict=True):
        data = text.replace("\n", "\r\n").encode(encoding)
        assert load(pack(data[:40]) + pack(data[40:]), f"{name}.{ending}") == ROWS
    for damaged in (pack(data)[:-12], data):
        with pytest.raises(DataError, match=f"data.json.{ending}: it can't be unpacked"):
            load(damaged, f"data.json.{ending}")


@pytest.mark.parametrize(
    "name, head", [("a.jsonl", '\n{"text": "'), ("a.json", '[\n{"text": "'), ("a.csv", "text\n"), ("a.txt", "a\n")]
)
def test_a_bomb_stops_at_the_limit_on_a_row(load, name, head):
    bomb = PACKERS["zst"](head.encode()) + PACKERS["zst"](b"a" * 10**7) * 1000
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="line 2: this row is over the limit"):
            load(bomb, f"{name}.zst")
        assert tracemalloc.get_traced_memory()[1] < 8 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


def test_line_ends_and_the_first_accent_may_lie_in_any_chunk(load, rejected, caplog, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 64)
    content = '{"text": "a"}\r\n' * 200 + '{"text": "Un café déjà payé"}\r\noops\r\n'
    assert load(content.encode("cp1252")) == [{"text": "a"}] * 200 + [{"text": "Un café déjà payé"}]
    assert "read as cp1252, which gives 'café déjà payé'" in caplog.text and rejected()[0]["line"] == 202


def test_text_has_a_row_a_line(load, caplog):
    assert load('\ufeff a, "b \r\n\n007\x0c8', "a.txt") == [{"text": ' a, "b '}, {"text": "007\x0c8"}]
    assert "looks like JSON" not in caplog.text
    assert load(ROWS, "a.txt") and "looks like JSON" in caplog.text


@pytest.mark.parametrize("writer", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow(tmp_path, rejected, writer):
    table = pa.table({"messages": [CHAT] * 150 + [CHAT[:1]], "id": range(151)})
    with writer(str(path := tmp_path / "a.arrow"), table.schema) as file:
        file.write_table(table, max_chunksize=100)
    assert list(load_sft_dataset(path)) == [{"messages": CHAT}] * 150
    assert [row["line"] for row in rejected()] == [151]
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DataError, match="can't be read as Arrow"):
        load_sft_dataset(path)


@pytest.mark.versioned
def test_saved_folders(tmp_path, write):
    rows = datasets.Dataset.from_dict({"text": list("abcd")})
    datasets.DatasetDict(test=rows.select([0, 1]), train=rows).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    rows.save_to_disk(tmp_path / "one")
    write(b"left by a map", "one/cache-1.arrow")
    assert texts(tmp_path / "saved") == texts(tmp_path / "one") == list("abcd")
    assert texts(tmp_path / "saved/test") == list("ab")


@pytest.mark.versioned
def test_a_folder_is_divided_as_datasets_divides_it(tmp_path, write, caplog):
    for name in ("train-10.jsonl", "train-2.jsonl", "test.jsonl"):
        write([{"text": name}], f"set/{name}")
    (
        write("# A set", "set/README.md"),
        write("Free", "set/LICENSE.txt"),
        write("oops", "set/_robust/rejected_train.jsonl"),
    )
    assert texts(tmp_path / "set") == ["train-2.jsonl", "train-10.jsonl"]
    assert "WARNING" not in caplog.text
    write([{"text": "more"}], "set/more.jsonl")
    assert len(texts(tmp_path / "set")) == 2 and "1 files are not read, such as more.jsonl" in caplog.text
    write("---\nconfigs:\n- config_name: default\n  data_files: more.jsonl\n---\n", "set/README.md")
    assert texts(tmp_path / "set") == ["more"]


def test_each_shard_answers_for_its_own_rows(tmp_path, write, rejected, caplog):
    write("", "set/0.jsonl"), write("text\n" + "a\n" * 100, "set/9.csv")
    last = write(gzip.compress(b'{"text": "b"}\noops\n'), "set/10.jsonl.gz")
    assert is_data_file(str(tmp_path / "set/*"))
    for _ in range(2):
        assert texts(tmp_path / "set/**/*") == ["a"] * 100 + ["b"]
    assert [(row["file"], row["line"]) for row in rejected(tmp_path / "set")] == [(str(last), 2)]
    assert caplog.text.count(f"The first is on line 2 of {last}") == 2
    write(ROWS, "set/11.jsonl")
    with pytest.raises(DataError, match="11.jsonl: its shape is prompt/completion, and that of .*9.csv is text"):
        texts(tmp_path / "set/*")
    with pytest.raises(DataError, match="no data file matches"):
        texts(tmp_path / "set/*.parquet")


def test_tools_in_a_later_shard_are_kept(tmp_path, write):
    write(TOOL_ROWS[:1], "set/a.jsonl"), write(TOOL_ROWS[1:], "set/b.jsonl")
    assert json.dumps(list(load_sft_dataset(tmp_path / "set"))) == json.dumps(TOOL_ROWS)


def test_only_a_long_load_shows_progress(load, capsys, monkeypatch):
    monkeypatch.setattr(datasets, "is_progress_bar_enabled", lambda: True)
    monkeypatch.setattr(convert, "_QUIET_SECONDS", 3600)
    load(ROWS)
    assert "Reading data" not in capsys.readouterr().err
    monkeypatch.setattr(convert, "_QUIET_SECONDS", 0)
    load(ROWS * 2)
    assert "Reading data: 100%" in capsys.readouterr().err
