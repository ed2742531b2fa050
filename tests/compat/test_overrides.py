"""Overrides written in 2024 or today run on the installed stack, calling ``super()`` either way."""

import pytest
import trl

from robust_trainer import RobustSFTTrainer
from tests import faults, tiny

pytestmark = pytest.mark.contract


class From2024(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        self.seen.add("compute_loss")
        assert self.tokenizer.pad_token_id == 0
        return super().compute_loss(model, inputs, return_outputs)

    def training_step(self, model, inputs):
        self.seen.add("training_step")
        return super().training_step(model, inputs)

    def get_batch_samples(self, epoch_iterator, num_batches):
        self.seen.add("get_batch_samples")
        return super().get_batch_samples(epoch_iterator, num_batches)

    def create_optimizer(self):
        self.seen.add("create_optimizer")
        return super().create_optimizer()

    def log(self, logs):
        self.seen.add("log")
        super().log(logs)

    def _save_checkpoint(self, model, trial, metrics=None):
        self.seen.add("_save_checkpoint")
        assert "eval_loss" in metrics
        super()._save_checkpoint(model, trial, metrics=metrics)

    def _maybe_log_save_evaluate(self, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval):
        self.seen.add("_maybe_log_save_evaluate")
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval)


class FromToday(RobustSFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.seen.add("compute_loss")
        assert self.processing_class.pad_token_id == 0
        return super().compute_loss(model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch)

    def training_step(self, model, inputs, num_items_in_batch):
        self.seen.add("training_step")
        return super().training_step(model, inputs, num_items_in_batch)

    def get_batch_samples(self, epoch_iterator, num_batches, device):
        self.seen.add("get_batch_samples")
        assert device.type == "cpu"
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def create_optimizer(self, model=None):
        self.seen.add("create_optimizer")
        return super().create_optimizer(model)

    def log(self, logs, start_time=None):
        self.seen.add("log")
        super().log(logs, start_time)

    def _save_checkpoint(self, model, trial):
        self.seen.add("_save_checkpoint")
        super()._save_checkpoint(model, trial)

    def _maybe_log_save_evaluate(
        self, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate=None
    ):
        self.seen.add("_maybe_log_save_evaluate")
        assert start_time > 0
        rest = (ignore_keys_for_eval, start_time)
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *rest, learning_rate=learning_rate)


METHODS = [name for name in vars(From2024) if not name.startswith("__")]


def forwarding(name, base):
    def method(self, *args, **kwargs):
        self.seen.add(name)
        return getattr(base, name)(self, *args, **kwargs)

    return method


Forwarding = type("Forwarding", (RobustSFTTrainer,), {name: forwarding(name, RobustSFTTrainer) for name in METHODS})


class Renamed(From2024):
    def training_step(self, net, batch):
        return super().training_step(net, batch)

    def compute_loss(self, net, batch, return_outputs=False, weight=1.0):
        assert weight == 1.0
        return super().compute_loss(net, batch, return_outputs)


def options():
    evaluation = {"eval_dataset": tiny.rows(4), "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    return {"gradient_accumulation_steps": 3, "load_best_model_at_end": True, **evaluation}


@pytest.mark.parametrize("subclass", [From2024, FromToday, Forwarding, Renamed])
def test_overrides_are_called_and_change_nothing(tmp_path, subclass):
    stock = tiny.trained(tiny.stock(tmp_path / "stock", **options()))
    trainer = tiny.build(subclass, tmp_path / "ours", **options())
    trainer.seen = set()
    trainer.train()
    assert tiny.same_weights(trainer, stock)
    assert [entry.get("learning_rate") for entry in trainer.state.log_history] == [
        entry.get("learning_rate") for entry in stock.state.log_history
    ]
    assert trainer.state.best_model_checkpoint == stock.state.best_model_checkpoint.replace("/stock/", "/ours/")
    unused = set() if hasattr(trl.SFTTrainer, "get_batch_samples") else {"get_batch_samples"}
    assert trainer.seen == set(METHODS) - unused
    assert len(faults.events(tmp_path / "ours", "unused_override")) == len(unused)


@pytest.mark.skipif(tiny.TRANSFORMERS < (4, 46), reason="2024's signature is this stack's own")
def test_stock_rejects_the_old_signature(tmp_path):
    class Old(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs, return_outputs)

    with pytest.raises(TypeError, match="num_items_in_batch"):
        tiny.build(Old, tmp_path).train()


def test_a_mixin_between_us_and_upstream(tmp_path):
    class Mixin(trl.SFTTrainer):
        def log(self, logs):
            super().log({**logs, "mixed_in": 1})

    class Both(RobustSFTTrainer, Mixin):
        pass

    tiny.build(Both, tmp_path).train()
    assert all(row["mixed_in"] for row in faults.log_rows(tmp_path))


def test_the_tokenizer_has_both_names(tmp_path):
    trainer, other = tiny.ours(tmp_path), tiny.tokenizer()
    assert trainer.tokenizer is trainer.processing_class is not None
    trainer.tokenizer = other
    assert trainer.processing_class is other
