"""An adapter from transformers' own ``add_adapter`` resumes, rolls back and is loaded as the best."""

import pytest

from tests import faults, tiny

from .test_exact_resume import evaluated

pytestmark = pytest.mark.versioned


def build(folder, **options):
    net = tiny.model()
    net.add_adapter(tiny.lora())
    return tiny.ours(folder, model=net, **{"save_steps": 2, "max_steps": 4, **options})


def test_a_resume_is_exact(tmp_path):
    whole = tiny.trained(build(tmp_path))
    resumed = tiny.trained(build(tmp_path / "again"), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert tiny.same_weights(resumed, whole)


def test_a_rollback_restores_it(tmp_path):
    def blow_up(model, **_):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.fill_(1e30)

    options = {"max_steps": 5, "max_bad_steps": 1, "max_rollbacks": 1}
    trainer = tiny.trained(build(tmp_path, callbacks=[faults.At("on_step_end", 3, blow_up)], **options))
    assert faults.events(tmp_path, "rollback") and tiny.weights(trainer).abs().max() < 2


def test_the_best_is_loaded(tmp_path):
    weights = {}
    note = faults.At(
        "on_step_end", range(5), lambda state, **_: weights.update({state.global_step: tiny.weights(best)})
    )
    first_is_best = {"load_best_model_at_end": True, "metric_for_best_model": "epoch", "greater_is_better": False}
    best = build(tmp_path, callbacks=[note], **evaluated("steps"), **first_is_best)
    best.compute_metrics = lambda _: {"epoch": best.state.global_step}
    assert tiny.weights(tiny.trained(best)).equal(weights[2]) and not weights[2].equal(weights[4])
