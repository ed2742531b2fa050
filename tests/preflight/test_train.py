"""Preflight as a user meets it, through ``train()``."""

import pytest
import torch
import trl
from datasets import Dataset

from robust_trainer import PreflightError
from robust_trainer.compat.preparation import OWN_METRICS_RANK
from tests import tiny

from .cases import chat, chats, needs, pad, tokenized, words
from .test_isolation import OwnGenerators, closure, module_state, uncopyable
from .test_model import BEST
from .test_ordinary import ORDINARY, vision_data, vision_language

pytestmark = [pytest.mark.versioned, pytest.mark.filterwarnings("always")]  # see the test of the generation config


def unsavable():
    model = tiny.model()
    model.generation_config.temperature = 0.6
    return model


def warnings_in(caplog):
    return [one.getMessage() for one in caplog.records if one.name == "robust_trainer" and one.levelname != "INFO"]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (lambda: tokenized([[6, 7, 1]] * 4, [[-100] * 3] * 4), "no label to learn from"),
        (lambda: {"model": tiny.model().requires_grad_(False)}, "is_trainable=True"),
        (lambda: {"model": tiny.model(vocab_size=20)}, "resize_token_embeddings"),
        (lambda: {"model": unsavable()}, "do_sample=True"),
        (lambda: {"eval_dataset": tiny.rows(2), "metric_for_best_model": "f1", **BEST}, "compute_metrics"),
    ],
)
def test_a_refusal_comes_before_step_one_and_names_the_remedy(tmp_path, options, says):
    trainer = tiny.ours(tmp_path, **options())
    with pytest.raises(PreflightError, match=says):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_gradient_scaler_on_fp16_weights_is_refused(tmp_path):
    trainer = tiny.ours(tmp_path, model=tiny.model().half())
    trainer.accelerator.scaler = tiny.cpu_scaler()
    with pytest.raises(PreflightError, match="float32"):
        trainer.train()


def test_stock_finishes_a_run_without_labels_and_learns_nothing(tmp_path):
    trainer = tiny.stock(tmp_path, **tokenized([[6, 7, 1]] * 4, [[-100] * 3] * 4))
    before = tiny.weights(trainer)
    assert trainer.train().global_step == 6
    assert torch.equal(before, tiny.weights(trainer))


def test_the_guard_can_be_switched_off(tmp_path):
    assert tiny.ours(tmp_path, model=unsavable(), disabled_guards="preflight").train().global_step == 6


@pytest.mark.skipif(not OWN_METRICS_RANK, reason="this trl only logs it")
def test_a_metric_of_trls_can_choose_the_best_model(tmp_path):
    trainer = tiny.ours(tmp_path, eval_dataset=tiny.rows(2), metric_for_best_model="mean_token_accuracy", **BEST)
    assert tiny.trained(trainer).state.best_metric is not None


def test_the_summary_and_the_warnings_are_logged_once_and_training_goes_on(tmp_path, caplog):
    data = chats([chat(), chat(answer=words(30)), chat(answer=""), chat(roles=("human", "gpt"))])
    assert tiny.ours(tmp_path, train_dataset=data, max_length=16).train().global_step == 6
    for part in ("rows truncated  1", "1 of 4 rows lose their end", "empty answer", "gpt, human"):
        assert caplog.text.count(part) == 1


@pytest.mark.parametrize("options", ORDINARY)
def test_an_ordinary_run_has_no_alarm_and_stocks_weights(tmp_path, caplog, options):
    stock = tiny.stock(tmp_path / "stock", max_steps=2, **options(tmp_path))
    if hasattr(stock.model, "prompt_encoder") and trl.__version__.startswith("0.16"):
        with pytest.raises(RuntimeError, match="size of tensor"):
            stock.train()
        pytest.skip("this trl's token accuracy fails on virtual tokens")
    stock.train()
    ours = tiny.trained(tiny.ours(tmp_path / "ours", max_steps=2, **options(tmp_path)))
    # The older trl does train on prompts, and the constructor says so.
    assert not [text for text in warnings_in(caplog) if "DataCollatorForCompletionOnlyLM" not in text]
    assert "did not check" not in caplog.text
    assert tiny.same_weights(ours, stock)


@needs("assistant_only_loss")
def test_a_vision_language_run_has_no_alarm(tmp_path, caplog):
    model, processor = vision_language()
    tiny.ours(
        tmp_path, model=model, tokenizer=processor, train_dataset=vision_data(messages=chat()), max_steps=1
    ).train()
    assert "<image>" in caplog.text and not warnings_in(caplog)


@pytest.mark.parametrize("collator", [OwnGenerators, closure, module_state, uncopyable])
def test_a_collator_with_state_gives_stocks_weights(tmp_path, collator):
    ours = tiny.trained(tiny.ours(tmp_path / "ours", data_collator=collator()))
    assert tiny.same_weights(ours, tiny.trained(tiny.stock(tmp_path / "stock", data_collator=collator())))


def test_a_one_shot_stream_gives_stocks_weights(tmp_path):
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = ({"input_ids": [6 + i, 7, 1]} for i in range(20))

        def __iter__(self):
            return self.rows

    runs = [make(tmp_path / make.__name__, data_collator=pad) for make in (tiny.ours, tiny.stock)]
    for trainer in runs:
        trainer.train_dataset = Once()
        trainer.train()
    assert tiny.same_weights(*runs)


def test_the_collators_own_exception_comes_out_unchanged(tmp_path):
    def collate(rows):
        raise LookupError("mine")

    with pytest.raises(LookupError, match="^mine$"):
        tiny.ours(tmp_path, data_collator=collate).train()


def test_a_dataset_that_replaces_the_constructors_is_not_compared_with_it(tmp_path, caplog):
    trainer = tiny.ours(tmp_path, max_steps=1)
    trainer.train_dataset = trainer.train_dataset.select(range(4))
    trainer.train()
    trainer = tiny.ours(tmp_path / "other", max_steps=1, data_collator=pad)
    trainer.train_dataset = Dataset.from_dict({"input_ids": [[6, 7, 1]] * 4})
    trainer.train()
    assert not warnings_in(caplog)
