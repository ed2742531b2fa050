import pytest
from datasets import Dataset

from tests import faults, tiny

pytestmark = pytest.mark.versioned


def run(folder, scores, **options):
    """``scores`` gives the evaluation loss by step."""
    held = Dataset.from_dict({"text": ["z a z <eos>"]})
    options = {"eval_strategy": "steps", "load_best_model_at_end": True, "eval_dataset": held, **options}
    trainer = tiny.ours(folder, **options)
    loop = trainer.evaluation_loop

    def scored(*args, **kwargs):
        output = loop(*args, **kwargs)
        output.metrics["eval_loss"] = scores(trainer.state.global_step)
        return output

    trainer.evaluation_loop = scored
    return tiny.trained(trainer)


@pytest.mark.parametrize("scores", [lambda step: 1 / step, float, lambda step: 1.0])
def test_a_true_best_raises_no_alarm(tmp_path, scores):
    run(tmp_path, scores, eval_steps=2, save_steps=2)
    assert not faults.findings(tmp_path)


def test_a_best_that_is_worse_than_the_last_step_is_not_silent(tmp_path):
    trainer = run(tmp_path, lambda step: 1 / step, eval_steps=4, save_steps=4)
    assert bool(faults.findings(tmp_path)) == trainer.state.best_model_checkpoint.endswith("-4")


def test_a_best_score_that_was_never_saved_is_named(tmp_path):
    scores = {1: 9.0, 2: 8.0, 3: 1.0, 4: 7.0, 5: 6.0, 6: 5.0}
    trainer = run(tmp_path, scores.get, eval_steps=1, save_steps=2)
    if trainer.state.best_model_checkpoint.endswith("-6"):  # Old stacks rank only what they save.
        assert not faults.findings(tmp_path)
    else:
        assert "step 3 scored 1 " in faults.findings(tmp_path)["best_unsaved"]


def test_a_loss_that_is_ranked_upside_down_is_named(tmp_path):
    run(
        tmp_path,
        lambda step: 1 / step,
        eval_steps=2,
        save_steps=2,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    assert list(faults.findings(tmp_path)) == ["best_is_worst"]


def test_a_run_that_was_still_improving_after_its_last_evaluation_is_named(tmp_path):
    trainer = run(tmp_path, lambda step: 1 / step, eval_steps=4, save_steps=4)
    if any(row["step"] == 6 and "eval_loss" in row for row in trainer.state.log_history):
        pytest.skip("this transformers evaluates the last step")
    assert list(faults.findings(tmp_path)) == ["last_not_evaluated"]
