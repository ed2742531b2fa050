"""What preflight puts right before step 1, and the look-alikes that it leaves as they are."""

import json
import pickle

import pytest
import torch
import transformers
from datasets import Dataset

from robust_trainer import DataCollatorForCompletionOnlyLM
from tests import faults, tiny

from .cases import chat, chats, first_batch, needs, tokenized, tokenizer_with_bos
from .test_text import TeamCollator

DOUBLED = Dataset.from_dict({"text": [f"<bos> {text}" for text in tiny.texts(4)]})


def run(folder, **options):
    return tiny.trained(tiny.ours(folder, **{"max_steps": 1, **options}))


def learned(trainer):
    """The words that the first batch's rows are trained on."""
    words = tiny.tokenizer()
    return {" ".join(words.convert_ids_to_tokens(row[row != -100])) for row in first_batch(trainer)["labels"]}


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_eos_that_is_also_the_pad_token_is_learned_after_answers_only(tmp_path, side):
    words = tiny.tokenizer(pad_token="<eos>", padding_side=side)
    collator = DataCollatorForCompletionOnlyLM("<assistant>", "<user>", tokenizer=words)
    options = {"tokenizer": words, "data_collator": collator, "train_dataset": chats([chat(), chat() + chat()])}
    assert learned(run(tmp_path, **options)) == {"c d <eos>", "c d <eos> c d <eos>"}
    assert faults.cures(tmp_path) == ["eos_never_trained"] and not faults.findings(tmp_path)
    assert learned(run(tmp_path / "meant", accept_findings=["eos_never_trained"], **options)) == {"c d", "c d c d"}


@pytest.mark.versioned
@pytest.mark.parametrize("column", ["labels", "completion_mask"])
def test_the_rows_own_masks_are_laid_over_the_labels(tmp_path, column):
    masks = {"labels": [[-100, -100, 8, 1], [-100, 10, 1]], "completion_mask": [[0, 0, 1, 1], [0, 1, 1]]}
    data = Dataset.from_dict({"input_ids": [[6, 7, 8, 1], [9, 10, 1]], column: masks[column]})
    collator = TeamCollator(tiny.tokenizer(), mlm=False) if column == "labels" else None
    trainer = run(tmp_path, train_dataset=data, data_collator=collator)
    trainer.data_collator = pickle.loads(pickle.dumps(trainer.data_collator))
    assert learned(trainer) == {"c <eos>", "e <eos>"} and not faults.findings(tmp_path)


@pytest.mark.versioned
@pytest.mark.parametrize("packing", [False, pytest.param(True, marks=needs("packing_strategy"))])
def test_an_answer_of_weight_zero_is_masked_among_trls_own_rows(tmp_path, packing):
    question, answer = chat(answer="x y")
    data = chats([[question, {**answer, "weight": 0}, *chat()]] * 2)
    (row,) = learned(
        run(tmp_path, train_dataset=data, accept_findings=["not_as_served"], **({"packing": True} if packing else {}))
    )
    assert "a b <eos> <assistant> <user> a b <eos> <assistant> c d <eos>" in row and "x" not in row
    assert faults.cures(tmp_path) == ["weight_ignored"]


@pytest.mark.versioned
def test_a_second_bos_is_dropped_so_that_the_run_is_the_healthy_one(tmp_path):
    options = {"tokenizer": tokenizer_with_bos(), "max_steps": 1}
    healthy = tiny.trained(tiny.stock(tmp_path / "stock", train_dataset=tiny.rows(4), **options))
    assert tiny.same_weights(run(tmp_path / "cured", train_dataset=DOUBLED, **options), healthy)
    trainer = run(tmp_path / "evaluation", train_dataset=tiny.rows(4), eval_dataset=DOUBLED, **options)
    assert next(iter(trainer.get_eval_dataloader()))["input_ids"][0, :2].tolist() == [3, 6]
    own = run(tmp_path / "own", **tokenized([[3, 3, 6, 1]] * 2), **options)
    assert first_batch(own)["input_ids"][0].tolist() == [3, 3, 6, 1]


