"""Non-finite steps, empty steps, spikes and rollbacks."""

import math
import random
import shutil

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file

from robust_trainer import CheckpointError, ConfigError, DivergedError, RobustSFTTrainer
from robust_trainer.guards import spikes
from tests import faults, tiny
from tests.conftest import in_contract

FAULTS = {
    "nan gradient": lambda trainer, steps: faults.poison_gradient(trainer, steps),
    "inf gradient": lambda trainer, steps: faults.poison_gradient(trainer, steps, math.inf),
    "nan loss": faults.poison_loss,
    "inf loss, finite gradient": lambda trainer, steps: faults.poison_loss(
        trainer, steps, lambda loss: loss + math.inf
    ),
}


def all_finite(folder):
    files = list(folder.glob("checkpoint-*/model.safetensors"))
    return bool(files) and all(one.isfinite().all() for path in files for one in load_file(path).values())


@pytest.mark.parametrize("clipping", [1.0, 0.0])
@pytest.mark.parametrize("fault", in_contract(FAULTS, "nan loss"))
def test_a_bad_step_leaves_no_trace(tmp_path, fault, clipping):
    options = {"max_grad_norm": clipping, "gradient_accumulation_steps": 2}
    reference = tiny.trained(tiny.stock(tmp_path / "stock", callbacks=[faults.skipping([3])], **options))
    trainer = FAULTS[fault](tiny.ours(tmp_path, **options), [3])
    output = trainer.train()
    assert tiny.same_weights(trainer, reference)
    assert trainer.state.global_step == 6
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {5}
    rows = faults.log_rows(tmp_path)
    assert (rows[2]["loss"], rows[2]["skipped_steps"], rows[-1]["interventions/step_skipped"]) == (None, 1, 1)
    assert output.training_loss == pytest.approx(sum(row.get("loss") or 0 for row in rows) / 5, abs=1e-3)
    assert [(event["step"], event["reason"]) for event in faults.events(tmp_path, "step_skipped")] == [
        (3, "non_finite")
    ]


def test_stock_finishes_with_nan_weights_and_a_loss_of_zero(tmp_path):
    trainer = tiny.trained(faults.poison_gradient(tiny.stock(tmp_path), [3]))
    assert tiny.weights(trainer).isnan().any()
    assert trainer.state.log_history[-2]["loss"] == 0.0


def test_a_window_logs_the_mean_of_its_good_steps(tmp_path, caplog):
    faults.poison_loss(tiny.ours(tmp_path / "each"), [2]).train()
    faults.poison_loss(tiny.ours(tmp_path / "window", logging_steps=3), [2]).train()
    each, window = faults.log_rows(tmp_path / "each"), faults.log_rows(tmp_path / "window")
    assert window[0]["loss"] == pytest.approx((each[0]["loss"] + each[2]["loss"]) / 2, abs=2e-4)
    assert "skipped_steps" not in window[1]
    assert "Interventions in this run: skipped step x1." in caplog.messages[-1]


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 46), reason="this stack lacks the event")
def test_a_gradient_spoiled_after_clipping(tmp_path):
    spoil = faults.At("on_pre_optimizer_step", 2, lambda model, **_: model.lm_head.weight.grad.data.fill_(math.nan))
    assert tiny.weights(tiny.trained(tiny.ours(tmp_path, callbacks=[spoil]))).isfinite().all()


def test_the_guard_holds_without_super(tmp_path):
    class Own(RobustSFTTrainer):
        def training_step(self, model, inputs):
            self.accelerator.backward(loss := model(**inputs).loss * (math.nan if self.state.global_step == 2 else 1))
            return loss.detach()

    assert tiny.weights(tiny.trained(tiny.build(Own, tmp_path))).isfinite().all()
    assert len(faults.events(tmp_path, "step_skipped")) == 1


@pytest.mark.parametrize("limit", [1, 3])
def test_divergence_stops_the_run_and_names_the_parameter(tmp_path, limit):
    trainer = tiny.ours(tmp_path, max_steps=20, save_steps=2, save_total_limit=1, max_bad_steps=limit)
    with pytest.raises(DivergedError, match=r"layers\.1\.mlp\.up_proj\.weight.*learning rate"):
        faults.poison_gradient(trainer, range(4, 99)).train()
    assert trainer.state.global_step == 3 + limit
    assert all_finite(tmp_path)
    assert faults.status(tmp_path)["error"]["type"] == "DivergedError"


