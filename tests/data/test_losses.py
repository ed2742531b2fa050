"""Rows that would be lost stop the load, and the sound files that look like such faults don't."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.data.rows import MAX_ROW_CHARACTERS

from .samples import CHAT, turn
from .test_files import table
from .test_shards import PACKERS, texts

TEXTS = [f"row {number}" for number in range(300)]
PAIRS = [{"prompt": text, "completion": f"{text}, answered"} for text in TEXTS]


def jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def csv(rows):
    return table([row.values() for row in rows], rows[0]).encode()


def parquet(rows, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue().to_pybytes()


def arrow(rows, writer=pa.ipc.new_stream):
    sink = pa.BufferOutputStream()
    columns = pa.Table.from_pylist(rows)
    with writer(sink, columns.schema) as file:
        file.write_table(columns, max_chunksize=100)
    return sink.getvalue().to_pybytes()


WRITERS = {
    "lines.jsonl": jsonl,
    "array.json": lambda rows: json.dumps(rows).encode(),
    "table.csv": csv,
    "table.parquet": parquet,
    "stream.arrow": arrow,
    "file.arrow": lambda rows: arrow(rows, pa.ipc.new_file),
    **{f"lines.jsonl.{ending}": lambda rows, pack=pack: pack(jsonl(rows)) for ending, pack in PACKERS.items()},
}
CANNOT_BE_JOINED = ("table.parquet", "file.arrow")


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_was_cut_short_is_refused(load, name):
    whole = WRITERS[name](PAIRS)
    assert load(whole, name) == PAIRS
    with pytest.raises(DataError, match="cut short|Copy (or export )?it again"):
        load(whole[:-8], name)


@pytest.mark.parametrize("end", [b"row 200", b"row 200,"])
def test_a_table_that_was_cut_between_cells_is_refused(load, end):
    with pytest.raises(DataError, match="line 202: .*cut short"):
        load(csv(PAIRS[:200]) + end, "data.csv")


@pytest.mark.parametrize("name", ["lines.jsonl", "table.csv"])
def test_a_whole_last_row_needs_no_line_end(load, name):
    assert load(WRITERS[name](PAIRS)[:-1], name) == PAIRS


def test_a_broken_line_that_has_its_end_is_only_a_bad_row(load, rejected):
    assert load(jsonl(PAIRS) + b'{"prompt": "ro\n') == PAIRS
    assert [row["line"] for row in rejected()] == [301]


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in CANNOT_BE_JOINED])
def test_joined_files_are_read_whole(load, name):
    assert load(WRITERS[name](PAIRS[:100]) + WRITERS[name](PAIRS[100:]), name) == PAIRS


@pytest.mark.parametrize("name", CANNOT_BE_JOINED)
@pytest.mark.parametrize("second", [PAIRS[100:200], PAIRS[200:]])
def test_files_that_cannot_be_joined_are_refused(load, name, second):
    with pytest.raises(DataError, match="several files joined"):
        load(WRITERS[name](PAIRS[100:200]) + WRITERS[name](second), name)


def test_text_that_names_a_format_is_no_joint(load):
    rows = [{"text": "PAR1PAR1 and ARROW1ARROW1"}]
    assert load(parquet(rows, compression="none"), "a.parquet") == load(WRITERS["file.arrow"](rows), "a.arrow") == rows


def test_a_cut_line_that_another_file_was_joined_to_is_refused(load):
    with pytest.raises(DataError, match="line 200: this line has a whole row after something else"):
        load(jsonl(PAIRS[:200])[:-9] + jsonl(PAIRS[200:]))


@pytest.mark.parametrize("mark", [b"", "\ufeff".encode()])
@pytest.mark.parametrize("ends", [(100, 200), (1, 2), (298, 299)])
def test_joined_files_need_no_last_line_end(load, mark, ends):
    first, second = ends
    parts = PAIRS[:first], PAIRS[first:second], PAIRS[second:]
    assert load(b"".join(mark + jsonl(part)[:-1] for part in parts)) == PAIRS


@pytest.mark.parametrize(("separator", "encoding"), [("\t", "utf-16"), (",", "utf-8")])
def test_a_table_that_was_saved_as_text_is_read_as_a_table(load, separator, encoding):
    sheet = f'prompt{separator}completion\r\none{separator}"two\nlines"\r\n'
    assert load(sheet.encode(encoding), "sheet.txt") == [{"prompt": "one", "completion": "two\nlines"}]


@pytest.mark.parametrize(
    "first", ["Text, images and sound", "Conversations, like rivers, wander.", "text", "prompt\tand more"]
)
def test_prose_is_not_taken_for_a_header(load, first):
    assert load(f"{first}\nmore\n".encode(), "prose.txt") == [{"text": first}, {"text": "more"}]


def test_a_cell_of_several_lines_before_an_empty_column_raises_no_alarm(load, caplog):
    assert load(b'prompt,completion,\nq,"two\nlines",\n', "data.csv") == [{"prompt": "q", "completion": "two\nlines"}]
    assert "quote" not in caplog.text


def test_a_stray_quote_is_named_when_the_last_column_is_empty(load, caplog):
    load(b'instruction,output,input\n"q,a,\n' + b"q,a,\n" * 20 + b'q",a,\n', "data.csv")
    assert "A quote on line 2" in caplog.text


def test_a_joined_table_with_its_columns_in_another_order_is_refused(load):
    with pytest.raises(DataError, match="line 302: this is a second header"):
        load(csv(PAIRS) + b"completion,prompt\nb,a\n", "data.csv")


def test_padding_and_empty_streams_may_lie_between_packed_streams(load):
    first = jsonl(PAIRS[:100])
    second = jsonl(PAIRS[100:])
    assert load(lzma.compress(first) + bytes(4) + lzma.compress(second), "a.jsonl.xz") == PAIRS
    assert load(b"".join(map(bz2.compress, (first, b"", second))), "a.jsonl.bz2") == PAIRS


@pytest.mark.parametrize("ending", PACKERS)
def test_a_later_stream_whose_start_is_damaged_is_refused(load, ending):
    stream = PACKERS[ending](jsonl(PAIRS))
    with pytest.raises(DataError, match="can't be unpacked"):
        load(stream + b"xx" + stream[2:], f"a.jsonl.{ending}")


@pytest.mark.versioned
def test_a_parquet_page_must_fit_its_checksum(load):
    whole = parquet(PAIRS, write_page_checksum=True, compression="none", write_statistics=False)
    assert load(whole, "a.parquet") == PAIRS
    with pytest.raises(DataError, match="checksum"):
        load(whole.replace(b"row 7", b"rXX 7"), "a.parquet")


@pytest.mark.parametrize(
    "usual, odd, cause",
    [
        ({"messages": CHAT}, {"text": "a"}, "shape is text"),
        ({"text": "a"}, {"messages": CHAT}, "shape is messages"),
        (PAIRS[0], {"instruction": "a", "output": "b"}, "shape is Alpaca"),
        (PAIRS[0], {**PAIRS[0], "system": "s"}, "is a conversation"),
        ({"messages": CHAT}, {"messages": [turn("user", [{"type": "audio"}]), CHAT[1]]}, "not text"),
    ],
)
@pytest.mark.parametrize("at", [0, 1100])
def test_a_sound_row_is_not_dropped_for_its_shape(load, usual, odd, cause, at):
    with pytest.raises(DataError, match=f"line {at + 1}: .*{cause}"):
        load([usual] * at + [odd] + [usual] * 200)


def test_a_broken_row_with_its_rendered_text_is_only_a_bad_row(load, rejected):
    assert load([*PAIRS, {"prompt": "a", "completion": "", "text": "Q: a A:"}]) == PAIRS
    assert [row["reason"] for row in rejected()] == ["'completion' is empty"]


@pytest.fixture
def folder(tmp_path, write):
    """Writes a folder of files that each hold one row, with the file's name as its text."""

    def folder(*names, at="set"):
        for name in names:
            row = [{"text": name}]
            write(csv(row) if name.endswith(".csv") else row, f"{at}/{name}")
        return tmp_path / at

    return folder


