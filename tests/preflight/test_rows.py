import json
import re

import pytest
from datasets import Dataset

from robust_trainer import PreflightError
from robust_trainer.compat.versions import CHAT_TOKENIZED_AS_TEXT, CUTS_WHILE_TOKENIZING, TOOLS_COLUMN_IGNORED
from tests import tiny

from .cases import (
    alarms,
    chat,
    chats,
    first_batch,
    judge,
    message,
    needs,
    pad,
    tokenized,
    tokenizer_with_bos,
    unchecked,
    words,
)

pytestmark = pytest.mark.versioned

CALL = {"type": "function", "function": {"name": "x", "arguments": "{}"}}
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool['function']['name'] }} {% endfor %}"
    "{% for m in messages %}<{{ m['role'] }}> {{ m['content'] or '' }} "
    "{% for call in m['tool_calls'] or [] %}{{ call['function']['name'] }} {% endfor %}<eos> {% endfor %}"
)
takes_tool_calls = pytest.mark.skipif(bool(CUTS_WHILE_TOKENIZING), reason="this trl rejects tool calls")


def test_rare_cut_rows_are_counted_exactly_and_an_exact_fit_is_not_cut(tmp_path):
    texts = [f"{words(3)} <eos>"] * 2000 + [f"{words(15)} <eos>"] * 5 + [f"{words(40)} <eos>"] * 3
    _, found = judge(tmp_path, train_dataset=Dataset.from_dict({"text": texts}), max_length=16)
    assert alarms(found) == {"answers_cut": "warn"}
    assert re.match(r"3 of 2,008 rows .*max_length=16.* needs 41", message(found, "answers_cut"))
    assert (found.summary["rows_read"], found.summary["rows_dropped"], found.summary["rows_truncated"]) == (2008, 0, 3)
    assert "rows_truncated" not in found.summary["estimated"]


@pytest.mark.versioned
def test_the_length_that_a_conversation_needs_is_the_one_that_trl_gives_it(tmp_path):
    options = {"train_dataset": chats([chat(answer=words(30))] * 2)}
    options["tokenizer"] = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE.replace("<eos>", ""))
    needed = len(judge(tmp_path, max_length=64, **options)[0].train_dataset[0]["input_ids"])
    assert f"needs {needed})" in message(judge(tmp_path, max_length=16, **options)[1], "answers_cut")


def test_a_count_from_a_sample_says_so(tmp_path):
    texts = [f"{words(15)} <eos>", f"{words(40)} <eos>"] * 500
    _, found = judge(tmp_path, train_dataset=Dataset.from_dict({"text": texts}), max_length=16)
    assert found.summary["rows_truncated"] == pytest.approx(500, abs=80)
    assert message(found, "answers_cut").startswith("About")
    assert re.search(r"rows truncated +\d+ \(estimated", found.text)


@pytest.mark.contract
@pytest.mark.parametrize("tokenizer", [tiny.tokenizer, tokenizer_with_bos])
def test_cut_answers_are_told_from_lost_ones(tmp_path, tokenizer):
    data = chats([chat()] * 5 + [chat(answer=words(30))] * 2 + [chat(question=words(30))] * 3)
    _, found = judge(tmp_path, train_dataset=data, max_length=16, tokenizer=tokenizer())
    assert message(found, "answers_cut").startswith("2 of 10 rows lose")
    assert message(found, "answers_lost").startswith("3 of 10 rows")
    assert found.summary["rows_truncated"] == 5


def test_prompts_that_fill_the_limit_are_counted_whether_dropped_or_kept(tmp_path):
    data = Dataset.from_dict({"prompt": [words(30)] * 4 + ["a"] * 2, "completion": [" b c"] * 6})
    trainer, found = judge(tmp_path, train_dataset=data, max_length=16)
    assert message(found, "answers_lost").startswith("4 of 6 rows")
    assert found.summary["rows_dropped"] == 6 - len(trainer.train_dataset)
    assert "stop" not in alarms(found).values()


@needs("completion_only_loss")
def test_a_dataset_whose_every_answer_is_lost_is_refused(tmp_path):
    data = Dataset.from_dict({"prompt": [words(30)] * 300, "completion": [" b c"] * 300})
    _, found = judge(tmp_path, train_dataset=data, max_length=16)
    assert alarms(found)["no_labels"] == "stop"
    assert re.search("fill max_length=16.*needs 33", message(found, "no_labels"))


@pytest.mark.contract
def test_a_formatting_function_is_followed(tmp_path):
    def formatted(row):
        return [f"{one} <eos>" for one in row["q"]] if CUTS_WHILE_TOKENIZING else f"{row['q']} <eos>"

    data = Dataset.from_dict({"q": [words(3), words(15), words(20)]})
    _, found = judge(tmp_path, train_dataset=data, formatting_func=formatted, max_length=16)
    assert message(found, "answers_cut").startswith("1 of 3 rows lose")


@needs("packing_strategy")
def test_packing_that_cuts_rows_is_reported(tmp_path):
    data = Dataset.from_dict({"text": [words(3) + " ", words(40) + " "] * 3})
    _, found = judge(tmp_path, train_dataset=data, packing=True, max_length=16)
    assert message(found, "answers_cut").startswith("3 of 6 rows")


def test_roles_that_the_template_does_not_know(tmp_path):
    _, found = judge(tmp_path, train_dataset=chats([chat()] * 3 + [chat(roles=("human", "gpt"))] * 2))
    assert alarms(found) == {"unknown_roles": "warn"}
    assert re.match("2 of 5 rows .*: gpt, human", message(found, "unknown_roles"))