def test_a_run_that_skips_often_is_stopped_and_no_checkpoint_quotes_a_row(tmp_path):
    def run(bad_steps, **options):
        trainer = tiny.ours(tmp_path, model=tiny.model(num_hidden_layers=1), max_steps=19, save_steps=50, **options)
        return tiny.trained(faults.poison_loss(trainer, bad_steps), resume_from_checkpoint=True)

    bad_steps = [2, 3, 4, 5, 6, 8, 9, 10, 11, 13, 16]
    run(bad_steps, callbacks=[faults.At("on_step_end", 12, faults.pause)])  # Nine are too few.
    with pytest.raises(DivergedError, match="10 of the last 14 steps were skipped.*often_skipped"):
        run(bad_steps)
    quoted = faults.events(tmp_path, "step_skipped")[-1]["texts"][0].encode()
    assert not [path for path in tmp_path.glob("checkpoint-*/*") if quoted[:7] in path.read_bytes()]
    assert run(bad_steps, accept_findings=["often_skipped"]).state.global_step == 19


def test_a_run_without_any_update_is_no_success(tmp_path):
    with pytest.raises(DivergedError, match="None of its 3 steps"):
        faults.poison_loss(tiny.ours(tmp_path, max_steps=3), range(9)).train()


def spoil_weights(step):
    return faults.At("on_step_end", step, lambda model, **_: model.lm_head.weight.data.fill_(math.nan))


@pytest.mark.parametrize("saves", [{"save_steps": 2}, {}])
def test_non_finite_weights_are_never_committed_or_called_finished(tmp_path, saves):
    with pytest.raises(DivergedError, match="lm_head.weight is not finite"):
        tiny.ours(tmp_path, callbacks=[spoil_weights(6)], **saves).train()
    assert faults.checkpoints(tmp_path) == ([2, 4] if saves else [])


def test_a_run_too_short_for_the_scaler_ends_as_stocks_with_a_warning(tmp_path):
    stock = tiny.trained(with_scaler(tiny.stock(tmp_path / "stock", max_steps=2), 2.0**30))
    assert tiny.same_weights(tiny.trained(with_scaler(tiny.ours(tmp_path, max_steps=2), 2.0**30)), stock)
    assert "no_update" in faults.findings(tmp_path)


def with_scaler(trainer, scale):
    """CPU runs get no scaler, so one is attached as accelerate would on a GPU."""
    trainer.accelerator.scaler = tiny.cpu_scaler(init_scale=scale)
    trainer.accelerator.unscale_gradients = lambda *_: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainer.model.lm_head.weight.register_hook(lambda grad: grad.half().float())
    return trainer


@pytest.mark.parametrize("clipping", [1.0, 0.0])
def test_the_scalers_early_skips_are_normal(tmp_path, clipping):
    options = {"max_steps": 20, "max_grad_norm": clipping}
    stock = tiny.trained(with_scaler(tiny.stock(tmp_path / "stock", **options), 2.0**30))
    ours = tiny.trained(with_scaler(tiny.ours(tmp_path, max_bad_steps=2, **options), 2.0**30))
    assert ours.accelerator.scaler.get_scale() < 2.0**25
    assert tiny.same_weights(ours, stock)
    assert not faults.events(tmp_path, "step_skipped")


@pytest.mark.parametrize("fault", ["nan loss", "inf loss, finite gradient"])
def test_a_bad_loss_under_the_scaler_is_a_bad_step(tmp_path, fault):
    trainer = tiny.trained(FAULTS[fault](with_scaler(tiny.ours(tmp_path), 8.0), [2]))
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {5}
    assert len(faults.events(tmp_path, "step_skipped")) == 1


def unlabelled(rows):
    ids = torch.tensor([row["input_ids"][:4] for row in rows])
    labels = torch.where(ids[:, :1] == 6, -100, ids)  # The row that begins with "a" has none.
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


