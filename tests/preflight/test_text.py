"""The text that is trained on is the text that was meant."""

import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForLanguageModeling

from robust_trainer import DataCollatorForCompletionOnlyLM, PreflightError
from tests import faults, tiny
from tests.preflight.cases import alarms, chat, chats, first_batch, judge, message, needs, tokenized

pytestmark = pytest.mark.versioned
CONTENT = "message['content']"


def found(folder, template=tiny.CHAT_TEMPLATE, **options):
    tiny.ours(folder, tokenizer=tiny.tokenizer(chat_template=template), max_steps=1, **options).train()
    return faults.findings(folder)


def test_reasoning_that_the_template_strips_is_named(tmp_path):
    data = chats([chat(answer="<think> x y </think> c d"), chat()] * 4)
    assert not found(tmp_path / "kept", train_dataset=data)
    strips = tiny.CHAT_TEMPLATE.replace(CONTENT, f"{CONTENT}.split('</think>')[-1]")
    with pytest.raises(PreflightError, match="^4 of 8 .*'x y'"):
        found(tmp_path, strips, train_dataset=data)
    earlier = chats([chat(answer="<think> x y </think> c d") + chat()] * 4)
    assert list(found(tmp_path / "earlier", strips, train_dataset=earlier)) == ["answer_not_rendered"]


def test_reasoning_in_a_field_that_the_template_ignores_is_named(tmp_path):
    question, answer = chat()
    data = chats([[question, {**answer, "reasoning_content": "x y"}]] * 4)
    assert list(found(tmp_path, train_dataset=data)) == ["answer_not_rendered"]


def test_an_answer_that_the_collator_masks_is_named(tmp_path):
    def with_templates(*templates):
        collator = DataCollatorForCompletionOnlyLM(*templates, tokenizer=tiny.tokenizer())
        data = chats([chat(answer="x y") + chat()] * 4)
        return found(tmp_path / str(len(templates)), train_dataset=data, data_collator=collator)

    assert not with_templates("<assistant>", "<user>")
    assert "'x y'" in with_templates("<assistant>")["answer_not_labelled"]


def test_a_prompt_that_inference_will_not_give_is_named(tmp_path):
    opens_a_thought = tiny.CHAT_TEMPLATE.replace("<assistant> {% endif", "<assistant> t {% endif")
    said = found(tmp_path, opens_a_thought, train_dataset=chats([chat()] * 4))
    assert list(said) == ["prompt_differs"] and "<assistant> t ' where" in said["prompt_differs"]


@needs("completion_only_loss")
def test_a_prompt_that_merges_with_its_answer_is_named(tmp_path):
    def with_answer(answer):
        data = Dataset.from_dict({"prompt": ["a b"] * 4, "completion": [answer] * 4})
        return found(tmp_path / str(len(answer)), train_dataset=data)

    assert not with_answer(" c d ")
    assert "prompt_merges" in with_answer("c d ")


def test_masks_that_the_collator_overwrites_are_named(tmp_path):
    options = tokenized([[6, 7, 8, 9, 1]] * 4, [[-100, -100, -100, 9, 1]] * 4)
    assert not alarms(judge(tmp_path, **options)[1])
    options["data_collator"] = DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    assert message(judge(tmp_path, **options)[1], "masks_lost").startswith("4 of 4 rows")


@pytest.mark.parametrize("side", ["left", "right"])
def test_transformers_collator_keeps_the_users_masks(tmp_path, side):
    data = Dataset.from_dict({"input_ids": [[6, 7, 8, 1], [9, 10, 1]], "labels": [[-100, -100, 8, 1], [-100, 10, 1]]})
    collator = DataCollatorForLanguageModeling(tiny.tokenizer(padding_side=side), mlm=False)
    trainer = tiny.trained(tiny.ours(tmp_path, train_dataset=data, data_collator=collator, max_steps=1))
    assert sorted(row[row != -100].tolist() for row in first_batch(trainer)["labels"]) == [[8, 1], [10, 1]]
    assert not faults.findings(tmp_path)


class TeamCollator(DataCollatorForLanguageModeling):
    def torch_call(self, examples):
        return super().torch_call(examples)


@pytest.mark.parametrize("kind", [DataCollatorForLanguageModeling, TeamCollator])
def test_transformers_collator_trains_on_text_of_uneven_length(tmp_path, kind):
    ours = tiny.trained(tiny.ours(tmp_path, data_collator=kind(tiny.tokenizer(), mlm=False)))
    assert torch.allclose(tiny.weights(ours), tiny.weights(tiny.trained(tiny.stock(tmp_path / "stock"))), atol=1e-4)
