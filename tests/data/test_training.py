import pytest
from datasets import Dataset

from robust_trainer import load_sft_dataset
from robust_trainer.compat.fields import FOREIGN
from tests import tiny

from .samples import CHAT, TOOL_ROWS, turn

pytestmark = pytest.mark.versioned

SHAREGPT = [{"from": "human", "value": "a b"}, {"from": "gpt", "value": "c d"}]
# Shows every key, its place and its type, as real templates do with tools and their arguments.
REVEALING = (
    "{% if tools %}{{ tools | tojson }} {% endif %}"
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% if 'name' in m %}{{ m.name }} {% endif %}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }} {% endif %}<eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def trained_tokens(trainer):
    assert trainer.train().global_step == 1
    return [row["input_ids"] for row in trainer.train_dataset]


@pytest.mark.parametrize(
    "row, words",
    [
        ({"text": "a b c d"}, "a b c d"),
        ({"prompt": "a b ", "completion": "c d "}, "c d"),
        ({"messages": CHAT}, "<user> a b <eos> <assistant> c d <eos>"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "<user> a b <eos> <assistant> c d <eos>"),
        ({"instruction": "a", "input": "b", "output": "c d"}, "<user> a b <eos> <assistant> c d <eos>"),
        ({"conversations": SHAREGPT, "system": "s"}, "s <eos> <user> a b <eos> <assistant> c d <eos>"),
    ],
    ids=["text", "strings", "messages", "conversations", "alpaca", "sharegpt"],
)
def test_each_shape_trains(write, tmp_path, row, words):
    data = load_sft_dataset(write([row] * 2))
    for ids in trained_tokens(tiny.ours(tmp_path / "run", train_dataset=data, max_steps=1)):
        assert words in " ".join(tiny.tokenizer().convert_ids_to_tokens(ids))


@pytest.mark.parametrize("paired", [False, True])
def test_the_template_sees_tool_calls_as_they_were_written(write, tmp_path, paired):
    words = tiny.tokenizer(chat_template=REVEALING)
    words.add_tokens(list('{}[]":,.0123456789') + tiny.LETTERS + ["null"])
    rows = [
        {"prompt": row["messages"][:1], "completion": row["messages"][1:], "tools": row["tools"]} if paired else row
        for row in TOOL_ROWS
    ]
    options = {"tokenizer": words, "model": tiny.model(vocab_size=len(words)), "max_steps": 1, "max_length": 1024}
    trainer = tiny.ours(tmp_path / "run", train_dataset=load_sft_dataset(write(rows)), **options)

    def rendered(row):
        if tiny.TRANSFORMERS < (4, 42):  # It can't hand tools to a template.
            return words._compile_jinja_template(REVEALING).render(**row)
        return words.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)

    expected = [words(rendered(row))["input_ids"] for row in TOOL_ROWS]
    assert trained_tokens(trainer) == expected


def test_an_answer_of_weight_zero_is_no_label(write, tmp_path, caplog):
    skipped = [turn("user", "e"), turn("assistant", "f", weight=0)]
    last = [turn("user", "g"), turn("assistant", "h", weight=1)]
    path = write([{"messages": CHAT}, {"messages": [*CHAT, *skipped, *last, *skipped]}])
    trainer = tiny.ours(tmp_path / "run", train_dataset=load_sft_dataset(path))
    rows = [
        row for batch in trainer.get_train_dataloader() for row in zip(batch["input_ids"], batch["labels"], strict=True)
    ]
    labels = sorted(tiny.tokenizer().decode(labels[labels >= 0], skip_special_tokens=True) for _, labels in rows)
    assert labels == ["c d", "c d h"]
    assert sum("f" in tiny.tokenizer().convert_ids_to_tokens(ids) for ids, _ in rows) == 1
    assert "An answer has 'weight' 0, so" in caplog.text


@pytest.mark.skipif("completion_only_loss" in FOREIGN, reason="the earlier loader refused weights on this trl")
def test_a_run_that_began_with_a_row_for_each_answer_keeps_those_rows(write, tmp_path):
    turns = [*CHAT, turn("user", "e"), turn("assistant", "f"), turn("user", "g"), turn("assistant", "h")]
    split = Dataset.from_list([{"prompt": turns[:at], "completion": [turns[at]]} for at in (1, 5)] * 3)
    options = {"max_steps": 2, "save_steps": 1}
    unbroken = tiny.trained(tiny.stock(tmp_path / "run", train_dataset=split, **options))
    path = write([{"messages": [*turns[:3], turn("assistant", "f", weight=0), *turns[4:]]}] * 3)
    assert len(load_sft_dataset(path)) == 3
    assert list(load_sft_dataset(path, output_dir=tmp_path / "run")) == list(split)
    resumed = tiny.ours(tmp_path / "run", train_dataset=load_sft_dataset(path), **options)
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=f"{tmp_path}/run/checkpoint-1"), unbroken)