@pytest.mark.parametrize(("accumulation", "skips"), [(1, 1), (2, 0)])
def test_a_step_without_labels_is_skipped_and_counted(tmp_path, accumulation, skips):
    sizes = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": accumulation,
        "max_steps": 6 // accumulation,
    }
    trainer = tiny.trained(tiny.ours(tmp_path, train_dataset=tiny.rows(6), data_collator=unlabelled, **sizes))
    assert [event["reason"] for event in faults.events(tmp_path, "step_skipped")] == ["no_labels"] * skips
    assert tiny.weights(trainer).isfinite().all()


class OverwritesLabels(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        labels = inputs.pop("labels")
        is_label = labels[:, 1:] != -100
        labels[labels == -100] = 0
        chances = model(**inputs).logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None])[..., 0]
        self.means.append(-chances[is_label].mean())
        return self.means[-1]


@pytest.mark.versioned
def test_a_mean_over_no_labels_adds_nothing_to_its_step_or_the_log(tmp_path):
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 3}
    trainer = tiny.build(OverwritesLabels, tmp_path, train_dataset=tiny.rows(6), data_collator=unlabelled, **sizes)
    trainer.means = []
    result = trainer.train()
    means = torch.stack(trainer.means[-6:]).detach()
    assert means.isnan().sum() == 1 and not faults.events(tmp_path, "step_skipped")
    expected = means.nan_to_num(0).view(3, 2).mean(1)
    assert [row["loss"] for row in faults.log_rows(tmp_path)[:3]] == pytest.approx(expected.tolist(), abs=1e-4)
    assert result.training_loss == pytest.approx(expected.mean().item())


def test_a_non_finite_evaluation_loss_is_reported(tmp_path):
    def evaluate(kind):
        trainer, calls = kind(tmp_path, eval_dataset=tiny.rows(6), per_device_eval_batch_size=2), iter([1, math.nan, 1])
        trainer.model.model.norm.register_forward_hook(lambda *hook: hook[2] * next(calls, 1))
        return trainer, trainer.evaluate()["eval_loss"]

    trainer, loss = evaluate(tiny.ours)
    assert math.isnan(loss)
    assert faults.log_rows(tmp_path)[0]["eval_loss"] is None
    assert math.isfinite(evaluate(tiny.stock)[1]) == (tiny.TRANSFORMERS >= (5, 0))
    trainer.train()
    assert len(faults.events(tmp_path, "non_finite_evaluation")) == 1


def spiked(kind, folder, **options):
    return faults.poison_loss(kind(folder, max_steps=16, learning_rate=1e-3, **options), [14], lambda loss: loss * 50)


def test_a_spike_is_only_reported_by_default(tmp_path):
    assert tiny.same_weights(
        tiny.trained(spiked(tiny.ours, tmp_path)), tiny.trained(spiked(tiny.stock, tmp_path / "s"))
    )
    (spike,) = faults.events(tmp_path, "spike")
    assert spike["step"] == 14
    assert spike["first_tokens"].split()[0] in tiny.LETTERS


def test_a_gradient_spike_is_skipped_also_just_after_a_resume(tmp_path):
    options = {"max_steps": 16, "learning_rate": 1e-3}
    reference = tiny.trained(tiny.stock(tmp_path / "stock", callbacks=[faults.skipping([14])], **options))
    tiny.ours(tmp_path, save_steps=13, callbacks=[faults.At("on_step_end", 13, faults.pause)], **options).train()
    trainer = faults.poison_gradient(tiny.ours(tmp_path, skip_spikes=True, **options), [14], 1e5)
    assert tiny.same_weights(tiny.trained(trainer, resume_from_checkpoint=True), reference)
    assert [event["reason"] for event in faults.events(tmp_path, "step_skipped")] == ["spike"]


def blow_up(steps):
    """Finite weights, which a checkpoint accepts, and on which every later loss overflows."""
    return faults.At("on_step_end", steps, lambda model, **_: model.model.layers[0].mlp.apply(huge))


def huge(module):
    if hasattr(module, "weight"):
        module.weight.data.fill_(1e30)


ROLLBACK = {"max_steps": 14, "save_steps": 2, "max_bad_steps": 3, "max_rollbacks": 1}