@pytest.mark.parametrize(
    "present, missing",
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "train-00001-of-00003"),
        (["train-00000-of-00003", "train-00001-of-00003"], "train-00002-of-00003"),
        (["part-0", "part-1", "part-3"], "part-2"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_a_missing_shard_is_named(folder, present, missing, pattern):
    with pytest.raises(DataError, match=f"{missing}.* is missing"):
        texts(folder(*(f"{name}.jsonl" for name in present)) / pattern)


@pytest.mark.parametrize(
    "stems",
    [
        ["train-1-of-2", "train-2-of-2"],
        ["part-1", "part-2"],
        ["data-2021", "data-2022", "data-2024"],
        ["data-2024-01-05", "data-2024-01-06", "data-2024-01-08"],
        ["train-100", "train-5000"],
    ],
)
def test_other_numbers_in_names_are_no_gap(folder, caplog, stems):
    names = [f"{stem}.jsonl" for stem in stems]
    assert texts(folder(*names)) == names
    assert "WARNING" not in caplog.text


def test_a_gap_that_may_be_meant_only_warns(folder, write, caplog):
    assert len(texts(folder("essay-1.jsonl", "essay-2.jsonl", "essay-4.jsonl"))) == 3
    write("", "spark/_SUCCESS")
    assert len(texts(folder("part-00000.json", "part-00002.json", at="spark"))) == 2
    assert caplog.text.count("numbers have a gap") == 2


def test_some_shards_may_be_chosen(folder):
    names = ["train-00000-of-00003.jsonl", "train-00002-of-00003.jsonl"]
    assert texts(folder(*names) / "train-0000[02]-*") == names
    assert texts(folder(*names) / names[0]) == names[:1]


@pytest.mark.versioned
@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_a_shard_that_is_a_dead_link_is_named(folder, pattern):
    shards = folder("part-0.jsonl")
    (shards / "part-1.jsonl").symlink_to("not-fetched")
    with pytest.raises(DataError, match="part-1.jsonl: it is a link to not-fetched"):
        texts(shards / pattern)


@pytest.mark.versioned
@pytest.mark.parametrize("path", ["", "*.jsonl", "train [1].jsonl", "train [1]*"])
def test_brackets_in_a_path_stand_for_themselves(folder, monkeypatch, path):
    shards = folder("train [1].jsonl", at="data [v2]")
    assert texts(shards / path) == ["train [1].jsonl"]
    monkeypatch.chdir(shards)
    assert texts(path or ".") == ["train [1].jsonl"]


@pytest.mark.versioned
@pytest.mark.parametrize("unread", ["train-b.csv", "train-b.zip"])
def test_rows_in_a_file_that_would_not_be_read_are_refused(folder, unread):
    with pytest.raises(DataError, match=f"{unread} (has rows like those of|is named like a shard)"):
        texts(folder("train-a.jsonl", unread))


def test_a_namesake_with_other_rows_is_no_copy(folder, write):
    write("text\na\nb\n", "set/train.csv")
    with pytest.raises(DataError, match="train.csv has rows like those of train.jsonl"):
        texts(folder("train.jsonl"))


@pytest.mark.versioned
def test_copies_metadata_and_other_splits_may_lie_beside_the_shards(folder, write, caplog):
    write('{"rows": 1}', "set/stats.json")
    write("Made in March.", "set/notes.txt")
    write("print(1)", "set/train.py")
    assert texts(folder("train.jsonl", "train.csv", "test.jsonl", "validation.csv")) == ["train.jsonl"]
    assert "WARNING" not in caplog.text


def test_a_file_named_like_an_index_is_read_if_it_has_rows(folder, write):
    write('{"seed": 1}', "set/config.json")
    assert texts(folder("city.json", "state.json") / "*.json") == ["city.json", "state.json"]


UNDER_A_CAP = """
import resource, sys, psutil, robust_trainer, robust_trainer.data.storage
cap = psutil.Process().memory_info().vms + (2 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(len(robust_trainer.load_sft_dataset(path)))
    except robust_trainer.DataError as error:
        print(error)
"""


@pytest.mark.versioned
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
def test_a_small_file_that_unpacks_past_the_limit_is_refused_under_a_cap_of_2_gb(tmp_path, write, cache):
    over = "a" * (MAX_ROW_CHARACTERS + 1)
    repeated = pa.table({"text": pa.DictionaryArray.from_arrays([0] * 2048, [over])})  # 33 GB, written out.
    pq.write_table(repeated, tmp_path / "a.parquet", compression="zstd", store_schema=False, write_statistics=False)
    packed = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), repeated.schema, options=packed) as file:
        file.write_table(repeated)
    bombs = [tmp_path / "a.parquet", tmp_path / "a.arrow"]
    for ending, pack in PACKERS.items():
        bombs.append(write(pack(b'{"text": "') + pack(b"a" * 2**22) * 600, f"a.jsonl.{ending}"))
    sound = write(gzip.compress(jsonl([{"text": "a" * 10_000}] * 2000)), "sound.jsonl.gz")
    environment = {**os.environ, "HF_DATASETS_CACHE": str(cache)}
    command = [sys.executable, "-c", UNDER_A_CAP, *bombs, sound]
    *refusals, rows = subprocess.check_output(command, env=environment, text=True).splitlines()
    for bomb, refusal in zip(bombs, refusals, strict=True):
        assert refusal.startswith(f"{bomb}, line 1: this row is over the limit of 16,000,000 characters")
    assert rows == "2000"


def test_parquet_that_repeats_a_long_prompt_within_the_limit_is_read(write):
    rows = [{"prompt": "a" * 100_000, "completion": text} for text in TEXTS]
    assert load_sft_dataset(write(parquet(rows), "a.parquet"))[:]["completion"] == TEXTS
