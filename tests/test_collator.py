import inspect
import random

import pytest
import torch
import trl

from robust_trainer import ConfigError, DataCollatorForCompletionOnlyLM
from tests import tiny

pytestmark = pytest.mark.versioned

THEIRS = getattr(trl, "DataCollatorForCompletionOnlyLM", None)
CHAT = "<user> a <assistant> b <eos> <user> c <assistant> d e <eos>"


def trained_on(text, *templates, **options):
    words = tiny.tokenizer()
    labels = DataCollatorForCompletionOnlyLM(*templates, tokenizer=words, **options)([words(text)])["labels"][0]
    return " ".join(words.convert_ids_to_tokens(labels[labels != -100]))


def test_only_responses_are_trained_on():
    assert trained_on(CHAT, "<assistant>") == "d e <eos>"
    assert trained_on(CHAT, "<assistant>", "<user>") == "b <eos> d e <eos>"
    assert trained_on(CHAT + " <user> f", [5], [4]) == "b <eos> d e <eos>"


def test_neither_a_tools_turn_nor_a_later_question_is_trained_on():
    chat = "<user> a <assistant> b <eos> t t <assistant> c <eos> <user> q <assistant> d <eos>"
    assert trained_on(chat, "<assistant>", "<user>") == "b <eos> c <eos> d <eos>"


def test_a_missing_template_is_reported_once(caplog):
    words = tiny.tokenizer()
    batch = DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=words)([words("a b"), words("c")])
    assert (batch["labels"] == -100).all()
    assert caplog.text.count("lacks the tokens of response_template") == 1


def test_an_empty_template_is_refused():
    with pytest.raises(ConfigError, match="no tokens"):
        DataCollatorForCompletionOnlyLM("", tokenizer=tiny.tokenizer())


def test_the_columns_of_newer_trl_change_nothing():
    words = tiny.tokenizer()
    collator = DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=words)
    rows = [dict(words(text)) for text in (CHAT, "a <assistant> b")]
    extended = [
        {**row, "labels": row["input_ids"], "completion_mask": row["attention_mask"], "attention_mask": [1] * 20}
        for row in rows
    ]
    assert_same(collator(extended), collator(rows))


def test_padding_free_joins_the_rows():
    words = tiny.tokenizer()
    collator = DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=words, padding_free=True)
    batch = collator([words("<assistant> a"), words("b <assistant> c")])
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 2]]
    assert batch["labels"].tolist() == [[-100, 6, -100, -100, 8]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 5]
    assert (batch["cu_seq_lens_k"].dtype, batch["max_length_q"]) == (torch.int32, 3)


@pytest.mark.skipif(THEIRS is None, reason="this trl has removed its own")
@pytest.mark.filterwarnings("ignore")
def test_batches_equal_those_of_trl_where_the_turns_alternate():
    draw = random.Random(0)
    flattens = "padding_free" in inspect.signature(THEIRS).parameters
    tokenizers = [
        tiny.tokenizer(pad_token=pad, padding_side=side) for pad in ("<pad>", "<eos>") for side in ("left", "right")
    ]
    for _ in range(400):
        words = draw.choice(tokenizers)
        options = {
            "response_template": draw.choice(["<assistant>", "<assistant> a", "a a", [5]]),
            "instruction_template": draw.choice([None, "<user>", "<user> b", [4]]),
            "ignore_index": draw.choice([-100, -1]),
            "pad_to_multiple_of": draw.choice([None, 4]),
            **({"padding_free": draw.random() < 0.3} if flattens else {}),
        }
        texts = [draw.choices(["<user>", "<assistant>", "<eos>", "a", "b"], k=draw.randint(1, 14)) for _ in range(3)]
        rows = [dict(words(" ".join(text))) for text in texts]
        collator = DataCollatorForCompletionOnlyLM(tokenizer=words, **options)
        rows = [row for row in rows if alternates(row["input_ids"], collator)] or [dict(words(CHAT))]
        ours, theirs = (kind(tokenizer=words, **options)(rows) for kind in (DataCollatorForCompletionOnlyLM, THEIRS))
        for name in [name for name in ours if name.startswith(("cu_seq_lens", "max_length"))]:
            # trl 0.12 gives a flattened batch no bounds, and later ones give them a dimension that the kernel refuses.
            bounds = torch.as_tensor(ours.pop(name))
            assert torch.as_tensor(theirs.pop(name, bounds)).flatten().tolist() == bounds.flatten().tolist()
        assert_same(ours, theirs)


def alternates(ids, collator):
    if collator.instruction_token_ids is None:
        return True
    patterns = {"Q": collator.instruction_token_ids, "A": collator.response_token_ids}
    turns = "".join(kind for at in range(len(ids)) for kind, one in patterns.items() if ids[at : at + len(one)] == one)
    first_answer = next((at for at in range(len(ids)) if ids[at : at + len(patterns["A"])] == patterns["A"]), 0)
    is_empty = ids[first_answer + len(patterns["A"]) :][: len(patterns["Q"])] == patterns["Q"]  # trl slips there too.
    return not is_empty and "QQ" not in turns and "AA" not in turns


def assert_same(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)
