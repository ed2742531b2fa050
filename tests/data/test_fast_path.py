"""pyarrow's reading of a block must be that of the rows one by one."""

import json
import logging
import random
import re
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.data import arrow_files, files, json_lines, lines, load, sift

from .samples import CHAT, turn

SPACES = "".join(filter(str.isspace, map(chr, range(sys.maxunicode + 1))))
SHAPES = {
    "text": {"text": "a é", "id": 1, "meta": {"tags": ["x"], "score": 0.5}},
    "strings": {"Prompt": "a", "completion": "2024-01-01", "system": ""},
    "with system": {"prompt": "a", "completion": "b", "system": "s"},
    "sides": {"prompt": CHAT[:1], "completion": CHAT[1:]},
    "messages": {"messages": [turn("system", ""), *CHAT], "tools": []},
    "Alpaca": {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": []},
    "ShareGPT": {
        "conversations": [{"from": "Human", "value": "a", "weight": 0}, {"from": "gpt", "value": "b", "weight": 1}],
        "system": "s",
    },
}
TEXTS = [
    "",
    SPACES,
    "\u200b",
    "\0",
    "😀\n",
    "system",
    "user",
    "gpt",
    " bot",
    "tool",
    "narrator",
    json.dumps(CHAT),
    f"\xa0{CHAT}",
]
VALUES = [*TEXTS, None, 7, 1.5, True, [], [None], {}, [["q", "a"]], "\udc80", "\ud83d", float("nan"), 10**400]
KEYS = ["text", "TEXT ", "system", "input", "history", "role", "from", "value", "Content", "id", "", "\0", "\udc80"]
DAMAGE = [
    *(
        b"",
        b" ",
        b"\r",
        b"\n",
        b",",
        b"\0",
        b"\xff",
        b"\t",
        b"\xef\xbb\xbf",
        b"}",
        b'"',
        b"{}",
        b"}\n{",
        b"\\",
        b"null",
    ),
    *(b'"id": Inf, ', b'"id": -NaN, ', b'"text": null, ', b'"role": "user", ', b"\xed\xa0\x80", b"\\udc00"),
]


def changed(value, generator, values):
    """A copy with one value replaced or removed, or one key added."""
    if not value or not isinstance(value, dict | list):
        return generator.choice(values)
    value, choice = value.copy(), generator.random()
    at = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if choice < 0.1:
        del value[at]
    elif choice < 0.2 and values is VALUES and isinstance(value, dict):
        value[generator.choice(KEYS)] = generator.choice(values)
    elif isinstance(value[at], str) or (values is VALUES and choice < 0.3):
        value[at] = generator.choice(values)
    elif value[at] and isinstance(value[at], dict | list):
        value[at] = changed(value[at], generator, values)
    return value


def damaged(line, generator):
    at = generator.choice([0, len(line), line.rfind(b"{") + 1, generator.randrange(len(line))])
    return line[:at] + generator.choice(DAMAGE) + line[at + generator.choice([0, 0, 1]) :]


def skips_an_answer(row):
    turns = row.get("conversations", [])
    return any(turn.get("weight") == 0 and turn.get("from") in ("gpt", " bot", "assistant") for turn in turns)


def write_rows(path, row, generator):
    def numbered(index):  # So that a row out of its place shows.
        return json.loads(re.sub(r'"a\b', f'"a{index}', json.dumps(row)))

    rows = [numbered(index) for index in range(400)]
    for index in generator.sample(range(20, 400), 120):
        rows[index] = changed(rows[index], generator, TEXTS)
    if path.suffix == ".parquet":
        rows = [row for row in rows if not skips_an_answer(row)]  # With one such row, none is read in blocks.
        return pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=50)
    for index in generator.sample(range(20, 400), 12):
        rows[index] = changed(rows[index], generator, VALUES)
    texts = [row.get("text", "") if path.suffix == ".txt" else json.dumps(row) for row in rows]
    written = [f"{text}".encode(errors="surrogatepass") or b" " for text in texts]
    for index in generator.sample(range(20, 400), 8):
        written[index] = damaged(written[index], generator)
    path.write_bytes(b"\n".join(written))


def remove_row(path, index):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        pq.write_table(pa.concat_tables([table[:index], table[index + 1 :]]), path)
    else:
        written = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(written[:index] + written[index + 1 :]))


@pytest.fixture
def outcome(cache, caplog, rejected):
    def outcome(path):
        shutil.rmtree(cache, ignore_errors=True)
        caplog.clear()
        try:
            rows = load_sft_dataset(path, encoding="utf-8")[:]  # A stray byte in ASCII shows no encoding.
        except DataError as error:
            rows = str(error)
        return rows, rejected(), caplog.messages

    caplog.set_level(logging.INFO)
    return outcome


@pytest.mark.parametrize("shape", SHAPES)
def test_blocks_give_the_rows_rejects_and_messages_of_single_rows(tmp_path, monkeypatch, outcome, shape):
    monkeypatch.setattr(load, "MAX_BAD_PERCENT", 100)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 8000)
    monkeypatch.setattr(json_lines, "_FEWEST_LINES", 8)
    monkeypatch.setattr(json_lines, "_THREAD_BYTES", 2000)
    taken, convert_table = [], sift.convert_table
    monkeypatch.setattr(sift, "convert_table", lambda *a, **k: taken.append(convert_table(*a, **k)) or taken[-1])
    read_in_blocks = 0
    for seed, ending in enumerate(["jsonl", "jsonl", "parquet", *["txt"] * (shape == "text")]):
        write_rows(path := tmp_path / f"data.{ending}", SHAPES[shape], random.Random(f"{shape} {seed}"))
        while True:
            taken.clear()
            fast = outcome(path)
            with monkeypatch.context() as patch:
                for block in (json_lines._JsonLines, lines._TextLines, arrow_files._Records):
                    patch.setattr(block, "parse", lambda self: None)
                assert outcome(path) == fast
            if not (stop := re.search(r", line (\d+): ", str(fast[0]))):
                break
            remove_row(path, int(stop[1]) - 1)  # So that the rows after it are compared too.
        read_in_blocks += sum(len(parsed.indices) for parsed in taken)
    assert read_in_blocks > 400


@pytest.mark.parametrize("shape", SHAPES)
def test_only_the_lines_near_a_broken_one_are_converted_singly(write, monkeypatch, shape):
    singly, convert = [], sift.convert
    monkeypatch.setattr(sift, "convert", lambda *given: singly.append(given) or convert(*given))
    monkeypatch.setattr(files, "_CHUNK_BYTES", 20_000)
    sound = f"{json.dumps(SHAPES[shape])}\r\n" * 500
    assert len(load_sft_dataset(write(sound + "{oops}\n" + sound))) == 1000
    # The first block is read singly if it has something to warn of.
    assert len(singly) < json_lines._FEWEST_LINES + 200 * (shape == "ShareGPT")
