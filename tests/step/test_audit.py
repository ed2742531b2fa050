"""The audit finds by behaviour what batching changes, and cures it or stops."""

import logging

import pytest
import torch
import transformers
from datasets import Dataset

from robust_trainer import PreflightError, RobustSFTTrainer
from tests import faults, processes, tiny
from tests.preflight.cases import needs, words

pytestmark = pytest.mark.versioned
needs_count = pytest.mark.skipif(tiny.TRANSFORMERS < (4, 48), reason="this stack has no sound count of labels")
SGD = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}
ROWS = Dataset.from_dict({"text": [words(3 + 2 * row, 5 * row) + " <eos>" for row in range(4)]})


class Mixing(torch.nn.Module):
    """A team's own layer, which adds the mean of the earlier positions, or of all."""

    def __init__(self, inner, is_causal):
        super().__init__()
        self.inner = inner
        self.is_causal = is_causal

    def forward(self, hidden):
        mixed = hidden.cumsum(1) / 4 if self.is_causal else hidden.mean(1, keepdim=True)
        return self.inner(hidden + mixed)


def mixing(is_causal=True, dtype=torch.float32):
    model = tiny.model(initializer_range=0.2)
    model.model.layers[0].mlp = Mixing(model.model.layers[0].mlp, is_causal)
    return model.to(dtype)


def update(folder, new_model, cls=RobustSFTTrainer, **options):
    options = {"per_device_train_batch_size": 4, "train_dataset": ROWS, **SGD, **options}
    trainer = tiny.build(cls, folder, model=new_model(), **options)
    before = tiny.weights(trainer)
    return tiny.weights(tiny.trained(trainer)) - before


def cosine(first, second):
    return float(torch.cosine_similarity(first, second, 0))


@needs("packing_strategy")
@pytest.mark.parametrize("joining", [{"packing": True}, {"padding_free": True, "max_length": None}], ids=str)
def test_joined_rows_that_a_layer_mixes_are_run_as_padded_rows(tmp_path, joining):
    apart = update(tmp_path / "apart", mixing)
    assert cosine(update(tmp_path / "cured", mixing, **joining), apart) > 0.99999
    assert (faults.cures(tmp_path / "cured"), faults.cures(tmp_path / "apart")) == (["rows_leak"], [])
    accepted = update(tmp_path / "accepted", mixing, accept_findings=["rows_leak"], **joining)
    assert torch.equal(accepted, update(tmp_path / "stock", mixing, tiny.trl.SFTTrainer, **joining))
    assert cosine(accepted, apart) < 0.99


@needs("packing_strategy")
def test_no_pass_of_the_cure_is_larger_than_the_packed_batch(tmp_path):
    trainer = tiny.ours(tmp_path, model=mixing(), train_dataset=ROWS, packing=True, **SGD)
    sizes = faults.limit_memory(trainer, 1000)
    trainer.train()
    assert len(sizes) > 1 and max(sizes) <= sum(len(text.split()) for text in ROWS["text"])


@needs("packing_strategy")
def test_a_leak_too_small_for_16_bits_to_show_is_found(tmp_path):
    def faint():
        model = mixing(dtype=torch.bfloat16)
        model.model.layers[0].mlp.inner.down_proj.weight.data *= 0.02
        return model

    update(tmp_path, faint, packing=True)
    assert "rows_leak" in faults.cures(tmp_path)


