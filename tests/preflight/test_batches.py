import pickle

import pytest
import torch
import transformers
import trl
from datasets import Dataset

from robust_trainer import RobustSFTTrainer
from robust_trainer.compat.versions import PADDING_FREE_RESCALES
from tests import faults, tiny
from tests.preflight.cases import Source, examine

from .cases import alarms, first_batch, judge, message, needs, pad, tokenized, tokenizer_with_bos, words

pytestmark = pytest.mark.versioned

ROW, MASKED = [6, 7, 8, 1], [-100] * 4
UNEVEN = {"train_dataset": Dataset.from_dict({"text": (["a <eos>"] * 3 + [words(20) + " <eos>"]) * 8})}
UNEVEN["per_device_train_batch_size"] = 4


def test_the_summary_shows_what_is_trained(tmp_path):
    labels = [[-100, -100, 8, 1], [-100, -100, 8, 9, 10, 1]]
    _, found = judge(tmp_path, **tokenized([ROW, [6, 7, 8, 9, 10, 1]], labels))
    assert not found.found
    assert found.summary["rows_read"] == found.summary["rows_sampled"] == 2
    assert found.summary["trained_share"] == pytest.approx(6 / 10)
    assert found.summary["padding_share"] == pytest.approx(2 / 12)
    assert found.summary["example"] in ([["a b", False], [answer, True]] for answer in ("c <eos>", "c d e <eos>"))
    assert "a b[[c " in found.text
    assert pickle.loads(pickle.dumps(found)) == found


def test_control_characters_in_the_data_do_not_reach_the_terminal(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["\x1b[2J"])
    data = Dataset.from_dict({"text": ["a \x1b[2J <eos>"] * 2})
    _, found = judge(tmp_path, train_dataset=data, tokenizer=tokenizer, model=tiny.model(vocab_size=33))
    assert "\\x1b[2J" in found.text and "\x1b" not in found.text


@pytest.mark.parametrize("count", [4, 3000])
def test_data_without_labels_is_refused(tmp_path, count):
    _, found = judge(tmp_path, **tokenized([ROW] * count, [MASKED] * count))
    assert alarms(found) == {"no_labels": "stop"}
    assert "rare rows" not in message(found, "no_labels")


def test_one_row_with_labels_outside_the_sample_prevents_the_refusal(tmp_path):
    _, found = judge(tmp_path, **tokenized([ROW] * 5000, [MASKED] * 4999 + [ROW]))
    assert alarms(found) == {"rows_without_labels": "warn"}
    assert "1 of 5,000 have one" in message(found, "rows_without_labels")


def mask_all(rows):
    batch = pad(rows)
    return {**batch, "labels": torch.full_like(batch["labels"], -100)}


def test_a_refusal_from_a_sample_says_so(tmp_path):
    _, found = judge(tmp_path, train_dataset=tiny.rows(1000), data_collator=mask_all)
    assert alarms(found) == {"no_labels": "stop"}
    assert "sampled rows" in message(found, "no_labels") and "rare rows" in message(found, "no_labels")


def test_a_trainer_with_its_own_loader_is_not_refused_on_batches_that_it_may_not_use(tmp_path):
    class Own(trl.SFTTrainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, batch_size=2, collate_fn=pad)

    assert alarms(examine(tiny.build(Own, tmp_path, data_collator=mask_all), Source())) == {"no_labels": "warn"}


def test_one_id_beyond_the_embedding_is_found_in_the_whole_column(tmp_path):
    options = tokenized([ROW] * 24_999 + [[6, 32, 1]])
    trainer, found = judge(tmp_path, **options)
    assert alarms(found) == {"token_ids": "stop"}
    assert "id 32 " in message(found, "token_ids") and "index 24999" in message(found, "token_ids")
    with pytest.raises(IndexError):
        trainer.model(**pad([trainer.train_dataset[24_999]]))

    stored = trainer.train_dataset
    trainer.train_dataset = stored.select(range(24_998, 0, -2))
    assert not alarms(examine(trainer, Source()))
    trainer.train_dataset = stored.select(range(24_999, 0, -2))
    assert "index 0" in message(examine(trainer, Source()), "token_ids")
    trainer.data_collator = lambda rows: pad([{"input_ids": [min(i, 31) for i in row["input_ids"]]} for row in rows])
    assert not alarms(examine(trainer, Source()))


def test_a_pad_token_added_without_resizing_is_refused(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    assert alarms(judge(tmp_path, tokenizer=tokenizer)[1]) == {"token_ids": "stop"}


@pytest.mark.parametrize("by_id", [False, True])
def test_pad_equal_to_eos_is_judged_by_the_labels(tmp_path, by_id):
    tokenizer = tiny.tokenizer(pad_token="<eos>")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False) if by_id else None
    trainer, found = judge(tmp_path, tokenizer=tokenizer, data_collator=collator, per_device_train_batch_size=1)
    if 1 in first_batch(trainer)["labels"]:
        assert not by_id and not alarms(found)
    else:
        assert alarms(found) == {"eos_never_trained": "cure"}
        assert "pad token" in message(found, "eos_never_trained")


