import json
import os
import subprocess
import sys

import datasets
import pytest

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.data import load as loader

GOOD = '{"text": "a"}\n'


def test_one_broken_line_is_set_aside_where_stock_fails(write, tmp_path, rejected, caplog):
    path = write(GOOD * 50 + '\n{"text": "b\n' + GOOD * 49)
    with pytest.raises(datasets.exceptions.DatasetGenerationError):
        datasets.Dataset.from_json(str(path))
    for _ in range(2):
        assert len(load_sft_dataset(path, output_dir=tmp_path / "run")) == 99
    reason = "the row is not valid JSON (Unterminated string starting at character 10)"
    assert rejected(tmp_path / "run") == [
        {"format_version": 1, "file": str(path), "line": 52, "reason": reason, "text": '{"text": "b'}
    ]
    assert caplog.text.count("1 of 100 rows are bad (1.00%) and were set aside") == 2


def test_above_one_percent_the_load_fails_and_still_lists_them(load, rejected):
    for _ in range(2):
        with pytest.raises(DataError, match="1 of 99 rows are bad.*line 99: 'text' is empty.*_robust"):
            load(GOOD * 98 + '{"text": NaN}')
    assert len(rejected()) == 1


@pytest.mark.parametrize(
    "name, head, bad, good, tail, line",
    [
        ("data.csv", b'prompt,completion\n"a\nb",c\n', b'"never closed,c', b"a,b\n", b'"a",b', 4),
        ("data.csv", b"prompt,completion\na,b\n", b"a, with a comma,b", b"a,b\n", b"a,b", 3),
        ("data.csv", b"prompt,completion\na,b\n", b"a", b"a,b\n", b"a,b", 3),
        ("data.csv", b"prompt,completion\na,b\n", b"a,", b"a,b\n", b"a,b", 3),
        ("data.json", b'[{"text":\n"a"},\n', b'{"text": oops}', b'{"text": "a"},\n', b'{"text": "a"}]', 3),
        ("data.json", b'[{"text":"a"},\n', b"null", b'{"text": "a"},\n', b'{"text": "a"}]', 2),
        ("data.jsonl", GOOD.encode(), b'{"text": "a", "text": "b"}', GOOD.encode(), GOOD.encode(), 2),
        ("data.csv", "text\ncafé\n".encode(), b"caf\xe9", "é\n".encode(), b"a", 3),
    ],
)
def test_a_bad_row_costs_only_itself(load, rejected, name, head, bad, good, tail, line):
    assert len(load(head + bad + b"\n" + good * 100 + tail, name)) == 102
    text = bad.decode(errors="surrogateescape").encode(errors="backslashreplace").decode()
    assert [(row["line"], row["text"]) for row in rejected()] == [(line, text)]


def test_files_of_one_name_keep_their_own_lists_until_mended(load, rejected, tmp_path):
    for name in ("a/data.jsonl", "b/data.jsonl"):
        load(GOOD * 99 + "oops\n", name, output_dir=tmp_path)
    assert len(rejected()) == 2
    load(GOOD * 100, "a/data.jsonl", output_dir=tmp_path)
    assert [row["file"] for row in rejected()] == [str(tmp_path / "b/data.jsonl")]


def test_folders_that_cannot_be_written(load, write, rejected, cache, caplog, monkeypatch):
    blocked = write("", "_robust")  # A file in the folder's place stops root too, as permissions would not.
    assert len(load(GOOD * 99 + "oops\n")) == 99
    assert len(rejected(cache / "robust_trainer")) == 1
    assert str(cache / "robust_trainer" / "_robust") in caplog.text
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", blocked)
    assert load(GOOD) == [{"text": "a"}]
    assert "Set HF_DATASETS_CACHE" in caplog.text


def test_a_change_of_the_same_size_and_time_is_seen(write):
    path = write(GOOD)
    times = path.stat()
    before = load_sft_dataset(path)
    os.utime(write(GOOD.replace("a", "b")), ns=(times.st_atime_ns, times.st_mtime_ns))
    after = load_sft_dataset(path)
    assert (before[0], after[0]) == ({"text": "a"}, {"text": "b"})
    assert before._fingerprint != after._fingerprint


def test_a_file_that_changes_while_it_is_read_is_not_cached(write, load, monkeypatch):
    convert_files = loader.convert_files
    with monkeypatch.context() as patch:
        patch.setattr(loader, "convert_files", lambda *given: write(GOOD * 2) and convert_files(*given))
        with pytest.raises(DataError, match="changed while"):
            load(GOOD)
    assert len(load(GOOD)) == 1


def test_the_cache_is_reused_unless_damaged(write, cache):
    path = write(GOOD * 3)
    fingerprint = load_sft_dataset(path)._fingerprint
    (arrow,) = cache.rglob("rows.arrow")
    written = arrow.stat().st_ino
    assert load_sft_dataset(path).cache_files == [{"filename": str(arrow)}] and arrow.stat().st_ino == written
    arrow.write_bytes(arrow.read_bytes()[:-30])
    again = load_sft_dataset(path)
    assert len(again) == 3 and again._fingerprint == fingerprint


def test_ranks_load_one_file_at_once(write, cache, rejected):
    path = write("".join(f'{{"text": "{i}"}}\n' if i % 200 else "oops\n" for i in range(20_000)))
    script = (
        "import datasets, json, sys, robust_trainer; print(flush=True); input();"
        "data = robust_trainer.load_sft_dataset(sys.argv[1]); print(json.dumps([data._fingerprint, data[:]['text']]))"
    )
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": {**os.environ, "HF_DATASETS_CACHE": str(cache)},
    }
    ranks = [subprocess.Popen([sys.executable, "-c", script, path], **options) for _ in range(2)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.write(b"\n")
        rank.stdin.flush()
    expected = [str(i) for i in range(20_000) if i % 200]
    results = [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks]
    assert results == [[load_sft_dataset(path)._fingerprint, expected]] * 2
    assert [row["line"] for row in rejected()] == list(range(1, 20_000, 200))