def test_a_resume_has_the_batches_that_its_run_began_with(tmp_path):
    options = {"tokenizer": tokenizer_with_bos(), "train_dataset": DOUBLED, "max_steps": 2, "save_steps": 1}
    for name, accepted in (("cured", []), ("as it was", ["double_bos"])):
        whole = run(tmp_path / name, accept_findings=accepted, **options)
        resumed = tiny.ours(tmp_path / name, accept_findings=[], **options)
        resumed.train(str(tmp_path / name / "checkpoint-1"))
        assert tiny.same_weights(whole, resumed)
        assert not faults.events(tmp_path / name, "setting_changed")


@needs("padding_free")
def test_rows_that_trl_has_left_too_long_are_cut(tmp_path):
    trainer = tiny.ours(tmp_path, train_dataset=Dataset.from_dict({"input_ids": [[6, 1] * 4] * 2}), max_steps=1)
    trainer.args.max_length = 4
    assert learned(tiny.trained(trainer)) == {"a <eos> a <eos>"} and faults.cures(tmp_path) == ["rows_uncut"]


@pytest.mark.versioned
def test_layers_above_frozen_embeddings_learn_under_reentrant_checkpointing(tmp_path):
    def with_frozen_embeddings(name, **options):
        net = tiny.model()
        net.get_input_embeddings().requires_grad_(False)
        return run(tmp_path / name, model=net, optim="sgd", **options)

    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    cured, plain = with_frozen_embeddings("cured", **reentrant), with_frozen_embeddings("plain")
    torch.testing.assert_close(tiny.weights(cured), tiny.weights(plain))
    assert faults.cures(tmp_path / "cured") == ["no_gradient"] * (tiny.TRANSFORMERS < (5, 0))


@pytest.mark.versioned
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "parted", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["embed_tokens"]}]
)
def test_a_head_that_was_trained_apart_survives_a_merge(tmp_path, parted):
    net = tiny.published(tmp_path / "base", tiny.model(tie_word_embeddings=True))
    trainer = run(tmp_path / "run", model=net, peft_config=tiny.lora(**parted), **tiny.WHOLE_LOGITS)
    trained = tiny.logits(trainer.model)
    merged = tiny.published(tmp_path / "merged", trainer.model.merge_and_unload())
    assert isinstance(merged, transformers.LlamaForCausalLM)
    torch.testing.assert_close(tiny.logits(merged), trained)


@pytest.mark.versioned
@needs("packing_strategy")
def test_the_configs_dataset_kwargs_are_honoured_unless_an_older_run_goes_on(tmp_path):
    def first_row(**options):
        data = Dataset.from_dict({"text": ["<bos> a "]})
        return tiny.ours(tmp_path, tokenizer=tokenizer_with_bos(), train_dataset=data, **options).train_dataset[0]

    bare = {"add_special_tokens": False}
    assert first_row(dataset_kwargs=bare)["input_ids"] == [3, 6, 1]
    assert first_row(dataset_kwargs={**bare, "append_concat_token": False}, packing=True)["input_ids"] == [3, 6]
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/robust_manifest.json").write_text(json.dumps({"time": 1}))
    assert first_row(dataset_kwargs=bare)["input_ids"] == [3, 3, 6, 1]


@needs("packing_strategy")
def test_a_stream_is_cured_in_the_loaders_workers(tmp_path):
    question, answer = chat(answer="x y")
    data = chats([[question, {**answer, "weight": 0}, *chat()]] * 4).to_iterable_dataset()
    (row,) = learned(run(tmp_path, train_dataset=data, dataloader_num_workers=1, accept_findings=["not_as_served"]))
    assert "x" not in row and row.endswith("c d <eos>")


def test_an_evaluation_before_a_cure_is_said_not_to_compare(tmp_path):
    for name, pad in [("cured", "<eos>"), ("healthy", "<pad>")]:
        words = tiny.tokenizer(pad_token=pad)
        collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
        options = {"tokenizer": words, "data_collator": collator, "eval_dataset": tiny.rows(4), "max_steps": 1}
        trainer = tiny.ours(tmp_path / name, **options)
        trainer.evaluate()
        trainer.train()
        assert len(faults.events(tmp_path / name, "uncured_baseline")) == (name == "cured")
