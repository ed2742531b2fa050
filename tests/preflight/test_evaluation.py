"""Every evaluation set is checked like the training set, and compared with it."""

import pytest
from datasets import Dataset

from robust_trainer import DataCollatorForCompletionOnlyLM, PreflightError
from tests import faults, tiny
from tests.preflight.cases import tokenized, words

pytestmark = pytest.mark.versioned
FRESH = [f"y {words(3 + count)} <eos>" for count in range(1, 5)]


def table(texts):
    return Dataset.from_dict({"text": texts})


def found(folder, **options):
    tiny.ours(folder, max_steps=1, **options).train()
    return faults.findings(folder)


def test_each_set_is_checked_and_named(tmp_path):
    sets = {"fine": table(FRESH), "long": table([words(70) + " <eos>", *FRESH]), "train_sample": tiny.rows(4)}
    said = found(tmp_path, eval_dataset=sets, max_length=32)
    assert list(said) == ["eval_answers_cut"]
    assert said["eval_answers_cut"].startswith("In the evaluation set 'long': 1 of 5 rows")


def test_a_set_without_labels_is_a_warning(tmp_path):
    collator = DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=tiny.tokenizer())
    data = table([f"a <assistant> {text}" for text in tiny.texts()])
    assert list(found(tmp_path, train_dataset=data, eval_dataset=table(FRESH), data_collator=collator)) == [
        "eval_no_labels"
    ]


def test_a_set_that_would_end_the_run_is_refused(tmp_path):
    held = tokenized([[6, 7, 99]])["train_dataset"]
    with pytest.raises(PreflightError, match="In the evaluation set: Token id 99"):
        found(tmp_path, **tokenized([[6, 7, 1]] * 4), eval_dataset=held, eval_strategy="epoch")


@pytest.mark.parametrize("packing", [False, True])
def test_all_rows_are_compared_not_a_sample(tmp_path, packing):
    train = table([*tiny.texts(24) * 40, FRESH[0], FRESH[1], FRESH[2]]).select([*range(960), 960, 961])
    said = found(tmp_path, train_dataset=train, eval_dataset=table(FRESH * 20), packing=packing, max_length=32)
    assert "40 of 80 rows are also trained on" in said["eval_overlap"]


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 50), reason="older trl packs the text of a formatting_func in other ways")
def test_a_formatting_func_may_read_any_column(tmp_path):
    train, held = (Dataset.from_dict({"tools": ["[]"] * len(some), "query": some}) for some in (tiny.texts(24), FRESH))
    options = {"formatting_func": lambda row: f"{row['tools']} {row['query']}", "packing": True, "max_length": 32}
    assert "eval_overlap" not in found(tmp_path, train_dataset=train, eval_dataset=held, **options)
