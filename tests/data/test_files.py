import codecs
import csv
import io
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.data import is_data_file, json_files
from robust_trainer.data.rows import MAX_DEPTH, MAX_ROW_CHARACTERS

PAIRS = [
    ("Un café, s’il vous plaît, et une crème brûlée après le déjeuner", "None"),
    ('Say "it";\nagain', "007"),
    ("Déjà été: ", "1.10"),
    ("NA", "null"),
]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
QUICK = settings(
    max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


TEXTS = {
    "data.csv": table(),
    "data.TSV": table(delimiter="\t"),
    "data.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "data.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_line_ends_and_blank_rows_read_the_same(load, name, encoding):
    for end in ("\n", "\r\n", "\r"):
        assert load(f"\n{TEXTS[name]}\n  \n".replace("\n", end).encode(encoding), name) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        table(delimiter=";"),
        table(delimiter="|"),
        table(delimiter="\t"),
        table(quoting=csv.QUOTE_ALL),
        table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
        table(header=(" PROMPT", "Completion ")),
        table([(*pair, "") for pair in PAIRS], ("prompt", "completion", "")) + ",,\n",
        table([(7, b, a) for a, b in PAIRS], ("", "completion", "prompt")),
        "sep=;\n" + table(delimiter=";"),
        'Export, "March\n,\n' + table(),
        "Text\n\n" + table(),
        table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    ],
)
def test_spreadsheet_habits_read_the_same(load, text):
    assert load(text, "data.csv") == ROWS


def test_stock_changes_the_cells_that_we_keep(write, load):
    text = "prompt,completion\na,007\nb,1.10\nc,None\n"
    assert datasets.Dataset.from_csv(str(write(text, "data.csv")))[:]["completion"] == [7.0, 1.1, None]
    assert [row["completion"] for row in load(text, "data.csv")] == ["007", "1.10", "None"]


def test_json_numbers_keep_their_spelling(load):
    assert load('{"text": 1.10}\n{"text": 1e3}\n{"text": 7}') == [{"text": text} for text in ("1.10", "1e3", "7")]


def test_one_column_has_no_separator(load):
    assert load('text\na, b; c\n"d, e"\n', "data.csv") == [{"text": "a, b; c"}, {"text": "d, e"}]
    assert load("```csv\ntext\na\n```\n", "data.csv") == [{"text": "a"}]


def test_unquoted_tsv_may_start_a_cell_with_a_quotation(load):
    assert load('prompt\tcompletion\n"Go" he said\tb\n', "data.tsv") == [{"prompt": '"Go" he said', "completion": "b"}]


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
@pytest.mark.parametrize(
    "text", [json.dumps(ROWS), "\n".join(json.dumps(row, indent=1) for row in ROWS), TEXTS["data.jsonl"]]
)
def test_json_layout_comes_from_the_content(load, name, text):
    assert load(text, name) == ROWS


