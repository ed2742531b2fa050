import pytest
import torch
from datasets import Dataset
from peft import get_peft_model
from transformers import EarlyStoppingCallback

from robust_trainer import PreflightError
from robust_trainer.guards.best_direction import _words_after_the_loss
from tests import faults, tiny

pytestmark = pytest.mark.versioned


def build(folder, scores, kind=tiny.ours, **options):
    """``scores`` gives the evaluation loss by step."""
    held = Dataset.from_dict({"text": ["z a z <eos>"]})
    options = {"eval_strategy": "steps", "load_best_model_at_end": True, "eval_dataset": held, **options}
    trainer = kind(folder, **options)
    trainer.seen = {}
    loop = trainer.evaluation_loop

    def scored(*args, **kwargs):
        output = loop(*args, **kwargs)
        output.metrics["eval_loss"] = scores(trainer.state.global_step)
        trainer.seen[trainer.state.global_step] = tiny.weights(trainer)
        return output

    trainer.evaluation_loop = scored
    return trainer


def run(folder, scores, **options):
    return tiny.trained(build(folder, scores, **options))


def ends_as(trainer, step):
    return torch.equal(tiny.weights(trainer), trainer.seen[step])


@pytest.mark.parametrize("scores", [lambda step: 1 / step, float, lambda step: 1.0])
def test_a_true_best_raises_no_alarm(tmp_path, scores):
    run(tmp_path, scores, eval_steps=2, save_steps=2)
    assert not faults.findings(tmp_path) and not faults.cures(tmp_path)


SCORES = {1: 9.0, 2: 8.0, 3: 1.0, 4: 7.0, 5: 6.0, 6: 5.0}


def test_the_best_step_is_saved_and_the_training_stays_stocks(tmp_path):
    def noisy(name, **options):
        draws = faults.At("on_save", range(9), lambda **_: torch.rand(1))
        callbacks = [draws, *options.pop("callbacks", ())]
        options |= {"eval_steps": 1, "save_steps": 2, "save_total_limit": 1, "callbacks": callbacks}
        return build(tmp_path / name, SCORES.get, model=tiny.model(attention_dropout=0.3), **options)

    stock = tiny.trained(noisy("stock", kind=tiny.stock))
    ours = tiny.trained(noisy("ours"))
    assert ends_as(ours, 3) and torch.equal(ours.seen[6], stock.seen[6])
    assert faults.checkpoints(tmp_path / "ours") == [3, 6]
    assert faults.cures(tmp_path / "ours") == ["best_unsaved"] and not faults.findings(tmp_path / "ours")
    with pytest.raises(faults.Boom):
        noisy("broken", callbacks=[faults.At("on_step_begin", 3, faults.boom)]).train()
    resumed = tiny.trained(noisy("broken"), resume_from_checkpoint=True)
    assert tiny.same_weights(resumed, ours) and torch.equal(resumed.seen[6], stock.seen[6])
    assert tiny.same_weights(tiny.trained(noisy("accepted", accept_findings=["best_unsaved"])), stock)


def test_saves_that_a_callback_holds_back_at_first_leave_the_best_step_saved(tmp_path):
    def save_by(strategy):
        return lambda args, **_: setattr(args, "save_strategy", strategy)

    options = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    callbacks = [faults.At("on_step_end", 1, save_by("no")), faults.At("on_step_end", 2, save_by("steps"))]
    tiny.ours(tmp_path, max_steps=7, save_steps=8, callbacks=callbacks, **options).train()
    assert faults.checkpoints(tmp_path) == [2, 4, 6, 7]


def test_the_last_step_is_a_candidate(tmp_path):
    def improving(name, **options):
        return build(tmp_path / name, lambda step: 1 / step, eval_steps=4, save_steps=4, **options)

    stock = tiny.trained(improving("stock", kind=tiny.stock))
    improving("ours", callbacks=[faults.At("on_step_end", 5, faults.pause)]).train()
    ours = tiny.trained(improving("ours"), resume_from_checkpoint=True)
    assert list(ours.seen) == [6] and ours.state.best_model_checkpoint.endswith("-6") and ends_as(ours, 6)
    assert ("last_not_evaluated" in faults.cures(tmp_path / "ours")) == (6 not in stock.seen)
    relaunched = tiny.trained(improving("ours"), resume_from_checkpoint=True)
    assert not relaunched.seen and tiny.same_weights(relaunched, ours)
    assert tiny.same_weights(tiny.trained(improving("accepted", accept_findings=["last_not_evaluated"])), stock)


def test_early_stopping_hears_only_of_stocks_evaluations(tmp_path):
    def patience_spent(kind):
        stopper = EarlyStoppingCallback(1)
        run(tmp_path / kind.__name__, float, kind=kind, eval_steps=4, save_steps=4, callbacks=[stopper])
        return stopper.early_stopping_patience_counter

    assert patience_spent(tiny.ours) == patience_spent(tiny.stock)


def test_a_named_adapter_ends_as_its_best_step(tmp_path):
    net = get_peft_model(tiny.published(tmp_path / "base"), tiny.lora(), adapter_name="billing")
    net.get_base_model().model.norm.requires_grad_()
    assert ends_as(run(tmp_path / "run", SCORES.get, model=net, max_steps=4, eval_steps=1, save_steps=1), 3)


def test_weights_that_the_load_passed_over_are_loaded(tmp_path):
    trainer = build(tmp_path, float, max_steps=2, eval_steps=1, save_steps=1)
    load = trainer.model.load_state_dict
    trainer.model.load_state_dict = lambda state, *_, **__: load({"lm_head.weight": state["lm_head.weight"]}, False)
    assert ends_as(tiny.trained(trainer), 1)


def test_a_loss_that_is_ranked_upside_down_is_cured_or_refused(tmp_path):
    def by_perplexity(name, **options):
        ranking = {"metric_for_best_model": "perplexity", "eval_steps": 1, "save_steps": 1, "max_steps": 2}
        ranking["compute_metrics"] = lambda _: {"perplexity": 1 / trainer.state.global_step}
        trainer = build(tmp_path / name, float, **ranking, **tiny.WHOLE_LOGITS, **options)
        return tiny.trained(trainer)

    assert ends_as(by_perplexity("unset", accept_findings=[]), 2)  # An option of ours brings our config.
    assert faults.cures(tmp_path / "unset") == ["best_is_worst"]
    assert ends_as(by_perplexity("meant", accept_findings=["best_is_worst"]), 1)
    for options in ({}, {"greater_is_better": True, "accept_findings": []}):
        with pytest.raises(PreflightError, match="greater_is_better=False"):
            by_perplexity("refused", **options)
    assert not faults.checkpoints(tmp_path / "refused")


def test_which_names_are_those_of_a_loss():
    assert all(_words_after_the_loss(name) is not None for name in ("eval_code_loss", "WER", "word_error_rate"))
    assert all(_words_after_the_loss(name) is None for name in ("neg_loss", "answer", "error_free", "1-wer", "f1"))
