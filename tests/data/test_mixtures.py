"""A list of paths is a mixture, whose rows are trained on as they would be alone."""

import json

import pytest

from robust_trainer import DataError, load_sft_dataset
from robust_trainer.compat.mixtures import as_alone
from robust_trainer.data.source_names import source_names
from tests import faults, tiny

from .samples import CHAT, TOOL_ROWS, turn

SOURCES = {
    "chats": [{"messages": [turn("user", "m"), turn("assistant", "n"), turn("user", "o"), turn("assistant", "p")]}],
    "pages": [{"text": "q r s", "url": "left out"}],
    "alpaca": [{"instruction": "t", "output": "u", "history": [["v", "w"]]}],
    "strings": [{"prompt": "{ x ", "completion": "y z "}],
    "tools": TOOL_ROWS,
    "turns": [{"prompt": CHAT[:1], "completion": CHAT[1:], "id": 1}],
}


@pytest.fixture
def paths(write):
    return {name: write(rows, f"{name}.jsonl") for name, rows in SOURCES.items()}


@pytest.mark.versioned
@pytest.mark.parametrize("names", ["chats tools", "tools strings", " ".join(SOURCES)])
def test_each_row_reads_back_as_it_does_alone(paths, names):
    def filled(row):
        return {column: value for column, value in row.items() if value}

    mixture = load_sft_dataset([paths[name] for name in names.split()])
    alone = [{**filled(row), "source": name} for name in names.split() for row in load_sft_dataset(paths[name])]
    assert [filled(as_alone(row)) for row in mixture] == alone


def test_a_changed_file_changes_the_mixture(paths, write):
    both = [paths["chats"], paths["pages"]]
    assert load_sft_dataset(both)[1]["text"] == "q r s"
    write([{"text": "q r t"}], "pages.jsonl")
    assert load_sft_dataset(both)[1]["text"] == "q r t"
    with pytest.raises(DataError, match="or a list of those"):
        load_sft_dataset([])


@pytest.mark.parametrize(
    "given, names",
    [
        ("/a/chats.jsonl.gz team/Support-v1.5 /a/part-*.csv", "chats Support-v1.5 part"),
        ("/a/x/train.jsonl /a/y/train.jsonl /a/z.txt", "x-train y-train z"),
        ("/a/data/train.jsonl /b/data/train.jsonl", "a-train b-train"),
        ("a.jsonl a.csv a-2.txt a.jsonl", "a a-3 a-2 a-4"),
        ("/a/q&a(1).csv /a/shards/*.parquet .", "q-a-1 shards data"),
    ],
)
def test_sources_get_short_names_of_their_own(given, names):
    assert source_names(given.split()) == names.split()


def trained_rows(trainer):
    """Each sequence that the collator makes, in order: its tokens, and those with a label."""
    loader = trainer.get_train_dataloader()
    batches = [loader.collate_fn([row]) for row in loader.dataset]
    pairs = [pair for batch in batches for pair in zip(batch["input_ids"], batch["labels"], strict=True)]
    return [(ids.tolist(), labels[labels >= 0].tolist()) for ids, labels in pairs]


@pytest.mark.versioned
@pytest.mark.parametrize(
    "options", [{}, {"assistant_only_loss": True, "max_length": 11}], ids=["defaults", "answers only"]
)
def test_each_row_is_trained_on_as_it_is_alone(paths, tmp_path, caplog, options):
    def alone(name):
        is_plain = name in ("pages", "strings")
        settings = {**options, "assistant_only_loss": False, "completion_only_loss": name == "strings"}
        return tiny.ours(
            tmp_path, train_dataset=load_sft_dataset(paths[name]), **(settings if is_plain and options else options)
        )

    names = ["pages", "chats", "alpaca", "strings", "chats"]
    expected = {name: trained_rows(alone(name)) for name in set(names)}
    mixture = load_sft_dataset([paths[name] for name in names])
    caplog.clear()
    trainer = tiny.ours(tmp_path, train_dataset=mixture, eval_dataset=mixture.select([2, 0]), max_steps=1, **options)
    assert trained_rows(trainer) == [row for name in names for row in expected[name]]
    assert trainer.train().global_step == 1 and trainer.evaluate()["eval_loss"] > 0
    [event] = faults.events(tmp_path, "preflight")
    sizes = {
        size["name"]: (size["rows"], size["tokens"], size["tokens_left_out"]) for size in event["summary"]["sources"]
    }
    assert list(sizes) == [*names[:4], "chats-2"]
    assert sizes["chats"] == ((1, 11, 1) if options else (1, 12, 0))
    assert not [event for event in faults.events(tmp_path, "preflight_finding") if "unchecked" in event["finding"]]


@pytest.mark.skipif(tiny.TRL < (0, 19), reason="this trl can't pack a mixture's masked prompts")
@pytest.mark.parametrize("held_out", [[6, 7], [5, 7]], ids=["apart", "one shared"])
def test_a_packed_mixtures_pairs_overlap_only_if_their_texts_do(tmp_path, held_out):
    files = {"alpaca": "instruction output", "pairs": "prompt completion"}
    for name, columns in files.items():
        rows = [dict(zip(columns.split(), (f"{letter} ", "z"), strict=True)) for letter in "abcd"]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    mixture = load_sft_dataset([tmp_path / f"{name}.jsonl" for name in files])
    sets = {"train_dataset": mixture.select(range(6)), "eval_dataset": mixture.select(held_out)}
    tiny.ours(tmp_path / "run", packing=True, eval_strategy="steps", max_steps=1, **sets).train()
    said = (tmp_path / "run/_robust/events.jsonl").read_text()
    assert ("1 of 2 rows are also trained on" in said, "eval_overlap" in said) == (5 in held_out,) * 2
