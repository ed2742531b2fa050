import csv
import json
import pickle

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robust_trainer import DataError, load_sft_dataset

from .samples import CHAT, TOOL_ROWS, call, tool, turn


def test_alpaca(load, caplog):
    rows = [
        {"instruction": "a", "input": "b", "output": "c", "text": "rendered"},
        {"Instruction": "a", "output": "c", "system": "s", "history": [["a b", "c d"]]},
    ]
    assert load(rows) == [
        {"prompt": [turn("user", "a\n\nb")], "completion": [turn("assistant", "c")]},
        {"prompt": [turn("system", "s"), *CHAT, turn("user", "a")], "completion": [turn("assistant", "c")]},
    ]
    assert "read 2 rows as Alpaca. Columns not used: 'text'." in caplog.text


def test_sharegpt(load):
    turns = [
        ("human", "a"),
        ("function_call", '{"name": "f", "arguments": {"x": 1}}'),
        ("observation", "b"),
        ("GPT", "c"),
    ]
    row = {
        "conversations": [{"from": speaker, "value": value} for speaker, value in turns],
        "system": "s",
        "tools": json.dumps([tool("f")["function"]]),
    }
    calling = turn("assistant", "", tool_calls=[call("f", x=1)])
    messages = [turn("system", "s"), turn("user", "a"), calling, turn("tool", "b"), turn("assistant", "c")]
    assert load([row]) == [{"messages": messages, "tools": [tool("f")]}]


def test_openai_spelling(load, caplog):
    written = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": null}'}}
    messages = [turn("developer", [{"type": "text", "text": "a"}]), turn("assistant", None, tool_calls=[written])]
    calling = turn("assistant", "", tool_calls=[{"id": "1", **call("f", x=None)}])
    assert load([{"messages": messages}]) == [{"messages": [turn("developer", "a"), calling]}]
    assert "Roles kept as written: 'developer' (line 1)" in caplog.text


def test_prompt_and_completion_as_conversations(load):
    row = {"prompt": CHAT[:1], "completion": CHAT[1:]}
    assert load([row, {"prompt": "a b", "completion": "c d"}]) == [row, row]
    assert load("system,prompt,completion\ns,a b,c d\n", "data.csv") == [
        {**row, "prompt": [turn("system", "s"), CHAT[0]]}
    ]


def test_an_answer_that_looks_like_turns_stays_text(load):
    row = {"prompt": "[a] b", "completion": json.dumps(CHAT)}
    assert load([row]) == [row]


def test_template_options_are_kept(load):
    rows = [{"messages": CHAT, "chat_template_kwargs": options} for options in ({}, {"enable_thinking": False})]
    assert load(rows) == rows


def test_tool_rows_read_back_exactly_even_after_many_plain_ones(write):
    data = load_sft_dataset(write(TOOL_ROWS[:1] * 1500 + TOOL_ROWS))
    for view in (data, pickle.loads(pickle.dumps(data)), data.filter(lambda row: row["messages"])):
        assert json.dumps(list(view.select(range(1500, 1503)))) == json.dumps(TOOL_ROWS)


def test_conversations_in_cells(tmp_path):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        cells = [(json.dumps(row["messages"]), json.dumps(row["tools"])) for row in TOOL_ROWS]
        csv.writer(file).writerows([("messages", "tools"), *cells])
    assert list(load_sft_dataset(tmp_path / "data.csv")) == TOOL_ROWS


def test_parquet_loses_the_nulls_that_it_was_padded_with(tmp_path):
    rows = [
        {"messages": [CHAT[0], turn("assistant", "", tool_calls=[one])]} for one in (call("f", x=1), call("g", y="a"))
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "data.parquet")
    assert pq.read_table(tmp_path / "data.parquet").to_pylist() != rows
    assert list(load_sft_dataset(tmp_path / "data.parquet")) == rows


def test_two_shapes_are_ambiguous(load):
    with pytest.raises(DataError, match="ambiguous.*messages.*prompt/completion"):
        load([{"messages": CHAT, "prompt": "a", "completion": "b"}])