@pytest.mark.parametrize(("role", "expected"), [("system", {"unknown_roles": "warn"}), ("critic", {})])
def test_a_role_is_known_when_the_template_renders_it(tmp_path, role, expected):
    template = "{% for m in messages if m.role in ['user', 'assistant', 'critic'] %}{{ m.content }} <eos> {% endfor %}"
    data = chats([[{"role": role, "content": "z"}, *chat()]] * 2)
    _, found = judge(tmp_path, train_dataset=data, tokenizer=tiny.tokenizer(chat_template=template))
    assert alarms(found) == expected


@pytest.mark.contract
@takes_tool_calls
@pytest.mark.parametrize("template", [tiny.CHAT_TEMPLATE, TOOLS_TEMPLATE], ids=["plain", "tools"])
@pytest.mark.parametrize("part", ["call", "definition"])
def test_tools_are_reported_when_they_are_missing_from_the_batch(tmp_path, template, part):
    call = [chat()[0], {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    definition = [{"type": "function", "function": {"name": "x"}}]
    tools = json.dumps(definition) if tiny.TRL >= (0, 29) else definition
    data = chats([call] * 2) if part == "call" else chats([chat()] * 2, tools=[tools] * 2)
    tokenizer = tiny.tokenizer(chat_template=template)
    trainer, found = judge(tmp_path, train_dataset=data, tokenizer=tokenizer)
    rendered = tokenizer.convert_tokens_to_ids("x") in first_batch(trainer)["input_ids"]
    assert rendered == (template == TOOLS_TEMPLATE and not (part == "definition" and TOOLS_COLUMN_IGNORED))
    assert alarms(found) == ({} if rendered else {"tool_calls_dropped": "stop" if part == "call" else "warn"})
    assert not unchecked(found)


def test_empty_and_missing_answers(tmp_path):
    _, found = judge(tmp_path, train_dataset=chats([chat(), chat(answer=" "), chat()[:1], chat()]))
    assert message(found, "empty_answers").startswith("2 of 4 rows")
    data = Dataset.from_dict({"prompt": ["a "] * 3, "completion": ["b ", "", "c "]})
    assert message(judge(tmp_path, train_dataset=data)[1], "empty_answers").startswith("1 of 3 rows")


def test_a_template_with_bos_is_reported_where_this_trl_doubles_it(tmp_path):
    tokenizer = tokenizer_with_bos(chat_template="<bos> " + tiny.CHAT_TEMPLATE)
    trainer, found = judge(tmp_path, train_dataset=chats([chat()] * 4), tokenizer=tokenizer)
    doubled = first_batch(trainer)["input_ids"][0, :2].tolist() == [3, 3]
    assert doubled or not CHAT_TOKENIZED_AS_TEXT
    assert alarms(found) == ({"double_bos": "cure"} if doubled else {})


def test_rows_whose_own_labels_are_masked_are_reported_whether_dropped_or_kept(tmp_path):
    options = tokenized([[6, 7, 1]] * 6, [[6, 7, 1]] * 4 + [[-100] * 3] * 2)
    options.pop("dataset_kwargs", None)
    trainer, found = judge(tmp_path, **options)
    name = "rows_dropped" if len(trainer.train_dataset) == 4 else "rows_without_labels"
    assert alarms(found) == {name: "warn"}
    assert message(found, name).startswith("2 of 6 ")


def only_roles(*roles, content="m.content"):
    template = f"{{% for m in messages if m.role in {list(roles)} %}}{{{{ {content} }}}} {{% endfor %}}a <eos>"
    return tiny.tokenizer(chat_template=template)


@pytest.mark.parametrize(("known", "role"), [(["user", "model"], "assistant"), (["user"], "gpt"), ([], "assistant")])
def test_a_template_that_drops_every_answer_is_refused(tmp_path, known, role):
    data = chats([chat(roles=("user", role))] * 4)
    trainer = tiny.ours(tmp_path, train_dataset=data, tokenizer=only_roles(*known))
    with pytest.raises(PreflightError, match=f"chat template drops every answer.*{role}"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_answers_that_are_reworded_or_dropped_only_in_some_rows_are_not_refused(tmp_path):
    data = chats([chat(roles=("user", "gpt"))] * 3 + [chat()])
    for content in ("m.content", "m.content | upper"):
        _, found = judge(tmp_path, train_dataset=data, tokenizer=only_roles("user", "assistant", content=content))
        assert "stop" not in alarms(found).values()


def test_a_template_that_renders_no_answer_is_a_stop(tmp_path):
    template = "{% for m in messages if m['role'] == 'user' %}<user> {{ m['content'] }} <eos> {% endfor %}"
    _, found = judge(tmp_path, train_dataset=chats([chat()] * 4), tokenizer=tiny.tokenizer(chat_template=template))
    assert alarms(found)["answers_dropped"] == "stop"


def test_a_template_that_fails_in_the_collator_is_a_stop(tmp_path):
    tokenizer = tiny.tokenizer(chat_template="{{ raise_exception('no such role') }}")
    options = tokenized([[6, 7, 1]] * 4) | {"data_collator": lambda rows: tokenizer.apply_chat_template(chat())}
    assert alarms(judge(tmp_path, **options)[1]) == {"template_fails": "stop"}


def test_rows_that_reach_the_model_uncut_are_counted(tmp_path):
    ids = [list(range(6, 26)), [6, 7, 1]]
    options = {"train_dataset": Dataset.from_dict({"input_ids": ids}), "data_collator": pad, "max_length": 8}
    if "dataset_kwargs" not in tiny.STOCK_FIELDS:
        pytest.skip("this trl takes no tokenized rows")
    trainer, found = judge(tmp_path, **options)
    is_uncut = max(map(len, trainer.train_dataset["input_ids"])) > 8
    is_prepared = trainer.train_dataset is not options["train_dataset"]
    assert ("rows_uncut" in alarms(found)) == (is_uncut and is_prepared)