@QUICK
@given(
    st.lists(st.text('ab"\\,;\t\n[]{} é😀', min_size=1).map("x{}".format), min_size=1, max_size=6), st.integers(4, 40)
)
def test_any_text_survives_any_format_and_chunk_boundary(load, monkeypatch, texts, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    rows = [{"prompt": text, "completion": text} for text in texts]
    assert load(json.dumps(rows), "data.json") == load(rows) == rows
    assert load(table([(text, text) for text in texts], delimiter=";"), "data.csv") == rows


@QUICK
@given(st.sampled_from(sorted(TEXTS)), st.integers(0, 200), st.integers(0, 9), st.binary(max_size=4))
def test_damage_gives_rows_or_our_error(load, name, at, cut, junk):
    sound = TEXTS[name].encode()
    try:
        rows = load(sound[:at] + junk + sound[at + cut :], name)
    except DataError as error:
        assert name in str(error)
    else:
        assert rows and all(row["prompt"] and row["completion"] for row in rows)


def test_parquet(tmp_path):
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table({"Prompt": ["a", None, "b"], "COMPLETION": [7, None, 8]}), path)
    assert list(load_sft_dataset(path)) == [{"prompt": "a", "completion": "7"}, {"prompt": "b", "completion": "8"}]
    pq.write_table(pa.table({"text": ["a", None], "id": [1, 2]}), path)
    with pytest.raises(DataError, match="line 2: 'text' is empty"):
        load_sft_dataset(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ["😀😀 ±±§", "àéîõü ÀÉÎ", "\x1b[0m x", "# coding: cp1252 é", "😀" * 9000], ids=range(5)
)
def test_unicode_that_looks_like_noise_is_still_unicode(load, text, encoding):
    rows = [{"prompt": "Repeat this.", "completion": text}, *ROWS]
    assert load("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows).encode(encoding)) == rows


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_that_is_taken_for_utf8_is_refused_and_not_read_with_its_zeros(load, encoding):
    with pytest.raises(DataError, match="fit no known shape"):
        load("text\n\x1b[0m\x01\x02x".encode(encoding), "data.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("text", ["cafés", "Größe für 5 €", "Hyvää päivää, äiti"])
def test_a_first_accent_may_come_late(load, caplog, text, encoding):
    content = "text\n" + f"{'plain ' * 200}\n" * 1000 + text
    assert load(content.encode(encoding), "data.csv")[-1] == {"text": text}
    assert ("read as cp1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("at", [50, 999])
@pytest.mark.parametrize("between", [b",\n", b","])
def test_one_damaged_byte_costs_a_large_utf8_file_one_row(load, rejected, at, between):
    text = "café " + "plain " * 200
    rows = [json.dumps({"text": text}, ensure_ascii=False).encode()] * 1000
    rows[at] = rows[at].replace(b"\xa9", b"")
    assert load(b"[" + between.join(rows) + b"]", "data.json") == [{"text": text}] * 999
    assert len(rejected()) == 1


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("written, given", [("utf-8", "utf-8"), ("utf-8", "cp1252"), ("utf-16-le", "utf-16-le")])
def test_a_byte_order_mark_is_not_data_when_an_encoding_is_given(load, name, written, given):
    assert load(f"\ufeff{TEXTS[name]}".encode(written), name, encoding=given) == ROWS


def test_a_guessed_encoding_is_said_on_every_load(load, caplog):
    for _ in range(2):
        load("text\nUn café déjà payé\n".encode("cp1252"), "data.csv")
    assert caplog.text.count("read as cp1252, which gives 'café déjà payé'") == 2


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("data.csv", "", "no rows"),
        ("data.csv", "prompt,completion\n", "no rows"),
        ("data.json", "[]", "no rows"),
        ("data.csv", "question;answer\na;b\n", r"\('question', 'answer'\) fit no known shape"),
        ("data.csv", "text,Text\na,b\n", "line 1: two columns are named 'text'"),
        ("data.json", json.dumps({"data": ROWS}, indent=1), r"\('data'\) fit no known shape.*top-level"),
        ("data.json", TEXTS["data.json"][:-20], "line 14: .*cut short"),
        ("data.json", TEXTS["data.json"].replace("},", ",", 1), "line 2: .*brackets don't match"),
        ("data.jsonl", "{'text': 'a'}\n", "line 1: the row is not valid JSON"),
        ("data.csv", b"PK\x03\x04", "Excel"),
        ("data.csv", codecs.BOM_UTF16_LE + b"a\0b", "can't be decoded"),
        ("data.jsonl", "version https://git-lfs", "Git LFS"),
        ("data.parquet", "text\n", "can't be read as Parquet"),
        ("data.txt", "Some words\0and some more of them", "zero bytes"),
        ("data.parquet.gz", "", "Unpack it"),
        ("data.xlsx", "", "format is unknown"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(load, name, content, cause):
    with pytest.raises(DataError, match=cause):
        load(content, name)


def test_bad_arguments(tmp_path, load):
    with pytest.raises(DataError, match="no such file"):
        load_sft_dataset(tmp_path / "absent.csv")
    with pytest.raises(DataError, match="has no data files"):
        load_sft_dataset(tmp_path)
    with pytest.raises(DataError, match="encoding='ansi!' is unknown"):
        load(ROWS, encoding="ansi!")


@pytest.mark.parametrize(
    "name, layout", [("data.jsonl", '\n{"text":"%s"}'), ("data.json", '[\n{"text":"%s"}]'), ("data.csv", "text\n%s")]
)
def test_row_size_limit(load, name, layout):
    usual_limit = csv.field_size_limit()
    assert len(load(layout % ("a" * (MAX_ROW_CHARACTERS - 11)), name)[0]["text"]) == MAX_ROW_CHARACTERS - 11
    with pytest.raises(DataError, match="line 2: this row is over the limit of 16,000,000 characters"):
        load(layout % ("a" * (MAX_ROW_CHARACTERS + 1)), name)
    assert csv.field_size_limit() == usual_limit


def test_nesting_limit(load):
    def nested(depth):
        return '{"text": "%s", "more": %s}' % ("[" * 99, "[" * (depth - 1) + "]" * (depth - 1))  # noqa: UP031

    assert load(nested(MAX_DEPTH)) == [{"text": "[" * 99}]
    for text, name in [
        (f"{nested(2)}\n{nested(MAX_DEPTH + 1)}", "data.jsonl"),
        (f"[\n{nested(100_000)}]", "data.json"),
        ("messages\n" + "[" * 100_000, "data.csv"),
    ]:
        with pytest.raises(DataError, match="line 2: this row is nested over the limit of 64"):
            load(text, name)


def test_is_data_file(tmp_path, write):
    (tmp_path / "folder.parquet").mkdir()
    assert all(map(is_data_file, ["absent/train.JSONL", "a.tsv", str(write("", "sheet.xlsx"))]))
    assert not any(map(is_data_file, ["team/set-v1.5", "imdb", "", "hf://a/b.csv", str(tmp_path / "folder.parquet")]))


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize("opens, closes", [((10, 1), (40, 1)), ((10, 0), (11, 0)), ((10, 0), (40, 1))])
def test_a_stray_quote_that_a_later_one_closes_is_named(load, caplog, separator, opens, closes):
    rows = [[f"question {index}", f"answer {index}"] for index in range(300)]
    rows[opens[0]][opens[1]], rows[closes[0]][closes[1]] = '"Well he began', 'about 12"'
    load("\n".join(map(separator.join, [("prompt", "completion"), *rows])), "data.csv")
    assert f"A quote on line 12 runs to line {closes[0] + 2}" in caplog.text


def test_a_stray_quote_in_a_table_of_one_column_is_named(load, caplog):
    load('text\n"Well\n' + "a\n" * 9 + '12"\n' + "a\n" * 99, "data.csv")
    assert "A quote on line 2 runs to line 12" in caplog.text


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("cell", ["Dear Ann,\nWell, yes\nNo, never", "def f():" + "\n\tpass" * 9, "a\n\nb" * 9])
def test_cells_of_several_lines_raise_no_alarm(load, caplog, delimiter, cell):
    assert load(table([("a", "b")] * 99 + [("a", cell)], delimiter=delimiter), "data.csv")[-1]["completion"] == cell
    assert load(table([(cell,)] * 20, ["text"]), "data.csv") == [{"text": cell}] * 20
    assert "WARNING" not in caplog.text