@needs("packing_strategy")
def test_the_cure_holds_in_evaluation_and_after_a_resume_that_audits_nothing(tmp_path):
    def run(folder, **options):
        trainer = tiny.ours(folder, model=mixing(), packing=True, max_length=24, save_steps=2, max_steps=4, **options)
        passes = []
        trainer.model.lm_head.register_forward_hook(lambda module, *_: passes.append(module.training))
        return tiny.trained(trainer, resume_from_checkpoint=True), passes

    whole, _ = run(tmp_path / "whole", eval_dataset=ROWS)
    run(tmp_path / "run", callbacks=[faults.At("on_step_end", 2, faults.pause)])
    resumed, passes = run(tmp_path / "run")
    assert tiny.same_weights(resumed, whole) and all(passes)
    apart = tiny.stock(tmp_path / "apart", model=whole.model, eval_dataset=ROWS)
    assert whole.evaluate()["eval_loss"] == pytest.approx(
        apart.evaluate()["eval_loss"], rel=0.2 if tiny.TRANSFORMERS < (5, 0) else 1e-4
    )


@needs("packing_strategy")
def test_an_own_loss_that_leaves_the_cache_on_gets_it_turned_off(tmp_path):
    class Own(RobustSFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    def sharp():
        return tiny.model(initializer_range=0.2)

    packed = update(tmp_path / "packed", sharp, Own, packing=True)
    assert cosine(packed, update(tmp_path / "apart", sharp, Own)) > 0.99999
    assert faults.findings(tmp_path / "packed") == {}
    assert any(row["finding"] == "unchecked_loss" for row in faults.events(tmp_path / "packed", "preflight_finding"))


def test_a_layer_that_reads_the_padding_is_a_stop_unless_rows_come_singly(tmp_path):
    with pytest.raises(PreflightError, match='per_device_train_batch_size=1.*accept_findings=\\["padding_leaks"\\]'):
        update(tmp_path, lambda: mixing(is_causal=False))
    assert update(tmp_path, lambda: mixing(is_causal=False), per_device_train_batch_size=1).any()


def gpt2():
    torch.manual_seed(0)
    still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=32, **still)
    return transformers.GPT2LMHeadModel(config)


def padded_update(folder, side, **options):
    words = tiny.tokenizer(padding_side=side)
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    return update(folder / side, gpt2, tokenizer=words, data_collator=collator, **options)


def test_padding_on_the_left_of_absolute_positions_is_moved_to_the_right(tmp_path):
    assert cosine(padded_update(tmp_path, "left"), padded_update(tmp_path, "right")) > 0.99999
    assert (faults.cures(tmp_path / "left"), faults.cures(tmp_path / "right")) == (["padding_leaks"], [])


@pytest.mark.parametrize("shortest, cures", [(4, ["padding_leaks"]), (9, [])])
def test_padding_that_only_later_batches_need_is_audited(tmp_path, shortest, cures):
    rows = Dataset.from_dict({"text": [words(length) + " <eos>" for length in [9] * 63 + [shortest]]})
    padded_update(tmp_path, "left", train_dataset=rows, per_device_train_batch_size=2)
    assert faults.cures(tmp_path / "left") == cures


def experts():
    torch.manual_seed(0)
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**{**shape_of(tiny.model()), **routing}))


def shape_of(model):
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    return {name: getattr(model.config, name) for name in [*names.split(), "pad_token_id", "eos_token_id"]}


SAME_ROWS = Dataset.from_dict({"text": [words(12) + " <eos>"] * 4})


