"""Weights that don't learn are named, and healthy runs are left in peace."""

import pytest
import torch
import transformers

from robust_trainer import PreflightError
from tests import faults, tiny

pytestmark = pytest.mark.versioned


def found(folder, **options):
    tiny.ours(folder, **options).train()
    return faults.findings(folder)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"max_steps": 1, "peft_config": tiny.lora()},
        lambda: {"peft_config": tiny.lora(), "warmup_steps": 2, "gradient_accumulation_steps": 2},
        lambda: {"optim": "sgd", "learning_rate": 1e-6},
        lambda: {
            "model": tiny.model(tie_word_embeddings=True),
            "max_steps": 40,
            "warmup_steps": 39,
            "learning_rate": 1e-7,
        },
        lambda: {"model": tiny.model().bfloat16(), "learning_rate": 1e-3},
        lambda: {"warmup_steps": 100, "lr_scheduler_type": "constant"},
    ],
)
def test_a_healthy_run_has_no_finding(tmp_path, options):
    assert not found(tmp_path, **options())


def test_a_cut_graph_is_named_early(tmp_path):
    net = tiny.model()
    net.model.layers[1].register_forward_pre_hook(lambda _, inputs: (inputs[0].detach(), *inputs[1:]))
    message = found(tmp_path, model=net)["no_gradient"]
    assert message.startswith("10 of 21 ") and "model.embed_tokens.weight" in message and "layers.1" not in message
    assert faults.events(tmp_path, "finding")[0]["step"] == 3


def test_a_gradient_of_zero_is_none_though_decay_moves_the_weight(tmp_path):
    net = tiny.model()
    net.lm_head.weight.register_hook(torch.zeros_like)
    assert ": lm_head.weight." in found(tmp_path, model=net, weight_decay=0.1)["no_gradient"]


def test_a_weight_that_the_optimizer_lacks_is_named(tmp_path):
    net = tiny.model()
    optimizer = torch.optim.AdamW(net.model.parameters())
    assert list(message := found(tmp_path, model=net, optimizers=(optimizer, None))) == ["not_moved"]
    assert ": lm_head.weight." in message["not_moved"]


def test_a_layer_that_is_thawed_too_late_for_the_optimizer_is_named(tmp_path):
    net = tiny.model()
    net.lm_head.requires_grad_(False)
    thaw = faults.At("on_step_end", 4, lambda **_: net.lm_head.requires_grad_(True))
    assert ": lm_head.weight." in found(tmp_path, model=net, callbacks=[thaw])["not_moved"]


def test_an_expert_that_the_router_passes_by_is_no_finding(tmp_path):
    shape = {
        **tiny.model().config.to_dict(),
        "num_local_experts": 64,
        "num_experts_per_tok": 2,
        "model_type": "mixtral",
    }
    net = transformers.MixtralForCausalLM(transformers.MixtralConfig(**{**shape, "num_hidden_layers": 1}))
    assert not found(tmp_path, model=net, max_steps=3, per_device_train_batch_size=1)


def test_a_run_in_which_nothing_moves_is_stopped(tmp_path):
    def run(**options):
        return tiny.trained(
            tiny.ours(tmp_path, optimizers=(torch.optim.AdamW(tiny.model().parameters()), None), **options)
        )

    with pytest.raises(PreflightError, match="None of the 21 trainable tensors moved in 3 updates"):
        run(warmup_steps=2)
    assert faults.status(tmp_path)["step"] == 4
    assert run(accept_findings=["not_moved"]).state.global_step == 6


def test_a_warm_up_longer_than_the_run_is_named(tmp_path):
    assert "at most 6% of" in found(tmp_path, warmup_steps=100)["long_warm_up"]


def test_a_learning_rate_of_zero_is_named(tmp_path):
    assert list(found(tmp_path, learning_rate=0.0)) == ["no_learning_rate"]


class DropsTheCount(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        kwargs.pop("num_items_in_batch", None)
        return super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **kwargs)


def own_mean(outputs, labels, num_items_in_batch=None):
    return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:])


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 48), reason="upstream trusts no loss to be scaled")
@pytest.mark.parametrize(
    "options",
    [{"model": DropsTheCount}, {"compute_loss_func": own_mean}, {"label_smoothing_factor": 0.1}, {}],
    ids=lambda one: "".join(one),
)
def test_an_inflated_loss_is_cured_exactly_where_it_is_inflated(tmp_path, options):
    def run(kind):
        net = options.get("model", transformers.LlamaForCausalLM)(tiny.model().config)
        given = {**tiny.WHOLE_LOGITS, **options, "model": net}
        return tiny.trained(kind(tmp_path, max_steps=1, gradient_accumulation_steps=4, **given))

    stock, ours = run(tiny.stock), run(tiny.ours)
    is_inflated = stock.state.log_history[0]["loss"] > 10
    assert faults.cures(tmp_path) == ["inflated_loss"] * is_inflated
    assert ours.state.log_history[0]["loss"] < 4
    assert is_inflated or tiny.same_weights(ours, stock)


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 48), reason="upstream trusts no loss to be scaled")
@pytest.mark.parametrize("stop", [None, 1, 2, 3])
def test_a_loss_that_is_put_in_and_taken_out_in_mid_run_is_judged_each_time(tmp_path, stop):
    def launch(*callbacks):
        def choose_loss(state, **_):
            trainer.compute_loss_func = own_mean if state.global_step in (1, 2) else None

        callbacks = [*callbacks, faults.At("on_step_begin", range(4), choose_loss)]
        options = {"max_steps": 4, "save_steps": 1, "gradient_accumulation_steps": 4, **tiny.WHOLE_LOGITS}
        trainer = tiny.ours(tmp_path, callbacks=callbacks, **options)
        return tiny.trained(trainer, resume_from_checkpoint=True)

    if stop:
        launch(faults.At("on_step_end", stop, faults.pause))
    losses = [row["loss"] for row in launch().state.log_history if "loss" in row]
    assert len(losses) == 4 and all(2 < loss < 4 for loss in losses)


class CopyingTheCount(transformers.LlamaForCausalLM):
    """As the scatter of ``DataParallel`` does, which needs several GPUs."""

    def forward(self, input_ids=None, attention_mask=None, labels=None, num_items_in_batch=None, **kwargs):
        count = num_items_in_batch.as_subclass(torch.Tensor)
        return super().forward(input_ids, attention_mask, labels=labels, num_items_in_batch=count, **kwargs)


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 57), reason="the count may be no tensor")
def test_no_inflated_loss_is_claimed_under_data_parallel(tmp_path):
    several = faults.At("on_train_begin", 0, lambda args, **_: setattr(args, "_n_gpu", 2))
    options = {"model": CopyingTheCount(tiny.model().config), "callbacks": [several], **tiny.WHOLE_LOGITS}
    tiny.ours(tmp_path, max_steps=1, gradient_accumulation_steps=4, **options).train()
    assert not faults.cures(tmp_path)
    assert "under DataParallel" in faults.events(tmp_path, "loss_scaling")[0]["message"]


def test_a_rollback_to_where_an_attempt_began_is_not_taken_for_standing_still(tmp_path):
    options = {"save_steps": 2, "max_bad_steps": 2, "max_rollbacks": 1}
    tiny.ours(tmp_path, callbacks=[faults.At("on_step_end", 2, faults.pause)], **options).train()
    faults.poison_gradient(tiny.ours(tmp_path, **options), [5, 6]).train(resume_from_checkpoint=True)
    assert faults.events(tmp_path, "rollback")[0]["checkpoint"] == "checkpoint-2"
    assert "not_moved" not in faults.findings(tmp_path)
