import json
import pathlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from robust_trainer.guards.values import plain_json
from tests import faults, tiny


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor(1.5, dtype=torch.bfloat16, requires_grad=True), 1.5),
        (torch.tensor([[2]]), 2),
        (torch.tensor([True, False]), [True, False]),
        (torch.eye(2).to_sparse(), [[1.0, 0.0], [0.0, 1.0]]),
        (torch.tensor(0.5).to(getattr(torch, "float8_e4m3fn", torch.float16)), 0.5),
        (np.float64(0.25), 0.25),
        (np.bool_(True), True),
        (np.arange(3, dtype=np.uint8), [0, 1, 2]),
        ({np.int64(1): (np.float16(2), {"deep": [torch.ones(1)]})}, {"1": [2.0, {"deep": [1.0]}]}),
        (pathlib.PurePosixPath("a/b"), "a/b"),
    ],
)
def test_conversion(value, expected):
    converted = plain_json(value, pytest.fail)
    assert json.dumps(converted) == json.dumps(expected)
    assert type(converted) is type(expected)


def loop():
    inner = []
    outer = [inner, inner]
    inner += [outer, outer]
    return outer


@pytest.mark.parametrize("value", [object(), 1j, torch.zeros(2, device="meta"), torch.zeros(200_000), loop()])
def test_what_cannot_be_converted_is_replaced(value):
    replaced = []
    json.dumps(plain_json(value, replaced.append))
    assert replaced


leaves = st.none() | st.floats().map(np.float64) | st.integers(-9, 9).map(torch.tensor) | st.binary() | st.text()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.recursive(leaves, lambda inner: st.lists(inner).map(tuple) | st.dictionaries(st.integers(), inner)))
def test_anything_becomes_json(value):
    json.dumps(plain_json(value, lambda _: None))


def untidy(kind, folder, **extra):
    def metrics(_):
        return {"per_class": np.array([0.5, 1.0]), "nested": {"a": torch.tensor(2.0)}, **extra}

    evaluation = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2, "compute_metrics": metrics}
    return kind(folder, save_steps=2, **evaluation)


def test_stock_dies_at_its_first_save(tmp_path):
    with pytest.raises(TypeError, match="not JSON serializable"):
        untidy(tiny.stock, tmp_path).train()


def test_callbacks_the_state_and_the_log_see_plain_json(tmp_path):
    trainer, seen = untidy(tiny.ours, tmp_path, odd=object()), []
    trainer.add_callback(faults.At("on_step_begin", 0, lambda **_: trainer.log({"mine": torch.tensor([1.0, 2.0])})))
    trainer.add_callback(faults.At("on_log", range(7), lambda logs, **_: seen.append(json.dumps(logs))))
    trainer.add_callback(faults.At("on_evaluate", range(7), lambda metrics, **_: seen.append(json.dumps(metrics))))
    trainer.train()
    history = json.loads((tmp_path / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    assert history[0]["mine"] == [1.0, 2.0]
    assert (history[-1]["eval_per_class"], history[-1]["eval_nested"]) == ([0.5, 1.0], {"a": 2.0})
    assert history[-1]["eval_odd"] == "<object>"
    assert len(seen) == 14
    assert len(faults.events(tmp_path, "value_replaced")) == 1
