"""Where a finding about the data is severe enough to stop the run, and where it only warns."""

import pytest
from datasets import Dataset

from robust_trainer import DataCollatorForCompletionOnlyLM, PreflightError
from robust_trainer.sft.source import Source
from tests import tiny

from .cases import alarms, chat, chats, examine, judge, pad, tokenized, words
from .test_model import BEST


def test_most_answers_lost_is_one_stop_that_can_be_accepted(tmp_path):
    collator = DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=tiny.tokenizer())
    options = {"max_length": 16, "max_steps": 1, "data_collator": collator, "per_device_train_batch_size": 12}
    data = chats([chat(question=words(30))] * 8 + [chat()] * 4)
    with pytest.raises(PreflightError, match=r'accept_findings=\["answers_lost"\]'):
        tiny.ours(tmp_path, train_dataset=data, **options).train()
    tiny.ours(tmp_path, train_dataset=data, accept_findings=["answers_lost"], **options).train()
    long_tail = chats([chat(question=words(30))] * 8 + [chat()] * 8)
    assert "stop" not in alarms(judge(tmp_path, train_dataset=long_tail, **options)[1]).values()


def test_rows_without_labels_stop_unless_the_user_masked_them(tmp_path):
    collator = DataCollatorForCompletionOnlyLM("<assistant>", tokenizer=tiny.tokenizer())
    data = Dataset.from_dict({"text": ["a b <eos>"] * 8 + ["a <assistant> b <eos>"]})
    assert alarms(judge(tmp_path, train_dataset=data, data_collator=collator)[1]) == {"rows_without_labels": "stop"}
    own = tokenized([[6, 7, 1]] * 9, [[-100] * 3] * 8 + [[6, 7, 1]])
    assert alarms(judge(tmp_path, **own)[1]) == {"rows_without_labels": "warn"}


def shifting(rows):
    batch = pad(rows)
    return {**batch, "labels": batch["labels"].roll(-1, 1)}


def test_a_masked_end_stops_only_completions(tmp_path):
    with pytest.raises(PreflightError, match="in the rows, but masked"):
        tiny.ours(tmp_path, **tokenized([[6, 7, 8, 1]] * 2, [[-100, -100, 8, -100]] * 2)).train()
    plain = tokenized([[6, 7, 8, 1]] * 2, [[6, 7, 8, -100]] * 2)
    shifted = tokenized([[6, 7, 8, 1]] * 2, [[-100, -100, -100, 1]] * 2) | {"data_collator": shifting}
    for options in (plain, shifted):
        assert set(alarms(judge(tmp_path, **options)[1]).values()) == {"warn"}


def test_an_end_that_cannot_be_learned_stops_only_chats(tmp_path):
    for data, policy in ((chats([chat()] * 2), "stop"), (tiny.rows(2), "warn")):
        net = tiny.model()
        net.lm_head.requires_grad_(False).weight[1] = 0
        assert alarms(judge(tmp_path, model=net, train_dataset=data)[1]) == {"end_unlearnable": policy}


@pytest.mark.versioned
@pytest.mark.parametrize(("other", "policy"), [("v_prj", "stop"), ("out_proj", "warn"), ("query_key_value", "warn")])
def test_a_misspelt_target_stops_and_another_architectures_does_not(tmp_path, other, policy):
    _, found = judge(tmp_path, peft_config=tiny.lora(target_modules=["q_proj", other]))
    assert alarms(found) == {"target_unmatched": policy}


@pytest.mark.parametrize(("seen", "chooses", "policy"), [(2, True, "stop"), (2, False, "warn"), (4, True, "warn")])
def test_overlap_stops_if_it_is_partial_and_chooses_the_model(tmp_path, seen, chooses, policy):
    held = Dataset.from_dict({"text": [*tiny.texts(seen), "z a z <eos>", "y b y <eos>"][:4]})
    options = {**BEST, "metric_for_best_model": "loss"} if chooses else {"eval_strategy": "epoch"}
    assert alarms(examine(tiny.stock(tmp_path, eval_dataset=held, **options), Source())) == {"eval_overlap": policy}
