import pytest
import torch
import transformers
import trl

from robust_trainer.compat.preparation import OWN_METRICS_RANK
from tests import tiny
from tests.preflight.cases import Source, examine

from .cases import alarms, judge, message, unchecked

pytestmark = pytest.mark.versioned

BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 1}


def test_a_frozen_model_is_refused(tmp_path):
    trainer, found = judge(tmp_path, model=tiny.model().requires_grad_(False))
    assert alarms(found) == {"nothing_trainable": "stop"}


def test_fp16_scaling_is_refused_on_fp16_weights_only(tmp_path):
    trainer, found = judge(tmp_path, model=tiny.model().half())
    assert not alarms(found)
    trainer.args.fp16 = True
    assert alarms(examine(trainer, Source())) == {"fp16_weights": "stop"}

    optimizer, scaler = torch.optim.SGD(trainer.model.parameters(), lr=1), tiny.cpu_scaler()
    scaler.scale(sum(weight.sum() for weight in trainer.model.parameters())).backward()
    with pytest.raises(ValueError, match="unscale FP16"):
        scaler.unscale_(optimizer)

    trainer.is_deepspeed_enabled = True
    assert not alarms(examine(trainer, Source()))
    trainer.is_deepspeed_enabled = False
    trainer.model.requires_grad_(False).lm_head.float().requires_grad_(True)
    assert not alarms(examine(trainer, Source()))


@pytest.mark.filterwarnings("always")  # older versions fail the save only on a warning that is not filtered out
@pytest.mark.parametrize("adapter", [False, True])
def test_a_generation_config_is_refused_when_the_save_fails(tmp_path, adapter):
    model = tiny.model()
    model.generation_config.temperature = 0.6
    trainer, found = judge(tmp_path, model=model, peft_config=tiny.lora() if adapter else None)
    if adapter:
        assert not alarms(found)
        trainer.save_model()
    else:
        assert alarms(found) == {"generation_config": "stop"}
        assert "temperature" in message(found, "generation_config").partition("says")[2]
        with pytest.raises(ValueError, match="temperature"):
            trainer.save_model()


@pytest.mark.contract
@pytest.mark.parametrize(
    ("metric", "named_sets", "exists"),
    [
        ("loss", False, True),
        ("eval_accuracy", False, False),
        ("loss", True, False),
        ("eval_one_loss", True, True),
        ("mean_token_accuracy", False, OWN_METRICS_RANK),
    ],
)
def test_a_best_metric_is_refused_when_stock_fails_on_it(tmp_path, metric, named_sets, exists):
    held_out = {"one": tiny.held_out()} if named_sets else tiny.held_out()
    trainer, found = judge(tmp_path, eval_dataset=held_out, metric_for_best_model=metric, **BEST)
    assert not unchecked(found)
    assert alarms(found) == ({} if exists else {"best_metric": "stop"})
    if exists:
        trainer.train()
    else:
        with pytest.raises(KeyError, match=metric):
            trainer.train()


class Scores(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_score"] = 1.0


class Scoring(trl.SFTTrainer):
    def evaluate(self, *args, **kwargs):
        return {**super().evaluate(*args, **kwargs), "eval_score": 1.0}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (trl.SFTTrainer, {"compute_metrics": lambda _: {"score": 1.0}}),
        (trl.SFTTrainer, {"callbacks": [Scores()]}),
        (Scoring, {}),
    ],
)
def test_the_users_code_may_supply_the_best_metric(tmp_path, kind, options):
    trainer = tiny.build(kind, tmp_path, eval_dataset=tiny.held_out(), metric_for_best_model="score", **BEST, **options)
    assert not alarms(examine(trainer, Source()))
    trainer.train()


def test_partitioned_and_wrapped_models_are_judged_by_their_full_size(tmp_path):
    trainer = tiny.trained(tiny.stock(tmp_path, max_steps=1))
    for weight in trainer.model.parameters():
        weight.ds_shape, weight.ds_numel, weight.data = weight.shape, weight.numel(), torch.empty(0)
    trainer.model = torch.nn.DataParallel(trainer.model)
    found = examine(trainer, Source())
    assert not alarms(found) and not unchecked(found)