def test_a_stop_token_of_the_generation_config_counts_as_eos(tmp_path):
    trainer, found = judge(tmp_path, **tokenized([[6, 7, 9]] * 2))
    assert "don't end in it" in message(found, "eos_never_trained")
    trainer.model.generation_config.eos_token_id = [1, 9]
    assert not alarms(examine(trainer, Source()))


def test_double_bos(tmp_path):
    data = Dataset.from_dict({"text": ["<bos> a <eos>"] * 3 + ["a <eos>"]})
    _, found = judge(tmp_path, train_dataset=data, tokenizer=tokenizer_with_bos())
    assert message(found, "double_bos").startswith("3 of 4 ")


def architecture(name, attention):
    shape = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"intermediate_size": 16, "ffn_dim": 16, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(name, bos_token_id=None, **shape)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def leaks(trainer):
    """Whether the first row of a sequence changes what the model computes for the last, through compute_loss."""
    batch, states = first_batch(trainer), []
    last = int((batch["labels"][0] != -100).nonzero().max())
    trainer.model.eval().get_input_embeddings().register_forward_hook(lambda *seen: states.append(seen[-1]))
    batch["labels"][:, :last], batch["labels"][1:] = -100, -100
    (gradient,) = torch.autograd.grad(trainer.compute_loss(trainer.model, batch), states[0])
    return bool(gradient[0, 0].any())


@pytest.mark.parametrize(
    ("name", "attention"), [("llama", "sdpa"), ("qwen2", "eager"), ("gpt2", "eager"), ("opt", "eager")]
)
@pytest.mark.parametrize(
    "options",
    [
        {"packing": True, "max_length": 32},
        pytest.param({"packing": True, "packing_strategy": "wrapped"}, marks=needs("packing_strategy")),
        pytest.param({"padding_free": True}, marks=needs("padding_free")),
    ],
    ids=["packing", "wrapped", "padding_free"],
)
def test_joined_rows_are_reported_exactly_where_they_leak(tmp_path, options, name, attention):
    attention = "eager" if tiny.TORCH < (2, 1) else attention
    stock = tiny.stock(tmp_path / "stock", model=architecture(name, attention), **options)
    tiny.ours(tmp_path, model=architecture(name, attention), max_steps=1, **options).train()
    is_marked = "position_ids" in first_batch(stock)  # Only then can the rows be parted.
    assert ("rows_leak" in faults.cures(tmp_path)) == (leaks(stock) and is_marked)
    assert ("rows_leak" in faults.findings(tmp_path)) == (leaks(stock) and not is_marked)


@needs("padding_free")
@pytest.mark.parametrize("cache", [False, True])
def test_a_compute_loss_that_leaves_the_cache_on_leaks(tmp_path, cache):
    def build(base):
        class Own(base):
            def compute_loss(self, model, inputs, **options):
                return model(**inputs).loss

        trainer = tiny.build(Own, tmp_path, padding_free=True, max_steps=1)
        trainer.model.config.use_cache = cache
        return trainer

    build(RobustSFTTrainer).train()
    assert faults.cures(tmp_path) == (["rows_leak"] if leaks(build(trl.SFTTrainer)) else [])


def test_padding_over_a_third_gets_a_suggestion_unless_it_is_trimmed(tmp_path):
    trainer, found = judge(tmp_path, data_collator=pad, **UNEVEN)
    assert not alarms(found) and found.summary["padding_share"] > 1 / 3
    assert "trim_padding=True" in message(found, "padding")
    trainer.args.trim_padding = True
    assert [note.name for note in examine(trainer, Source()).found] == ["fast_steps"]
    trainer.args.fast_steps = True
    assert not examine(trainer, Source()).found
    assert not judge(tmp_path)[1].found


@pytest.mark.contract
def test_padding_free_is_suggested_only_where_it_gives_the_same_update(tmp_path):
    trainer, found = judge(tmp_path, optim="sgd", max_grad_norm=1e9, **UNEVEN)
    suggested = "padding_free=True" in message(found, "padding")
    assert suggested == (not PADDING_FREE_RESCALES)
    if "padding_free" in tiny.STOCK_FIELDS:
        padded = tiny.weights(tiny.trained(trainer))
        flat = tiny.trained(tiny.ours(tmp_path, optim="sgd", max_grad_norm=1e9, padding_free=True, **UNEVEN))
        assert torch.allclose(padded, tiny.weights(flat), atol=1e-6) == suggested