def test_a_rollback_equals_never_having_taken_those_steps(tmp_path):
    reference = tiny.trained(tiny.stock(tmp_path / "stock", max_steps=14, callbacks=[faults.skipping(range(5, 10))]))
    trainer = tiny.trained(tiny.ours(tmp_path / "run", callbacks=[blow_up(6)], **ROLLBACK))
    assert tiny.same_weights(trainer, reference)
    (rollback,) = faults.events(tmp_path / "run", "rollback")
    assert (rollback["checkpoint"], rollback["steps_lost"]) == ("checkpoint-4", 5)
    assert faults.checkpoints(tmp_path / "run") == [2, 4, 9, 10, 12, 14]

    for step in (10, 12, 14):
        shutil.rmtree(tmp_path / f"run/checkpoint-{step}")
    resumed = tiny.ours(tmp_path / "run", **ROLLBACK)
    assert tiny.same_weights(tiny.trained(resumed, resume_from_checkpoint=True), reference)


def test_the_rollback_budget_is_spent_across_attempts(tmp_path):
    tiny.ours(tmp_path, callbacks=[blow_up(3), faults.At("on_step_end", 8, faults.pause)], **ROLLBACK).train()
    with pytest.raises(DivergedError, match="rollbacks are spent"):
        tiny.ours(tmp_path, callbacks=[blow_up(9)], **ROLLBACK).train(resume_from_checkpoint=True)


def test_a_failed_save_after_a_rollback_at_the_last_step_is_an_error(tmp_path):
    def save_until_the_rollback(*args, **kwargs):
        if faults.events(tmp_path, "rollback"):
            raise OSError("No space left on device")
        save_model(*args, **kwargs)

    trainer = tiny.ours(tmp_path, callbacks=[blow_up(6)], **{**ROLLBACK, "max_steps": 9, "save_steps": 3})
    save_model, trainer.save_model = trainer.save_model, save_until_the_rollback
    with pytest.raises(CheckpointError, match="last save failed") as caught:
        trainer.train()
    assert f"checkpoint-{faults.checkpoints(tmp_path)[-1]} is intact" in str(caught.value)


def test_non_finite_weights_are_rolled_back(tmp_path):
    assert tiny.weights(tiny.trained(tiny.ours(tmp_path, callbacks=[spoil_weights(4)], **ROLLBACK))).isfinite().all()
    assert all_finite(tmp_path)


def test_rollbacks_need_full_checkpoints(tmp_path):
    with pytest.raises(ConfigError, match="save_only_model"):
        tiny.ours(tmp_path, save_only_model=True, **ROLLBACK).train()


def test_rows_of_any_length_raise_no_false_alarm(tmp_path):
    rows = Dataset.from_dict(
        {"text": [" ".join(tiny.LETTERS[i % 7 : i % 7 + 1 + i % 19]) + " <eos>" for i in range(60)]}
    )
    tiny.ours(tmp_path, train_dataset=rows, per_device_train_batch_size=1, max_steps=60, learning_rate=2e-3).train()
    assert not faults.events(tmp_path, "spike")


def test_a_half_precision_adapter_trains_on_after_a_rollback(tmp_path):
    from peft import get_peft_model

    def adapted(kind, name, **options):
        return kind(tmp_path / name, model=get_peft_model(tiny.model(), tiny.lora()).to(torch.bfloat16), **options)

    reference = tiny.trained(adapted(tiny.stock, "stock", max_steps=14, callbacks=[faults.skipping(range(5, 10))]))
    trainer = faults.poison_loss(adapted(tiny.ours, "run", **ROLLBACK), [7, 8, 9])
    assert tiny.same_weights(tiny.trained(trainer), reference)


def test_a_rollback_drops_the_old_optimizer_state_before_it_loads(tmp_path):
    def watch(optimizer, **_):
        optimizer.optimizer.register_load_state_dict_pre_hook(lambda inner, _: held.append(len(inner.state)))

    held = []
    tiny.ours(tmp_path, callbacks=[blow_up(6), faults.At("on_step_end", 1, watch)], **ROLLBACK).train()
    assert held == [0]


def test_the_bound_that_spares_the_sort_hides_no_spike():
    chooser = random.Random(0)
    for length in range(spikes.WARM_UP, spikes.RECENT_STEPS + 1):
        values = [chooser.random() for _ in range(length)]
        for window in (values, sorted(values)):  # Rising values are the closest case.
            assert spikes._at_most_high(window) <= spikes._high(window)