@pytest.mark.parametrize(
    "row, reason",
    [
        ({"id": "a"}, "'messages' is missing"),
        ({"messages": []}, "'messages' is empty"),
        ({"messages": CHAT[:1]}, "no assistant turn"),
        ({"messages": [CHAT[0], turn("assistant", None)]}, "'assistant' is empty"),
        ({"messages": [CHAT[0], turn("assistant", " ")]}, "'assistant' is empty"),
        ({"messages": [turn("user", ""), CHAT[1]]}, "'user' is empty"),
        ({"messages": [{"content": "a"}]}, "no 'role'"),
        ({"messages": [7]}, "a turn is not an object"),
        ({"messages": [{"from": "function_call", "value": "f(1)"}]}, "a tool call is not valid JSON"),
        ({"messages": CHAT, "tools": [{}]}, "no function name"),
        ({"messages": [turn("system", "a"), *CHAT], "system": "b"}, "differ"),
        ({"messages": CHAT, "Messages": CHAT}, "two keys"),
        ({"messages": [turn("assistant", "\ud83d")]}, "half of a"),
        ({"messages": [CHAT[0], {**CHAT[1], "weight": 0}]}, "without 'weight' 0"),
        ({"messages": [CHAT[0], {**CHAT[1], "weight": 0.5}]}, "'weight' is '0.5'"),
        ({"messages": f"[{CHAT[0]} ... {CHAT[1]}]"}, "nor a whole list"),
        ({"messages": str(CHAT)[:-5]}, "nor a whole list"),
    ],
)
def test_a_bad_first_row_does_not_decide_the_shape(load, rejected, row, reason):
    assert load([row] + [{"messages": CHAT}] * 99) == [{"messages": CHAT}] * 99
    (found,) = rejected()
    assert found["line"] == 1 and reason in found["reason"] and json.loads(found["text"]) == row


def test_text_parts_of_any_spelling(load):
    parts = [[{"type": kind, "text": text} for text in ("a", " b")] for kind in ("input_text", "output_text")]
    assert load([{"messages": [turn("user", parts[0]), turn("assistant", parts[1])]}]) == [
        {"messages": [turn("user", "a b"), turn("assistant", "a b")]}
    ]


@pytest.mark.parametrize("through_arrow", [False, True])
def test_chats_that_pandas_wrote(load, through_arrow):
    odd = turn("user", 'It\'s "[" \\ é\n\x00 array(nan) }  {' + "[" * 70)
    calling = [turn("assistant", "", tool_calls=[one]) for one in (call("f", x=["a", "b"]), call("g", y=True, z=0.5))]
    pairs = [{"prompt": [odd], "completion": CHAT[1:]}]
    for rows in ([{"messages": [odd, one, CHAT[1]]} for one in calling], pairs):
        frame = pa.Table.from_pylist(rows).to_pandas() if through_arrow else pandas.DataFrame(rows)
        assert load(frame.to_csv(), "data.csv") == rows


def test_a_stray_system_cell_is_refused_and_several_are_announced(load, caplog):
    plain = {"prompt": "a b", "completion": "c d"}
    with pytest.raises(DataError, match="line 1: the row is a conversation .*'system'"):
        load([{**plain, "system": "s"}] + [plain] * 99)
    assert load([plain] * 97 + [{**plain, "system": "s"}] * 3)[0] == {"prompt": CHAT[:1], "completion": CHAT[1:]}
    assert "3 of the first 100 rows have 'system', 'tools' or turns (line 98), so all rows became" in caplog.text


def test_weights_that_skip_no_answer_leave_the_rows_whole(load, caplog):
    assert load([{"messages": [CHAT[0], {**CHAT[1], "weight": 1}]}]) == [{"messages": CHAT}]
    assert "WARNING" not in caplog.text
    assert load([{"messages": [{**CHAT[0], "weight": 0.0}, CHAT[1]]}]) == [{"messages": CHAT}]
    assert "not the assistant's has 'weight' 0 (line 1)" in caplog.text
