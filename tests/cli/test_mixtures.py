"""The ``datasets:`` block: which rows it takes of each source, and what it says of them."""

import collections
import json
from pathlib import Path

import datasets
import pytest

from robust_trainer import ConfigError, DataError
from robust_trainer.checkpoints import manifest
from robust_trainer.cli import main, sft
from robust_trainer.cli.sources import DataOptions
from robust_trainer.formats import MANIFEST_FILE
from tests import faults, tiny
from tests.data.samples import CHAT, TOOL_ROWS, turn

from .test_sft import Steps, argv, build, tokens, workplace  # noqa: F401


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def numbered(name, count):
    return write(f"{name}.jsonl", [{"text": f"{name} {number}"} for number in range(count)])


def loaded(entries, seed=0, **options):
    return DataOptions(datasets=entries, **options).load("out", seed, evaluates=False)


def test_a_fraction_is_a_sample_that_the_seed_chooses():
    entries = [{"path": numbered("large", 200), "fraction": 1}, {"path": numbered("small", 10), "fraction": 1}]
    one, same, other = (list(loaded(entries, seed)[0]["text"]) for seed in (0, 0, 1))
    assert one == same != other and len(set(one)) == 20
    # A later release must take the same rows, or no run could be resumed.
    assert [int(text.split()[1]) for text in one[:6]] == [3, 11, 13, 20, 92, 108]


def test_rows_are_repeated_only_after_some_are_held_out():
    entries = [
        {"path": numbered("large", 200), "fraction": 2},
        {"path": numbered("small", 20), "fraction": 1, "repeat": 2.5},
    ]
    whole, _ = loaded(entries)
    assert collections.Counter(whole["source"]) == {"large": 100, "small": 50}
    train, held = loaded(entries, eval_fraction=0.25)
    assert len(held) == len(set(held["text"])) == 30 and set(held["source"]) == {"large", "small"}
    assert list(train["text"]) == [text for text in whole["text"] if text not in set(held["text"])]
    assert {count for text, count in collections.Counter(train["text"]).items() if "small" in text} == {2, 3}


def test_each_source_that_is_large_enough_has_a_row_held_out():
    entries = [{"path": numbered("large", 60)}, {"path": numbered("small", 10)}]
    for seed in range(6):
        assert set(loaded(entries, seed, eval_fraction=0.1)[1]["source"]) == {"large", "small"}


@pytest.mark.parametrize("repeat", [0, 0.5, "often", "inf"])
def test_a_repeat_below_one_is_refused(repeat):
    with pytest.raises(ConfigError, match=f"repeat={repeat} of rows.jsonl"):
        loaded([{"path": "rows.jsonl", "repeat": repeat}])


@pytest.mark.versioned
def test_datasets_that_the_loader_has_not_read_are_mixed_with_files():
    sharegpt = [{"from": "user", "value": "a b"}, {"from": "assistant", "value": "c d"}]
    padded = [turn("user", "e", name="n"), turn("assistant", "f")]
    datasets.Dataset.from_list([{"conversations": sharegpt, "id": 1}]).save_to_disk("one")
    datasets.Dataset.from_list([{"messages": padded, "id": "x", "source": 7, "tools": "[]"}]).save_to_disk("two")
    saved = [{"path": name, "split": "train[:1]"} for name in ("one", "two")]
    rows, _ = loaded([*saved, {"path": write("tools.jsonl", TOOL_ROWS)}])
    assert [row["messages"] for row in rows] == [CHAT, padded, *(row["messages"] for row in TOOL_ROWS)]
    assert [row["source"] for row in rows] == ["one", "two", "tools", "tools", "tools"]
    assert "id" not in rows.column_names


def test_streams_get_their_source_and_must_have_one_shape():
    write("a/train.jsonl", [{"text": "a"}])
    write("b/train.jsonl", [{"text": "b"}])
    write("c/train.jsonl", [{"messages": CHAT}])
    rows, _ = loaded([{"path": "a"}, {"path": "b", "repeat": 2}, {"path": numbered("d", 1)}], streaming=True)
    assert [row["source"] for row in rows] == ["a", "b", "b", "d"]
    with pytest.raises(DataError, match="a has text; c has messages"):
        loaded([{"path": "a"}, {"path": "c"}], streaming=True)


def test_a_run_that_an_earlier_release_began_keeps_the_first_rows(tmp_path):
    write("few.jsonl", [{"text": "z y x <eos>"}] * 4)
    block = "datasets: [{path: rows.jsonl, fraction: 1}, {path: few.jsonl, fraction: 1}]\nsave_steps: 1\n"
    mirror = f"--checkpoint_mirror file://{tmp_path}/mirror"
    sample = tokens(build(yaml=block).train_dataset)
    Path("out/checkpoint-0").mkdir(parents=True)  # As stock leaves one, which makes the command take the first rows.
    first = build(mirror, block)
    Path("out/checkpoint-0").rmdir()
    head = tokens(first.train_dataset)
    assert head[:4] == tokens(build().train_dataset)[:4] != sample[:4]
    first.add_callback(Steps(fail_at=1))
    with pytest.raises(RuntimeError, match="injected"):
        first.train()
    for path in Path().glob(f"*/checkpoint-1/{MANIFEST_FILE}"):  # Release 0.2 wrote the same, but for one key.
        content = json.loads(path.read_text())
        assert content["settings"].pop("edition")
        path.write_text(json.dumps(manifest.with_digest({key: content[key] for key in content if key != "digest"})))

    elsewhere = build(f"{mirror} --output_dir elsewhere", block)
    assert tokens(elsewhere.train_dataset) == head
    sft.run(elsewhere)
    assert faults.events(Path("elsewhere"), "fetched") and not faults.events(Path("elsewhere"), "setting_changed")
    assert tokens(build("--output_dir elsewhere", block).train_dataset) == head
    assert tokens(build("--output_dir elsewhere --overwrite_output_dir", block).train_dataset) == sample


def test_check_passes_on_any_shapes_and_counts_each_source(caplog):
    write("chats.jsonl", [{"messages": [turn("user", letter), CHAT[1]]} for letter in tiny.LETTERS[:20]])
    write("alpaca.jsonl", [{"instruction": letter, "output": "e"} for letter in "abcd"])
    write("pages.jsonl", [{"body": f"x {letter}"} for letter in "abcdefgh"])
    block = """\
datasets:
- {path: chats.jsonl, fraction: 1}
- {path: alpaca.jsonl, fraction: 1, repeat: 2}
- {path: pages.jsonl, fraction: 1}
"""
    assert main(["check", *argv("--eval_fraction 0.2 --dataset_text_field body", block)]) == 0
    assert "eval_overlap" not in caplog.text
    assert "chats: used 7 rows (49 tokens); held out 1 rows (7 tokens); left out 12 rows (84 tokens)" in caplog.text
    assert "alpaca: used 3 rows (18 tokens), repeated to 6 rows; held out 1 rows" in caplog.text
    assert "source alpaca: 6 rows and 36 tokens; left out 0 rows and 0 tokens" in caplog.text