@needs_count
def test_a_routers_loss_counts_once_under_accumulation(tmp_path):
    whole = update(tmp_path / "whole", experts, train_dataset=SAME_ROWS)
    options = {"train_dataset": SAME_ROWS, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    ours = update(tmp_path / "ours", experts, **options)
    stocks = update(tmp_path / "stock", experts, tiny.trl.SFTTrainer, **options)
    assert cosine(ours, whole) > 0.999
    assert faults.cures(tmp_path / "ours") == ([] if cosine(stocks, whole) > 0.999 else ["inflated_loss"])
    assert torch.equal(ours, stocks) or faults.cures(tmp_path / "ours")


def test_a_routers_loss_gets_its_gradient_under_reentrant_checkpointing(tmp_path):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    kept = update(tmp_path / "kept", experts, gradient_checkpointing=False)
    ours = update(tmp_path / "ours", experts, **reentrant)
    stocks = update(tmp_path / "stock", experts, tiny.trl.SFTTrainer, **reentrant)
    assert torch.allclose(ours, kept, atol=1e-6)
    assert faults.cures(tmp_path / "ours") == ([] if torch.allclose(stocks, kept, atol=1e-6) else ["router_loss_cut"])
    assert torch.equal(update(tmp_path / "accepted", experts, accept_findings=["router_loss_cut"], **reentrant), stocks)


def experts_on_a_rank(folder):
    torch.save(
        update(folder, experts, train_dataset=SAME_ROWS, per_device_train_batch_size=2, ddp_backend="gloo"),
        folder / "update",
    )


@needs_count
def test_a_routers_loss_counts_once_on_two_ranks(tmp_path):
    assert processes.run_ranks(experts_on_a_rank, tmp_path) == [0, 0]
    assert cosine(torch.load(tmp_path / "update"), update(tmp_path / "one", experts, train_dataset=SAME_ROWS)) > 0.999


class Counting(torch.nn.Module):
    """State in an attribute and in a buffer, which changes what it computes."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.calls = 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        self.seen += 1
        return self.inner(hidden) * (1 + (self.calls + float(self.seen)) * self.training)


def test_the_audit_and_the_rehearsal_leave_no_trace_and_call_no_loss_of_the_users(tmp_path, caplog):
    def run(base):
        calls = []

        class Own(base):
            def compute_loss(self, model, inputs, *args, **kwargs):
                calls.append("loss")
                return super().compute_loss(model, inputs, *args, **kwargs)

        model = tiny.model(attention_dropout=0.3)
        model.model.layers[0].mlp = Counting(model.model.layers[0].mlp)
        model.model.norm.weight.register_hook(lambda gradient: calls.append("hook"))
        options = {
            "model": model,
            "gradient_checkpointing": True,
            "max_steps": 2,
            "accept_findings": ["not_reloadable"],
        }
        if base is not RobustSFTTrainer:
            del options["accept_findings"]
        return tiny.trained(tiny.build(Own, tmp_path / base.__name__, **options)), calls

    (ours, our_calls), (stock, stocks_calls) = run(RobustSFTTrainer), run(tiny.trl.SFTTrainer)
    assert tiny.same_weights(ours, stock) and our_calls == stocks_calls
    assert not [
        record for record in caplog.records if record.name == "robust_trainer" and record.levelno > logging.INFO
    ]


def test_a_mean_of_means_is_noted_and_left_as_stock_has_it(tmp_path):
    trainer = tiny.ours(tmp_path, gradient_accumulation_steps=2, max_steps=1)
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    notes = [row["finding"] for row in faults.events(tmp_path, "preflight_finding")]
    assert "mean_of_means" in notes or tiny.TRANSFORMERS == (4, 47)


class ScalesItsLogits(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        output = super().forward(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        output.logits = output.logits * 1.5
        if labels is None:
            return output
        loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return type(output)(loss=loss, logits=output.logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_run_stops_exactly_where_stock_would_train_other_logits_than_the_model_gives(tmp_path, dtype):
    def scaling():
        net = ScalesItsLogits(tiny.model().config)
        net.load_state_dict(tiny.model().state_dict())
        return net.to(dtype)

    stocks = update(tmp_path / "stock", scaling, tiny.trl.SFTTrainer)
    is_bypassed = torch.equal(
        stocks, update(tmp_path / "unscaled", lambda: tiny.model().to(dtype), tiny.trl.SFTTrainer)
    )
    if is_bypassed:
        with pytest.raises(PreflightError, match="head_bypassed"):
            update(tmp_path / "stopped", scaling)
    accepted = ["updates_round_away", *["head_bypassed"] * is_bypassed]
    assert torch.equal(update(tmp_path / "ours", scaling, accept_findings=accepted), stocks)
