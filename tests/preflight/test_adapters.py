"""Models that would train, and then be saved or loaded as something else."""

import pytest
import torch

from tests import tiny
from tests.preflight.cases import alarms, judge, message

pytestmark = pytest.mark.versioned


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"target_modules": ["q_proj", "v_prj"]}, "v_prj"),
        ({"modules_to_save": ["lm_head", "embed_token"]}, "embed_token"),
        ({"target_modules": ["q_proj", "layers.1.mlp.up_proj"], "modules_to_save": ["norm"]}, None),
        ({"target_modules": ".*q_proj"}, None),
    ],
)
def test_a_target_that_matched_nothing_is_named(tmp_path, options, lost):
    _, found = judge(tmp_path, peft_config=tiny.lora(**options), **tiny.WHOLE_LOGITS)
    assert f" names {lost}, which" in message(found, "target_unmatched") if lost else not alarms(found)


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_tied_head_that_is_trained_apart_is_named(tmp_path, is_tied):
    config, net = tiny.lora(modules_to_save=["embed_tokens", "lm_head"]), tiny.model(tie_word_embeddings=is_tied)
    assert (
        "tied_head_parted" in alarms(judge(tmp_path, model=net, peft_config=config, **tiny.WHOLE_LOGITS)[1])
    ) == is_tied


@pytest.mark.parametrize("row", ["twin", "mean", "zero"])
@pytest.mark.parametrize("head_learns", [False, True])
def test_an_end_token_that_a_frozen_head_cannot_produce_is_named(tmp_path, row, head_learns):
    net = tiny.model()
    head = net.lm_head.weight.data
    head[1] = {"twin": head[3] + 1e-4, "mean": head.mean(0), "zero": 0}[row]
    config = tiny.lora(modules_to_save=["lm_head"] if head_learns else None)
    _, found = judge(tmp_path, model=net, peft_config=config, **tiny.WHOLE_LOGITS)
    assert list(alarms(found)) == ["end_unlearnable"] * (not head_learns)


def test_a_layer_that_the_config_does_not_build_is_named(tmp_path):
    net = tiny.model()
    net.model.layers[0].mlp.up_proj = torch.nn.Linear(16, 32, bias=True)
    assert "model.layers.0.mlp.up_proj.bias" in message(judge(tmp_path, model=net)[1], "not_reloadable")
